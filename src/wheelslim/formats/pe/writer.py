"""Write a PE file with byte ranges cut out, and correct its headers to match."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from wheelslim.formats.binary import Patched
from wheelslim.formats.cuts import Cuts
from wheelslim.formats.pe.tables import (
    CERTIFICATES,
    DEBUG_OFFSET,
    DIRECTORIES,
    DIRECTORY,
    SECTION_ROW,
    SYMBOL_ROW,
    U16,
    U32,
    PeTables,
)
from wheelslim.support.spans import Piece, Span, align_up, stream, write_file

# Offsets of fields in the file header.
_SECTION_COUNT = 6
_SYMBOLS_OFFSET = 12
# Offsets of fields in the optional header.
_INITIALISED_SIZE = 8
_IMAGE_SIZE = 56
_CHECKSUM = 64

_RAW_SIZE = 16  # in a section's row, where the section's file offset follows it
_BLANK_ROW = struct.Struct("<8sII20xI")  # a section without bytes: name, size, address, flags
_BLANK_FLAGS = 0x42000080  # readable, discardable, uninitialised

_SYMBOL = struct.Struct("<12xH3xB")  # the section number, and the count of auxiliary rows
_SYMBOL_SECTION = 12  # the offset of that section number
_IN_NO_SECTION = 0xFFFE


def checksum(data: Span) -> int:
    """Return the PE checksum of a file. Its checksum field must be zero."""
    # Adding 16-bit words with carries equals reducing the whole number modulo 0xFFFF.
    total = sum(int.from_bytes(chunk, "little") % 0xFFFF for chunk in data.chunks())
    folded = total % 0xFFFF or 0xFFFF
    return (folded + len(data)) & 0xFFFFFFFF


def write_pe(
    tables: PeTables, source: Patched, size: int, cuts: Cuts, stripped: Sequence[int], path: Path
) -> None:
    """Write the first `size` bytes of `source` to `path`, without `cuts` and with new headers.

    `stripped` are the indices of the sections to remove. `cuts` must include their bytes.
    """
    patches = [*_header_patches(tables, cuts, stripped), *_symbol_patches(tables, stripped)]
    if tables.directories[CERTIFICATES].size:
        row = tables.optional_offset + DIRECTORIES + CERTIFICATES * DIRECTORY.size
        patches.append((row, bytes(DIRECTORY.size)))
    pieces = cuts.apply(Patched(source, patches), size)
    new_checksum = checksum(write_file(path, stream(pieces)))
    with path.open("r+b") as file:
        file.seek(tables.optional_offset + _CHECKSUM)
        file.write(U32.pack(new_checksum))


def _header_patches(
    tables: PeTables, cuts: Cuts, stripped: Sequence[int]
) -> Iterator[tuple[int, Piece]]:
    """Yield the patches that correct the section table and the headers' sizes and offsets.

    Windows allows no gap between the sections' addresses. So stripped sections lose their rows only
    if they are last in the table. Any other stripped section stays, empty and renamed `.blank`.
    """
    new_count = max(index for index in range(len(tables.sections)) if index not in stripped) + 1
    freed = 0
    stored = 0
    for index, section in enumerate(tables.sections):
        row = tables.sections_offset + index * SECTION_ROW
        if index >= new_count:
            yield row, bytes(SECTION_ROW)
        elif index in stripped:
            blank = _BLANK_ROW.pack(b".blank", section.memory_size, section.address, _BLANK_FLAGS)
            yield row, blank
        else:
            new_offset = cuts.moved(section.offset)
            new_size = cuts.moved(section.end) - new_offset
            yield row + _RAW_SIZE, U32.pack(new_size) + U32.pack(new_offset)
            freed += section.size - new_size
            stored += new_size

    offset_fields = [tables.header_offset + _SYMBOLS_OFFSET]
    offset_fields += [row + DEBUG_OFFSET for row in tables.debug_rows()]
    for field in offset_fields:
        yield field, U32.pack(cuts.moved(tables.read_u32(field)))

    if new_count < len(tables.sections):
        last = tables.sections[new_count - 1]
        image_size = align_up(last.address + last.memory_size, tables.alignment)
        yield tables.header_offset + _SECTION_COUNT, U16.pack(new_count)
        yield tables.optional_offset + _IMAGE_SIZE, U32.pack(image_size)

    # Only some linkers count DWARF as initialised data, so it is not subtracted. Instead, the
    # total is capped at what the sections still store.
    field = tables.optional_offset + _INITIALISED_SIZE
    initialised = min(tables.read_u32(field) - freed, stored)
    yield field, U32.pack(max(0, initialised))
    yield tables.optional_offset + _CHECKSUM, bytes(U32.size)


def _symbol_patches(tables: PeTables, stripped: Sequence[int]) -> Iterator[tuple[int, Piece]]:
    """Yield a patch that marks the COFF symbols of stripped sections as being in no section.

    The symbols cannot be removed, because symbols refer to one another by position.
    """
    if not stripped or not tables.symbols_offset:
        return
    size = tables.strings_offset - tables.symbols_offset
    rows = bytearray(tables.data.read(tables.symbols_offset, size))
    position = 0
    while position < len(rows):
        section_number, auxiliary_rows = _SYMBOL.unpack_from(rows, position)
        if section_number - 1 in stripped:
            U16.pack_into(rows, position + _SYMBOL_SECTION, _IN_NO_SECTION)
        position += (1 + auxiliary_rows) * SYMBOL_ROW
    yield tables.symbols_offset, bytes(rows)
