"""Save a library's debug info to a separate file, which gdb finds by the build id."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from wheelslim.formats.elf.library import Elf
from wheelslim.formats.elf.sections import has_bytes
from wheelslim.formats.elf.tables import PT_NOTE, SHF_ALLOC, SHT_NOBITS, SHT_NOTE, SHT_NULL, Segment
from wheelslim.support.spans import Piece, align_up, stream, write_file

_LARGEST_ALIGNMENT = 64


def debug_file_name(build_id: str) -> Path:
    """Return the path, relative to a debug folder, at which gdb looks for this build id."""
    return Path(".build-id", build_id[:2], f"{build_id[2:]}.debug")


def write_debug_file(elf: Elf, path: Path) -> None:
    """Write a library's debug file, as `objcopy --only-keep-debug` does.

    The debug file has all the headers. It keeps the content only of notes and unloaded sections.
    """
    tables = elf.tables
    cursor = tables.header_row.size + len(tables.segments) * tables.segment_row.size
    body: list[Piece] = []
    rows = []
    new_offsets = {}
    for row in tables.sections:
        if has_bytes(row) and (row.type == SHT_NOTE or not row.flags & SHF_ALLOC):
            start = align_up(cursor, min(row.alignment, _LARGEST_ALIGNMENT))
            new_offsets[row.offset] = start
            body += [bytes(start - cursor), tables.data.part(row.offset, row.size)]
            rows.append(row._replace(offset=start))
            cursor = start + row.size
        elif row.type == SHT_NULL:
            rows.append(row)
        else:
            rows.append(row._replace(type=SHT_NOBITS, offset=cursor))
    segments = [_debug_segment(segment, new_offsets) for segment in tables.segments]
    header = tables.header._replace(phoff=tables.header_row.size, shoff=align_up(cursor, 8))
    head: list[Piece] = [tables.header_row.pack(*header), tables.pack_segments(segments)]
    tail: list[Piece] = [bytes(header.shoff - cursor), tables.pack_sections(rows)]
    write_file(path, stream(head + body + tail))


def _debug_segment(segment: Segment, new_offsets: Mapping[int, int]) -> Segment:
    """Return a program header for the debug file, in which only notes keep their content."""
    if segment.type == PT_NOTE and segment.offset in new_offsets:
        return segment._replace(offset=new_offsets[segment.offset])
    return segment._replace(offset=segment.offset % max(segment.alignment, 1), file_size=0)
