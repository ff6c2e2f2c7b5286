"""The verifier's reader of relocatable ELF objects, which are 64-bit and little-endian."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.support.spans import Span, gaps

SYMBOLS, RELOCATIONS, _NO_BITS, _EXTENDED_NUMBERS = 2, 4, 8, 18  # types of section
_OTHER_RELOCATIONS = (9, 20, 0x40000014)
_HEADER = struct.Struct("<18xH20xQ8xH2xHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL, _RELOCATION = struct.Struct("<IBBHQQ"), struct.Struct("<QQq")
_FIRST_RESERVED, _ESCAPE = 0xFF00, 0xFFFF


class ObjectSection(NamedTuple):
    """A row of the section table."""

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
    def file_size(self) -> int:
        return 0 if self.type in (0, _NO_BITS) else self.size


class ObjectSymbol(NamedTuple):
    """A symbol, with its true section number, or 0 if it lies in none."""

    identity: tuple[int, ...]
    is_local: bool
    section: int
    value: int
    size: int


class ObjectRelocation(NamedTuple):
    """A relocation, with the number of the section that it patches."""

    user: int
    position: int
    kind: int
    symbol: int
    addend: int


def starts_object(data: Span) -> bool:
    """Whether `ObjectFile` can read this."""
    head = data.peek(0, 18)
    return head.startswith(b"\x7fELF\2\1") and head[16:] == b"\1\0"


class ObjectFile:
    """An object's tables."""

    def __init__(self, data: Span) -> None:
        self.data = data
        self.machine, self.table_offset, self._segments, count, names = data.unpack(_HEADER)
        first = ObjectSection(*data.unpack(_SECTION, self.table_offset))
        table = data.read(self.table_offset, (count or first.size) * _SECTION.size)
        self.sections = list(map(ObjectSection._make, _SECTION.iter_unpack(table)))
        strings = self.content(first.link if names == _ESCAPE else names).read()
        self.names = [
            strings[row.name : strings.find(0, row.name)].decode("utf-8", "replace")
            for row in self.sections
        ]
        self.owned = sorted(
            [(0, _HEADER.size), (self.table_offset, self.table_offset + len(table))]
            + [(row.offset, row.offset + row.size) for row in self.sections if row.file_size]
        )

    @property
    def is_plain(self) -> bool:
        """Whether it holds nothing that this reader would overlook."""
        between = (self.data.part(a, b - a) for a, b in gaps(self.owned, 0, len(self.data)))
        return (
            not self._segments
            and not any(row.type in _OTHER_RELOCATIONS for row in self.sections)
            and sum(row.type == SYMBOLS for row in self.sections) <= 1
            and not any(chunk.translate(None, b"\0\n") for gap in between for chunk in gap.chunks())
        )

    def content(self, index: int) -> Span:
        """A section's bytes."""
        if index >= len(self.sections):
            raise MalformedError(f"an object has no section {index}")
        row = self.sections[index]
        return self.data.part(row.offset, row.size) if row.file_size else Span.of_zeros(0)

    def _rows(self, kind: int, layout: struct.Struct) -> Iterator[tuple[int, ...]]:
        """The rows of all the tables of a kind, each after its table's `info`."""
        for index, section in enumerate(self.sections):
            if section.type == kind:
                if section.size % layout.size:
                    raise MalformedError(f"{self.names[index]} ends in the middle of a row")
                rows = layout.iter_unpack(self.content(index).read())
                yield from ((section.info, *row) for row in rows)

    @cached_property
    def symbols(self) -> list[ObjectSymbol]:
        """The symbols, in order."""
        extended = dict(enumerate(n for _, n in self._rows(_EXTENDED_NUMBERS, struct.Struct("<I"))))
        found: list[ObjectSymbol] = []
        for _, name, info, other, number, value, size in self._rows(SYMBOLS, _SYMBOL):
            section = number * (number < _FIRST_RESERVED)
            section = extended.get(len(found), 0) if number == _ESCAPE else section
            found.append(ObjectSymbol((name, info, other, number), info < 16, section, value, size))
        return found

    def relocations(self) -> Iterator[ObjectRelocation]:
        """The relocations of all sections, in order."""
        for user, position, info, addend in self._rows(RELOCATIONS, _RELOCATION):
            yield ObjectRelocation(user, position, info % 2**32, info >> 32, addend)
