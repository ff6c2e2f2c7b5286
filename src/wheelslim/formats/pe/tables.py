"""Read the headers of a 64-bit PE file, and rewrite them for a file with ranges cut out."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.binary import Patched
from wheelslim.formats.cuts import Cuts
from wheelslim.support.spans import Piece, Span, align_up, stream, write_file

U16, U32, U64 = struct.Struct("<H"), struct.Struct("<I"), struct.Struct("<Q")
EXECUTABLE = 0x20000000
CERTIFICATES, RELOCATIONS, _DEBUG = 4, 5, 6  # data directories
DIRECTORIES = 112  # their offset in the optional header
SECTION_ROW, SYMBOL_ROW = 40, 18
DEBUG_SIZE, DEBUG_OFFSET = 16, 24  # in a row of the debug directory

_FILE_HEADER = struct.Struct("<4sHHIIIHH")
_SECTION = struct.Struct("<8s4I12xI")
_OPTIONAL_HEADER = struct.Struct("<24xQII20xI44xI")
_DIRECTORY = struct.Struct("<II")
_PAGE, _DEBUG_ROW, _LONGEST_NAME = 4096, 28, 256
_PREFIXES = (".debug_", ".zdebug_")
_DISCARDABLE, _WRITABLE = 0x02000000, 0x80000000
_BLOCK = struct.Struct("<II")
# Offsets in the file header, in the optional header, and in a section's row.
_SECTION_COUNT, _SYMBOLS = 6, 12
_INITIALISED_SIZE, _IMAGE_SIZE, _CHECKSUM = 8, 56, 64
_RAW_SIZE = 16
_SYMBOL = struct.Struct("<12xH3xB")  # its section's number, and how many rows continue it
_SYMBOL_SECTION, _IN_NO_SECTION = 12, 0xFFFE
_BLANK_ROW = struct.Struct("<8sII20xI")
_BLANK_FLAGS = 0x42000080  # readable, discardable, uninitialised


class Section(NamedTuple):
    """A row of the section table."""

    name: str
    address: int
    memory_size: int
    offset: int
    size: int
    flags: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class PeTables:
    """The headers' values, and the offsets at which the headers lie."""

    def __init__(self, data: Span) -> None:
        self.data = data
        (self.start,) = data.unpack(U32, 0x3C)
        _, self.machine, count, _, self.symbols, self.symbol_count, optional_size, _ = data.unpack(
            _FILE_HEADER, self.start
        )
        self.strings = self.symbols + SYMBOL_ROW * self.symbol_count
        self.optional = self.start + _FILE_HEADER.size
        self.table = self.optional + optional_size
        rows = _SECTION.iter_unpack(data.read(self.table, count * SECTION_ROW))
        self.sections = [
            Section(name.rstrip(b"\0").decode("latin-1"), address, in_memory, offset, size, flags)
            for name, in_memory, address, size, offset, flags in rows
        ]
        self.image_base, self.alignment, self.file_alignment, self.headers_size, directories = (
            data.unpack(_OPTIONAL_HEADER, self.optional)
        )
        table = data.read(self.optional + DIRECTORIES, min(directories, 16) * _DIRECTORY.size)
        self.directories: list[tuple[int, int]] = list(_DIRECTORY.iter_unpack(table))
        self._check()

    def _check(self) -> None:
        if len(self.directories) <= _DEBUG or not self.sections:
            raise MalformedError("its PE headers are incomplete")
        for section in self.sections:
            self.data.part(section.offset, section.size)
        if any(b.address < a.address + a.memory_size for a, b in pairwise(self.sections)):
            raise MalformedError("its sections overlap or are out of order")
        stored = sorted((s.offset, s.end) for s in self.sections if s.size)
        places = [(0, self.table + len(self.sections) * SECTION_ROW), *stored]
        if not self.file_alignment or any(
            start < end or start % self.file_alignment for (_, end), (start, _) in pairwise(places)
        ):
            raise MalformedError("its sections overlap or are misaligned in the file")

    @property
    def is_mapped_as_it_lies(self) -> bool:
        """So it is below page alignment, and then nothing in it may move."""
        return bool(self.alignment < _PAGE)

    def full_name(self, section: Section) -> str:
        """A name of over eight characters lies in the COFF string table."""
        position = section.name[1:]
        if not (self.symbols and section.name[:1] == "/" and position.isdecimal()):
            return section.name
        text = self.data.peek(self.strings + int(position), _LONGEST_NAME)
        return text.partition(b"\0")[0].decode("latin-1")

    def debug_rows(self) -> range:
        """The offsets of the debug directory's rows."""
        address, size = self.directories[_DEBUG]
        start = self.offset_of(address) if size else None
        return range(0) if start is None else range(start, start + size, _DEBUG_ROW)

    def offset_of(self, address: int) -> int | None:
        """The file offset of the byte at an address, which counts from the image's base."""
        for section in self.sections:
            if 0 <= address - section.address < section.size:
                return address - section.address + section.offset
        return None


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
