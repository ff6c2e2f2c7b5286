"""The tables of a 64-bit little-endian ELF file, found as the dynamic linker finds them."""

from __future__ import annotations

import posixpath
import struct
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.verify.read.image import Image

_SYMBOL = struct.Struct("<IBBHQQ")
_U32 = struct.Struct("<I")


class Tag(IntEnum):
    """The kinds of dynamic entry that the verifier reads."""

    NEEDED, PLTRELSZ, PLTGOT, HASH, STRTAB, SYMTAB, RELA, RELASZ = 1, 2, 3, 4, 5, 6, 7, 8
    STRSZ, RPATH, REL, RELSZ, JMPREL, RUNPATH, RELRSZ, RELR = 10, 15, 17, 18, 23, 29, 35, 36
    SYMENT, RELAENT, SONAME, INIT_ARRAY, INIT_ARRAYSZ = 11, 9, 14, 25, 27
    GNU_HASH, VERSYM, RELACOUNT = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFF9
    VERDEF, VERNEED = 0x6FFFFFFC, 0x6FFFFFFE


class Symbol(NamedTuple):
    """A dynamic symbol."""

    name_offset: int
    info: int
    other: int
    section: int
    value: int
    size: int


class Relocation(NamedTuple):
    """A relocation with its addend."""

    slot: int
    kind: int
    symbol: int
    addend: int


class DynamicTables:
    """Reads by the addresses in the dynamic section, and never by section headers."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self.values = dict(image.dynamic)
        self.absolute_kind, self.relative_kind = (
            (1, 8) if image.machine == "x86-64" else (257, 1027)
        )

    def _table(self, address: Tag, size: Tag, row_size: int = 1) -> bytes:
        length = self.values.get(size, 0) // row_size * row_size
        return self.image.bytes_from(self.values.get(address, 0)).read(0, length)

    @cached_property
    def _strings(self) -> bytes:
        return self._table(Tag.STRTAB, Tag.STRSZ)

    def text(self, offset: int) -> str:
        """A name from the string table."""
        end = self._strings.find(b"\0", offset)
        if end < 0:
            raise VerificationError("a name lies outside its string table")
        return self._strings[offset:end].decode("utf-8", "surrogateescape")

    def texts(self, tag: Tag) -> list[str]:
        """The names that the entries of one kind give."""
        return [self.text(value) for kind, value in self.image.dynamic if kind == tag]

    def search_path(self) -> list[str]:
        """The entries of DT_RUNPATH, or without one, of DT_RPATH."""
        path = "".join((self.texts(Tag.RUNPATH) or self.texts(Tag.RPATH))[-1:])
        return path.split(":") if path else []

    def folders(self, path: str) -> list[str]:
        """The installed folders that its search path names, if the file lies at `path`."""
        entries = (entry.partition("/") for entry in self.search_path())
        found = (
            posixpath.normpath(posixpath.join(posixpath.dirname(path), rest.lstrip("/")))
            for first, _, rest in entries
            if first in ("$ORIGIN", "${ORIGIN}")
        )
        return ["" if folder == "." else folder for folder in found]

    def symbol(self, number: int) -> Symbol:
        """A symbol by its position."""
        table = self.image.bytes_from(self.values.get(Tag.SYMTAB, 0))
        return Symbol(*table.unpack(_SYMBOL, number * _SYMBOL.size))

    def all_symbols(self) -> Iterator[Symbol]:
        """Only a section header says how many symbols there are."""
        for section in self.image.sections:
            if section.kind == "SHT_DYNSYM":
                table = section.data.read(0, len(section.data) // _SYMBOL.size * _SYMBOL.size)
                yield from map(Symbol._make, _SYMBOL.iter_unpack(table))

    def relocations(self) -> Iterator[Relocation]:
        """The RELA relocations that are applied at load time, in their order."""
        rows = struct.iter_unpack("<QIIq", self._table(Tag.RELA, Tag.RELASZ, 24))
        return map(Relocation._make, rows)

    def slots_without_addends(self) -> Iterator[int]:
        """The slots of relative relocations in REL and RELR form, which hold their own addends."""
        for slot, kind, _ in struct.iter_unpack("<QII", self._table(Tag.REL, Tag.RELSZ, 16)):
            if kind == self.relative_kind:
                yield slot
        last = 0
        for (word,) in struct.iter_unpack("<Q", self._table(Tag.RELR, Tag.RELRSZ, 8)):
            if word % 2 == 0:
                yield (last := word)
                continue
            yield from (last + 8 * bit for bit in range(1, 64) if word >> bit & 1)
            last += 8 * 63

    def look_up(self, name: str) -> Symbol | None:
        """The symbol that the file exports under this name, found through its hash table."""
        encoded = name.encode("utf-8", "surrogateescape")
        chain = self._gnu_chain if Tag.GNU_HASH in self.values else self._system_v_chain
        symbols = map(self.symbol, chain(encoded))
        exported = (s for s in symbols if s.section and s.info >> 4 and s.other & 3 in (0, 3))
        return next((s for s in exported if self.text(s.name_offset) == name), None)

    def _gnu_chain(self, name: bytes) -> Iterator[int]:
        table, code = self.image.bytes_from(self.values[Tag.GNU_HASH]), 5381
        for byte in name:
            code = (code * 33 + byte) % 2**32
        buckets, first, filter_words, shift = struct.unpack("<4I", table.read(0, 16))
        if not buckets or not filter_words:
            return
        word = int.from_bytes(table.read(16 + 8 * (code // 64 & filter_words - 1), 8), "little")
        if not word >> code % 64 & word >> (code >> shift) % 64 & 1:
            return
        table = table.part(16 + 8 * filter_words)
        (number,) = table.unpack(_U32, 4 * (code % buckets))
        while number:
            (link,) = table.unpack(_U32, 4 * (buckets + number - first))
            if link | 1 == code | 1:
                yield number
            number = 0 if link & 1 else number + 1

    def _system_v_chain(self, name: bytes) -> Iterator[int]:
        if Tag.HASH not in self.values:
            return
        table, code = self.image.bytes_from(self.values[Tag.HASH]), 0
        for byte in name:
            code = (code << 4) + byte
            code = (code ^ code >> 24 & 0xF0) % 2**28
        buckets, chains = struct.unpack("<2I", table.read(0, 8))
        (number,) = table.unpack(_U32, 8 + 4 * (code % buckets)) if buckets else (0,)
        for _ in range(chains):
            if not number:
                return
            yield number
            (number,) = table.unpack(_U32, 8 + 4 * (buckets + number))
