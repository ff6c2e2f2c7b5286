"""A library as its loader sees it."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from wheelslim.support.spans import CHUNK, Span, gaps

WRITABLE, EXECUTABLE = 0x2, 0x1  # as ELF's segments spell them
_WRAPPER_MAGIC = re.compile(rb"\xb1CbF|FPIH")
_WRAPPER_SIZE = 24
# Filler, and the stale header tables that patchelf leaves, never have so many other bytes in a row.
_PAYLOAD = re.compile(rb"[^\0XZ]{16}")


class Mapping(NamedTuple):
    """Bytes of the file that are loaded together."""

    address: int
    offset: int
    file_size: int
    memory_size: int
    flags: int
    alignment: int = 1


class SectionView(NamedTuple):
    """A section with its bytes."""

    name: str
    address: int
    data: Span
    loaded: bool
    traits: tuple[object, ...] = ()
    kind: str = ""  # ELF's section type
    permissions: int = 0  # what it needs of its mapping, besides being read

    @property
    def end(self) -> int:
        return self.address + len(self.data)


@dataclass
class Image:
    """What the verifier knows of one library."""

    data: Span
    mappings: list[Mapping]
    sections: list[SectionView] = field(default_factory=list)
    host_sections: dict[int, SectionView] = field(default_factory=dict)  # loaded ones, by index
    facts: dict[str, object] = field(default_factory=dict)  # none of which an edit may change
    headers: list[tuple[int, int]] = field(default_factory=list)  # file ranges that edits touch
    pointers: dict[int, int] = field(default_factory=dict)  # each wrapper's slot, and its target
    pointer_places: list[tuple[int, int]] = field(default_factory=list)  # as addresses
    device_ranges: list[tuple[int, int]] = field(default_factory=list)  # as addresses
    faults: list[str] = field(default_factory=list)  # what a loader would refuse
    machine: str = ""  # "x86-64", "aarch64", "other", or nothing for a file without host code
    has_plain_addresses: bool = False  # code and data may hold addresses as numbers
    imports: set[int] = field(default_factory=set)  # wrappers' slots that a symbol fills
    dynamic: list[tuple[int, int]] = field(default_factory=list)  # ELF's tags and values
    other_pointers: list[int] = field(default_factory=list)  # into the device ranges, in PE
    unowned: list[tuple[int, int]] = field(default_factory=list)  # file ranges with a payload
    has_executable_stack: bool = True  # as an ELF file has unless it says otherwise
    is_signed: bool = False  # with Authenticode
    has_checksum: bool = False  # in its PE header
    is_linked: bool = True  # an object or an archive is not
    machine_number: int | None = None  # ELF's or PE's; None for a file without host code

    def address_of(self, offset: int) -> int | None:
        found = (m for m in self.mappings if 0 <= offset - m.offset < m.file_size)
        return next((offset - m.offset + m.address for m in found), None)

    def mapping_at(self, address: int) -> Mapping | None:
        candidates = self.mappings
        if not self.is_linked:  # an archive has very many, which ascend
            position = bisect_right(candidates, address, key=attrgetter("address"))
            candidates = candidates[max(position - 1, 0) : position]
        return next((m for m in candidates if 0 <= address - m.address < m.memory_size), None)

    def bytes_from(self, address: int) -> Span:
        """The file's bytes from `address` to the end of its mapping."""
        mapping = self.mapping_at(address)
        if not mapping or address - mapping.address >= mapping.file_size:
            return Span.of_zeros(0)
        return self.data.part(mapping.offset, mapping.file_size).part(address - mapping.address)


def wrapper_slots(section: SectionView) -> Iterator[tuple[int, int]]:
    """The address and the stored value of the pointer in each wrapper of a section."""
    content, position = section.data.read(), 0
    while position + _WRAPPER_SIZE <= len(content):
        if _WRAPPER_MAGIC.match(content, position):
            stored = int.from_bytes(content[position + 8 : position + 16], "little")
            yield section.address + position + 8, stored
            position += _WRAPPER_SIZE
        else:
            position += 8


def payloads(data: Span, owned: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Of each file range outside `owned` that holds data, the part from its first to its last."""
    for start, end in gaps(owned, 0, len(data)):
        first = last = None
        for offset in range(start, end, CHUNK):
            chunk = data.read(offset, min(CHUNK, end - offset))
            if (found := _PAYLOAD.search(chunk)) and (backwards := _PAYLOAD.search(chunk[::-1])):
                first = offset + found.start() if first is None else first
                last = offset + len(chunk) - backwards.start()
        if first is not None and last is not None:
            yield first, last
