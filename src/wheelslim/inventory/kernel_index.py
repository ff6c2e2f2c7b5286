"""Which kernels each slice holds, and which are lost when a GPU moves to other slices."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Container, Slice
from wheelslim.formats.kernels import KernelCode, kernels_in
from wheelslim.inventory.twin_index import TwinIndex


class KernelSet(NamedTuple):
    """The mangled names of kernels: all, those known to do work, and those known to be stubs."""

    names: frozenset[str] = frozenset()
    working: frozenset[str] = frozenset()
    stubs: frozenset[str] = frozenset()

    @classmethod
    def of(cls, kernels: Mapping[str, KernelCode]) -> KernelSet:
        """The set of one slice's kernels."""
        works = {sys.intern(name): code.works for name, code in kernels.items()}
        return cls(
            frozenset(works),
            frozenset(name for name in works if works[name]),
            frozenset(name for name in works if works[name] is False),
        )

    @classmethod
    def union(cls, sets: Iterable[KernelSet]) -> KernelSet:
        """The kernels of several slices together."""
        return cls(*(frozenset[str]().union(*column) for column in zip(*sets, strict=True)))

    def lost_in(self, other: KernelSet) -> frozenset[str]:
        """The kernels that `other` lacks, or holds only as stubs."""
        return self.names - other.names | self.working & other.stubs - other.working


class KernelIndex:
    """A library's kernels by slice. A slice is decoded when it is first asked about."""

    def __init__(self, containers: Iterable[Container], twins: TwinIndex | None = None) -> None:
        self.twins = twins or TwinIndex()  # the slices whose kernels are the very same code
        self._containers = {slice_: holder for holder in containers for slice_ in holder.slices}
        self._sets: dict[Slice, KernelSet] = {}
        self._lost: dict[tuple[tuple[Slice, ...], ...], frozenset[str]] = {}

    def __setitem__(self, slice_: Slice, kernels: KernelSet) -> None:
        self._sets[slice_] = kernels

    def __getitem__(self, slice_: Slice) -> KernelSet:
        if slice_ not in self._sets:
            try:
                (content,) = self._containers[slice_].contents([slice_])
            except MalformedError:
                content = b""  # whoever encodes or checks the slice reports that
            self[slice_] = KernelSet.of(kernels_in(slice_, content))
        return self._sets[slice_]

    def names_in(self, slices: Iterable[Slice]) -> frozenset[str]:
        """The kernels of one container, read from the slice that is quickest to decode."""
        known = [slice_ for slice_ in slices if not slice_.opaque]
        return self[min(known, key=lambda s: s.content_size)].names if known else frozenset()

    def lost(self, before: tuple[Slice, ...], after: tuple[Slice, ...]) -> frozenset[str]:
        """The kernels that a GPU loses if it loads `after` in place of `before`."""
        if before == after or any(slice_.opaque for slice_ in after):
            return frozenset()
        if len(before) == len(after) and all(
            old is new or self.twins.are_twins(old, new)
            for old, new in zip(before, after, strict=True)
        ):
            return frozenset()
        if (before, after) not in self._lost:
            old, new = (KernelSet.union(self[s] for s in slices) for slices in (before, after))
            self._lost[before, after] = old.lost_in(new)
        return self._lost[before, after]
