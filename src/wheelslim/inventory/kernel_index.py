"""Tell which kernels each slice of a library holds, and which of those kernels are stubs.

A *stub* is a kernel that only returns or traps. When `#if __CUDA_ARCH__` leaves out a kernel's body
for some target, the kernel is a stub on that target.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Container, Slice
from wheelslim.formats.kernels import KernelCode, code_size, kernels_in
from wheelslim.inventory.twin_index import TwinIndex


class KernelSet(NamedTuple):
    """The mangled names of the kernels in one or more slices, split into working ones and stubs."""

    names: frozenset[str] = frozenset()  # all of them
    working: frozenset[str] = frozenset()  # known to do work
    stubs: frozenset[str] = frozenset()  # known to only return or trap
    traps: frozenset[str] = frozenset()  # the stubs that end in an error

    @classmethod
    def of(cls, kernels: Mapping[str, KernelCode]) -> KernelSet:
        """Return the `KernelSet` for the kernels that were read from one slice."""
        works = {sys.intern(name): code.works for name, code in kernels.items()}
        return cls(
            names=frozenset(works),
            working=frozenset(name for name in works if works[name]),
            stubs=frozenset(name for name in works if works[name] is False),
            traps=frozenset(name for name in works if kernels[name].traps),
        )

    @classmethod
    def union(cls, sets: Iterable[KernelSet]) -> KernelSet:
        """Merge several sets of kernels into one, field by field."""
        fields = zip(*sets, strict=True)
        return cls(*(frozenset[str]().union(*values) for values in fields))

    def __reduce__(self) -> tuple[Any, ...]:
        # Names are interned on unpickling, so that the slices of a fatbin share their long names.
        return _interned, tuple(self)

    def lost_in(self, other: KernelSet) -> frozenset[str]:
        """Return the kernels that a GPU loses if it loads `other` instead of this set.

        A kernel is lost if `other` lacks it, or if it does work in this set but not in `other`.
        """
        missing = self.names - other.names
        only_stubs = other.stubs - other.working
        return missing | (self.working & only_stubs)


def _interned(*fields: frozenset[str]) -> KernelSet:
    return KernelSet(*(frozenset(map(sys.intern, names)) for names in fields))


class KernelIndex:
    """A cache of the kernels in each slice of a library. A slice is decoded on first use."""

    def __init__(self, containers: Iterable[Container], twins: TwinIndex | None = None) -> None:
        self.twins = twins or TwinIndex()
        self._containers = {slice_: holder for holder in containers for slice_ in holder.slices}
        self._sets: dict[Slice, KernelSet] = {}
        self._lost: dict[tuple[tuple[Slice, ...], ...], frozenset[str]] = {}
        self._idle: dict[Slice, bool] = {}
        self._code_sizes: dict[Slice, int] = {}

    def __setitem__(self, slice_: Slice, kernels: KernelSet) -> None:
        self._sets[slice_] = kernels

    def __getitem__(self, slice_: Slice) -> KernelSet:
        if slice_ not in self._sets:
            self._read(slice_)
        return self._sets[slice_]

    def code_size(self, slice_: Slice) -> int:
        """Return the size of a slice's instructions, in bytes."""
        if slice_ not in self._code_sizes:
            self._read(slice_)
        return self._code_sizes[slice_]

    def note_code_size(self, slice_: Slice, size: int) -> None:
        """Remember the size of a slice's instructions, so that `code_size` need not decode it."""
        self._code_sizes[slice_] = size

    def _read(self, slice_: Slice) -> None:
        try:
            (content,) = self._containers[slice_].contents([slice_])
        except MalformedError:
            content = b""  # the fault is reported when the slice is encoded or checked
        self[slice_] = KernelSet.of(kernels_in(slice_, content))
        self._code_sizes[slice_] = code_size(slice_, content)

    def names_in(self, slices: Iterable[Slice]) -> frozenset[str]:
        """Return the kernel names of a fatbin or bundle, given its `slices`.

        Only the smallest readable slice is decoded.
        """
        readable = [slice_ for slice_ in slices if _has_readable_kernels(slice_)]
        if not readable:
            return frozenset()
        smallest = min(readable, key=lambda slice_: slice_.content_size)
        return self[smallest].names

    def disabled_in(self, slice_: Slice) -> frozenset[str]:
        """Return the kernels that the build disabled for this slice's target.

        A kernel is disabled if it only traps. It is also disabled if it only returns in this slice,
        but does work in another slice of the same fatbin or bundle. A kernel that only returns in
        every slice is assumed to be empty on purpose.
        """
        kernels = self[slice_]
        disabled = kernels.traps
        if empty := kernels.stubs - kernels.traps:
            for other in self._containers[slice_].slices:
                disabled |= empty & self[other].working
        return disabled

    def is_idle(self, slice_: Slice) -> bool:
        """Return whether none of a slice's kernels does work, and at least one was disabled.

        `disabled_in` says when a kernel is disabled, as opposed to empty on purpose.
        """
        if slice_ not in self._idle:
            kernels = self[slice_]
            self._idle[slice_] = kernels.names == kernels.stubs and bool(self.disabled_in(slice_))
        return self._idle[slice_]

    def note_work(self, slice_: Slice) -> None:
        """Remember that a slice has code that does work, so that `is_idle` need not decode it."""
        self._idle[slice_] = False

    def lost(self, before: tuple[Slice, ...], after: tuple[Slice, ...]) -> frozenset[str]:
        """Return the kernels that a GPU loses if it loads the slices `after` instead of `before`.

        The result is empty if the kernels of `after` cannot be read.
        """
        if before == after or not all(_has_readable_kernels(slice_) for slice_ in after):
            return frozenset()
        if len(before) == len(after) and all(
            old is new or self.twins.have_same_code(old, new)
            for old, new in zip(before, after, strict=True)
        ):
            return frozenset()
        if (before, after) not in self._lost:
            old_kernels = KernelSet.union(self[slice_] for slice_ in before)
            new_kernels = KernelSet.union(self[slice_] for slice_ in after)
            self._lost[before, after] = old_kernels.lost_in(new_kernels)
        return self._lost[before, after]


def _has_readable_kernels(slice_: Slice) -> bool:
    return not (slice_.opaque or slice_.is_bytecode)
