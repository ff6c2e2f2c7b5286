"""Find the bytes of an ELF file that no header or section accounts for.

A program may find such a payload by its file offset, so it must not move.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise

from wheelslim.formats.elf.sections import has_bytes
from wheelslim.formats.elf.tables import (
    MAGIC,
    PT_DYNAMIC,
    PT_INTERP,
    PT_LOAD,
    PT_NOTE,
    SHF_ALLOC,
    SHF_EXECINSTR,
    SHT_NOBITS,
    SHT_PROGBITS,
    Section,
    Tables,
)
from wheelslim.support.spans import Span, gaps

FILLERS = b"\0XZ"  # what linkers and patchelf leave in bytes that nothing owns
_LONGEST_ALIGNMENT_CODE, _LARGEST_PAGE = 256, 2**21
_FEWEST_STALE_ROWS = 3
_LAST_COMMON_TYPE, _FIRST_SYSTEM_TYPE, _LAST_SYSTEM_TYPE = 19, 0x60000000, 0x7FFFFFFF


def unowned_ranges(tables: Tables) -> list[tuple[int, int]]:
    """The file ranges that hold more than filler and patchelf's stale copies of header tables."""
    rows = [row for row in tables.sections if has_bytes(row)]
    owned = tables.header_ranges + [(row.offset, row.end) for row in rows]
    owned += [
        (s.offset, s.end) for s in tables.segments if s.type in (PT_NOTE, PT_INTERP, PT_DYNAMIC)
    ]
    # mold gives sections without bytes the offset 0, and patchelf moves them with what lies there.
    owned += [
        (row.offset, row.end)
        for row in tables.sections
        if row.type == SHT_NOBITS and tables.offset_of(row.address) == row.offset
        if tables.data.peek(row.offset, len(MAGIC)) == MAGIC
    ]
    code_ends = {row.end for row in rows if row.flags & SHF_EXECINSTR}
    edges = {edge for s in tables.segments if s.type == PT_LOAD for edge in (s.offset, s.end)}
    return [
        (start, end)
        for low, high in gaps(owned, 0, len(tables.data))
        if not (low in code_ends and _pads_code(tables.data.part(low, high - low)))
        if _holds_data(tables, low, high)
        for start, end in pairwise(sorted({low, high, *(e for e in edges if low < e < high)}))
        if _skip_filler(tables.data, start, end) < end
    ]


def is_amid_host_data(tables: Tables, start: int, end: int) -> bool:
    """Whether a range lies in a segment of the linker's, and not in one that patchelf added."""
    ordinary = [
        row.offset
        for row, name in zip(tables.sections, tables.names, strict=True)
        if row.type == SHT_PROGBITS and row.flags & SHF_ALLOC and name != b".interp"
    ]
    return any(
        s.type == PT_LOAD
        and s.offset <= start
        and end <= s.end
        and any(s.offset <= offset < s.end for offset in [0, *ordinary])
        for s in tables.segments
    )


def _pads_code(gap: Span) -> bool:
    """Linkers align code with no-operations, and fill its last page with a trap."""
    if len(gap) > _LARGEST_PAGE:
        return False
    data = gap.read().rstrip(b"\0")
    return len(data) < _LONGEST_ALIGNMENT_CODE or data[4:] == data[:-4]


def _holds_data(tables: Tables, start: int, end: int) -> bool:
    while (position := _skip_filler(tables.data, start, end)) < end:
        start = max(_stale_table_ends(tables, position - position % 4, end))
        if start <= position:
            return True
    return False


def _skip_filler(data: Span, start: int, end: int) -> int:
    for chunk in data.part(start, end - start).chunks(2**16):
        if chunk.translate(None, FILLERS):
            return start + len(chunk) - len(chunk.lstrip(FILLERS))
        start += len(chunk)
    return end


def _stale_table_ends(tables: Tables, start: int, end: int) -> Iterator[int]:
    """Where the rows from `start` stop looking like section headers, and like program headers."""
    names_size = tables.sections[tables.names_index].size

    def is_section(data: bytes) -> bool:
        row = Section(*tables.section_row.unpack(data))
        return row.name < names_size and _is_type(row.type) and row.alignment.bit_count() <= 1

    def is_segment(data: bytes) -> bool:
        row = tables.unpack_segment(data)
        sound = row.flags < 8 and row.file_size <= row.memory_size
        return sound and _is_type(row.type) and row.alignment.bit_count() <= 1

    kinds: list[tuple[int, Callable[[bytes], bool]]]
    kinds = [(tables.section_row.size, is_section), (tables.segment_row.size, is_segment)]
    for size, is_row in kinds:
        position = start
        while position + size <= end and is_row(tables.data.read(position, size)):
            position += size
        yield position if position - start >= _FEWEST_STALE_ROWS * size else start


def _is_type(value: int) -> bool:
    return 0 < value <= _LAST_COMMON_TYPE or _FIRST_SYSTEM_TYPE <= value <= _LAST_SYSTEM_TYPE
