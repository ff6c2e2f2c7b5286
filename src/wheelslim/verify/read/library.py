"""Read a library, find its fatbins and HIP bundles, and locate each again in the edited file.

Fatbins and bundles are called "containers". Most lie in "device sections" such as .nv_fatbin, and
the library reaches each through a "wrapper" record that points at it. A "stray" container lies
anywhere else, for example in .rodata.
"""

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

# With nvcc's -rdc, an "object" fatbin holds relocatable code, and a "link" fatbin holds the code
# that nvlink made from those. Every other container is "plain".
Role = Literal["plain", "link", "object"]

_OBJECT_SECTIONS = ("__nv_relfatbin", "__nv_rel")
_LINK_WRAPPER = struct.pack("<II", 0x466243B1, 2)  # the magic and version before its pointer
_LINK_FUNCTION = b"__cudaRegisterLinkedBinary"
_ARM_MACHINES = (40, 183, 0xAA64)  # ELF's two, and PE's


def read_image(data: Span) -> Image:
    """Read a file on disk as ELF, PE or a static archive, or else as bare fatbins or bundles."""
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
    """One fatbin or bundle in an input library, with its address and the pointers to it."""

    container: Container
    address: int | None  # None if it is not loaded
    slots: tuple[int, ...] = ()  # the addresses of the wrappers' pointers to it
    role: Role = "plain"
    in_section: bool = False  # it lies in a device section, or in a file of nothing but containers
    stray: bool = False  # it lies outside the device sections, so it may only lose slices


@dataclass
class Layout:
    """The fatbins and HIP bundles of an input library, and any GPU code that could not be read."""

    image: Image
    sites: list[Site] = field(default_factory=list)
    unread: dict[int, Span] = field(default_factory=dict)  # unparsable ends of device sections
    is_linked_elsewhere: bool = False  # its -rdc objects are device-linked into another file
    is_arm: bool | None = None  # None for a bare fatbin file, which is for no particular CPU


def read_layout(image: Image) -> Layout:
    """Find all containers in a library: those in its device sections, and any fatbin elsewhere."""
    machine = image.machine_number
    layout = Layout(image, is_arm=None if machine is None else machine in _ARM_MACHINES)
    slots_by_target = defaultdict(list)
    for slot, address in image.pointers.items():
        slots_by_target[address].append(slot)
    object_sections = {s.address for s in image.sections if s.name in _OBJECT_SECTIONS and s.data}
    walked = []
    for start, end in image.device_ranges:
        section = image.bytes_from(start)
        section = section.part(0, min(len(section), end - start))
        walked.append((section.offset, section.offset + len(section)))
        for address, container in _walk(section, start, layout):
            slots = tuple(slots_by_target.get(address, ()))
            role = _role(image, slots, in_object_section=start in object_sections)
            site = Site(container, address, slots, role, in_section=True, stray=machine is None)
            layout.sites.append(site)
    for start, end in gaps(walked, 0, len(image.data)):
        for container in search_fatbins(image.data.part(start, end - start)):
            site = Site(container, image.address_of(container.span.offset), stray=True)
            layout.sites.append(site)
    if object_sections:
        layout.is_linked_elsewhere = not image.is_linked or _imports_a_link(image)
    return layout


def _role(image: Image, slots: tuple[int, ...], in_object_section: bool) -> Role:
    if in_object_section:
        return "object"
    if image.is_linked and any(_is_link_wrapper(image, slot) for slot in slots):
        return "link"
    return "plain"


def _walk(section: Span, address: int, layout: Layout) -> Iterator[tuple[int, Container]]:
    """Yield the address and the content of each container in the device section at `address`.

    If some bytes cannot be parsed, the rest of the section is recorded in `layout.unread`.
    """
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
    """Return whether another library does the device link for this library's -rdc code."""
    tables = {s.name: s.data.read() for s in image.sections if s.name in (".dynsym", ".dynstr")}
    if _LINK_FUNCTION not in tables.get(".dynstr", b""):
        return False
    symbols = read_symbols(image.data.peek(0, 16), tables.get(".dynsym", b""), tables[".dynstr"])
    return any(not symbol.section and symbol.name.startswith(_LINK_FUNCTION) for symbol in symbols)


def edited_strays(layout: Layout, new: Image) -> list[tuple[int, int]]:
    """Return the input file range of each edited fatbin outside the usual sections of GPU code."""
    new = refill(layout.image, new)
    ranges = []
    for site in layout.sites:
        if site.in_section:
            continue
        span = site.container.span
        now = _stray_in_output(site, layout.image, new)
        if now is not None and not _starts_with(now, span):
            ranges.append((span.offset, span.offset + len(span)))
    return ranges


def follow(layout: Layout, new: Image, elsewhere: abc.Mapping[int, Span]) -> dict[Site, Container]:
    """Find each of the input's fatbins and HIP bundles again in the edited library `new`.

    A fatbin is read from where its wrappers now point, or from its old address if it has no
    wrapper. `elsewhere` gives the fatbins that moved to other files, by their offsets in the input.
    Raises VerificationError if a fatbin is misplaced, or if other bytes changed in a section of GPU
    code.
    """
    new = refill(layout.image, new)
    device_ranges = sorted(new.device_ranges)
    found = {}
    taken = []
    for site in layout.sites:
        old = site.container
        if old.span.offset in elsewhere:
            found[site] = _read_again(old, elsewhere[old.span.offset])
        elif site.in_section:
            address = _new_address(site, new)
            found[site] = _read_again(old, new.bytes_from(address))
            end = address + len(found[site].span)
            if not _is_within(device_ranges, address, end):
                raise VerificationError("a fatbin lies outside its section", offset=old.span.offset)
            taken.append((address, end))
        elif (now := _stray_in_output(site, layout.image, new)) is not None:
            found[site] = _read_shrunk_in_place(old, now)
    _check_other_wrappers(layout, new)
    for address, unread in layout.unread.items():
        if not _starts_with(new.bytes_from(address), unread):
            message = f"GPU code at {address:#x} changed, although its format is not understood"
            raise VerificationError(message)
        taken.append((address, address + len(unread)))
    _check_zeros_between(new, taken)
    return found


def _is_within(sorted_ranges: list[tuple[int, int]], start: int, end: int) -> bool:
    """Return whether one of the ranges contains all of `start` to `end`."""
    following = bisect_left(sorted_ranges, (start + 1,))
    if not following:
        return False
    _, range_end = sorted_ranges[following - 1]
    return end <= range_end


def _read_shrunk_in_place(old: Container, data: Span) -> Container:
    """Read the fatbin that `data` starts with. If it is smaller than `old`, zeros must pad it."""
    room = data.part(0, len(old.span))
    new = _read_again(old, room)
    if not room.part(len(new.span)).is_zero():
        message = "a fatbin shrank, but leftover bytes follow it where there should be zeros"
        raise VerificationError(message, offset=old.span.offset)
    return new


def _check_other_wrappers(layout: Layout, new: Image) -> None:
    """Check that each wrapper is unchanged if it pointed at no fatbin or bundle in the input."""
    followed = {slot for site in layout.sites for slot in site.slots}
    for slot, address in layout.image.pointers.items():
        if slot not in followed and new.pointers.get(slot) != address:
            raise VerificationError(
                "a fatbin wrapper changed, although it pointed at no fatbin in the input"
            )


def _new_address(site: Site, new: Image) -> int:
    """Return a fatbin's address in `new`. Raise if its wrappers disagree, or it is misaligned."""
    addresses = {new.pointers.get(slot) for slot in site.slots} or {site.address}
    address = addresses.pop()
    offset = site.container.span.offset
    if addresses:
        message = "the wrappers of one fatbin now point at different addresses"
        raise VerificationError(message, offset=offset)
    if address is None:
        raise VerificationError("a fatbin has lost the wrapper that pointed at it", offset=offset)
    if address != site.address and address % site.container.alignment:
        raise VerificationError("a fatbin wrapper points at a misaligned address", offset=offset)
    return address


def _stray_in_output(site: Site, old: Image, new: Image) -> Span | None:
    """Return the bytes of `new`, starting where the fatbin `site` must now lie.

    This is for a fatbin outside the usual sections for GPU code, such as one in .rodata. Returns
    None if the section that held it was stripped.
    """
    if site.address is not None:
        return new.bytes_from(site.address)
    span = site.container.span
    for section in old.sections:
        position = span.offset - section.data.offset
        if 0 <= position < len(section.data):
            namesakes = (now.data for now in new.sections if now.name == section.name)
            return next((data.part(position) for data in namesakes), None)
    # Data that is appended to a file keeps its distance from either the start or the end.
    if new.data.peek(span.offset, 8) == span.peek(0, 8):
        return new.data.part(span.offset)
    return new.data.part(span.offset + len(new.data) - len(old.data))


def _starts_with(data: Span, start: Span) -> bool:
    """Return whether `data` begins with `start`. Comparing 32 bytes first saves long reads."""
    same_head = len(data) >= len(start) and data.peek(0, min(32, len(start))) == start.peek(0, 32)
    return same_head and data.part(0, len(start)).equals(start)


def _read_again(old: Container, data: Span) -> Container:
    """Read the container that `data` starts with. Returns `old` itself if it is unchanged."""
    if _starts_with(data, old.span):
        return old
    try:
        return read_container(data)
    except MalformedError as error:
        message = f"no well-formed fatbin lies where a wrapper or the code expects one: {error}"
        raise VerificationError(message) from error


def _check_zeros_between(new: Image, taken: list[tuple[int, int]]) -> None:
    """Raise unless the device sections hold only zeros outside the `taken` address ranges."""
    taken = sorted(taken)
    for low, high in new.device_ranges:
        inside = taken[bisect_left(taken, (low,)) : bisect_left(taken, (high,))]
        for start, end in gaps(inside, low, high):
            rest = new.bytes_from(start)
            if len(rest) < end - start or not rest.part(0, end - start).is_zero():
                raise VerificationError(
                    f"leftover bytes lie between its fatbins at {start:#x}, in place of zeros"
                )
