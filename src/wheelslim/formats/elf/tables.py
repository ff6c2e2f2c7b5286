"""ELF's header tables as rows that can be written back without loss.

Host libraries and cubins are both ELF files, so both editors share this.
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
ET_EXEC, ET_DYN = 2, 3
EM_ARM, EM_X86_64, EM_AARCH64, EM_CUDA, EM_AMDGPU = 40, 62, 183, 190, 224
PT_NULL, PT_LOAD, PT_DYNAMIC, PT_INTERP, PT_NOTE, PT_PHDR = 0, 1, 2, 3, 4, 6
PT_GNU_STACK, PT_GNU_PROPERTY = 0x6474E551, 0x6474E553
PF_X, PF_W, PF_R = 1, 2, 4
SHT_NULL, SHT_PROGBITS, SHT_SYMTAB, SHT_STRTAB, SHT_RELA = 0, 1, 2, 3, 4
SHT_DYNAMIC, SHT_NOTE, SHT_NOBITS, SHT_REL, SHT_DYNSYM = 6, 7, 8, 9, 11
SHT_GROUP, SHT_SYMTAB_SHNDX = 17, 18
SHF_WRITE, SHF_ALLOC, SHF_EXECINSTR = 1, 2, 4
GLOBAL_OBJECT = 0x11  # a symbol's binding and type
SHN_LORESERVE, SHN_ABS, SHN_XINDEX = 0xFF00, 0xFFF1, 0xFFFF


class Header(NamedTuple):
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
    name: int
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
    name: int
    info: int
    other: int
    section: int
    value: int
    size: int


# 32-bit files store these fields in another order.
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
    """The header, sections and segments of an ELF file of either class and byte order."""

    def __init__(self, data: Span) -> None:
        ident = data.peek(0, 16)
        if len(ident) < 16 or ident[:4] != MAGIC or not {ident[4], ident[5]} <= {1, 2}:
            raise MalformedError("the ELF header is not valid")
        self.data = data
        self.wide = ident[4] == 2
        order, word = "<" if ident[5] == 1 else ">", "Q" if self.wide else "I"
        self.word = struct.Struct(order + word)
        self.header_row = struct.Struct(f"{order}16sHHI3{word}I6H")
        self.section_row = struct.Struct(f"{order}II4{word}II2{word}")
        self.segment_row = struct.Struct(f"{order}II6{word}")
        self.symbol_row = struct.Struct(order + ("IBBHQQ" if self.wide else "IIIBBH"))
        self.header = header = Header(*data.unpack(self.header_row))
        if (header.shoff and header.shentsize != self.section_row.size) or (
            header.phnum and header.phentsize != self.segment_row.size
        ):
            raise MalformedError("the ELF header gives a wrong size for its tables' rows")
        self.sections = self._read_sections()
        size = self.segment_row.size
        table = data.read(header.phoff, header.phnum * size) if header.phnum else b""
        self.segments = [
            self.unpack_segment(table[n : n + size]) for n in range(0, len(table), size)
        ]

    def unpack_segment(self, data: bytes) -> Segment:
        """Read one program header."""
        row = self.segment_row.unpack(data)
        return (
            Segment._make(row) if self.wide else Segment(**dict(zip(_SEGMENT_32, row, strict=True)))
        )

    def offset_of(self, address: int) -> int | None:
        """The file offset of the byte that is loaded at an address."""
        for segment in self.segments:
            if segment.type == PT_LOAD and 0 <= address - segment.address < segment.file_size:
                return address - segment.address + segment.offset
        return None

    def _read_sections(self) -> list[Section]:
        if not self.header.shoff:
            return []
        # A count too large for the header lies in the first row.
        first = Section(*self.data.unpack(self.section_row, self.header.shoff))
        count = self.header.shnum or first.size
        table = self.data.read(self.header.shoff, count * self.section_row.size)
        return list(map(Section._make, self.section_row.iter_unpack(table)))

    @property
    def names_index(self) -> int:
        index = self.header.shstrndx
        return self.sections[0].link if index == SHN_XINDEX and self.sections else index

    @cached_property
    def names(self) -> list[bytes]:
        strings = self.content(self.names_index) if self.sections else b""
        return [string_at(strings, section.name) for section in self.sections]

    @property
    def header_ranges(self) -> list[tuple[int, int]]:
        """Where the ELF header, the program headers and the section headers lie."""
        header = self.header
        return [
            (0, self.header_row.size),
            (header.phoff, header.phoff + len(self.segments) * self.segment_row.size),
            (header.shoff, header.shoff + len(self.sections) * self.section_row.size),
        ]

    def content(self, index: int) -> bytes:
        if index >= len(self.sections):
            raise MalformedError(f"section {index} is referred to but does not exist")
        return self.data.read(self.sections[index].offset, self.sections[index].size)

    def symbols(self, index: int) -> list[Symbol]:
        table = self.content(index)
        if len(table) % self.symbol_row.size:
            raise MalformedError("a symbol table ends in the middle of a symbol")
        rows = self.symbol_row.iter_unpack(table)
        if self.wide:
            return list(map(Symbol._make, rows))
        return [Symbol(**dict(zip(_SYMBOL_32, row, strict=True))) for row in rows]

    def pack_sections(self, sections: Iterable[Section]) -> bytes:
        return b"".join(self.section_row.pack(*section) for section in sections)

    def pack_segments(self, segments: Iterable[Segment]) -> bytes:
        rows = segments if self.wide else map(attrgetter(*_SEGMENT_32), segments)
        return b"".join(self.segment_row.pack(*row) for row in rows)

    def pack_symbols(self, symbols: Sequence[Symbol]) -> bytes:
        rows = symbols if self.wide else map(attrgetter(*_SYMBOL_32), symbols)
        return b"".join(self.symbol_row.pack(*row) for row in rows)


def string_at(strings: bytes, offset: int) -> bytes:
    end = strings.find(b"\0", offset)
    if end < 0:
        raise MalformedError("a name lies outside its string table")
    return strings[offset:end]
