"""Write an ELF file anew: compute every offset first, then copy."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from wheelslim.formats.binary import Patched, Strip
from wheelslim.formats.elf import sections as elf_sections
from wheelslim.formats.elf.blanks import split_sections
from wheelslim.formats.elf.detach import Imports
from wheelslim.formats.elf.dynamic import Dynamic
from wheelslim.formats.elf.layout import Layout
from wheelslim.formats.elf.sections import has_bytes
from wheelslim.formats.elf.segments import PAGE, is_program
from wheelslim.formats.elf.tables import PT_LOAD, SHF_ALLOC, SHT_RELA, Section, Segment, Tables
from wheelslim.support.spans import Piece, Span, align_up, stream, write_file


class _Block(NamedTuple):
    """Bytes that move as one, by a multiple of `alignment`."""

    start: int
    end: int
    alignment: int


def with_tables(
    dynamic: Dynamic, source: Patched, layout: Layout, imports: Imports | None
) -> Patched:
    """The file with the loader's tables in their new places, and zeros in their old ones."""
    old_rows = dynamic.tables.sections
    contents = dict(imports.contents) if imports else {}
    changed = {index: layout.sections[index] for index in {*layout.moved, *contents}}
    if changed and dynamic.index is not None:
        row = changed[dynamic.index] = layout.sections[dynamic.index]
        entries = imports.entries if imports else dynamic.entries
        contents[dynamic.index] = dynamic.pack(entries, changed).ljust(row.size, b"\0")
    cleared: list[tuple[int, Piece]] = []
    filled: list[tuple[int, Piece]] = []
    for index, row in changed.items():
        old = old_rows[index]
        cleared.append((old.offset, Span.of_zeros(old.size)))
        content = contents.get(index, b"")
        # Relocations grow at their end, and their old rows may have been patched.
        if index not in contents or old.type == SHT_RELA:
            content = b"".join(stream(source.between(old.offset, old.end))) + content[old.size :]
        filled.append((row.offset, content))
    return Patched(Patched(source, cleared), filled)


def write_elf(
    tables: Tables,
    source: Patched,
    layout: Layout,
    strip: Strip,
    moves: Mapping[int, int],
    fixed: int,
    path: Path,
) -> None:
    """Write the file without the bytes that the layout and `strip` leave no owner.

    `moves` gives the new address of each container that moved. Nothing before the offset `fixed`
    changes its place.
    """
    removed = elf_sections.removable(tables, strip)
    rows, contents, names_index = elf_sections.without(tables, layout.sections, removed, moves)
    patches: list[tuple[int, Piece]] = [(rows[i].offset, data) for i, data in contents.items()]
    rows = split_sections(rows, layout.blanks)

    blocks = _blocks(tables, rows, layout.segments)
    starts, shifts, cursor = [block.start for block in blocks], [], 0
    for block in blocks:
        stays = block.start < fixed or _holds_program_headers(tables, block)
        shifts.append(0 if stays else _slack(block, cursor))
        cursor = block.end - shifts[-1]

    def moved(offset: int) -> int:
        index = bisect_right(starts, offset) - 1
        return min(offset, blocks[index].end) - shifts[index]

    def moved_section(row: Section) -> Section:
        # A section without bytes still has to sit where its segment would have it.
        for segment in layout.segments if row.flags & SHF_ALLOC else ():
            inside = 0 <= row.address - segment.address <= segment.memory_size
            if segment.type == PT_LOAD and inside and not has_bytes(row):
                return row._replace(offset=row.address - segment.address + moved(segment.offset))
        return row._replace(offset=moved(row.offset))

    table = tables.pack_sections(map(moved_section, rows))
    segments = tables.pack_segments(s._replace(offset=moved(s.offset)) for s in layout.segments)
    phoff, (old_start, old_end) = tables.header.phoff, tables.header_ranges[2]
    # patchelf may leave the table inside a segment, where its old place cannot be cut out.
    in_place = (
        align_up(cursor, 8) + len(table) > len(tables.data)
        and any(block.start <= old_start and old_end <= block.end for block in blocks)
        and not phoff <= old_start < phoff + len(segments)
    )
    header = tables.header._replace(
        phoff=moved(phoff),
        phnum=len(layout.segments),
        shoff=moved(old_start) if in_place else align_up(cursor, 8),
        shnum=len(rows),
        shstrndx=names_index,
    )
    patches += [(0, tables.header_row.pack(*header)), (phoff, segments)]
    patches += [(old_start, table)] if in_place else []
    # What is left of an old table would be taken for a payload.
    cleared = [(start, Span.of_zeros(end - start)) for start, end in tables.header_ranges[1:]]

    source = Patched(Patched(source, cleared), patches)
    pieces: list[Piece] = []
    cursor = 0
    for block, shift in zip(blocks, shifts, strict=True):
        pieces.append(Span.of_zeros(block.start - shift - cursor))
        pieces += source.between(block.start, block.end)
        cursor = block.end - shift
    if not in_place:
        pieces += [bytes(header.shoff - cursor), table]
    write_file(path, stream(pieces))


def _slack(block: _Block, cursor: int) -> int:
    return (block.start - cursor) // block.alignment * block.alignment


def _holds_program_headers(tables: Tables, block: _Block) -> bool:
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
        if s.file_size or (s.type == PT_LOAD and s.end <= len(tables.data))
    ]
    blocks: list[_Block] = []
    for part in sorted(parts):
        if blocks and (part.start < blocks[-1].end or part.start == blocks[-1].start):
            last = blocks.pop()
            part = _Block(last.start, max(last.end, part.end), max(last.alignment, part.alignment))
        blocks.append(part)
    return blocks
