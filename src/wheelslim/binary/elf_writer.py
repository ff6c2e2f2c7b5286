"""Lay an ELF file out anew: compute every offset first, then copy."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from wheelslim.binary import elf_sections
from wheelslim.binary.elf_sections import has_bytes
from wheelslim.binary.elf_segments import FILLERS, PAGE, PT_LOAD, is_program, split_around
from wheelslim.binary.model import Patched, Strip
from wheelslim.support.elf_tables import Section, Segment, Tables
from wheelslim.support.spans import Piece, Span, align_up, gaps, stream, write_file


class _Block(NamedTuple):
    """Bytes that move as one, by a multiple of `alignment`."""

    start: int
    end: int
    alignment: int


def write_elf(
    tables: Tables,
    path: Path,
    strip: Strip,
    patches: Sequence[tuple[int, Piece]],
    used: Mapping[int, int],
    moves: Mapping[int, int],
) -> tuple[int, tuple[str, ...]]:
    """Write the file. Returns the freed bytes that stayed in it, and notes for the report.

    `used` gives, by section index, how much of a device-code section is still needed.
    """
    holes = [(tables.sections[i].offset + size, tables.sections[i].end) for i, size in used.items()]
    split = split_around(tables, [(start, end) for start, end in holes if start < end])
    # A section ends where its segment was split. Where none was, it keeps its zeros.
    ends = {segment.end for segment in split.segments if segment.type == PT_LOAD}
    rows = [
        row._replace(size=used[index])
        if row.offset + used.get(index, -1 - row.offset) in ends
        else row
        for index, row in enumerate(tables.sections)
    ]
    removed = elf_sections.removable(tables, strip)
    rows, contents, names_index = elf_sections.without(tables, rows, removed, moves)
    patches = [*patches, *((rows[index].offset, data) for index, data in contents.items())]

    blocks = _blocks(tables, rows, split.segments)
    starts, shifts, cursor = [block.start for block in blocks], [], 0
    for block in blocks:
        shifts.append(0 if _is_pinned(tables, block) else _slack(block, cursor))
        cursor = block.end - shifts[-1]

    def moved(offset: int) -> int:
        index = bisect_right(starts, offset) - 1
        return min(offset, blocks[index].end) - shifts[index]

    def moved_section(row: Section) -> Section:
        # A section without bytes still has to sit where its segment would have it.
        for segment in split.segments if row.flags & elf_sections.SHF_ALLOC else ():
            inside = 0 <= row.address - segment.address <= segment.memory_size
            if segment.type == PT_LOAD and inside and not has_bytes(row):
                return row._replace(offset=row.address - segment.address + moved(segment.offset))
        return row._replace(offset=moved(row.offset))

    table = tables.pack_sections(map(moved_section, rows))
    old_start, old_end = tables.header_ranges[2]
    # patchelf may leave the table inside a segment, where its old place cannot be cut out.
    in_place = align_up(cursor, 8) + len(table) > len(tables.data) and any(
        block.start <= old_start and old_end <= block.end for block in blocks
    )
    if in_place:
        patches.append((old_start, table.ljust(old_end - old_start, b"\0")))
    header = tables.header._replace(
        phoff=moved(tables.header.phoff),
        phnum=len(split.segments),
        shoff=moved(old_start) if in_place else align_up(cursor, 8),
        shnum=len(rows),
        shstrndx=names_index,
    )
    segments = (segment._replace(offset=moved(segment.offset)) for segment in split.segments)
    patches.append((0, tables.header_row.pack(*header)))
    patches.append((tables.header.phoff, tables.pack_segments(segments)))

    source = Patched(tables.data, patches)
    pieces: list[Piece] = []
    cursor = 0
    for block, shift in zip(blocks, shifts, strict=True):
        pieces.append(Span.of_zeros(block.start - shift - cursor))
        pieces += source.between(block.start, block.end)
        cursor = block.end - shift
    if not in_place:
        pieces += [bytes(header.shoff - cursor), table]
    write_file(path, stream(pieces))
    return split.uncut, split.notes


def _slack(block: _Block, cursor: int) -> int:
    return (block.start - cursor) // block.alignment * block.alignment


def _is_pinned(tables: Tables, block: _Block) -> bool:
    """Kernels before 5.18 take a program's header offset for its address."""
    return is_program(tables) and block.start <= tables.header.phoff < block.end


def _blocks(tables: Tables, rows: Sequence[Section], segments: Sequence[Segment]) -> list[_Block]:
    phoff = tables.header.phoff
    parts = [
        _Block(0, tables.header_row.size, 1),
        _Block(phoff, phoff + len(segments) * tables.segment_row.size, 8),
    ]
    parts += [_Block(row.offset, row.end, max(row.alignment, 1)) for row in rows if has_bytes(row)]
    parts += [
        _Block(s.offset, s.end, max(s.alignment, PAGE if s.type == PT_LOAD else 1))
        for s in segments
        if (s.file_size or s.type == PT_LOAD) and s.end <= len(tables.data)
    ]
    # Bytes that nothing owns are not understood, so they stay unless they are filler.
    owned = tables.header_ranges + [(s.offset, s.end) for s in tables.segments]
    owned += [(row.offset, row.end) for row in tables.sections if has_bytes(row)]
    for start, end in gaps(owned, 0, len(tables.data)):
        if any(
            chunk.strip(FILLERS + b"\xcc")
            for chunk in tables.data.part(start, end - start).chunks()
        ):
            parts.append(_Block(start, end, 1))

    blocks: list[_Block] = []
    for part in sorted(parts):
        if blocks and (part.start < blocks[-1].end or part.start == blocks[-1].start):
            last = blocks.pop()
            part = _Block(last.start, max(last.end, part.end), max(last.alignment, part.alignment))
        blocks.append(part)
    return blocks
