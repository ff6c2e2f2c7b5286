"""Debug sections inside cubins, and other facts that only the cubin itself holds."""

from __future__ import annotations

import re
import struct
from bisect import bisect_right
from itertools import accumulate, pairwise

from wheelslim.errors import MalformedError
from wheelslim.formats.elf.tables import SHT_NOBITS, SHT_NULL, SHT_STRTAB, Section, Tables
from wheelslim.support.spans import Span, gaps

# Relocatable cubins give global, local and shared memory types of their own. None has bytes.
BYTELESS_TYPES = frozenset({SHT_NULL, SHT_NOBITS, 0x70000007, 0x70000009, 0x7000000A, 0x70000015})
FIRST_UNTESTED = 100  # from sm_100 up, sections share bytes in ways that are not understood

_DEBUG = re.compile(rb"(?:\.nv\.merc)?(?:\.rela?)?\.(?:nv_)?debug_(?!frame$)")
_RELEASE = re.compile(rb"release (\d{1,2})\.\d")
# A record of .nv.compat: its form, its attribute, and a value or the length of what follows.
_RECORD = struct.Struct("<BBH")
_SIZED_FORM, _SUFFIX_ATTRIBUTE = 4, (2, 9)
_CONTENT = (b".text", b".nv.global", b".nv.constant")


def is_debug_section(name: bytes) -> bool:
    """Line tables, DWARF and embedded PTX. .debug_frame serves unwinding, so it stays."""
    return _DEBUG.match(name) is not None


def read_tables(content: bytes) -> Tables | None:
    try:
        tables = Tables(Span.of_bytes(content))
        return tables if tables.names else None
    except MalformedError:
        return None


def debug_sections(tables: Tables) -> dict[int, Section]:
    rows = enumerate(zip(tables.names, tables.sections, strict=True))
    return {index: row for index, (name, row) in rows if row.size and is_debug_section(name)}


def toolkit(tables: Tables) -> int:
    if b".note.nv.tkinfo" in tables.names:
        note = tables.sections[tables.names.index(b".note.nv.tkinfo")]
        match = _RELEASE.search(tables.data.peek(note.offset, min(note.size, 4096)))
        return int(match[1]) if match else 0
    # Older cubins hold the release as their ELF version: 126 for 12.6.
    return tables.header.version // 10 if 50 <= tables.header.version < 130 else 0


def marks_suffix_a(records: bytes) -> bool:
    """Return whether the records of a section .nv.compat mark an `a` target."""
    position = 0
    while position + _RECORD.size <= len(records):
        form, attribute, value = _RECORD.unpack_from(records, position)
        if (form, attribute) == _SUFFIX_ATTRIBUTE:
            return bool(value)
        position += _RECORD.size + (value if form == _SIZED_FORM else 0)
    return False


def has_suffix_a(content: bytes) -> bool:
    """Return whether a cubin of CUDA 13 or later says that it is built for an `a` target."""
    if _RECORD.pack(*_SUFFIX_ATTRIBUTE, 1) not in content:
        return False  # this search is much quicker than reading the tables
    tables = read_tables(content)
    if not tables or b".nv.compat" not in tables.names:
        return False
    return marks_suffix_a(tables.content(tables.names.index(b".nv.compat")))


def is_inert(tables: Tables) -> bool:
    rows = zip(tables.names, tables.sections, strict=True)
    return not any(row.size and name.startswith(_CONTENT) for name, row in rows)


def _is_orderly(tables: Tables, ranges: list[tuple[int, int]]) -> bool:
    """Whether alignments are powers of two, and no section or table lies across another."""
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
    """Empty the debug sections and cut their bytes out. Section indices stay as they are."""
    debug = debug_sections(tables)
    others = [
        row
        for index, row in enumerate(tables.sections)
        if index not in debug and row.type not in BYTELESS_TYPES
    ]
    taken = [(row.offset, row.end) for row in others] + tables.header_ranges
    if not debug or not _is_orderly(tables, taken):
        return content
    taken += [(segment.offset, segment.end) for segment in tables.segments]
    free = list(gaps(taken, 0, len(content)))
    starts = [start for start, _ in free]
    owners = set()
    for row in debug.values():
        owner = bisect_right(starts, row.offset) - 1
        if owner < 0 or row.end > free[owner][1]:
            return content  # it shares bytes with something that stays
        owners.add(owner)
    if max(end for _, end in taken) > len(content):
        return content

    unit = max(8, *(row.alignment for row in tables.sections))
    holes = [free[owner] for owner in sorted(owners)]
    hole_starts, hole_ends = zip(*holes, strict=True)
    removed = [0, *accumulate((end - start) // unit * unit for start, end in holes)]

    def moved(offset: int) -> int:
        passed = bisect_right(hole_ends, offset)
        inside = passed < len(holes) and hole_starts[passed] <= offset
        return (hole_starts[passed] if inside else offset) - removed[passed]

    result, cursor, view = bytearray(), 0, memoryview(content)
    for start, end in holes:
        result += view[cursor:start]
        result += bytes((end - start) % unit)
        cursor = end
    result += view[cursor:]

    header = tables.header._replace(
        phoff=moved(tables.header.phoff), shoff=moved(tables.header.shoff)
    )
    sections = (
        row._replace(offset=moved(row.offset), size=0 if index in debug else row.size)
        for index, row in enumerate(tables.sections)
    )
    segments = (segment._replace(offset=moved(segment.offset)) for segment in tables.segments)
    for offset, table in (
        (0, tables.header_row.pack(*header)),
        (header.shoff, tables.pack_sections(sections)),
        (header.phoff, tables.pack_segments(segments)),
    ):
        result[offset : offset + len(table)] = table
    return bytes(result)
