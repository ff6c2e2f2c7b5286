"""Write a PE file anew, without freed device code and without DWARF."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from wheelslim.formats.cuts import Cuts
from wheelslim.formats.host import Patched
from wheelslim.formats.pe.tables import (
    CERTIFICATES,
    DEBUG_OFFSET,
    DIRECTORIES,
    SECTION_ROW,
    SYMBOL_ROW,
    U16,
    U32,
    PeTables,
)
from wheelslim.support.spans import Piece, Span, align_up, stream, write_file

# Offsets in the file header, in the optional header, and in a section's row.
_SECTION_COUNT, _SYMBOLS = 6, 12
_INITIALISED_SIZE, _IMAGE_SIZE, _CHECKSUM = 8, 56, 64
_RAW_SIZE = 16
_SYMBOL = struct.Struct("<12xH3xB")  # its section's number, and how many rows continue it
_SYMBOL_SECTION, _IN_NO_SECTION = 12, 0xFFFE
_BLANK_ROW = struct.Struct("<8sII20xI")
_BLANK_FLAGS = 0x42000080  # readable, discardable, uninitialised


def checksum(data: Span) -> int:
    """The PE checksum of a file whose checksum field is zero."""
    # Adding 16-bit words with carries is reducing the whole number modulo 0xFFFF.
    total = sum(int.from_bytes(chunk, "little") % 0xFFFF for chunk in data.chunks())
    return ((total % 0xFFFF or 0xFFFF) + len(data)) & 0xFFFFFFFF


def write_pe(
    tables: PeTables, source: Patched, size: int, cuts: Cuts, stripped: Sequence[int], path: Path
) -> None:
    """Write the first `size` bytes but for `cuts`, which include the `stripped` sections."""
    patches = [*_headers(tables, cuts, stripped), *_symbols(tables, stripped)]
    if tables.directories[CERTIFICATES][1]:
        patches.append((tables.optional + DIRECTORIES + 8 * CERTIFICATES, bytes(8)))
    total = checksum(write_file(path, stream(cuts.apply(Patched(source, patches), size))))
    with path.open("r+b") as file:
        file.seek(tables.optional + _CHECKSUM)
        file.write(U32.pack(total))


def _headers(tables: PeTables, cuts: Cuts, stripped: Sequence[int]) -> Iterator[tuple[int, Piece]]:
    """Windows allows no gap between addresses, so only the last sections can lose their rows."""
    count = max(index for index in range(len(tables.sections)) if index not in stripped) + 1
    freed = stored = 0
    for index, section in enumerate(tables.sections):
        row = tables.table + index * SECTION_ROW
        start, end = cuts.moved(section.offset), cuts.moved(section.end)
        if index >= count:
            yield row, bytes(SECTION_ROW)
        elif index in stripped:
            yield (
                row,
                _BLANK_ROW.pack(b".blank", section.memory_size, section.address, _BLANK_FLAGS),
            )
        else:
            yield row + _RAW_SIZE, U32.pack(end - start) + U32.pack(start)
            freed, stored = freed + section.size - (end - start), stored + end - start
    for place in (tables.start + _SYMBOLS, *(row + DEBUG_OFFSET for row in tables.debug_rows())):
        yield place, U32.pack(cuts.moved(tables.data.unpack(U32, place)[0]))
    if count < len(tables.sections):
        last = tables.sections[count - 1]
        top = align_up(last.address + last.memory_size, tables.alignment)
        yield tables.start + _SECTION_COUNT, U16.pack(count)
        yield tables.optional + _IMAGE_SIZE, U32.pack(top)
    # Linkers differ on whether DWARF counts as initialised data.
    (initialised,) = tables.data.unpack(U32, tables.optional + _INITIALISED_SIZE)
    yield tables.optional + _INITIALISED_SIZE, U32.pack(max(0, min(initialised - freed, stored)))
    yield tables.optional + _CHECKSUM, bytes(4)


def _symbols(tables: PeTables, stripped: Sequence[int]) -> Iterator[tuple[int, Piece]]:
    """Symbols name one another by position, so those of stripped sections keep their rows."""
    if not (stripped and tables.symbols):
        return
    rows, position = bytearray(tables.data.read(tables.symbols, tables.strings - tables.symbols)), 0
    while position < len(rows):
        number, further = _SYMBOL.unpack_from(rows, position)
        if number - 1 in stripped:
            U16.pack_into(rows, position + _SYMBOL_SECTION, _IN_NO_SECTION)
        position += (1 + further) * SYMBOL_ROW
    yield tables.symbols, bytes(rows)
