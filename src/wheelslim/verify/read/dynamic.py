"""Read a 64-bit little-endian ELF file's dynamic tables, the way the dynamic linker does."""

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
_RELA, _REL, _RELR = struct.Struct("<QIIq"), struct.Struct("<QII"), struct.Struct("<Q")
_U32 = struct.Struct("<I")
_R_X86_64_64, _R_X86_64_RELATIVE = 1, 8
_R_AARCH64_ABS64, _R_AARCH64_RELATIVE = 257, 1027
_STB_LOCAL = 0
_STV_DEFAULT, _STV_PROTECTED = 0, 3


class Tag(IntEnum):
    """The DT_ tags of the dynamic entries that the verifier reads."""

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

    @property
    def is_exported(self) -> bool:
        """Whether the file defines this symbol, and other libraries can bind to it."""
        binding = self.info >> 4
        is_visible = self.other & 3 in (_STV_DEFAULT, _STV_PROTECTED)
        return self.section != 0 and binding != _STB_LOCAL and is_visible


class Relocation(NamedTuple):
    """A relocation with its addend."""

    slot: int  # the address that it patches
    kind: int
    symbol: int
    addend: int


class DynamicTables:
    """A library's dynamic strings, symbols and relocations, found through its dynamic section."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self.values = dict(image.dynamic)
        is_x86 = image.machine == "x86-64"
        self.absolute_kind = _R_X86_64_64 if is_x86 else _R_AARCH64_ABS64
        self.relative_kind = _R_X86_64_RELATIVE if is_x86 else _R_AARCH64_RELATIVE

    def _table(self, address: Tag, size: Tag, row_size: int = 1) -> bytes:
        """Read the table that the tags `address` and `size` locate, in whole rows only."""
        length = self.values.get(size, 0) // row_size * row_size
        return self.image.bytes_from(self.values.get(address, 0)).read(0, length)

    @cached_property
    def _strings(self) -> bytes:
        return self._table(Tag.STRTAB, Tag.STRSZ)

    def text(self, offset: int) -> str:
        """Return the string at `offset` in the dynamic string table."""
        end = self._strings.find(b"\0", offset)
        if end < 0:
            raise VerificationError("a symbol or library name lies outside .dynstr")
        return self._strings[offset:end].decode("utf-8", "surrogateescape")

    def texts(self, tag: Tag) -> list[str]:
        """Return the string of each dynamic entry with this tag, such as each DT_NEEDED name."""
        return [self.text(value) for kind, value in self.image.dynamic if kind == tag]

    def search_path(self) -> list[str]:
        """Return the folders listed in DT_RUNPATH, or in DT_RPATH if there is no DT_RUNPATH."""
        paths = self.texts(Tag.RUNPATH) or self.texts(Tag.RPATH)
        if not paths or not paths[-1]:
            return []
        return paths[-1].split(":")  # the dynamic linker uses the last such entry

    def folders(self, path: str) -> list[str]:
        """Return the search path's $ORIGIN folders, resolved for a library installed at `path`."""
        origin = posixpath.dirname(path)
        folders = []
        for entry in self.search_path():
            first, _, rest = entry.partition("/")
            if first in ("$ORIGIN", "${ORIGIN}"):
                folder = posixpath.normpath(posixpath.join(origin, rest.lstrip("/")))
                folders.append("" if folder == "." else folder)
        return folders

    def symbol(self, number: int) -> Symbol:
        """Return the dynamic symbol with this index."""
        table = self.image.bytes_from(self.values.get(Tag.SYMTAB, 0))
        return Symbol(*table.unpack(_SYMBOL, number * _SYMBOL.size))

    def all_symbols(self) -> Iterator[Symbol]:
        """Yield every dynamic symbol. The number of symbols is taken from the section headers."""
        for section in self.image.sections:
            if section.kind == "SHT_DYNSYM":
                table = section.data.read(0, len(section.data) // _SYMBOL.size * _SYMBOL.size)
                yield from map(Symbol._make, _SYMBOL.iter_unpack(table))

    def relocations(self) -> Iterator[Relocation]:
        """Return the relocations of the DT_RELA table, in their order."""
        rows = _RELA.iter_unpack(self._table(Tag.RELA, Tag.RELASZ, _RELA.size))
        return map(Relocation._make, rows)

    def slots_without_addends(self) -> Iterator[int]:
        """Yield the address that each relative REL or RELR relocation patches.

        REL and RELR store the addend at the patched address, and not in the relocation.
        """
        for slot, kind, _ in _REL.iter_unpack(self._table(Tag.REL, Tag.RELSZ, _REL.size)):
            if kind == self.relative_kind:
                yield slot
        last = 0
        for (word,) in _RELR.iter_unpack(self._table(Tag.RELR, Tag.RELRSZ, _RELR.size)):
            if word % 2 == 0:  # an address
                last = word
                yield last
            else:  # a bitmap of the 63 words that follow
                yield from (last + 8 * bit for bit in range(1, 64) if word >> bit & 1)
                last += 8 * 63

    def look_up(self, name: str) -> Symbol | None:
        """Return the exported symbol of this name, found through the hash table, or None."""
        encoded = name.encode("utf-8", "surrogateescape")
        chain = self._gnu_chain if Tag.GNU_HASH in self.values else self._system_v_chain
        for number in chain(encoded):
            symbol = self.symbol(number)
            if symbol.is_exported and self.text(symbol.name_offset) == name:
                return symbol
        return None

    def _gnu_chain(self, name: bytes) -> Iterator[int]:
        """Yield the index of each symbol that DT_GNU_HASH lists as a candidate for `name`."""
        name_hash = _gnu_hash(name)
        table = self.image.bytes_from(self.values[Tag.GNU_HASH])
        buckets, first_symbol, bloom_words, bloom_shift = struct.unpack("<4I", table.read(0, 16))
        if not buckets or not bloom_words:
            return
        bloom_index = (name_hash // 64) & (bloom_words - 1)
        bloom_word = int.from_bytes(table.read(16 + 8 * bloom_index, 8), "little")
        bloom_bits = (1 << name_hash % 64) | (1 << (name_hash >> bloom_shift) % 64)
        if bloom_word & bloom_bits != bloom_bits:
            return
        table = table.part(16 + 8 * bloom_words)
        (number,) = table.unpack(_U32, 4 * (name_hash % buckets))
        while number:
            # Each link is a symbol's hash, whose lowest bit marks the end of the chain.
            (link,) = table.unpack(_U32, 4 * (buckets + number - first_symbol))
            if link | 1 == name_hash | 1:
                yield number
            if link & 1:
                return
            number += 1

    def _system_v_chain(self, name: bytes) -> Iterator[int]:
        """Yield the index of each symbol that DT_HASH lists as a candidate for `name`."""
        if Tag.HASH not in self.values:
            return
        table = self.image.bytes_from(self.values[Tag.HASH])
        buckets, chains = struct.unpack("<2I", table.read(0, 8))
        if not buckets:
            return
        (number,) = table.unpack(_U32, 8 + 4 * (_system_v_hash(name) % buckets))
        for _ in range(chains):  # bounded, since a malformed chain may be a loop
            if not number:
                return
            yield number
            (number,) = table.unpack(_U32, 8 + 4 * (buckets + number))


def _gnu_hash(name: bytes) -> int:
    value = 5381
    for byte in name:
        value = (value * 33 + byte) % 2**32
    return value


def _system_v_hash(name: bytes) -> int:
    value = 0
    for byte in name:
        value = (value << 4) + byte
        value = (value ^ (value >> 24 & 0xF0)) % 2**28
    return value
