"""Read the headers and the section table of a 64-bit PE file.

Every address here is an RVA, which counts from the base of the loaded image.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.support.spans import Span

U16 = struct.Struct("<H")
U32 = struct.Struct("<I")
U64 = struct.Struct("<Q")

# Section flags.
EXECUTABLE = 0x20000000
_DISCARDABLE = 0x02000000
_WRITABLE = 0x80000000

# Indices of data directories.
CERTIFICATES = 4
_RELOCATIONS = 5
_DEBUG = 6
_MOST_DIRECTORIES = 16

# Offsets of fields.
_HEADER_POINTER = 0x3C  # in the DOS header
DIRECTORIES = 112  # in the optional header
DEBUG_SIZE = 16  # in a row of the debug directory
DEBUG_OFFSET = 24  # in a row of the debug directory

# Sizes of table rows.
SECTION_ROW = 40
SYMBOL_ROW = 18
_DEBUG_ROW = 28

DIRECTORY = struct.Struct("<II")
_FILE_HEADER = struct.Struct("<4sHHIIIHH")  # with the signature that precedes it
_SECTION = struct.Struct("<8s4I12xI")
_OPTIONAL_HEADER = struct.Struct("<24xQII20xI44xI")
_RELOCATION_BLOCK = struct.Struct("<II")  # the page's address, and the block's size
_PE32_PLUS = b"\x0b\x02"
_PAGE = 4096
_LONGEST_NAME = 256
_DWARF_PREFIXES = (".debug_", ".zdebug_")


class Section(NamedTuple):
    """A row of the section table."""

    name: str
    address: int
    memory_size: int
    offset: int
    size: int  # in the file
    flags: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class Directory(NamedTuple):
    """A data directory, which locates one table such as the imports or the relocations."""

    address: int  # for the certificates, this is a file offset
    size: int


def is_pe64(data: Span) -> bool:
    """Return whether a file that starts with "MZ" is a 64-bit PE file."""
    start = int.from_bytes(data.peek(_HEADER_POINTER, U32.size), "little")
    head = data.peek(start, _FILE_HEADER.size + len(_PE32_PLUS))
    return head.startswith(b"PE\0\0") and head[_FILE_HEADER.size :] == _PE32_PLUS


class PeTables:
    """The parsed headers of a PE file, with the file offsets at which its tables lie."""

    def __init__(self, data: Span) -> None:
        self.data = data
        (self.header_offset,) = data.unpack(U32, _HEADER_POINTER)
        header = data.unpack(_FILE_HEADER, self.header_offset)
        _, self.machine, count, _, self.symbols_offset, symbol_count, optional_size, _ = header
        self.strings_offset = self.symbols_offset + SYMBOL_ROW * symbol_count
        self.optional_offset = self.header_offset + _FILE_HEADER.size
        self.sections_offset = self.optional_offset + optional_size

        rows = _SECTION.iter_unpack(data.read(self.sections_offset, count * SECTION_ROW))
        self.sections = [
            Section(name.rstrip(b"\0").decode("latin-1"), address, in_memory, offset, size, flags)
            for name, in_memory, address, size, offset, flags in rows
        ]

        optional = data.unpack(_OPTIONAL_HEADER, self.optional_offset)
        self.image_base, self.alignment, self.file_alignment, self.headers_size, count = optional
        table_size = min(count, _MOST_DIRECTORIES) * DIRECTORY.size
        table = data.read(self.optional_offset + DIRECTORIES, table_size)
        self.directories = [Directory(*row) for row in DIRECTORY.iter_unpack(table)]
        self._check()

    def _check(self) -> None:
        """Raise MalformedError if the headers are incomplete or the sections are misplaced."""
        if len(self.directories) <= _DEBUG or not self.sections:
            raise MalformedError("its PE headers are incomplete")
        for section in self.sections:
            self.data.part(section.offset, section.size)  # raises if it lies outside the file
        for first, second in pairwise(self.sections):
            if second.address < first.address + first.memory_size:
                raise MalformedError("its sections overlap in memory or are out of order")
        headers = (0, self.sections_offset + len(self.sections) * SECTION_ROW)
        stored = sorted((section.offset, section.end) for section in self.sections if section.size)
        if not self.file_alignment or any(
            start < previous_end or start % self.file_alignment
            for (_, previous_end), (start, _) in pairwise([headers, *stored])
        ):
            raise MalformedError("its sections overlap or are misaligned in the file")

    @property
    def has_fixed_offsets(self) -> bool:
        """Whether every section has to keep its file offset.

        Windows maps a file as one block if its section alignment is smaller than a page.
        """
        return bool(self.alignment < _PAGE)

    def full_name(self, section: Section) -> str:
        """Return a section's name. A name over 8 characters is read from the COFF string table."""
        position = section.name.removeprefix("/")
        is_long = section.name.startswith("/") and position.isdecimal()
        if not is_long or not self.symbols_offset:
            return section.name
        text = self.data.peek(self.strings_offset + int(position), _LONGEST_NAME)
        return text.partition(b"\0")[0].decode("latin-1")

    def debug_rows(self) -> range:
        """Return the file offset of each row of the debug directory."""
        address, size = self.directories[_DEBUG]
        start = self.offset_of(address)
        if start is None:
            return range(0)
        return range(start, start + size, _DEBUG_ROW)

    def offset_of(self, address: int) -> int | None:
        """Return the file offset of an address, or None if no section stores that address."""
        for section in self.sections:
            if 0 <= address - section.address < section.size:
                return address - section.address + section.offset
        return None

    def read_u32(self, offset: int) -> int:
        """Return the 32-bit number at a file offset."""
        value: int = self.data.unpack(U32, offset)[0]
        return value


def dwarf_sections(tables: PeTables) -> list[int]:
    """Return the indices of the DWARF sections, or an empty list if stripping them is unsafe.

    Stripping is unsafe if, for example, one of the file's own tables points into a DWARF section.
    """
    found = {
        index: section
        for index, section in enumerate(tables.sections)
        if _is_dwarf(tables, section)
    }
    if not found or tables.has_fixed_offsets or len(found) == len(tables.sections):
        return []
    used_addresses = list(_used_addresses(tables))
    used_offsets = [tables.read_u32(row + DEBUG_OFFSET) for row in tables.debug_rows()]
    used_offsets.append(tables.symbols_offset)
    for section in found.values():
        if any(0 <= address - section.address < section.memory_size for address in used_addresses):
            return []
        if any(section.offset <= offset < section.end for offset in used_offsets):
            return []
    return list(found) if any(section.size for section in found.values()) else []


def _is_dwarf(tables: PeTables, section: Section) -> bool:
    """Return whether a section has a DWARF name, and is discardable read-only data."""
    has_dwarf_name = tables.full_name(section).startswith(_DWARF_PREFIXES)
    return (
        has_dwarf_name and section.flags & (_DISCARDABLE | _WRITABLE | EXECUTABLE) == _DISCARDABLE
    )


def _used_addresses(tables: PeTables) -> Iterator[int]:
    """Yield the address of each data directory's table, and of each page that has relocations."""
    for index, (address, size) in enumerate(tables.directories):
        if size and index != CERTIFICATES:
            yield address
    address, size = tables.directories[_RELOCATIONS]
    start = tables.offset_of(address)
    if start is None:
        return
    blocks = tables.data.peek(start, size)
    position = 0
    while position + _RELOCATION_BLOCK.size <= len(blocks):
        page, block_size = _RELOCATION_BLOCK.unpack_from(blocks, position)
        yield page
        position += max(block_size, _RELOCATION_BLOCK.size)
