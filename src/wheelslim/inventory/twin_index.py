"""Find the cubins of a fatbin that duplicate one another.

Two cubins are *twins* if they have the same instructions, data and compute capability. Cubins for
sm_120a and sm_120 are often twins. A fatbin needs only the twin that more GPUs can run.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Slice
from wheelslim.formats.cuda.fatbin import decode
from wheelslim.formats.cuda.twins import CubinIdentity, identify, may_be_twins
from wheelslim.gpus.table import NVIDIA


class TwinIndex:
    """A cache of the hashes of a library's cubins, which tells which cubins are duplicates.

    Each cubin is decoded and hashed once, when it is first compared.
    """

    def __init__(self) -> None:
        self._identities: dict[Slice, CubinIdentity | None] = {}

    def __setitem__(self, slice_: Slice, identity: CubinIdentity | None) -> None:
        self._identities[slice_] = identity

    def have_same_code(self, one: Slice, other: Slice) -> bool:
        """Return whether two cubins for different targets have the same instructions and data."""
        if not _may_have_same_code(one, other):
            return False
        first = self._identity(one)
        second = self._identity(other)
        return first is not None and second is not None and first.code == second.code

    def are_twins(self, one: Slice, other: Slice) -> bool:
        """Return whether two cubins have the same code and report the same compute capability."""
        return self.have_same_code(one, other) and self._identity(one) == self._identity(other)

    def spare(self, slices: Sequence[Slice]) -> dict[Slice, Slice]:
        """Map each redundant cubin of a fatbin to the identical cubin that GPUs would load instead.

        Only a cubin of the same capability can replace another, as sm_120 replaces sm_120a. The
        reason is that a program can ask which capability was loaded, and choose its block and grid
        sizes by the answer.
        """
        replacements = {}
        for general, *others in cubins_by_capability(slices):
            if all(self.are_twins(general, other) for other in others):
                replacements.update(dict.fromkeys(others, general))
        return replacements

    def _identity(self, slice_: Slice) -> CubinIdentity | None:
        if slice_ not in self._identities:
            try:
                self[slice_] = identify(decode(slice_))
            except MalformedError:
                self[slice_] = None  # the fault is reported when the slice is encoded or checked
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
    """Return the cubins that may duplicate another cubin of their group.

    Only the targets and sizes in their headers are compared, so nothing is decoded.
    """
    candidates: set[Slice] = set()
    for group in groups:
        for one, other in combinations(group, 2):
            if _may_have_same_code(one, other):
                candidates.update((one, other))
    return candidates


def _may_have_same_code(one: Slice, other: Slice) -> bool:
    """Return whether two slices could be duplicate cubins, judging only by their headers.

    Both must be cubins of similar size. Their targets must differ, but have the same major version.
    """
    if not (one.target and other.target) or one.opaque or other.opaque:
        return False
    return (
        one.target.vendor == other.target.vendor == NVIDIA
        and not (one.is_ptx or other.is_ptx)
        and one.target != other.target
        and one.target.number // 10 == other.target.number // 10
        and may_be_twins(one.content_size, other.content_size)
    )
