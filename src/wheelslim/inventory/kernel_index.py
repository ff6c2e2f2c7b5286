"""What a library's slices hold: their kernels, and which cubins are twins."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Container, Slice
from wheelslim.formats.cuda.fatbin import decode
from wheelslim.formats.cuda.twins import CubinIdentity, identify, may_be_twins
from wheelslim.formats.kernels import KernelCode, code_size, kernels_in
from wheelslim.gpus.table import NVIDIA


class TwinIndex:
    """Compares cubins. A cubin is decoded and hashed once, when first needed."""

    def __init__(self) -> None:
        self._identities: dict[Slice, CubinIdentity | None] = {}

    def __setitem__(self, slice_: Slice, identity: CubinIdentity | None) -> None:
        self._identities[slice_] = identity

    def have_same_code(self, one: Slice, other: Slice) -> bool:
        """Whether these are cubins for two targets, with the same instructions and data."""
        if not _are_candidates(one, other):
            return False
        first, second = self._identity(one), self._identity(other)
        return first is not None and second is not None and first.code == second.code

    def are_twins(self, one: Slice, other: Slice) -> bool:
        """Whether two cubins have the same code, and report the same capability too."""
        return self.have_same_code(one, other) and self._identity(one) == self._identity(other)

    def spare(self, slices: Sequence[Slice]) -> dict[Slice, Slice]:
        """Map each cubin that a container can do without to the twin that would replace it.

        The twin must have the same capability, as sm_120 has for sm_120a. A program can ask which
        capability was loaded for one kernel, and pick the launch shape of another by the answer.
        """
        found = {}
        for general, *others in cubins_by_capability(slices):
            if all(self.are_twins(general, other) for other in others):
                found.update(dict.fromkeys(others, general))
        return found

    def _identity(self, slice_: Slice) -> CubinIdentity | None:
        if slice_ not in self._identities:
            try:
                self[slice_] = identify(decode(slice_))
            except MalformedError:
                self[slice_] = None  # whoever encodes or checks the slice reports that
        return self._identities[slice_]


def cubins_by_capability(slices: Sequence[Slice]) -> list[list[Slice]]:
    """Group cubins by capability. Each group starts with the cubin that the most GPUs can run."""
    groups = defaultdict(list)
    for suffix in ("", "f", "a"):
        for slice_ in slices:
            target = slice_.target
            if target and target.vendor == NVIDIA and not slice_.is_ptx and target.suffix == suffix:
                groups[target.number].append(slice_)
    return list(groups.values())


def possible_twins(groups: Iterable[Iterable[Slice]]) -> set[Slice]:
    """Return the cubins whose headers allow that they have a twin in their group."""
    pairs = (pair for group in groups for pair in combinations(group, 2))
    return {slice_ for pair in pairs if _are_candidates(*pair) for slice_ in pair}


def _are_candidates(one: Slice, other: Slice) -> bool:
    if not (one.target and other.target) or one.opaque or other.opaque:
        return False
    return (
        one.target.vendor == other.target.vendor == NVIDIA
        and not (one.is_ptx or other.is_ptx)
        and one.target != other.target
        and one.target.number // 10 == other.target.number // 10
        and may_be_twins(one.content_size, other.content_size)
    )


class KernelSet(NamedTuple):
    """The mangled names of kernels: all, those known to do work, and those known to be stubs."""

    names: frozenset[str] = frozenset()
    working: frozenset[str] = frozenset()
    stubs: frozenset[str] = frozenset()
    traps: frozenset[str] = frozenset()  # those of the stubs that end in an error

    @classmethod
    def of(cls, kernels: Mapping[str, KernelCode]) -> KernelSet:
        """The set of one slice's kernels."""
        works = {sys.intern(name): code.works for name, code in kernels.items()}
        return cls(
            frozenset(works),
            frozenset(name for name in works if works[name]),
            frozenset(name for name in works if works[name] is False),
            frozenset(name for name in works if kernels[name].traps),
        )

    @classmethod
    def union(cls, sets: Iterable[KernelSet]) -> KernelSet:
        """The kernels of several slices together."""
        return cls(*(frozenset[str]().union(*column) for column in zip(*sets, strict=True)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, tuple(self)  # the slices of a fatbin then share their long names

    def lost_in(self, other: KernelSet) -> frozenset[str]:
        """The kernels that `other` lacks, or holds only as stubs."""
        return self.names - other.names | self.working & other.stubs - other.working


def _interned(*columns: frozenset[str]) -> KernelSet:
    return KernelSet(*(frozenset(map(sys.intern, names)) for names in columns))


class KernelIndex:
    """A library's kernels by slice. A slice is decoded when it is first asked about."""

    def __init__(self, containers: Iterable[Container], twins: TwinIndex | None = None) -> None:
        self.twins = twins or TwinIndex()  # the slices whose kernels are the very same code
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
        """Return the bytes of instructions in a slice."""
        if slice_ not in self._code_sizes:
            self._read(slice_)
        return self._code_sizes[slice_]

    def note_code_size(self, slice_: Slice, size: int) -> None:
        """Remember a slice's bytes of instructions, so that `code_size` need not decode it."""
        self._code_sizes[slice_] = size

    def _read(self, slice_: Slice) -> None:
        try:
            (content,) = self._containers[slice_].contents([slice_])
        except MalformedError:
            content = b""  # whoever encodes or checks the slice reports that
        self[slice_] = KernelSet.of(kernels_in(slice_, content))
        self._code_sizes[slice_] = code_size(slice_, content)

    def names_in(self, slices: Iterable[Slice]) -> frozenset[str]:
        """The kernels of one container, read from the slice that is quickest to decode."""
        known = [slice_ for slice_ in slices if not (slice_.opaque or slice_.is_bytecode)]
        return self[min(known, key=lambda s: s.content_size)].names if known else frozenset()

    def disabled_in(self, slice_: Slice) -> frozenset[str]:
        """Its stubs that trap, or that do work in another slice. Others are empty by design."""
        kernels = self[slice_]
        if quiet := kernels.stubs - kernels.traps:
            others = self._containers[slice_].slices
            return kernels.traps.union(*(quiet & self[other].working for other in others))
        return kernels.traps

    def is_idle(self, slice_: Slice) -> bool:
        """Whether all its kernels are stubs, and some of them should not be."""
        if slice_ not in self._idle:
            kernels = self[slice_]
            self._idle[slice_] = kernels.names == kernels.stubs and bool(self.disabled_in(slice_))
        return self._idle[slice_]

    def note_work(self, slice_: Slice) -> None:
        """Remember that a slice has more than stubs, so that `is_idle` need not decode it."""
        self._idle[slice_] = False

    def lost(self, before: tuple[Slice, ...], after: tuple[Slice, ...]) -> frozenset[str]:
        """The kernels that a GPU loses if it loads `after` in place of `before`."""
        if before == after or any(slice_.opaque or slice_.is_bytecode for slice_ in after):
            return frozenset()
        if len(before) == len(after) and all(
            old is new or self.twins.have_same_code(old, new)
            for old, new in zip(before, after, strict=True)
        ):
            return frozenset()
        if (before, after) not in self._lost:
            old, new = (KernelSet.union(self[s] for s in slices) for slices in (before, after))
            self._lost[before, after] = old.lost_in(new)
        return self._lost[before, after]
