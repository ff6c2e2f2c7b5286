"""The `Plan`: what is to happen to each library and each slice of an input.

A plan is never modified. A later stage that has to deviate from it makes a new one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.binary import Detach
from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import Concatenation, Slice
from wheelslim.gpus.table import NVIDIA, ZSTD_DRIVER
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Cause, LeftAlone, Library, LocatedContainer
from wheelslim.options.model import LibraryOptions, SlimmingOptions
from wheelslim.plan.removals import Removals, find_removals

# The members that turned out to be impossible or useless to edit, each with the reason.
Obstacles = Mapping[str, LeftAlone]
# For each member that a split changes, the containers that move to the add-ons.
Detachments = Mapping[str, Detach]
_CUDA_13 = 13


class Fate(Enum):
    """Whether a slice is kept, moved to an add-on or dropped, and why it is dropped."""

    KEPT = auto()
    DETACHED = auto()  # moved out of the library by a split
    UNREACHABLE = auto()  # dropped, since no GPU would load it
    TWIN = auto()  # dropped, since a cubin of the same capability holds the same code
    UNWANTED = auto()  # dropped because of --arch or --drop-arch


class SlicePlan(NamedTuple):
    """What is to happen to one slice: whether it stays, is stripped, and may be recompressed."""

    fate: Fate
    strip_debug: bool = False
    codec: Codec | None = None  # the codec that it may be recompressed with; None keeps its bytes


@dataclass(frozen=True, eq=False)
class LibraryPlan:
    """What is to happen to one library. Identical copies with equal options share one plan."""

    names: tuple[str, ...]
    options: LibraryOptions
    gpus: Sequence[Gpu]  # every GPU on which a user might try to run the input
    before: DeviceCode  # all the library's slices
    after: DeviceCode  # the slices that are kept
    left_alone: LeftAlone | None = None
    detach: Detach | None = None  # the containers that a split moves to the add-ons
    twins: frozenset[Slice] = frozenset()  # the cubins that are dropped as duplicates
    # The slices of `nvcc --concat` that stay whole, since their members would not fit separately.
    cramped: frozenset[Concatenation] = frozenset()
    held_back: frozenset[Slice] = frozenset()  # slices that would be dropped but for `cramped`

    @property
    def library(self) -> Library:
        """The library as it is in the input."""
        return self.before.library

    @property
    def name(self) -> str:
        """The member name of the library, or of its first copy if the plan covers several."""
        return self.names[0]

    @property
    def may_change(self) -> bool:
        """Whether carrying out this plan could change the library's bytes."""
        if self.left_alone:
            return False
        return bool(self.library.containers or self.library.strippable(self.options.strip))

    def detaches(self, located: LocatedContainer) -> bool:
        """Return whether the plan moves this fatbin or bundle from the library to the add-ons."""
        return self.detach is not None and located.offset in self.detach.symbols

    def takes_apart(self, located: LocatedContainer) -> bool:
        """Return whether the slices that `nvcc --concat` merged in a fatbin are to be separated.

        They are separated if a split moves the fatbin out, or if --arch or --drop-arch names an
        NVIDIA GPU.
        """
        if self.left_alone or not located.container.is_concatenated:
            return False
        specs = (*self.options.arch, *self.options.drop_arch)
        return self.detaches(located) or any(spec.gpu.vendor == NVIDIA for spec in specs)

    # Lazy, since the size search compares thousands of plans and builds only a few.
    @cached_property
    def slices(self) -> Mapping[Slice, SlicePlan]:
        """The plan for each slice of the library, including those that are dropped."""
        kept = set(self.after.slices())
        reachable = self.before.loaded_by(self.gpus)
        plans = {}
        for located, slice_ in self.library.slices():
            if slice_ in kept:
                plans[slice_] = self._plan_for_kept(located, slice_)
            elif slice_ in self.twins:
                plans[slice_] = SlicePlan(Fate.TWIN)
            elif slice_ in reachable:
                plans[slice_] = SlicePlan(Fate.UNWANTED)
            else:
                plans[slice_] = SlicePlan(Fate.UNREACHABLE)
        return plans

    def _plan_for_kept(self, located: LocatedContainer, slice_: Slice) -> SlicePlan:
        codec = None if self.left_alone else allowed_codec(located, slice_, self.options)
        if slice_.concatenation and slice_.concatenation not in self.cramped:
            codec = "zstd" if self.takes_apart(located) else None
        fate = Fate.DETACHED if self.detaches(located) else Fate.KEPT
        strip_debug = bool(codec) and not located.stray and self.options.strip != "none"
        return SlicePlan(fate, strip_debug, codec)


@dataclass(frozen=True, eq=False)
class Plan:
    """What is to happen to one input: a plan for each library, and the members to remove."""

    inventory: Inventory
    slimming: SlimmingOptions
    obstacles: Obstacles
    detachments: Detachments
    libraries: tuple[LibraryPlan, ...]

    @cached_property
    def before(self) -> Coverage:
        """Which code each GPU loads from the input as it is."""
        return Coverage.of(self.inventory, (library.before for library in self.libraries))

    @cached_property
    def after(self) -> Coverage:
        """Which code each GPU would load from the kept slices, before any are recompressed."""
        return Coverage.of(self.inventory, (library.after for library in self.libraries))

    @cached_property
    def removals(self) -> Removals:
        """The members that the plan leaves out of the output."""
        irreplaceable = {
            name for name, reason in self.obstacles.items() if reason.cause is Cause.IRREPLACEABLE
        }
        return find_removals(self.inventory, self.slimming, irreplaceable)

    @property
    def remaining(self) -> Plan:
        """This plan, without the members that --remove names."""
        return self.without(self.removals.named)

    def copies(self, library: LibraryPlan) -> list[str]:
        """Return the member names of a library's copies, except those that the plan removes."""
        return [name for name in library.names if name not in self.removals.names]

    def without(self, members: frozenset[str]) -> Plan:
        """Return the plan as it would be if the input did not have these members."""
        if not members:
            return self
        libraries = tuple(plan for plan in self.libraries if not members.issuperset(plan.names))
        return replace(self, inventory=self.inventory.without(members), libraries=libraries)


def allowed_codec(
    located: LocatedContainer, slice_: Slice, options: LibraryOptions
) -> Codec | None:
    """Return the codec that a slice may be recompressed with, or None if it must keep its bytes."""
    container = located.container
    if located.stray:
        return None
    if container.vendor != NVIDIA:
        return container.codec  # another form of bundle may need a newer runtime
    if slice_.opaque or slice_.concatenation:
        return None
    return "zstd" if may_take_zstd(located, slice_, options) else "lz4"


def may_take_zstd(located: LocatedContainer, slice_: Slice, options: LibraryOptions) -> bool:
    """Return whether a fatbin's slice can be compressed with zstd without losing any driver.

    That holds if the slice already needs a driver that reads zstd, or if --min-driver gives up the
    older drivers.
    """
    if located.awaits_link:  # nvlink reads the slice first, and may be as old as its toolkit
        return slice_.codec == "zstd" or located.container.toolkit >= _CUDA_13
    # The driver reads only the slice that it chooses, so the fatbin's other slices do not count.
    needed = located.container.oldest_driver(slice_, slice_.codec)
    return options.allows_zstd or needed >= ZSTD_DRIVER
