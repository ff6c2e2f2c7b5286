"""Read and write an ELF file's header, section headers, program headers and symbols.

Every field is kept, so a row can be written back unchanged. This serves both host libraries and
cubins, which are ELF files too.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.support.spans import Span

MAGIC = b"\x7fELF"

# The names below are those of <elf.h>.
EI_CLASS = 4
EI_DATA = 5
EI_NIDENT = 16
ELFCLASS32 = 1
ELFCLASS64 = 2
ELFDATA2LSB = 1
ELFDATA2MSB = 2

ET_REL = 1
ET_EXEC = 2
ET_DYN = 3

EM_PPC64 = 21
EM_ARM = 40
EM_X86_64 = 62
EM_AARCH64 = 183
EM_CUDA = 190
EM_AMDGPU = 224

PT_NULL = 0
PT_LOAD = 1
PT_DYNAMIC = 2
PT_INTERP = 3
PT_NOTE = 4
PT_PHDR = 6
PT_GNU_STACK = 0x6474E551
PT_GNU_PROPERTY = 0x6474E553

PF_X = 1
PF_W = 2
PF_R = 4

SHT_NULL = 0
SHT_PROGBITS = 1
SHT_SYMTAB = 2
SHT_STRTAB = 3
SHT_RELA = 4
SHT_DYNAMIC = 6
SHT_NOTE = 7
SHT_NOBITS = 8
SHT_REL = 9
SHT_DYNSYM = 11
SHT_GROUP = 17
SHT_SYMTAB_SHNDX = 18

SHF_WRITE = 1
SHF_ALLOC = 2
SHF_EXECINSTR = 4

SHN_UNDEF = 0
SHN_LORESERVE = 0xFF00
SHN_ABS = 0xFFF1
SHN_XINDEX = 0xFFFF

STB_LOCAL = 0
STT_TLS = 6
GLOBAL_OBJECT = 0x11  # the `info` of a symbol with STB_GLOBAL and STT_OBJECT


class Header(NamedTuple):
    """The ELF header. The fields have their standard names, without the prefix `e_`."""

    ident: bytes
    type: int
    machine: int
    version: int
    entry: int
    phoff: int
    shoff: int
    flags: int
    ehsize: int
    phentsize: int
    phnum: int
    shentsize: int
    shnum: int
    shstrndx: int


class Section(NamedTuple):
    """A section header, which is one row of the section table."""

    name: int  # an offset into the table of section names
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class Segment(NamedTuple):
    """A program header, which is one row of the segment table."""

    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int

    @property
    def end(self) -> int:
        return self.offset + self.file_size


class Symbol(NamedTuple):
    """One row of a symbol table."""

    name: int  # an offset into the string table
    info: int
    other: int
    section: int
    value: int
    size: int

    @property
    def binding(self) -> int:
        return self.info >> 4

    @property
    def type(self) -> int:
        return self.info & 0xF


NULL_SECTION = Section(0, SHT_NULL, 0, 0, 0, 0, 0, 0, 0, 0)

# The order of the fields in 32-bit files. The classes above have the order of 64-bit files.
_SEGMENT_32 = (
    "type",
    "offset",
    "address",
    "physical_address",
    "file_size",
    "memory_size",
    "flags",
    "alignment",
)
_SYMBOL_32 = ("name", "value", "size", "info", "other", "section")


class Tables:
    """The header, sections and segments of a 32-bit or 64-bit ELF file of either byte order."""

    def __init__(self, data: Span) -> None:
        ident = data.peek(0, EI_NIDENT)
        if not _is_valid_ident(ident):
            raise MalformedError("the ELF header is not valid")
        self.data = data
        self.is_64_bit = ident[EI_CLASS] == ELFCLASS64
        self.is_64_bit_little_endian = self.is_64_bit and ident[EI_DATA] == ELFDATA2LSB
        order = "<" if ident[EI_DATA] == ELFDATA2LSB else ">"
        word = "Q" if self.is_64_bit else "I"
        self.word = struct.Struct(order + word)
        self.header_row = struct.Struct(f"{order}16sHHI3{word}I6H")
        self.section_row = struct.Struct(f"{order}II4{word}II2{word}")
        self.segment_row = struct.Struct(f"{order}II6{word}")
        self.dynamic_row = struct.Struct(f"{order}2{word}")
        self.symbol_row = struct.Struct(order + ("IBBHQQ" if self.is_64_bit else "IIIBBH"))
        self.header = header = Header(*data.unpack(self.header_row))
        if header.shoff and header.shentsize != self.section_row.size:
            raise MalformedError("the ELF header gives the wrong size for a section header")
        if header.phnum and header.phentsize != self.segment_row.size:
            raise MalformedError("the ELF header gives the wrong size for a program header")
        self.sections = self._read_sections()
        self.segments = self._read_segments()

    def _read_sections(self) -> list[Section]:
        if not self.header.shoff:
            return []
        # If the count is too large for the ELF header, the first section header holds it.
        first = Section(*self.data.unpack(self.section_row, self.header.shoff))
        count = self.header.shnum or first.size
        table = self.data.read(self.header.shoff, count * self.section_row.size)
        return [Section._make(row) for row in self.section_row.iter_unpack(table)]

    def _read_segments(self) -> list[Segment]:
        if not self.header.phnum:
            return []
        size = self.segment_row.size
        table = self.data.read(self.header.phoff, self.header.phnum * size)
        return [self.unpack_segment(table[at : at + size]) for at in range(0, len(table), size)]

    def unpack_segment(self, data: bytes) -> Segment:
        """Parse the bytes of one program header."""
        row = self.segment_row.unpack(data)
        if self.is_64_bit:
            return Segment._make(row)
        return Segment(**dict(zip(_SEGMENT_32, row, strict=True)))

    def offset_of(self, address: int) -> int | None:
        """Return the file offset of an address, or None if no byte of the file is loaded there."""
        for segment in self.segments:
            if segment.type == PT_LOAD and 0 <= address - segment.address < segment.file_size:
                return address - segment.address + segment.offset
        return None

    @property
    def loads(self) -> list[Segment]:
        """The PT_LOAD segments."""
        return [segment for segment in self.segments if segment.type == PT_LOAD]

    @property
    def names_index(self) -> int:
        """The index of the section that holds the section names."""
        index = self.header.shstrndx
        return self.sections[0].link if index == SHN_XINDEX and self.sections else index

    @cached_property
    def names(self) -> list[bytes]:
        """The name of each section, in the order of `sections`."""
        strings = self.content(self.names_index) if self.sections else b""
        return [string_at(strings, section.name) for section in self.sections]

    @property
    def segment_table_end(self) -> int:
        """The file offset at which the program headers end."""
        return self.header.phoff + len(self.segments) * self.segment_row.size

    @property
    def section_table_end(self) -> int:
        """The file offset at which the section headers end."""
        return self.header.shoff + len(self.sections) * self.section_row.size

    @property
    def header_ranges(self) -> list[tuple[int, int]]:
        """The (start, end) file ranges of the ELF header, program headers and section headers."""
        return [
            (0, self.header_row.size),
            (self.header.phoff, self.segment_table_end),
            (self.header.shoff, self.section_table_end),
        ]

    def content(self, index: int) -> bytes:
        """Return the bytes of the section with this index."""
        if index >= len(self.sections):
            raise MalformedError(f"a header refers to section {index}, which does not exist")
        section = self.sections[index]
        return self.data.read(section.offset, section.size)

    def symbols(self, index: int) -> list[Symbol]:
        """Return the symbols of the symbol table with this section index."""
        table = self.content(index)
        if len(table) % self.symbol_row.size:
            raise MalformedError("a symbol table ends in the middle of a symbol")
        rows = self.symbol_row.iter_unpack(table)
        if self.is_64_bit:
            return list(map(Symbol._make, rows))
        return [Symbol(**dict(zip(_SYMBOL_32, row, strict=True))) for row in rows]

    def pack_sections(self, sections: Iterable[Section]) -> bytes:
        """Encode section headers in this file's word size and byte order."""
        return b"".join(self.section_row.pack(*section) for section in sections)

    def pack_segments(self, segments: Iterable[Segment]) -> bytes:
        """Encode program headers in this file's word size and byte order."""
        rows = segments if self.is_64_bit else map(attrgetter(*_SEGMENT_32), segments)
        return b"".join(self.segment_row.pack(*row) for row in rows)

    def pack_symbols(self, symbols: Sequence[Symbol]) -> bytes:
        """Encode symbols in this file's word size and byte order."""
        rows = symbols if self.is_64_bit else map(attrgetter(*_SYMBOL_32), symbols)
        return b"".join(self.symbol_row.pack(*row) for row in rows)


def _is_valid_ident(ident: bytes) -> bool:
    return (
        len(ident) == EI_NIDENT
        and ident.startswith(MAGIC)
        and ident[EI_CLASS] in (ELFCLASS32, ELFCLASS64)
        and ident[EI_DATA] in (ELFDATA2LSB, ELFDATA2MSB)
    )


def string_at(strings: bytes, offset: int) -> bytes:
    """Return the NUL-terminated string that starts at `offset` in a string table."""
    end = strings.find(b"\0", offset)
    if end < 0:
        raise MalformedError(
            "the name of a section, symbol or library lies outside its string table"
        )
    return strings[offset:end]
