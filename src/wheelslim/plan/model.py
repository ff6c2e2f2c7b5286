"""A plan: what is to become of each library and each slice. Later stages never change it."""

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

# By member, why it cannot be built or replaced.
Obstacles = Mapping[str, LeftAlone]
# By member. Copies of a library have the same one.
Detachments = Mapping[str, Detach]
_CUDA_13 = 13


class Fate(Enum):
    """Where a slice goes."""

    KEPT = auto()
    DETACHED = auto()  # kept, in a device library
    UNREACHABLE = auto()  # dropped, since no GPU would load it
    TWIN = auto()  # dropped, since a cubin of the same capability holds the same code
    UNWANTED = auto()  # dropped for --arch or --drop-arch


class SlicePlan(NamedTuple):
    """What becomes of one slice."""

    fate: Fate
    strip_debug: bool = False
    codec: Codec | None = None  # the one that it may take instead of its own; None keeps its bytes


@dataclass(frozen=True, eq=False)
class LibraryPlan:
    """What becomes of the copies of one library that have the same options."""

    names: tuple[str, ...]
    options: LibraryOptions
    gpus: Sequence[Gpu]
    before: DeviceCode
    after: DeviceCode
    left_alone: LeftAlone | None = None
    detach: Detach | None = None  # the containers that move to a device library
    twins: frozenset[Slice] = frozenset()  # the cubins that `after` lacks as twins
    cramped: frozenset[Concatenation] = frozenset()  # they stay whole, for lack of room
    held_back: frozenset[Slice] = frozenset()  # they were to go, but stay with those

    @property
    def library(self) -> Library:
        """The library as it came."""
        return self.before.library

    @property
    def name(self) -> str:
        """The name of its first copy."""
        return self.names[0]

    @property
    def may_change(self) -> bool:
        """Whether building it could give other bytes."""
        has_work = self.library.containers or self.library.strippable(self.options.strip)
        return bool(has_work) and not self.left_alone

    def detaches(self, located: LocatedContainer) -> bool:
        """Return whether this container leaves the library."""
        return self.detach is not None and located.offset in self.detach.symbols

    def takes_apart(self, located: LocatedContainer) -> bool:
        """Return whether this fatbin's concatenated slices become ordinary ones, where they fit."""
        if self.left_alone or not located.container.is_concatenated:
            return False
        specs = (*self.options.arch, *self.options.drop_arch)
        return self.detaches(located) or any(spec.gpu.vendor == NVIDIA for spec in specs)

    # Lazy, since the size search weighs thousands of plans and builds a few.
    @cached_property
    def slices(self) -> Mapping[Slice, SlicePlan]:
        """The plan for each slice that the library came with."""
        kept = set(self.after.slices())
        reachable = self.before.loaded_by(self.gpus)

        def dropped(slice_: Slice) -> Fate:
            if slice_ in self.twins:
                return Fate.TWIN
            return Fate.UNWANTED if slice_ in reachable else Fate.UNREACHABLE

        return {
            slice_: self._kept(located, slice_) if slice_ in kept else SlicePlan(dropped(slice_))
            for located, slice_ in self.library.slices()
        }

    def _kept(self, located: LocatedContainer, slice_: Slice) -> SlicePlan:
        codec = None if self.left_alone else allowed_codec(located, slice_, self.options)
        if slice_.concatenation and slice_.concatenation not in self.cramped:
            codec = "zstd" if self.takes_apart(located) else None
        fate = Fate.DETACHED if self.detaches(located) else Fate.KEPT
        strip_debug = bool(codec) and not located.stray and self.options.strip != "none"
        return SlicePlan(fate, strip_debug, codec)


@dataclass(frozen=True, eq=False)
class Plan:
    """What becomes of one input."""

    inventory: Inventory
    slimming: SlimmingOptions
    obstacles: Obstacles
    detachments: Detachments
    libraries: tuple[LibraryPlan, ...]

    @cached_property
    def before(self) -> Coverage:
        """How the input serves each GPU."""
        return Coverage.of(self.inventory, (library.before for library in self.libraries))

    @cached_property
    def after(self) -> Coverage:
        """How the kept slices would, in the codecs that they came in."""
        return Coverage.of(self.inventory, (library.after for library in self.libraries))

    @cached_property
    def removals(self) -> Removals:
        """The members that it leaves out."""
        stuck = {name for name, why in self.obstacles.items() if why.cause is Cause.IRREPLACEABLE}
        return find_removals(self.inventory, self.slimming, stuck)

    @property
    def remaining(self) -> Plan:
        """The plan for what --remove leaves of the input."""
        return self.without(self.removals.named)

    def copies(self, library: LibraryPlan) -> list[str]:
        """The members of the output that hold a library."""
        return [name for name in library.names if name not in self.removals.names]

    def without(self, leaving: frozenset[str]) -> Plan:
        """The plan for an input that never had these members."""
        if not leaving:
            return self
        libraries = tuple(plan for plan in self.libraries if not leaving.issuperset(plan.names))
        return replace(self, inventory=self.inventory.without(leaving), libraries=libraries)


def allowed_codec(
    located: LocatedContainer, slice_: Slice, options: LibraryOptions
) -> Codec | None:
    """The codec that this slice may be encoded in. None if its bytes have to stay."""
    container = located.container
    if located.stray:
        return None
    if container.vendor != NVIDIA:
        return container.codec  # another form of bundle may need a newer runtime
    if slice_.opaque or slice_.concatenation:
        return None
    return "zstd" if may_take_zstd(located, slice_, options) else "lz4"


def may_take_zstd(located: LocatedContainer, slice_: Slice, options: LibraryOptions) -> bool:
    """Whether every wanted driver that loads this slice of a fatbin also reads zstd."""
    # The driver reads only the slice that it chooses, so its neighbours do not count.
    needed = located.container.oldest_driver(slice_, slice_.codec)
    if located.awaits_link:  # nvlink reads it first, and may be as old as its toolkit
        return slice_.codec == "zstd" or located.container.toolkit >= _CUDA_13
    return options.allows_zstd or needed >= ZSTD_DRIVER
