"""Read static archives and 64-bit little-endian ELF object files into an `Image`.

These files are not linked, so their sections have no addresses. Each section gets a made-up
address, computed from the archive member's number and the section's index. An edit changes neither
number.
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
_OTHER_RELOCATIONS = (9, 20, 0x40000014)  # SHT_REL, and the two numbers of SHT_CREL
_HEADER = struct.Struct("<18xH20xQ8xH2xHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL, _RELOCATION = struct.Struct("<IBBHQQ"), struct.Struct("<QQq")
_SHN_LORESERVE, _SHN_XINDEX = 0xFF00, 0xFFFF
_STB_LOCAL = 0
_MEMBER_SPACING, _SECTION_SPACING = 2**96, 2**64
# The (machine, relocation type) of a 64-bit pointer on x86-64, aarch64 and ppc64.
_ABSOLUTE = {(62, 1), (183, 257), (21, 38)}


class ArchiveMember(NamedTuple):
    """An archive member: its fixed header fields and its bytes."""

    label: bytes  # its name, time, owner, mode and padding byte, which no edit may change
    data: Span
    # For the archive's symbol index: its content, with member numbers in place of file offsets.
    listing: tuple[object, ...] | None = None


def read_archive(data: Span) -> list[ArchiveMember]:
    """Return the members of a GNU or BSD static archive, including its symbol index."""
    found: list[tuple[bytes, ArchiveMember]] = []
    numbers = {}  # each member's number, by its offset
    position = len(ARCHIVE_START)
    while position < len(data):
        numbers[position] = len(found)
        header = _MEMBER_HEADER.fullmatch(data.read(position, _MEMBER_HEADER_SIZE))
        if not header:
            raise MalformedError("the header of an archive member is malformed", offset=position)
        whole = data.part(position + _MEMBER_HEADER_SIZE, int(header["size"]))
        length = int(header["length"] or 0)  # BSD stores a long name before the content
        name = whole.read(0, length) or header["label"][:16].rstrip()
        position += _MEMBER_HEADER_SIZE + len(whole)
        label = header["label"] + name + data.peek(position, position % 2)
        found.append((name, ArchiveMember(label, whole.part(length))))
        position += position % 2
    return [member._replace(listing=_index(name, member.data, numbers)) for name, member in found]


def _index(name: bytes, data: Span, numbers: dict[int, int]) -> tuple[object, ...] | None:
    """Return an archive's symbol index, with member numbers in place of file offsets.

    Returns None if the archive member `name` is not the symbol index.
    """
    is_bsd = bool(_BSD_INDEX.fullmatch(name))
    if not is_bsd and name not in (b"/", b"/SYM64/"):
        return None
    order = "<" if is_bsd else ">"
    letter = "Q" if b"64" in name else "I"
    width = struct.calcsize(order + letter)
    # GNU has a count of offsets. BSD has a size in bytes of (name, offset) pairs.
    (first,) = struct.unpack(order + letter, data.read(0, width))
    count = first // width if is_bsd else first
    table = data.read(width, count * width)
    words = struct.unpack(f"{order}{count}{letter}", table)
    names = words[::2] if is_bsd else ()
    offsets = words[1::2] if is_bsd else words
    if not numbers.keys() >= set(offsets):
        raise MalformedError("its index of symbols points at an offset where no member starts")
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
        """The number of bytes that the section takes in the file."""
        return 0 if self.type in (0, _NO_BITS) else self.size


class ObjectSymbol(NamedTuple):
    """A symbol of an object file."""

    identity: tuple[int, ...]  # st_name, st_info, st_other and st_shndx, which no edit may change
    is_local: bool
    section: int  # the index of its section, even an extended one; 0 if it lies in no section
    value: int
    size: int


class ObjectRelocation(NamedTuple):
    """A RELA relocation of an object file."""

    user: int  # the index of the section that it patches
    position: int  # within that section
    kind: int
    symbol: int
    addend: int


def starts_object(data: Span) -> bool:
    """Return whether `data` is a 64-bit little-endian ELF object file (ET_REL)."""
    head = data.peek(0, 18)
    return head.startswith(b"\x7fELF\2\1") and head[16:] == b"\1\0"


class ObjectFile:
    """The sections, symbols and relocations of an ELF object file."""

    def __init__(self, data: Span) -> None:
        self.data = data
        self.machine, self.table_offset, self._segments, count, names = data.unpack(_HEADER)
        first = ObjectSection(*data.unpack(_SECTION, self.table_offset))
        table = data.read(self.table_offset, (count or first.size) * _SECTION.size)
        self.sections = list(map(ObjectSection._make, _SECTION.iter_unpack(table)))
        strings = self.content(first.link if names == _SHN_XINDEX else names).read()
        self.names = [
            strings[row.name : strings.find(0, row.name)].decode("utf-8", "replace")
            for row in self.sections
        ]
        # The file ranges of the header, the section table and the sections.
        self.owned = sorted(
            [(0, _HEADER.size), (self.table_offset, self.table_offset + len(table))]
            + [(row.offset, row.offset + row.size) for row in self.sections if row.file_size]
        )

    @property
    def is_plain(self) -> bool:
        """Whether this reader understands everything in the file, so that edits can be checked."""
        types = [row.type for row in self.sections]
        if self._segments or types.count(SYMBOLS) > 1:
            return False
        if any(kind in _OTHER_RELOCATIONS for kind in types):
            return False
        for start, end in gaps(self.owned, 0, len(self.data)):
            between = self.data.part(start, end - start)
            if any(chunk.translate(None, b"\0\n") for chunk in between.chunks()):
                return False  # there is more than padding between the sections
        return True

    def content(self, index: int) -> Span:
        """Return the bytes of the section with this index."""
        if index >= len(self.sections):
            raise MalformedError(f"an object file refers to section {index}, which does not exist")
        row = self.sections[index]
        return self.data.part(row.offset, row.size) if row.file_size else Span.of_zeros(0)

    def _rows(self, kind: int, layout: struct.Struct) -> Iterator[tuple[int, ...]]:
        """Yield (the section's sh_info, *fields) for each row of each section of type `kind`."""
        for index, section in enumerate(self.sections):
            if section.type == kind:
                if section.size % layout.size:
                    raise MalformedError(f"{self.names[index]} ends in the middle of an entry")
                rows = layout.iter_unpack(self.content(index).read())
                yield from ((section.info, *row) for row in rows)

    @cached_property
    def symbols(self) -> list[ObjectSymbol]:
        """The symbols, in the order of the symbol table."""
        extended = [index for _, index in self._rows(_EXTENDED_NUMBERS, struct.Struct("<I"))]
        found: list[ObjectSymbol] = []
        for _, name, info, other, number, value, size in self._rows(SYMBOLS, _SYMBOL):
            section = 0
            if number < _SHN_LORESERVE:
                section = number
            elif number == _SHN_XINDEX and len(found) < len(extended):
                section = extended[len(found)]
            is_local = info >> 4 == _STB_LOCAL
            found.append(ObjectSymbol((name, info, other, number), is_local, section, value, size))
        return found

    def relocations(self) -> Iterator[ObjectRelocation]:
        """Yield the relocations of all RELA sections, in the file's order."""
        for user, position, info, addend in self._rows(RELOCATIONS, _RELOCATION):
            yield ObjectRelocation(user, position, info % 2**32, info >> 32, addend)


def is_unlinked(data: Span) -> bool:
    """Return whether a file is an ELF object file or a static archive."""
    return data.peek(0, len(ARCHIVE_START)) == ARCHIVE_START or starts_object(data)


def members_of(data: Span) -> list[ArchiveMember]:
    """Return an archive's members. An object file counts as an archive with one member."""
    return [ArchiveMember(b"", data)] if starts_object(data) else read_archive(data)


def open_object(data: Span) -> ObjectFile | None:
    """Parse an archive member as an object file.

    Returns None if it is not an object file that this reader fully understands. Such a member
    must be kept byte for byte.
    """
    if not starts_object(data):
        return None
    object_file = ObjectFile(data)
    return object_file if object_file.is_plain else None


def device_sections(object_file: ObjectFile) -> list[int]:
    """Return the indices of the non-empty sections that hold fatbins or HIP bundles."""
    rows = enumerate(zip(object_file.names, object_file.sections, strict=True))
    return [index for index, (name, row) in rows if name in DEVICE_SECTIONS and row.file_size]


def wrapper_relocations(object_file: ObjectFile) -> Iterator[ObjectRelocation]:
    """Yield the relocations that fill in the pointers of fatbin wrappers."""
    slots: set[tuple[int, int]] = set()  # a section's index, and a position in that section
    for index, name in enumerate(object_file.names):
        if name in WRAPPER_SECTIONS:
            section = SectionView(name, 0, object_file.content(index), loaded=True)
            slots.update((index, slot) for slot, _ in wrapper_slots(section))
    if not slots:
        return
    for row in object_file.relocations():
        is_pointer = (object_file.machine, row.kind) in _ABSOLUTE and row.symbol < len(
            object_file.symbols
        )
        if (row.user, row.position) in slots and is_pointer:
            yield row


def read_unlinked(data: Span) -> Image:
    """Read an object file or a static archive into an `Image` with made-up addresses."""
    image = Image(data, [], is_linked=False, machine_number=0)
    for number, member in enumerate(members_of(data)):
        base = number * _MEMBER_SPACING
        if object_file := open_object(member.data):
            image.machine_number = object_file.machine
            _add_object(image, object_file, base)
        else:
            _map(image, base, member.data)
    return image


def _map(image: Image, address: int, data: Span) -> None:
    if len(data):
        image.mappings.append(Mapping(address, data.offset, len(data), len(data), 0))


def _add_object(image: Image, object_file: ObjectFile, base: int) -> None:
    """Add an object file's sections and wrappers to `image`, at addresses from `base` up."""
    device = device_sections(object_file)
    for index in range(len(object_file.sections)):
        _map(image, base + index * _SECTION_SPACING, object_file.content(index))
    for index in device:
        address = base + index * _SECTION_SPACING
        section = SectionView(object_file.names[index], address, object_file.content(index), True)
        image.sections.append(section)
        image.device_ranges.append((address, section.end))
    for row in wrapper_relocations(object_file):
        symbol = object_file.symbols[row.symbol]
        if symbol.section in device:
            target = base + symbol.section * _SECTION_SPACING + symbol.value + row.addend
            image.pointers[base + row.user * _SECTION_SPACING + row.position] = target
