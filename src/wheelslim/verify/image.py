"""A library as its loader sees it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from wheelslim.support.spans import Span


class Mapping(NamedTuple):
    address: int
    offset: int
    file_size: int
    memory_size: int
    flags: int
    alignment: int = 1


class SectionView(NamedTuple):
    name: str
    address: int
    data: Span
    loaded: bool
    traits: tuple[object, ...] = ()


@dataclass
class Image:
    data: Span
    mappings: list[Mapping]
    sections: list[SectionView] = field(default_factory=list)
    host_sections: dict[int, str] = field(default_factory=dict)  # loaded ones, by index
    facts: dict[str, object] = field(default_factory=dict)  # none of which an edit may change
    optional_facts: set[object] = field(default_factory=set)  # which may go, but never change
    headers: list[tuple[int, int]] = field(default_factory=list)  # file ranges that edits touch
    pointers: dict[int, int] = field(default_factory=dict)  # each wrapper's slot, and its target
    pointer_places: list[tuple[int, int]] = field(default_factory=list)  # as addresses
    device_ranges: list[tuple[int, int]] = field(default_factory=list)  # as addresses
    faults: list[str] = field(default_factory=list)  # what a loader would refuse

    def address_of(self, offset: int) -> int | None:
        found = (m for m in self.mappings if 0 <= offset - m.offset < m.file_size)
        return next((offset - m.offset + m.address for m in found), None)

    def mapping_at(self, address: int) -> Mapping | None:
        return next((m for m in self.mappings if 0 <= address - m.address < m.memory_size), None)

    def bytes_from(self, address: int) -> Span:
        """The file's bytes from `address` to the end of its mapping."""
        mapping = self.mapping_at(address)
        if not mapping or address - mapping.address >= mapping.file_size:
            return Span.of_zeros(0)
        return self.data.part(mapping.offset, mapping.file_size).part(address - mapping.address)
