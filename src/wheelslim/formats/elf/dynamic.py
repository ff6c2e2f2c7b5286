"""The dynamic section of an ELF file, and the tables that the loader finds through it."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.elf.tables import (
    PT_DYNAMIC,
    SHF_ALLOC,
    SHT_DYNAMIC,
    SHT_DYNSYM,
    SHT_RELA,
    Section,
    Symbol,
    Tables,
    string_at,
)

DT_NEEDED, DT_PLTGOT, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_RELA = 1, 3, 4, 5, 6, 7
ORIGIN = b"$ORIGIN"
DT_STRSZ, DT_SYMENT, DT_SONAME, DT_RPATH, DT_RUNPATH, DT_RELR = 10, 11, 14, 15, 29, 36
DT_GNU_HASH, DT_VERSYM, DT_RELACOUNT, DT_FLAGS_1 = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFF9, 0x6FFFFFFB
_DT_PLTRELSZ, _DT_RELASZ, _DT_REL, _DT_RELSZ, _DT_JMPREL, _DT_RELRSZ = 2, 8, 17, 18, 23, 35
_DT_VERDEF, _DT_VERNEED = 0x6FFFFFFC, 0x6FFFFFFE
# The tag that gives each table's address, with the tag that gives its size.
_SIZE_TAGS = {
    **dict.fromkeys((DT_HASH, DT_GNU_HASH, DT_SYMTAB, DT_VERSYM, _DT_VERDEF, _DT_VERNEED)),
    DT_STRTAB: DT_STRSZ,
    DT_RELA: _DT_RELASZ,
    _DT_REL: _DT_RELSZ,
    _DT_JMPREL: _DT_PLTRELSZ,
    DT_RELR: _DT_RELRSZ,
}
RELA = struct.Struct("<QQq")


class Entry(NamedTuple):
    """A row of the dynamic section."""

    tag: int
    value: int


class Relocation(NamedTuple):
    """A RELA relocation of a 64-bit little-endian file."""

    offset: int  # of its row, in the file
    slot: int
    symbol: int
    addend: int


class Dynamic:
    """What the dynamic linker reads of a file. A static program has no entries."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.row = struct.Struct(tables.word.format + tables.word.format[1])
        segment = next((s for s in tables.segments if s.type == PT_DYNAMIC), None)
        size = segment.file_size - segment.file_size % self.row.size if segment else 0
        rows = self.row.iter_unpack(tables.data.read(segment.offset, size) if segment else b"")
        self.entries = list(takewhile(lambda entry: entry.tag, map(Entry._make, rows)))
        self.values = {entry.tag: entry.value for entry in self.entries}
        self.index: int | None = None  # of its section
        for index, row in enumerate(tables.sections):
            if segment and (row.type, row.offset) == (SHT_DYNAMIC, segment.offset):
                self.index = index

    @cached_property
    def sections(self) -> dict[int, int]:
        """By the tag of its address, the index of each table that is exactly one section."""
        found = {}
        for index, row in enumerate(self.tables.sections if self.index is not None else ()):
            for tag, size_tag in _SIZE_TAGS.items():
                whole = size_tag is None or self.values.get(size_tag) == row.size
                loaded = row.flags & SHF_ALLOC and row.size
                if loaded and whole and self.values.get(tag) == row.address:
                    found[tag] = index
        if (DT_RELA in self.values or _DT_REL in self.values) and not {DT_RELA, _DT_REL} & {*found}:
            found.pop(_DT_JMPREL, None)  # the range of the other relocations may include it
        return found

    @cached_property
    def _symbols_index(self) -> int | None:
        rows = enumerate(self.tables.sections)
        return next((index for index, row in rows if row.type == SHT_DYNSYM), None)

    def symbols(self) -> list[Symbol]:
        """The dynamic symbols, with the null one first."""
        return [] if self._symbols_index is None else self.tables.symbols(self._symbols_index)

    def strings(self) -> bytes:
        """The table that holds the names of symbols and libraries."""
        index = self._symbols_index if self.index is None else self.index
        return b"" if index is None else self.tables.content(self.tables.sections[index].link)

    def needed(self) -> list[str]:
        """The names of the libraries that it needs."""
        offsets = [entry.value for entry in self.entries if entry.tag == DT_NEEDED]
        strings = self.strings() if offsets else b""
        return [name_at(strings, offset) for offset in offsets] if strings else []

    def search_path(self) -> tuple[int, list[bytes]]:
        """The tag that names folders to look for libraries in, and those folders."""
        tag = DT_RUNPATH if DT_RUNPATH in self.values else DT_RPATH
        path = string_at(self.strings(), self.values[tag]) if tag in self.values else b""
        return tag, path.split(b":") if path else []

    def searches(self, entry: bytes) -> bool:
        """Whether its search path has this entry, which starts with $ORIGIN."""
        folders = (folder.replace(b"${ORIGIN}", ORIGIN) for folder in self.search_path()[1])
        return entry in {folder.removesuffix(b"/.").rstrip(b"/") for folder in folders}

    def relocations(self) -> Iterator[Relocation]:
        """The loaded relocations that carry their addends."""
        for index, row in enumerate(self.tables.sections):
            if row.type == SHT_RELA and row.flags & SHF_ALLOC:
                if row.size % RELA.size:
                    raise MalformedError("a relocation table ends in the middle of a relocation")
                rows = RELA.iter_unpack(self.tables.content(index))
                for number, (slot, info, addend) in enumerate(rows):
                    yield Relocation(row.offset + number * RELA.size, slot, info >> 32, addend)

    def pack(self, entries: Sequence[Entry], rows: Mapping[int, Section]) -> bytes:
        """A dynamic section whose tags follow the tables that have new rows, by section index."""
        values: dict[int | None, int] = {}
        for tag, index in self.sections.items():
            if index in rows:
                values |= {tag: rows[index].address, _SIZE_TAGS[tag]: rows[index].size}
        packed = (self.row.pack(tag, values.get(tag, value)) for tag, value in entries)
        return b"".join(packed) + bytes(self.row.size)


def name_at(strings: bytes, offset: int) -> str:
    """A name from a string table, as text."""
    return string_at(strings, offset).decode("utf-8", "replace")
