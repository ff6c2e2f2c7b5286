"""Find the DWARF sections that GNU ld, lld and Go put into PE files."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from wheelslim.binary.pe_tables import (
    CERTIFICATES,
    DEBUG_OFFSET,
    EXECUTABLE,
    RELOCATIONS,
    U32,
    PeTables,
)

_PREFIXES = (".debug_", ".zdebug_")
_DISCARDABLE, _WRITABLE = 0x02000000, 0x80000000
_BLOCK = struct.Struct("<II")


def dwarf_sections(tables: PeTables) -> list[int]:
    """The indices of the sections to strip. None, if the loader has a use for one of them."""
    found = {
        index: section
        for index, section in enumerate(tables.sections)
        if tables.full_name(section).startswith(_PREFIXES)
        and section.flags & (_DISCARDABLE | _WRITABLE | EXECUTABLE) == _DISCARDABLE
    }
    if not found or tables.is_mapped_as_it_lies or len(found) == len(tables.sections):
        return []
    addresses = list(_used_addresses(tables))
    offsets = [tables.data.unpack(U32, row + DEBUG_OFFSET)[0] for row in tables.debug_rows()]
    for section in found.values():
        if any(0 <= address - section.address < section.memory_size for address in addresses):
            return []
        if any(section.offset <= offset < section.end for offset in (*offsets, tables.symbols)):
            return []
    return list(found) if any(section.size for section in found.values()) else []


def _used_addresses(tables: PeTables) -> Iterator[int]:
    """Those of the loader's tables, and of the pages that it relocates."""
    for index, (address, size) in enumerate(tables.directories):
        if size and index != CERTIFICATES:
            yield address
    address, size = tables.directories[RELOCATIONS]
    start = tables.offset_of(address)
    blocks, position = b"" if start is None else tables.data.peek(start, size), 0
    while position + _BLOCK.size <= len(blocks):
        page, length = _BLOCK.unpack_from(blocks, position)
        yield page
        position += max(length, _BLOCK.size)
