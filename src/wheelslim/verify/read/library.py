"""Read a library without LIEF, find its containers, and follow each into the edited file."""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections import abc, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from elftools.common.exceptions import ELFError

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.support.spans import NamedFile, Span, gaps
from wheelslim.verify.read.containers import Container, read_container, search_fatbins
from wheelslim.verify.read.device_elf import read_symbols
from wheelslim.verify.read.elf import read_elf
from wheelslim.verify.read.image import Image, Mapping
from wheelslim.verify.read.objects import is_unlinked, read_unlinked
from wheelslim.verify.same.blanks import refill

# With -rdc, "object" fatbins hold relocatable code, and a "link" holds what was made of them.
Role = Literal["plain", "link", "object"]

_OBJECT_SECTIONS = ("__nv_relfatbin", "__nv_rel")
_LINK_WRAPPER = struct.pack("<II", 0x466243B1, 2)  # the magic and version before its pointer
_LINK_FUNCTION = b"__cudaRegisterLinkedBinary"
_ARM_MACHINES = (40, 183, 0xAA64)  # ELF's two, and PE's


def read_image(data: Span) -> Image:
    """Read a file on disk: an ELF or PE file, an archive, or else bare device code."""
    assert isinstance(data.source, NamedFile)
    head = data.peek(0, 4)
    try:
        if is_unlinked(data):
            return read_unlinked(data)
        if head == b"\x7fELF":
            return read_elf(data, data.source.path)
        if head[:2] == b"MZ":
            from wheelslim.verify.read.pe import read_pe

            return read_pe(data, data.source.path)
    except (ELFError, MalformedError, ArithmeticError, ValueError) as error:
        raise VerificationError(f"its headers cannot be read: {error}") from error
    return Image(data, [Mapping(0, 0, len(data), len(data), 0)], device_ranges=[(0, len(data))])


@dataclass(frozen=True, eq=False)
class Site:
    """A container of the input, and how the library reaches it."""

    container: Container
    address: int | None  # None if it is not loaded
    slots: tuple[int, ...] = ()  # the addresses of the pointers to it
    role: Role = "plain"
    in_section: bool = False  # it lies in a range that holds nothing but containers
    stray: bool = False  # it lies outside the device sections, so it may only lose slices


@dataclass
class Layout:
    """Where the device code of an input library lies."""

    image: Image
    sites: list[Site] = field(default_factory=list)
    unread: dict[int, Span] = field(default_factory=dict)  # in device sections, by address
    is_linked_elsewhere: bool = False  # another library makes the link of its objects
    is_arm: bool | None = None  # None for a file of fatbins, which has no machine


def read_layout(image: Image) -> Layout:
    """Walk the device sections, and search all other bytes for stray fatbins."""
    machine = image.machine_number
    layout = Layout(image, is_arm=None if machine is None else machine in _ARM_MACHINES)
    slots = defaultdict(list)
    for slot, address in image.pointers.items():
        slots[address].append(slot)
    objects = {s.address for s in image.sections if s.name in _OBJECT_SECTIONS and len(s.data)}
    walked = []
    for start, end in image.device_ranges:
        section = image.bytes_from(start)
        section = section.part(0, min(len(section), end - start))
        walked.append((section.offset, section.offset + len(section)))
        for address, container in _walk(section, start, layout):
            wrappers = tuple(slots.get(address, ()))
            is_link = image.is_linked and any(_is_link_wrapper(image, slot) for slot in wrappers)
            role: Role = "object" if start in objects else "link" if is_link else "plain"
            layout.sites.append(
                Site(container, address, wrappers, role, True, stray=machine is None)
            )
    for start, end in gaps(walked, 0, len(image.data)):
        for container in search_fatbins(image.data.part(start, end - start)):
            layout.sites.append(
                Site(container, image.address_of(container.span.offset), stray=True)
            )
    layout.is_linked_elsewhere = bool(objects) and (not image.is_linked or _imports_a_link(image))
    return layout


def _walk(section: Span, address: int, layout: Layout) -> Iterator[tuple[int, Container]]:
    position = 0
    while (position := section.skip_zeros(position)) < len(section):
        try:
            container = read_container(section.part(position))
        except MalformedError:
            layout.unread[address + position] = section.part(position)
            return
        yield address + position, container
        position += len(container.span)


def _is_link_wrapper(image: Image, slot: int) -> bool:
    return image.bytes_from(slot - len(_LINK_WRAPPER)).peek(0, len(_LINK_WRAPPER)) == _LINK_WRAPPER


def _imports_a_link(image: Image) -> bool:
    tables = {s.name: s.data.read() for s in image.sections if s.name in (".dynsym", ".dynstr")}
    if _LINK_FUNCTION not in tables.get(".dynstr", b""):
        return False
    symbols = read_symbols(image.data.peek(0, 16), tables.get(".dynsym", b""), tables[".dynstr"])
    return any(not symbol.section and symbol.name.startswith(_LINK_FUNCTION) for symbol in symbols)


def edited_strays(layout: Layout, new: Image) -> list[tuple[int, int]]:
    """The file ranges, in the input, of the fatbins among host data that have changed."""
    new = refill(layout.image, new)
    spans = (
        site.container.span
        for site in layout.sites
        if not site.in_section
        and (place := _stray_place(site, layout.image, new)) is not None
        and not _starts_with(place, site.container.span)
    )
    return [(span.offset, span.offset + len(span)) for span in spans]


def follow(layout: Layout, new: Image, elsewhere: abc.Mapping[int, Span]) -> dict[Site, Container]:
    """Read each container where its wrappers now point. One without any must lie where it lay."""
    new = refill(layout.image, new)
    found, taken, ranges = {}, [], sorted(new.device_ranges)
    for site in layout.sites:
        old = site.container
        if old.span.offset in elsewhere:
            found[site] = _read_again(old, elsewhere[old.span.offset])
        elif site.in_section:
            address = _new_address(site, new)
            found[site] = _read_again(old, new.bytes_from(address))
            end = address + len(found[site].span)
            below = bisect_left(ranges, (address + 1,))
            if not below or end > ranges[below - 1][1]:
                raise VerificationError("a fatbin lies outside its section", offset=old.span.offset)
            taken.append((address, end))
        elif (place := _stray_place(site, layout.image, new)) is not None:
            room = place.part(0, len(old.span))
            found[site] = _read_again(old, room)
            if not room.part(len(found[site].span)).is_zero():
                raise VerificationError("stray bytes follow a fatbin", offset=old.span.offset)
    followed = {slot for site in layout.sites for slot in site.slots}
    for slot, address in layout.image.pointers.items():
        if slot not in followed and new.pointers.get(slot) != address:
            raise VerificationError("a wrapper that pointed at no fatbin changed")
    for address, unread in layout.unread.items():
        if not _starts_with(new.bytes_from(address), unread):
            raise VerificationError(f"device code that is not understood changed at {address:#x}")
        taken.append((address, address + len(unread)))
    _check_zeros_between(new, taken)
    return found


def _new_address(site: Site, new: Image) -> int:
    address, *others = {new.pointers.get(slot) for slot in site.slots} or {site.address}
    if (
        others
        or address is None
        or (address != site.address and address % site.container.alignment)
    ):
        offset = site.container.span.offset
        raise VerificationError("a wrapper points at the wrong place", offset=offset)
    return address


def _stray_place(site: Site, old: Image, new: Image) -> Span | None:
    """The bytes from where a stray fatbin has to lie. None if its section was stripped."""
    if site.address is not None:
        return new.bytes_from(site.address)
    span = site.container.span
    for section in old.sections:
        if 0 <= (position := span.offset - section.data.offset) < len(section.data):
            namesakes = (now.data for now in new.sections if now.name == section.name)
            return next((data.part(position) for data in namesakes), None)
    # What is appended to a file is found by its distance from the start, or from the end.
    stayed = new.data.peek(span.offset, 8) == span.peek(0, 8)
    return new.data.part(span.offset + (0 if stayed else len(new.data) - len(old.data)))


def _starts_with(data: Span, start: Span) -> bool:
    same_head = len(data) >= len(start) and data.peek(0, min(32, len(start))) == start.peek(0, 32)
    return same_head and data.part(0, len(start)).equals(start)


def _read_again(old: Container, data: Span) -> Container:
    if _starts_with(data, old.span):
        return old
    try:
        return read_container(data)
    except MalformedError as error:
        raise VerificationError(f"a wrapper points at no well-formed fatbin: {error}") from error


def _check_zeros_between(new: Image, taken: list[tuple[int, int]]) -> None:
    taken = sorted(taken)
    for low, high in new.device_ranges:
        inside = taken[bisect_left(taken, (low,)) : bisect_left(taken, (high,))]
        for start, end in gaps(inside, low, high):
            rest = new.bytes_from(start)
            if len(rest) < end - start or not rest.part(0, end - start).is_zero():
                raise VerificationError(f"stray bytes lie between its fatbins at {start:#x}")
