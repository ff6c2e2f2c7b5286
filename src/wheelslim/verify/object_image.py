"""Show an object file or an archive as an `Image`.

Nothing in them has an address yet. Each section is given one that its member's number and its own
decide, so that it is the same before and after an edit.
"""

from __future__ import annotations

from collections.abc import Iterator

from wheelslim.support.spans import Span
from wheelslim.verify.archive_members import ARCHIVE_START, ArchiveMember, read_archive
from wheelslim.verify.elf_image import DEVICE_SECTIONS, WRAPPER_SECTIONS
from wheelslim.verify.image import Image, Mapping, SectionView, wrapper_slots
from wheelslim.verify.object_file import ObjectFile, ObjectRelocation, starts_object

_MEMBER_SPACING, _SECTION_SPACING = 2**96, 2**64
_ABSOLUTE = {(62, 1), (183, 257), (21, 38)}  # machines, each with its relocation for a pointer


def is_unlinked(data: Span) -> bool:
    """Whether a file is an object or an archive."""
    return data.peek(0, len(ARCHIVE_START)) == ARCHIVE_START or starts_object(data)


def members_of(data: Span) -> list[ArchiveMember]:
    """An archive's members. An object is its own only member."""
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
