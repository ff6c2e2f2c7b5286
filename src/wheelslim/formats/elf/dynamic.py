"""Read the dynamic section of an ELF file, and the tables that the dynamic linker finds there."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.elf.tables import (
    PT_DYNAMIC,
    SHF_ALLOC,
    SHT_DYNAMIC,
    SHT_DYNSYM,
    SHT_RELA,
    Section,
    Segment,
    Symbol,
    Tables,
    string_at,
)

ORIGIN = b"$ORIGIN"

DT_NULL = 0
DT_NEEDED = 1
DT_PLTRELSZ = 2
DT_PLTGOT = 3
DT_HASH = 4
DT_STRTAB = 5
DT_SYMTAB = 6
DT_RELA = 7
DT_RELASZ = 8
DT_STRSZ = 10
DT_SYMENT = 11
DT_SONAME = 14
DT_RPATH = 15
DT_REL = 17
DT_RELSZ = 18
DT_JMPREL = 23
DT_RUNPATH = 29
DT_RELRSZ = 35
DT_RELR = 36
DT_GNU_HASH = 0x6FFFFEF5
DT_VERSYM = 0x6FFFFFF0
DT_RELACOUNT = 0x6FFFFFF9
DT_FLAGS_1 = 0x6FFFFFFB
DT_VERDEF = 0x6FFFFFFC
DT_VERNEED = 0x6FFFFFFE

# Maps the tag that gives a table's address to the tag that gives its size, if there is one.
_SIZE_TAGS = {
    DT_HASH: None,
    DT_GNU_HASH: None,
    DT_SYMTAB: None,
    DT_VERSYM: None,
    DT_VERDEF: None,
    DT_VERNEED: None,
    DT_STRTAB: DT_STRSZ,
    DT_RELA: DT_RELASZ,
    DT_REL: DT_RELSZ,
    DT_JMPREL: DT_PLTRELSZ,
    DT_RELR: DT_RELRSZ,
}
RELA = struct.Struct("<QQq")  # the slot, the symbol and type, and the addend
RELA_ADDEND_OFFSET = 16


class Entry(NamedTuple):
    """A row of the dynamic section."""

    tag: int
    value: int


class Relocation(NamedTuple):
    """A RELA relocation of a 64-bit little-endian file."""

    offset: int  # the file offset of the relocation's own row
    slot: int  # the address that it writes to
    symbol: int  # an index into the dynamic symbols, or 0 for none
    addend: int


class Dynamic:
    """The dynamic section of an ELF file. For a static program, `entries` is empty."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.entries: list[Entry] = []
        self.index: int | None = None  # the section index of .dynamic
        segment = next((s for s in tables.segments if s.type == PT_DYNAMIC), None)
        if segment:
            self.entries = list(self._read_entries(segment))
            for index, row in enumerate(tables.sections):
                if row.type == SHT_DYNAMIC and row.offset == segment.offset:
                    self.index = index
        self.values = {entry.tag: entry.value for entry in self.entries}

    def _read_entries(self, segment: Segment) -> Iterator[Entry]:
        row = self.tables.dynamic_row
        size = segment.file_size - segment.file_size % row.size
        for tag, value in row.iter_unpack(self.tables.data.read(segment.offset, size)):
            if tag == DT_NULL:
                return
            yield Entry(tag, value)

    @cached_property
    def sections(self) -> dict[int, int]:
        """A map from a tag such as DT_SYMTAB to the index of the section that holds that table.

        A tag is left out unless its table is exactly one section.
        """
        if self.index is None:
            return {}
        found = {}
        for index, row in enumerate(self.tables.sections):
            if not row.flags & SHF_ALLOC or not row.size:
                continue
            for tag, size_tag in _SIZE_TAGS.items():
                has_same_size = size_tag is None or self.values.get(size_tag) == row.size
                if has_same_size and self.values.get(tag) == row.address:
                    found[tag] = index
        has_relocations = DT_RELA in self.values or DT_REL in self.values
        if has_relocations and DT_RELA not in found and DT_REL not in found:
            # Those relocations span several sections, and the PLT's may be one of them.
            found.pop(DT_JMPREL, None)
        return found

    @cached_property
    def _symbols_index(self) -> int | None:
        rows = enumerate(self.tables.sections)
        return next((index for index, row in rows if row.type == SHT_DYNSYM), None)

    def symbols(self) -> list[Symbol]:
        """Return the dynamic symbols, including the null symbol at index 0."""
        return [] if self._symbols_index is None else self.tables.symbols(self._symbols_index)

    def strings(self) -> bytes:
        """Return the dynamic string table, which holds the names of symbols and libraries."""
        index = self._symbols_index if self.index is None else self.index
        if index is None:
            return b""
        return self.tables.content(self.tables.sections[index].link)

    def needed(self) -> list[str]:
        """Return the names of the libraries that the file lists in DT_NEEDED."""
        offsets = [entry.value for entry in self.entries if entry.tag == DT_NEEDED]
        strings = self.strings() if offsets else b""
        if not strings:
            return []
        return [name_at(strings, offset) for offset in offsets]

    @property
    def search_path_tag(self) -> int:
        """The tag of the library search path: DT_RUNPATH if the file has one, or else DT_RPATH."""
        return DT_RUNPATH if DT_RUNPATH in self.values else DT_RPATH

    def search_path(self) -> list[bytes]:
        """Return the folders in the file's DT_RUNPATH, or else those in its DT_RPATH."""
        if self.search_path_tag not in self.values:
            return []
        path = string_at(self.strings(), self.values[self.search_path_tag])
        return path.split(b":") if path else []

    def searches(self, folder: bytes) -> bool:
        """Return whether the library search path includes `folder`, such as b"$ORIGIN/lib"."""
        entries = (entry.replace(b"${ORIGIN}", ORIGIN) for entry in self.search_path())
        return folder in {entry.removesuffix(b"/.").rstrip(b"/") for entry in entries}

    def relocations(self) -> Iterator[Relocation]:
        """Yield the relocations of every loaded RELA section."""
        for index, row in enumerate(self.tables.sections):
            if row.type != SHT_RELA or not row.flags & SHF_ALLOC:
                continue
            if row.size % RELA.size:
                raise MalformedError("a relocation table ends in the middle of a relocation")
            rows = RELA.iter_unpack(self.tables.content(index))
            for number, (slot, info, addend) in enumerate(rows):
                yield Relocation(row.offset + number * RELA.size, slot, info >> 32, addend)

    def pack(self, entries: Sequence[Entry], changed: Mapping[int, Section]) -> bytes:
        """Encode `entries` as a dynamic section, with the new addresses and sizes of tables.

        `changed` maps the index of each moved or resized section to that section's new header.
        """
        new_values = {}
        for tag, index in self.sections.items():
            if index not in changed:
                continue
            new_values[tag] = changed[index].address
            if size_tag := _SIZE_TAGS[tag]:
                new_values[size_tag] = changed[index].size
        row = self.tables.dynamic_row
        packed = [row.pack(tag, new_values.get(tag, value)) for tag, value in entries]
        return b"".join(packed) + row.pack(DT_NULL, 0)


def name_at(strings: bytes, offset: int) -> str:
    """Return the name that starts at `offset` in a string table, decoded as text."""
    return string_at(strings, offset).decode("utf-8", "replace")
