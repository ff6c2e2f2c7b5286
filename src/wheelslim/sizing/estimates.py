"""What slices and hosts cost in a zipped wheel, and from that, what a plan would leave."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from wheelslim.formats.containers import Slice
from wheelslim.inventory.library import Library
from wheelslim.options.model import LibraryOptions
from wheelslim.plan.detaching import why_it_stays
from wheelslim.plan.model import LibraryPlan, Plan


@dataclass
class SliceCost:
    """The zipped bytes of one slice."""

    zipped: int
    repaired: int = 0  # once it is stripped and re-encoded
    with_zstd: int = 0  # the same, if zstd is allowed everywhere
    debug_share: float = 0.0
    kernels: dict[str, int] = field(default_factory=dict)  # bytes of code, before compression

    @property
    def stripped(self) -> float:
        """The zipped bytes without its debug info."""
        return max(1.0, self.zipped * (1 - self.debug_share))

    def follow(self, others: Sequence[SliceCost]) -> None:
        """Assume that it shrinks as `others` do."""
        self.repaired = int(self.stripped * fmean(o.repaired / o.stripped for o in others))
        self.with_zstd = int(self.stripped * fmean(o.with_zstd / o.stripped for o in others))


class HostCost(NamedTuple):
    """The bytes of a library outside its slices, by kind: host_code, host_debug and symbols."""

    installed: dict[str, int]
    zipped: dict[str, int]


@dataclass(frozen=True)
class Estimates:
    """The costs of everything in an inventory's libraries."""

    slices: Mapping[Slice, SliceCost]
    hosts: Mapping[Library, HostCost]
    faults: Mapping[Library, str]  # slices that did not decode

    def zipped(self, library: Library) -> int:
        """The zipped size of a library as it came."""
        device = sum(self.slices[slice_].zipped for _, slice_ in library.own_slices())
        return device + sum(self.hosts[library].zipped.values())

    def predict(self, plan: Plan) -> int:
        """About how large the plan's wheel would be."""
        size = plan.inventory.source.zipped_size
        for library in plan.libraries:
            before = self.zipped(library.library) if plan.inventory.source.zipped_size else 0
            size += (self._predict_library(library) - before) * len(library.names)
        return size

    def predict_detachable(self, plan: Plan) -> int:
        """About how much of the plan's wheel `split --naming extras` could move out of it."""
        return sum(
            self._after(slice_, library.options) * len(library.names)
            for library in plan.libraries
            if not why_it_stays(library)
            for located, slices in library.after.kept.items()
            if located.movable
            for slice_ in slices
        )

    def _after(self, slice_: Slice, options: LibraryOptions) -> int:
        cost = self.slices[slice_]
        return cost.with_zstd if options.allows_zstd else cost.repaired

    def _predict_library(self, plan: LibraryPlan) -> int:
        if plan.left_alone:
            return self.zipped(plan.library)
        host, options = self.hosts[plan.library].zipped, plan.options
        size = sum(self._after(slice_, options) for slice_ in plan.after.slices())
        size += host["host_code"]
        size += host["host_debug"] if options.strip == "none" else 0
        return size + (host["symbols"] if options.strip != "all" else 0)
