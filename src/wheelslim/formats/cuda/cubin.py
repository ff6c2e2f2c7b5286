"""Read a cubin's ELF sections to learn how it was built, and strip its debug sections."""

from __future__ import annotations

import re
import struct
from bisect import bisect_right
from collections.abc import Callable, Container
from itertools import accumulate, pairwise

from wheelslim.errors import MalformedError
from wheelslim.formats.elf.tables import SHT_NOBITS, SHT_NULL, SHT_STRTAB, Section, Tables
from wheelslim.support.spans import Span, gaps

# The types of sections that have no bytes in the file. The numbers are NVIDIA's own types for
# global, local and shared memory in relocatable cubins.
BYTELESS_TYPES = frozenset({SHT_NULL, SHT_NOBITS, 0x70000007, 0x70000009, 0x7000000A, 0x70000015})
# Cubins from sm_100 up are never stripped: their sections overlap in ways that are not understood.
FIRST_UNTESTED = 100

_DEBUG = re.compile(rb"(?:\.nv\.merc)?(?:\.rela?)?\.(?:nv_)?debug_(?!frame$)")
_RELEASE = re.compile(rb"release (\d{1,2})\.\d")
_MAX_NOTE_SEARCHED = 4096
_RELEASES_AS_ELF_VERSION = range(50, 130)  # CUDA 5.0 to 12.9
# A record of .nv.compat: its form, its attribute, and a value or the length of what follows.
_RECORD = struct.Struct("<BBH")
_SIZED_FORM = 4  # the record's value is the length of a payload
_SUFFIX_ATTRIBUTE = (2, 9)  # the form and attribute of the record that marks an `a` target
_CODE_AND_DATA = (b".text", b".nv.global", b".nv.constant")
_MIN_ALIGNMENT = 8

_Range = tuple[int, int]  # the start and end offsets of some bytes in a cubin


def is_debug_section(name: bytes) -> bool:
    """Return whether a cubin section with this name holds debug info that may be stripped.

    That covers line tables, DWARF, embedded PTX, and their relocations. It does not cover
    .debug_frame, which unwinding needs.
    """
    return _DEBUG.match(name) is not None


def read_tables(content: bytes) -> Tables | None:
    """Return the ELF tables of a cubin, or None if it is malformed or has no sections."""
    try:
        tables = Tables(Span.of_bytes(content))
        return tables if tables.names else None
    except MalformedError:
        return None


def debug_sections(tables: Tables) -> dict[int, Section]:
    """Return a cubin's debug sections that are not empty, by section index."""
    rows = enumerate(zip(tables.names, tables.sections, strict=True))
    return {index: row for index, (name, row) in rows if row.size and is_debug_section(name)}


def toolkit(tables: Tables) -> int:
    """Return the major version of CUDA that built a cubin, or 0 if the cubin does not say."""
    if b".note.nv.tkinfo" in tables.names:
        note = tables.sections[tables.names.index(b".note.nv.tkinfo")]
        match = _RELEASE.search(tables.data.peek(note.offset, min(note.size, _MAX_NOTE_SEARCHED)))
        return int(match[1]) if match else 0
    # Older cubins hold the release as their ELF version: 126 for 12.6.
    version = tables.header.version
    return version // 10 if version in _RELEASES_AS_ELF_VERSION else 0


def marks_suffix_a(records: bytes) -> bool:
    """Return whether a .nv.compat section says that the target has the suffix `a` (sm_90a)."""
    position = 0
    while position + _RECORD.size <= len(records):
        form, attribute, value = _RECORD.unpack_from(records, position)
        if (form, attribute) == _SUFFIX_ATTRIBUTE:
            return bool(value)
        position += _RECORD.size
        if form == _SIZED_FORM:
            position += value
    return False


def has_suffix_a(content: bytes) -> bool:
    """Return whether a cubin's .nv.compat section says that its target has the suffix `a`.

    Only cubins of CUDA 13 and later record the suffix there.
    """
    if _RECORD.pack(*_SUFFIX_ATTRIBUTE, 1) not in content:
        return False  # this search is much quicker than reading the tables
    tables = read_tables(content)
    if not tables or b".nv.compat" not in tables.names:
        return False
    return marks_suffix_a(tables.content(tables.names.index(b".nv.compat")))


def is_inert(tables: Tables) -> bool:
    """Return whether a cubin has no code, no global variables and no constants."""
    rows = zip(tables.names, tables.sections, strict=True)
    return not any(row.size and name.startswith(_CODE_AND_DATA) for name, row in rows)


def _has_regular_layout(tables: Tables, ranges: list[_Range]) -> bool:
    """Return whether a cubin's section table is well formed, and no two of `ranges` overlap."""
    filled = sorted((start, end) for start, end in ranges if start < end)
    names = tables.sections[tables.names_index]
    return (
        all(row.alignment & (row.alignment - 1) == 0 for row in tables.sections)
        and all(end <= start for (_, end), (start, _) in pairwise(filled))
        and names.type == SHT_STRTAB
        and not is_debug_section(tables.names[tables.names_index])
        and tables.sections[0].type == SHT_NULL
        and not tables.names[0]
    )


def strip_debug(content: bytes, tables: Tables) -> bytes:
    """Return a cubin with its debug sections emptied and their bytes cut out of the file.

    Every section keeps its index. If there is nothing to strip, or stripping would be unsafe,
    return the `content` object itself.
    """
    debug = debug_sections(tables)
    holes = _removable_ranges(tables, debug, len(content))
    if not holes:
        return content
    # Only multiples of the largest alignment are cut, so that what follows stays aligned.
    alignment = max(_MIN_ALIGNMENT, *(row.alignment for row in tables.sections))
    result = _cut_out(content, holes, alignment)
    _rewrite_tables(result, tables, debug.keys(), _offset_mapper(holes, alignment))
    return bytes(result)


def _removable_ranges(tables: Tables, debug: dict[int, Section], size: int) -> list[_Range]:
    """Return the byte ranges of a cubin that hold only `debug` sections and padding.

    `size` is the length of the cubin. The list is empty if the cubin cannot be stripped safely.
    """
    kept = [
        (row.offset, row.end)
        for index, row in enumerate(tables.sections)
        if index not in debug and row.type not in BYTELESS_TYPES
    ]
    kept += tables.header_ranges
    if not debug or not _has_regular_layout(tables, kept):
        return []
    kept += [(segment.offset, segment.end) for segment in tables.segments]
    if max(end for _, end in kept) > size:
        return []
    free = list(gaps(kept, 0, size))
    free_starts = [start for start, _ in free]
    holes = set()
    for row in debug.values():
        index = bisect_right(free_starts, row.offset) - 1
        if index < 0:
            return []  # the section starts inside bytes that stay
        start, end = free[index]
        if row.end > end:
            return []  # the section reaches into bytes that stay
        holes.add((start, end))
    return sorted(holes)


def _cut_out(content: bytes, holes: list[_Range], alignment: int) -> bytearray:
    """Return `content` without the byte ranges `holes`.

    Only a multiple of `alignment` is cut from each range, so that later bytes stay aligned. The
    rest of the range becomes zeros.
    """
    result = bytearray()
    view = memoryview(content)
    position = 0
    for start, end in holes:
        result += view[position:start]
        result += bytes((end - start) % alignment)
        position = end
    result += view[position:]
    return result


def _offset_mapper(holes: list[_Range], alignment: int) -> Callable[[int], int]:
    """Return a function that maps a file offset before `_cut_out` to the offset after it."""
    starts, ends = zip(*holes, strict=True)
    cut_sizes = ((end - start) // alignment * alignment for start, end in holes)
    cut_before = [0, *accumulate(cut_sizes)]

    def new_offset(offset: int) -> int:
        passed = bisect_right(ends, offset)
        if passed < len(holes) and starts[passed] <= offset:
            offset = starts[passed]  # an offset inside a hole moves to the hole's start
        return offset - cut_before[passed]

    return new_offset


def _rewrite_tables(
    cubin: bytearray, tables: Tables, emptied: Container[int], new_offset: Callable[[int], int]
) -> None:
    """Update the ELF headers of `cubin` after its debug sections have been cut out.

    Each offset is mapped by `new_offset`. The sections with an index in `emptied` get the size 0.
    """
    header = tables.header._replace(
        phoff=new_offset(tables.header.phoff), shoff=new_offset(tables.header.shoff)
    )
    sections = (
        row._replace(offset=new_offset(row.offset), size=0 if index in emptied else row.size)
        for index, row in enumerate(tables.sections)
    )
    segments = (segment._replace(offset=new_offset(segment.offset)) for segment in tables.segments)
    for offset, table in (
        (0, tables.header_row.pack(*header)),
        (header.shoff, tables.pack_sections(sections)),
        (header.phoff, tables.pack_segments(segments)),
    ):
        cubin[offset : offset + len(table)] = table
