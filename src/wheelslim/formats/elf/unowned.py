"""Find the unowned bytes of an ELF file, which belong to no header and no section.

The program may read such bytes by their file offset, so they must not move.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise

from wheelslim.formats.elf.sections import has_bytes, is_loaded_content
from wheelslim.formats.elf.tables import (
    MAGIC,
    PF_R,
    PF_W,
    PF_X,
    PT_DYNAMIC,
    PT_INTERP,
    PT_NOTE,
    SHF_EXECINSTR,
    SHT_NOBITS,
    Section,
    Segment,
    Tables,
)
from wheelslim.support.spans import Span, gaps

FILLERS = b"\0XZ"  # the bytes with which linkers and patchelf fill unused space
_LONGEST_ALIGNMENT_CODE = 256
_LARGEST_PAGE = 2**21
_TRAP_SIZE = 4  # the length of the pattern that fills the last page of code
_FEWEST_STALE_ROWS = 3
_TABLE_ALIGNMENT = 4
# The values that the type of a section or segment can have.
_COMMON_TYPES = range(1, 20)
_SYSTEM_TYPES = range(0x60000000, 0x80000000)


def unowned_ranges(tables: Tables) -> list[tuple[int, int]]:
    """Return the (start, end) file ranges that hold data but belong to no header or section.

    Three things are not treated as data: filler bytes (zero, X and Z), the padding after code, and
    old header tables that patchelf left behind. No returned range crosses the start or end of a
    loaded segment.
    """
    code_ends = {row.end for row in tables.sections if has_bytes(row) and row.flags & SHF_EXECINSTR}
    edges = {load.offset for load in tables.loads} | {load.end for load in tables.loads}
    found = []
    for low, high in gaps(_owned_ranges(tables), 0, len(tables.data)):
        if low in code_ends and _is_code_padding(tables.data.part(low, high - low)):
            continue
        if not _holds_data(tables, low, high):
            continue
        inner_edges = sorted(edge for edge in edges if low < edge < high)
        for start, end in pairwise([low, *inner_edges, high]):
            if _skip_filler(tables.data, start, end) < end:
                found.append((start, end))
    return found


def _owned_ranges(tables: Tables) -> Iterator[tuple[int, int]]:
    """Yield the file ranges of the headers, sections, notes, interpreter and dynamic table."""
    yield from tables.header_ranges
    for row in tables.sections:
        if has_bytes(row) or _holds_copy_of_header(tables, row):
            yield row.offset, row.end
    for segment in tables.segments:
        if segment.type in (PT_NOTE, PT_INTERP, PT_DYNAMIC):
            yield segment.offset, segment.end


def _holds_copy_of_header(tables: Tables, row: Section) -> bool:
    """Return whether patchelf has filled a NOBITS section with a copy of the ELF header.

    The linker mold gives NOBITS sections the offset 0, where the ELF header lies. When patchelf
    moves such a section, it copies the bytes at that offset.
    """
    return (
        row.type == SHT_NOBITS
        and tables.offset_of(row.address) == row.offset
        and tables.data.peek(row.offset, len(MAGIC)) == MAGIC
    )


def is_amid_host_data(tables: Tables, start: int, end: int) -> bool:
    """Return whether a file range lies in a segment that the linker made, not one from patchelf.

    A segment is taken to be the linker's if it holds the ELF header, or ordinary code or data.
    """
    linker_offsets = [0]
    for row, name in zip(tables.sections, tables.names, strict=True):
        if is_loaded_content(row) and name != b".interp":
            linker_offsets.append(row.offset)
    for load in tables.loads:
        holds_range = load.offset <= start and end <= load.end
        if holds_range and any(load.offset <= offset < load.end for offset in linker_offsets):
            return True
    return False


def _is_code_padding(gap: Span) -> bool:
    """Return whether the bytes after a code section look like a linker's padding.

    That is either a short run of no-op instructions, or one trap instruction that is repeated.
    """
    if len(gap) > _LARGEST_PAGE:
        return False
    data = gap.read().rstrip(b"\0")
    return len(data) < _LONGEST_ALIGNMENT_CODE or data[_TRAP_SIZE:] == data[:-_TRAP_SIZE]


def _holds_data(tables: Tables, start: int, end: int) -> bool:
    """Return whether a file range holds anything besides `FILLERS` bytes and old header tables."""
    while (position := _skip_filler(tables.data, start, end)) < end:
        start = _skip_stale_table(tables, position - position % _TABLE_ALIGNMENT, end)
        if start <= position:
            return True
    return False


def _skip_filler(data: Span, start: int, end: int) -> int:
    """Return the offset of the first byte in a range that is not in `FILLERS`, or else `end`."""
    for chunk in data.part(start, end - start).chunks(2**16):
        if chunk.translate(None, FILLERS):
            return start + len(chunk) - len(chunk.lstrip(FILLERS))
        start += len(chunk)
    return end


def _skip_stale_table(tables: Tables, start: int, end: int) -> int:
    """Return the end of an old header table that lies at `start`, or `start` if there is none."""

    def skip(row_size: int, is_row: Callable[[Tables, bytes], bool]) -> int:
        position = start
        while position + row_size <= end and is_row(tables, tables.data.read(position, row_size)):
            position += row_size
        return position if position - start >= _FEWEST_STALE_ROWS * row_size else start

    return max(
        skip(tables.section_row.size, _looks_like_section),
        skip(tables.segment_row.size, _looks_like_segment),
    )


def _looks_like_section(tables: Tables, data: bytes) -> bool:
    row = Section(*tables.section_row.unpack(data))
    names_size = tables.sections[tables.names_index].size
    return row.name < names_size and _has_valid_type_and_alignment(row)


def _looks_like_segment(tables: Tables, data: bytes) -> bool:
    row = tables.unpack_segment(data)
    return (
        row.flags <= PF_R | PF_W | PF_X
        and row.file_size <= row.memory_size
        and _has_valid_type_and_alignment(row)
    )


def _has_valid_type_and_alignment(row: Section | Segment) -> bool:
    is_known_type = row.type in _COMMON_TYPES or row.type in _SYSTEM_TYPES
    return is_known_type and row.alignment.bit_count() <= 1
