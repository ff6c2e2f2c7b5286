"""Save a library's debug info where gdb looks for it by build id."""

from __future__ import annotations

from pathlib import Path

from wheelslim.formats.elf.library import Elf
from wheelslim.formats.elf.sections import has_bytes
from wheelslim.formats.elf.tables import PT_NOTE, SHF_ALLOC, SHT_NOBITS, SHT_NOTE
from wheelslim.support.spans import Piece, align_up, stream, write_file


def debug_file_name(build_id: str) -> Path:
    return Path(".build-id", build_id[:2], f"{build_id[2:]}.debug")


def write_debug_file(elf: Elf, path: Path) -> None:
    """Keep every header, the notes, and what is not loaded. Loaded sections lose their bytes."""
    tables = elf.tables
    cursor = tables.header_row.size + len(tables.segments) * tables.segment_row.size
    body: list[Piece] = []
    rows, offsets = [], {}
    for row in tables.sections:
        if has_bytes(row) and (row.type == SHT_NOTE or not row.flags & SHF_ALLOC):
            start = offsets[row.offset] = align_up(cursor, min(row.alignment, 64))
            body += [bytes(start - cursor), tables.data.part(row.offset, row.size)]
            rows.append(row._replace(offset=start))
            cursor = start + row.size
        else:
            rows.append(row._replace(type=SHT_NOBITS, offset=cursor) if row.type else row)
    segments = [
        s._replace(offset=offsets[s.offset])
        if s.type == PT_NOTE and s.offset in offsets
        else s._replace(offset=s.offset % max(s.alignment, 1), file_size=0)
        for s in tables.segments
    ]
    header = tables.header._replace(phoff=tables.header_row.size, shoff=align_up(cursor, 8))
    head: list[Piece] = [tables.header_row.pack(*header), tables.pack_segments(segments)]
    tail: list[Piece] = [bytes(header.shoff - cursor), tables.pack_sections(rows)]
    write_file(path, stream(head + body + tail))
