"""Write an edited ELF file: compute every new offset first, and then copy the bytes.

A block is a range of bytes that a header, section or segment still covers. The writer closes the
gaps between the blocks, as far as each block's alignment allows.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from wheelslim.formats.binary import Patched, Strip
from wheelslim.formats.elf.blanks import split_sections
from wheelslim.formats.elf.detach import Imports
from wheelslim.formats.elf.dynamic import Dynamic
from wheelslim.formats.elf.layout import Layout
from wheelslim.formats.elf.renumber import remove_sections
from wheelslim.formats.elf.sections import has_bytes, removable
from wheelslim.formats.elf.segments import PAGE, is_program
from wheelslim.formats.elf.tables import PT_LOAD, SHF_ALLOC, SHT_RELA, Section, Segment, Tables
from wheelslim.support.spans import Piece, Span, align_up, stream, write_file

_TABLE_ALIGNMENT = 8


class _Block(NamedTuple):
    """A file range that moves as a whole, and only by a multiple of `alignment`."""

    start: int
    end: int
    alignment: int


class _Compaction:
    """The new file offset of every block, once the gaps between the blocks are closed."""

    def __init__(self, tables: Tables, blocks: Sequence[_Block], fixed_end: int) -> None:
        self.blocks = blocks
        self._starts = [block.start for block in blocks]
        self._shifts: list[int] = []  # how far each block moves towards the start of the file
        self.end = 0  # the new end of the last block
        for block in blocks:
            shift = 0
            if block.start >= fixed_end and not _holds_program_headers(tables, block):
                shift = (block.start - self.end) // block.alignment * block.alignment
            self._shifts.append(shift)
            self.end = block.end - shift

    def moved(self, offset: int) -> int:
        """Return the new file offset of the byte that was at `offset`."""
        index = bisect_right(self._starts, offset) - 1
        return min(offset, self.blocks[index].end) - self._shifts[index]

    def apply(self, source: Patched) -> Iterator[Piece]:
        """Yield the bytes of every block, with zeros in the gaps that remain."""
        cursor = 0
        for block, shift in zip(self.blocks, self._shifts, strict=True):
            yield Span.of_zeros(block.start - shift - cursor)
            yield from source.between(block.start, block.end)
            cursor = block.end - shift


def with_tables(
    dynamic: Dynamic, source: Patched, layout: Layout, imports: Imports | None
) -> Patched:
    """Return `source` with the dynamic tables and notes placed as `layout` says.

    The tables get any new content from `imports`, and their old positions are filled with zeros.
    """
    contents = dict(imports.contents) if imports else {}
    changed = {index: layout.sections[index] for index in {*layout.moved, *contents}}
    if changed and dynamic.index is not None:
        row = layout.sections[dynamic.index]
        changed[dynamic.index] = row
        entries = imports.entries if imports else dynamic.entries
        contents[dynamic.index] = dynamic.pack(entries, changed).ljust(row.size, b"\0")
    cleared: list[tuple[int, Piece]] = []
    filled: list[tuple[int, Piece]] = []
    for index, row in changed.items():
        old = dynamic.tables.sections[index]
        cleared.append((old.offset, Span.of_zeros(old.size)))
        content = contents.get(index, b"")
        # Existing relocations may have been patched, so only the added ones come from `contents`.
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
    fixed_end: int,
    path: Path,
) -> None:
    """Write `source` to `path` with the new layout, leaving out freed space and stripped sections.

    `moves` maps the old address of each fatbin or bundle that moved to its new address. Bytes
    before the offset `fixed_end` keep their offsets.
    """
    renumbered = remove_sections(tables, layout.sections, removable(tables, strip), moves)
    rows = split_sections(renumbered.rows, layout.blanks)
    compaction = _Compaction(tables, _blocks(tables, rows, layout.segments), fixed_end)

    section_table = tables.pack_sections(
        row._replace(offset=_new_offset(row, layout.segments, compaction)) for row in rows
    )
    segment_table = tables.pack_segments(
        segment._replace(offset=compaction.moved(segment.offset)) for segment in layout.segments
    )
    old = tables.header
    in_place = _reuses_section_table(tables, compaction, len(section_table), len(segment_table))
    appended_at = align_up(compaction.end, _TABLE_ALIGNMENT)
    header = old._replace(
        phoff=compaction.moved(old.phoff),
        phnum=len(layout.segments),
        shoff=compaction.moved(old.shoff) if in_place else appended_at,
        shnum=len(rows),
        shstrndx=renumbered.names_index,
    )

    # The old header tables are zeroed, or their remains would later look like a payload.
    cleared = [
        (old.phoff, Span.of_zeros(tables.segment_table_end - old.phoff)),
        (old.shoff, Span.of_zeros(tables.section_table_end - old.shoff)),
    ]
    patches = [
        *renumbered.patches,
        (0, tables.header_row.pack(*header)),
        (old.phoff, segment_table),
    ]
    if in_place:
        patches.append((old.shoff, section_table))
    pieces = list(compaction.apply(Patched(Patched(source, cleared), patches)))
    if not in_place:
        pieces += [bytes(appended_at - compaction.end), section_table]
    write_file(path, stream(pieces))


def _new_offset(row: Section, segments: Sequence[Segment], compaction: _Compaction) -> int:
    """Return a section's offset in the new file."""
    # Even a loaded section without bytes needs the offset that matches its address in its segment.
    if row.flags & SHF_ALLOC and not has_bytes(row):
        for segment in segments:
            position = row.address - segment.address
            if segment.type == PT_LOAD and 0 <= position <= segment.memory_size:
                return compaction.moved(segment.offset) + position
    return compaction.moved(row.offset)


def _reuses_section_table(
    tables: Tables, compaction: _Compaction, section_table_size: int, segment_table_size: int
) -> bool:
    """Return whether to write the new section headers over the old ones, not at the file's end.

    patchelf may leave the old headers inside a segment, where they cannot be cut out. Appending the
    new headers could then make the file grow.
    """
    header = tables.header
    size_if_appended = align_up(compaction.end, _TABLE_ALIGNMENT) + section_table_size
    is_inside_block = any(
        block.start <= header.shoff and tables.section_table_end <= block.end
        for block in compaction.blocks
    )
    is_overwritten = header.phoff <= header.shoff < header.phoff + segment_table_size
    return size_if_appended > len(tables.data) and is_inside_block and not is_overwritten


def _holds_program_headers(tables: Tables, block: _Block) -> bool:
    """Return whether the file is a program, and `block` holds its program headers.

    That block must not move, because Linux before 5.18 computes the headers' address from their
    file offset.
    """
    return is_program(tables) and block.start <= tables.header.phoff < block.end


def _blocks(tables: Tables, rows: Sequence[Section], segments: Sequence[Segment]) -> list[_Block]:
    """Return the file ranges that headers, sections and segments cover, with overlaps merged."""
    phoff = tables.header.phoff
    parts = [
        _Block(0, tables.header_row.size, 1),
        _Block(phoff, phoff + len(segments) * tables.segment_row.size, _TABLE_ALIGNMENT),
    ]
    parts += [_Block(row.offset, row.end, max(row.alignment, 1)) for row in rows if has_bytes(row)]
    for segment in segments:
        is_load = segment.type == PT_LOAD
        if segment.file_size or (is_load and segment.end <= len(tables.data)):
            alignment = max(segment.alignment, PAGE if is_load else 1)
            parts.append(_Block(segment.offset, segment.end, alignment))
    blocks: list[_Block] = []
    for part in sorted(parts):
        if blocks and (part.start < blocks[-1].end or part.start == blocks[-1].start):
            last = blocks.pop()
            part = _Block(last.start, max(last.end, part.end), max(last.alignment, part.alignment))
        blocks.append(part)
    return blocks
