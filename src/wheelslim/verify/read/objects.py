"""Read static archives and 64-bit little-endian ELF objects, and show them as an `Image`.

Nothing in them has an address yet. Each section gets one from its member's number and its index,
so that it is the same before and after an edit.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.support.spans import Span, gaps
from wheelslim.verify.read.elf import DEVICE_SECTIONS, WRAPPER_SECTIONS
from wheelslim.verify.read.image import Image, Mapping, SectionView, wrapper_slots

ARCHIVE_START = b"!<arch>\n"
_MEMBER_HEADER = re.compile(rb"(?P<label>(?:#1/(?P<length>\d+))?.*)(?P<size>.{10})`\n", re.DOTALL)
_MEMBER_HEADER_SIZE = 60
_BSD_INDEX = re.compile(rb"__\.SYMDEF(_64)?( SORTED)?\0*")
SYMBOLS, RELOCATIONS, _NO_BITS, _EXTENDED_NUMBERS = 2, 4, 8, 18  # types of section
_OTHER_RELOCATIONS = (9, 20, 0x40000014)
_HEADER = struct.Struct("<18xH20xQ8xH2xHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL, _RELOCATION = struct.Struct("<IBBHQQ"), struct.Struct("<QQq")
_FIRST_RESERVED, _ESCAPE = 0xFF00, 0xFFFF
_MEMBER_SPACING, _SECTION_SPACING = 2**96, 2**64
_ABSOLUTE = {(62, 1), (183, 257), (21, 38)}  # machines, each with its relocation for a pointer


class ArchiveMember(NamedTuple):
    """A member, by what no edit may change, and its content."""

    label: bytes  # its name, time, owner and mode, and the byte that pads it
    data: Span
    listing: tuple[object, ...] | None = None  # if it is the index: its content, free of offsets


def read_archive(data: Span) -> list[ArchiveMember]:
    """Read every member. An index comes to name members by their numbers."""
    found: list[tuple[bytes, ArchiveMember]] = []
    numbers, position = {}, len(ARCHIVE_START)
    while position < len(data):
        numbers[position] = len(found)
        header = _MEMBER_HEADER.fullmatch(data.read(position, _MEMBER_HEADER_SIZE))
        if not header:
            raise MalformedError("no archive member starts here", offset=position)
        whole = data.part(position + _MEMBER_HEADER_SIZE, int(header["size"]))
        length = int(header["length"] or 0)
        name = whole.read(0, length) or header["label"][:16].rstrip()
        position += _MEMBER_HEADER_SIZE + len(whole)
        label = header["label"] + name + data.peek(position, position % 2)
        found.append((name, ArchiveMember(label, whole.part(length))))
        position += position % 2
    return [member._replace(listing=_index(name, member.data, numbers)) for name, member in found]


def _index(name: bytes, data: Span, numbers: dict[int, int]) -> tuple[object, ...] | None:
    bsd = _BSD_INDEX.fullmatch(name)
    if not bsd and name not in (b"/", b"/SYM64/"):
        return None
    order, letter = "<" if bsd else ">", "Q" if b"64" in name else "I"
    width = struct.calcsize(order + letter)
    (first,) = struct.unpack(order + letter, data.read(0, width))
    count = first // width if bsd else first
    table = data.read(width, count * width)
    words = struct.unpack(f"{order}{count}{letter}", table)
    names, offsets = (words[::2], words[1::2]) if bsd else ((), words)
    if not numbers.keys() >= set(offsets):
        raise MalformedError("its index points between its members")
    return first, names, [numbers[offset] for offset in offsets], data.read(width + len(table))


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


def is_unlinked(data: Span) -> bool:
    """Whether a file is an object or an archive."""
    return data.peek(0, len(ARCHIVE_START)) == ARCHIVE_START or starts_object(data)


def members_of(data: Span) -> list[ArchiveMember]:
    """An archive's members. An object counts as an archive of one."""
    return [ArchiveMember(b"", data)] if starts_object(data) else read_archive(data)


def open_object(data: Span) -> ObjectFile | None:
    """None for a member that has to stay byte for byte."""
    unit = ObjectFile(data) if starts_object(data) else None
    return unit if unit and unit.is_plain else None


def device_sections(unit: ObjectFile) -> list[int]:
    """The numbers of the sections that hold nothing but containers."""
    rows = enumerate(zip(unit.names, unit.sections, strict=True))
    return [index for index, (name, row) in rows if name in DEVICE_SECTIONS and row.file_size]


def wrapper_relocations(unit: ObjectFile) -> Iterator[ObjectRelocation]:
    """The relocations that fill in wrappers' pointers."""
    slots = {
        (index, slot)
        for index, name in enumerate(unit.names)
        if name in WRAPPER_SECTIONS
        for slot, _ in wrapper_slots(SectionView(name, 0, unit.content(index), True))
    }
    for row in unit.relocations() if slots else ():
        is_pointer = (unit.machine, row.kind) in _ABSOLUTE and row.symbol < len(unit.symbols)
        if (row.user, row.position) in slots and is_pointer:
            yield row


def read_unlinked(data: Span) -> Image:
    """Read an object or an archive."""
    image = Image(data, [], is_linked=False, machine_number=0)
    for number, member in enumerate(members_of(data)):
        base = number * _MEMBER_SPACING
        if unit := open_object(member.data):
            image.machine_number = unit.machine
            _add_object(image, unit, base)
        else:
            _map(image, base, member.data)
    return image


def _map(image: Image, address: int, data: Span) -> None:
    if len(data):
        image.mappings.append(Mapping(address, data.offset, len(data), len(data), 0))


def _add_object(image: Image, unit: ObjectFile, base: int) -> None:
    device = device_sections(unit)
    for index in range(len(unit.sections)):
        _map(image, base + index * _SECTION_SPACING, unit.content(index))
    for index in device:
        address = base + index * _SECTION_SPACING
        section = SectionView(unit.names[index], address, unit.content(index), True)
        image.sections.append(section)
        image.device_ranges.append((address, section.end))
    for row in wrapper_relocations(unit):
        symbol = unit.symbols[row.symbol]
        if symbol.section in device:
            target = base + symbol.section * _SECTION_SPACING + symbol.value + row.addend
            image.pointers[base + row.user * _SECTION_SPACING + row.position] = target
