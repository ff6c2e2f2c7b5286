"""What a GPU loads from one library, and the one rule for when that has become worse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import HOST_ENTRY, LTO_IR, Slice
from wheelslim.gpus import drivers
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.selection import Shape, choose, choose_ptx, surely_fits
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.inventory.library import Library, LocatedContainer

Kept = Mapping[LocatedContainer, tuple[Slice, ...]]
# Containers that are built alike, so that what holds for the first holds for all.
Containers = tuple[LocatedContainer, ...]


class Level(IntEnum):
    """How a GPU comes by its code, from the worst to the best."""

    MISSING = 0
    UNCERTAIN = 1  # it runs only if Jetsons share cubins with the other GPUs of their major
    JIT = 2
    NATIVE = 3


class Regression(IntEnum):
    """How much worse a GPU is served than before, from the least to the most."""

    NONE = 0
    OLDER = 1
    JIT = 2
    LOST = 3


class Doubt(IntEnum):
    """How far a GPU depends on a slice that is not understood, from the least to the most."""

    NONE = 0
    PREFERS_OPAQUE = 1  # known code fits the GPU too
    ONLY_OPAQUE = 2


class Service(NamedTuple):
    """How a fatbin or a device link, and all that are built like it, serve a GPU."""

    level: Level
    targets: tuple[Target, ...] = ()  # the one that is loaded; for a relink, one for each object
    position: int | None = None  # of the slice that is loaded; None for a relink
    driver: int = 0
    doubt: Doubt = Doubt.NONE

    @property
    def runs(self) -> bool:
        """Whether the GPU surely has code."""
        return self.level >= Level.JIT

    @property
    def number(self) -> float:
        """The architecture of the target that is loaded; for a relink, the mean."""
        return sum(target.number for target in self.targets) / max(len(self.targets), 1)

    @property
    def native_share(self) -> float:
        """The share of its slices that are machine code. A relink may mix cubins with PTX."""
        return sum(not target.virtual for target in self.targets) / max(len(self.targets), 1)

    def regression_from(self, before: Service) -> Regression:
        """How much worse this is than `before`."""
        if self.level < min(before.level, Level.JIT):
            return Regression.LOST
        if before.level and self.doubt > before.doubt:
            return Regression.LOST  # a slice that is not understood is no replacement
        if self.level > before.level:
            return Regression.NONE
        if self.native_share < before.native_share:
            return Regression.JIT
        return Regression.OLDER if self.number < before.number else Regression.NONE


NO_SERVICE = Service(Level.MISSING)


class DeviceCode:
    """A library's containers, each with all its slices or with those that a plan keeps.

    A library may have thousands of containers, built in a few ways. Each way is judged once.
    """

    def __init__(
        self,
        library: Library,
        kept: Kept | None = None,
        whole: DeviceCode | None = None,
        codecs: Mapping[Slice, Codec] | None = None,
        has_losses: bool = False,
    ) -> None:
        """`whole` is the code with all its slices. With `has_losses`, it is compared with that."""
        self.library = library
        self.kept: Kept = kept or {
            located: located.container.slices for located in library.containers
        }
        self.whole = whole or self
        self._has_losses = has_losses
        self._codecs = codecs or {}
        self._links = [located for located in self.kept if located.role == "linked"]
        self._objects = [located for located in self.kept if located.role == "object"]
        self._services: dict[tuple[LocatedContainer, Gpu], Service | None] = {}
        self._lost_kernels: dict[Gpu, dict[LocatedContainer, frozenset[str]]] = {}

    @cached_property
    def groups(self) -> list[Containers]:
        """All the containers, with those that are built alike together."""
        found: dict[Hashable, list[LocatedContainer]] = defaultdict(list)
        if self.whole is self:
            for located in self.kept:
                found[self._way_built(located)].append(located)
        else:
            for number, alike in enumerate(self.whole.groups):
                for located in alike:
                    slices = self.kept[located]
                    positions = tuple(map(self.whole.kept[located].index, slices))
                    found[number, positions, tuple(map(self._codecs.get, slices))].append(located)
        return [tuple(alike) for alike in found.values()]

    @cached_property
    def judged(self) -> list[Containers]:
        """The groups that count. With -rdc, the linked fatbin counts in place of its objects'."""
        return [alike for alike in self.groups if not (alike[0].role == "object" and self._links)]

    @cached_property
    def _first_alike(self) -> Mapping[LocatedContainer, LocatedContainer]:
        return {located: alike[0] for alike in self.groups for located in alike}

    def slices(self) -> Iterator[Slice]:
        """Every slice that is kept."""
        return (slice_ for slices in self.kept.values() for slice_ in slices)

    def narrowed(self, kept: Kept) -> DeviceCode:
        """The same library with only these slices."""
        if kept == self.kept:
            return self
        return DeviceCode(self.library, kept, self.whole, has_losses=True)

    def without(self, gone: Collection[Slice]) -> DeviceCode:
        """The same library, less these slices."""
        return self.narrowed(
            {at: tuple(s for s in slices if s not in gone) for at, slices in self.kept.items()}
        )

    def recoded(self, codecs: Mapping[Slice, Codec]) -> DeviceCode:
        """The same slices, some of them in other codecs."""
        if not self._codecs and all(slice_.codec == codec for slice_, codec in codecs.items()):
            return self
        return DeviceCode(self.library, self.kept, self.whole, codecs, self._has_losses)

    def as_installed(self, absent: Collection[Slice]) -> DeviceCode:
        """The library of a user who lacks these slices. It is not compared with the original."""
        return DeviceCode(self.library, self.without(absent).kept, self.whole, self._codecs)

    def loaded_by(self, gpus: Iterable[Gpu]) -> set[Slice]:
        """Every slice that one of these GPUs may load."""
        gpus = list(gpus)
        relinking = [gpu for gpu in gpus if not self._links_are_final(gpu)]
        loaded: set[Slice] = set()
        for alike in self.groups:
            shape = self._trusted_shape(alike[0])
            loaders = relinking if alike[0].role == "object" else gpus
            positions = {position for gpu in loaders for position in choose(shape, gpu)}
            loaded.update(self._slices_at(alike, positions))
        return loaded

    def unreachable(self, gpus: Iterable[Gpu]) -> dict[Slice, LocatedContainer]:
        """The slices that none of `gpus` would load. For AMD, that can never be known."""
        alive = self.loaded_by(gpus)
        return {
            slice_: located
            for located, slice_ in self.library.slices()
            if not (slice_ in alive or slice_.opaque) and located.container.vendor == NVIDIA
        }

    def ptx_for(self, spec: ArchSpec) -> set[Slice]:
        """The PTX that serves this item's GPU and newer ones."""
        found: set[Slice] = set()
        for alike in self.groups:
            positions = choose_ptx(self._trusted_shape(alike[0]), spec.gpu, spec.suffix)
            found.update(self._slices_at(alike, positions))
        return found

    def wanted_by(self, specs: Iterable[ArchSpec]) -> set[Slice]:
        """The slices that a list such as --arch asks for."""
        wanted: set[Slice] = set()
        for spec in specs:
            if spec.real:
                wanted |= self.loaded_by(spec.gpus)
            if spec.virtual:
                wanted |= self.ptx_for(spec)
        return wanted

    def parts_of(self, located: LocatedContainer) -> Containers:
        """Return a container, followed by the objects' containers if it is a device link."""
        return (located, *self._objects) if located.role == "linked" else (located,)

    def is_inert(self, located: LocatedContainer) -> bool:
        """Whether a container has no kernels, and a relink could give it none."""
        return located.container.inert and not self._can_relink(located)

    def holds_only_lto(self, located: LocatedContainer) -> bool:
        """Whether a container has only LTO-IR, which no GPU loads by itself."""
        slices = self.kept[located]
        return bool(slices) and all(slice_.opaque == LTO_IR for slice_ in slices)

    def services(self, gpu: Gpu) -> list[tuple[Containers, Service]]:
        """Return how each group of containers with kernels serves `gpu`, where that is known."""
        found = []
        for alike in self.judged:
            first = alike[0]
            if first.container.vendor == gpu.vendor and not self.is_inert(first):
                service = self.service(first, gpu)
                if service is not None:
                    found.append((alike, service))
        return found

    def service(self, located: LocatedContainer, gpu: Gpu) -> Service | None:
        """Return how a container serves `gpu`, or None if only unknown code could do so."""
        key = self._first_alike[located], gpu
        if key not in self._services:
            self._services[key] = self._judge(*key)
        return self._services[key]

    def loaded_slices(self, located: LocatedContainer, gpu: Gpu) -> tuple[Slice, ...]:
        """Return the slice that `gpu` loads from a container, or those that it relinks."""
        service = self.service(located, gpu)
        if service is None or not service.level:
            return ()
        if service.position is not None:
            return (self.kept[located][service.position],)
        return tuple(s for part in self._objects for s in self.loaded_slices(part, gpu))

    def lost_kernels(self, gpu: Gpu) -> Mapping[LocatedContainer, frozenset[str]]:
        """Return by container the kernels that `gpu` loses because it now loads other slices."""
        if gpu not in self._lost_kernels:
            self._lost_kernels[gpu] = dict(self._find_lost_kernels(gpu))
        return self._lost_kernels[gpu]

    def regressions(self, gpu: Gpu) -> dict[LocatedContainer, Regression]:
        """Return the containers that serve `gpu` worse than they did with all their slices."""
        if not self._has_losses:
            return {}
        found: dict[LocatedContainer, Regression] = {}
        for alike in self.judged:
            first = alike[0]
            if first.container.vendor != gpu.vendor or self.is_inert(first):
                continue
            old = self.whole.service(first, gpu)
            # A container that has become too opaque to judge no longer counts as serving the GPU.
            new = self.service(first, gpu) or NO_SERVICE
            if old is not None and (regression := new.regression_from(old)):
                found.update(dict.fromkeys(alike, regression))
        return found | dict.fromkeys(self.lost_kernels(gpu), Regression.LOST)

    def _find_lost_kernels(self, gpu: Gpu) -> Iterator[tuple[LocatedContainer, frozenset[str]]]:
        if not self._has_losses:
            return
        for alike, service in self.services(gpu):
            before = self.whole.loaded_slices(alike[0], gpu)
            if not service.level or before == self.loaded_slices(alike[0], gpu):
                continue
            for located in alike:
                before = self.whole.loaded_slices(located, gpu)
                if lost := self.library.kernels.lost(before, self.loaded_slices(located, gpu)):
                    yield located, lost

    def _way_built(self, located: LocatedContainer) -> Hashable:
        """Return all that decides how a container serves GPUs."""
        container = located.container
        slices = tuple(
            (s.target, s.opaque, container.oldest_driver(s, s.codec), s.codec, s.ptx_version)
            for s in self.kept[located]
        )
        return container.vendor, container.inert, container.toolkit, located.role, slices

    def _slices_at(self, alike: Containers, positions: Collection[int]) -> Iterator[Slice]:
        return (self.kept[located][position] for located in alike for position in positions)

    def _trusted_shape(self, located: LocatedContainer) -> Shape:
        """Return its targets. An opaque slice may serve a GPU, but never shadows another."""
        return tuple(None if slice_.opaque else slice_.target for slice_ in self.kept[located])

    def _links_are_final(self, gpu: Gpu) -> bool:
        """Whether every linked fatbin has a cubin for `gpu`, so that no object is loaded.

        All must have one, since which link an object belongs to is unknown.
        """
        host = self.library.binary
        if not self._links or (host and host.links_elsewhere):
            return False
        return all(
            any(not self.kept[link][p].is_ptx for p in surely_fits(self._trusted_shape(link), gpu))
            for link in self._links
        )

    def _can_relink(self, located: LocatedContainer) -> bool:
        return located.role == "linked" and bool(self._objects)

    def _judge(self, located: LocatedContainer, gpu: Gpu) -> Service | None:
        service = self._direct_service(located, gpu)
        if self._can_relink(located) and not service.runs:
            service = max(service, self._relinked(gpu), key=lambda s: s.level)
        if service.level:
            return service
        slices = self.kept[located]
        unsure = any(not s.target and s.opaque not in (HOST_ENTRY, LTO_IR) for s in slices)
        return None if unsure or self.holds_only_lto(located) else service

    def _direct_service(self, located: LocatedContainer, gpu: Gpu) -> Service:
        slices = self.kept[located]
        shape = tuple(slice_.target for slice_ in slices)
        sure = surely_fits(shape, gpu)
        fitting = {p: target for p in sure or choose(shape, gpu) if (target := shape[p])}
        if not fitting:
            return NO_SERVICE
        position = max(fitting, key=lambda p: (not fitting[p].virtual, fitting[p].number))
        best = slices[position]
        level = Level.UNCERTAIN if not sure else Level.JIT if best.is_ptx else Level.NATIVE
        driver = located.container.oldest_driver(best, self._codecs.get(best, best.codec))
        driver = max(driver, drivers.for_gpu(gpu.number) if gpu.vendor == NVIDIA else 0)
        doubt = Doubt.NONE
        if best.opaque:
            has_known_code = bool(choose(self._trusted_shape(located), gpu))
            doubt = Doubt.PREFERS_OPAQUE if has_known_code else Doubt.ONLY_OPAQUE
        return Service(level, (fitting[position],), position, driver, doubt)

    def _relinked(self, gpu: Gpu) -> Service:
        services = [self.service(located, gpu) or NO_SERVICE for located in self._objects]
        if not all(service.level for service in services):
            return NO_SERVICE
        return Service(
            level=min(service.level for service in services),
            targets=tuple(target for service in services for target in service.targets),
            driver=max(service.driver for service in services),
            doubt=max(service.doubt for service in services),
        )
