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
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.library import Library, LocatedContainer

Kept = Mapping[LocatedContainer, tuple[Slice, ...]]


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
    """How one fatbin, or one device link, serves a GPU."""

    level: Level
    number: float = 0  # of the target that is loaded; for a relink, the mean
    slices: tuple[Slice, ...] = ()
    driver: int = 0
    lost_kernels: frozenset[str] = frozenset()  # which the slices that it loaded before had
    doubt: Doubt = Doubt.NONE

    @property
    def runs(self) -> bool:
        """Whether the GPU surely has code."""
        return self.level >= Level.JIT

    @property
    def native_share(self) -> float:
        """The share of its slices that are machine code. A relink may mix cubins with PTX."""
        return sum(not slice_.is_ptx for slice_ in self.slices) / max(len(self.slices), 1)

    def regression_from(self, before: Service) -> Regression:
        """How much worse this is than `before`."""
        if self.level < min(before.level, Level.JIT) or self.lost_kernels:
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
    """A library's containers, each with all its slices or with those that a plan keeps."""

    def __init__(
        self,
        library: Library,
        kept: Kept | None = None,
        original: DeviceCode | None = None,
        codecs: Mapping[Slice, Codec] | None = None,
    ) -> None:
        self.library = library
        self.kept: Kept = kept or {
            located: located.container.slices for located in library.containers
        }
        self._original = original
        self._codecs = codecs or {}
        # An opaque slice may serve a GPU, but is never trusted to shadow another.
        self._trusted: dict[LocatedContainer, Shape] = {
            located: tuple(None if s.opaque else s.target for s in slices)
            for located, slices in self.kept.items()
        }
        self._shapes: dict[LocatedContainer, Shape] = {
            located: tuple(s.target for s in slices) for located, slices in self.kept.items()
        }
        self._links = [located for located in self.kept if located.role == "linked"]
        self._objects = [located for located in self.kept if located.role == "object"]
        self._services: dict[Gpu, dict[LocatedContainer, Service]] = {}

    def slices(self) -> Iterator[Slice]:
        """Every slice that is kept."""
        return (slice_ for slices in self.kept.values() for slice_ in slices)

    def narrowed(self, kept: Kept) -> DeviceCode:
        """The same library with only these slices."""
        return self if kept == self.kept else DeviceCode(self.library, kept, self._original or self)

    def without(self, gone: Collection[Slice]) -> DeviceCode:
        """The same library, less these slices."""
        return self.narrowed(
            {at: tuple(s for s in slices if s not in gone) for at, slices in self.kept.items()}
        )

    def recoded(self, codecs: Mapping[Slice, Codec]) -> DeviceCode:
        """The same slices, some of them in other codecs."""
        if not self._codecs and all(slice_.codec == codec for slice_, codec in codecs.items()):
            return self
        return DeviceCode(self.library, self.kept, self._original, codecs)

    def as_installed(self, absent: Collection[Slice]) -> DeviceCode:
        """The library of a user who lacks these slices. It is not compared with the original."""
        return DeviceCode(self.library, self.without(absent).kept, codecs=self._codecs)

    def loaded_by(self, gpus: Iterable[Gpu]) -> set[Slice]:
        """Every slice that one of these GPUs may load."""
        loaded: set[Slice] = set()
        for gpu in gpus:
            skip_objects = self._links_are_final(gpu)
            loaded.update(
                self.kept[located][position]
                for located, shape in self._trusted.items()
                if not (skip_objects and located.role == "object")
                for position in choose(shape, gpu)
            )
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
        return {
            self.kept[located][position]
            for located, shape in self._trusted.items()
            for position in choose_ptx(shape, spec.gpu, spec.suffix)
        }

    def wanted_by(self, specs: Iterable[ArchSpec]) -> set[Slice]:
        """The slices that a list such as --arch asks for."""
        wanted: set[Slice] = set()
        for spec in specs:
            if spec.real:
                wanted |= self.loaded_by(spec.gpus)
            if spec.virtual:
                wanted |= self.ptx_for(spec)
        return wanted

    def services(self, gpu: Gpu) -> dict[LocatedContainer, Service]:
        """How each container serves `gpu`.

        With -rdc, the linked fatbin counts in place of its objects' fatbins.
        """
        if gpu not in self._services:
            self._services[gpu] = self._judge_all(gpu, inert=False)
        return self._services[gpu]

    def inert_services(self, gpu: Gpu) -> dict[LocatedContainer, Service]:
        """The same for containers without kernels. Reports count them, but they decide nothing."""
        return self._judge_all(gpu, inert=True)

    def regressions(self, gpu: Gpu) -> dict[LocatedContainer, Regression]:
        """The containers that serve `gpu` worse than they did with all their slices."""
        if not self._original:
            return {}
        before, after = self._original.services(gpu), self.services(gpu)
        found = {}
        for located, old in before.items():
            # A container that has become too opaque to judge no longer counts as serving the GPU.
            new = after.get(located, NO_SERVICE)
            if new != old and (regression := new.regression_from(old)):
                found[located] = regression
        return found

    def _links_are_final(self, gpu: Gpu) -> bool:
        """Whether every linked fatbin has a cubin for `gpu`, so that no object is loaded.

        All must have one, since which link an object belongs to is unknown.
        """
        host = self.library.host
        if not self._links or (host and host.links_elsewhere):
            return False
        return all(
            any(not self.kept[link][p].is_ptx for p in surely_fits(self._trusted[link], gpu))
            for link in self._links
        )

    def _judge_all(self, gpu: Gpu, inert: bool) -> dict[LocatedContainer, Service]:
        services: dict[LocatedContainer, Service | None] = {}
        # A library may have thousands of containers for one target each. Most GPUs miss them all.
        unserved: set[int] = set()
        for located, kind in self._judged.get((gpu.vendor, inert), ()):
            services[located] = NO_SERVICE if kind in unserved else self._judge(located, gpu)
            if services[located] is NO_SERVICE:
                unserved.add(kind)
        return {located: service for located, service in services.items() if service is not None}

    @cached_property
    def _judged(self) -> Mapping[tuple[str, bool], list[tuple[LocatedContainer, int]]]:
        """The containers that count, by vendor and inertness. Those alike share a number."""
        found = defaultdict(list)
        kinds: dict[Hashable, int] = {}
        for located, slices in self.kept.items():
            if not (located.role == "object" and self._links):
                relinks = self._can_relink(located)
                kind = (relinks, *((slice_.target, slice_.opaque) for slice_ in slices))
                key = located.container.vendor, located.container.inert and not relinks
                found[key].append((located, kinds.setdefault(kind, len(kinds))))
        return found

    def _can_relink(self, located: LocatedContainer) -> bool:
        return located.role == "linked" and bool(self._objects)

    def _judge(self, located: LocatedContainer, gpu: Gpu) -> Service | None:
        """None if the container holds code that is not understood, and nothing else that fits."""
        service = self._direct_service(located, gpu)
        if self._can_relink(located) and not service.runs:
            service = max(service, self._relinked(gpu), key=lambda s: s.level)
        slices = self.kept[located]
        if not service.level:
            unsure = any(not s.target and s.opaque not in (HOST_ENTRY, LTO_IR) for s in slices)
            only_lto = bool(slices) and all(s.opaque == LTO_IR for s in slices)
            return None if unsure or only_lto else service
        before = self._original.services(gpu).get(located) if self._original else None
        if before is None:
            return service
        lost = self.library.kernels.lost(before.slices, service.slices)
        return service._replace(lost_kernels=lost)

    def _direct_service(self, located: LocatedContainer, gpu: Gpu) -> Service:
        sure = surely_fits(self._shapes[located], gpu)
        chosen = [self.kept[located][p] for p in sure or choose(self._shapes[located], gpu)]
        if not chosen:
            return NO_SERVICE
        best = max(chosen, key=lambda s: (not s.is_ptx, s.target.number if s.target else 0))
        level = Level.UNCERTAIN if not sure else Level.JIT if best.is_ptx else Level.NATIVE
        driver = located.container.oldest_driver(best, self._codecs.get(best, best.codec))
        driver = max(driver, drivers.for_gpu(gpu.number) if gpu.vendor == NVIDIA else 0)
        doubt = Doubt.NONE
        if best.opaque:
            has_known_code = bool(choose(self._trusted[located], gpu))
            doubt = Doubt.PREFERS_OPAQUE if has_known_code else Doubt.ONLY_OPAQUE
        number = best.target.number if best.target else 0
        return Service(level, number, (best,), driver, doubt=doubt)

    def _relinked(self, gpu: Gpu) -> Service:
        services = [self._direct_service(located, gpu) for located in self._objects]
        if not all(service.level for service in services):
            return NO_SERVICE
        return Service(
            min(service.level for service in services),
            sum(service.number for service in services) / len(services),
            tuple(slice_ for service in services for slice_ in service.slices),
            max(service.driver for service in services),
            doubt=max(service.doubt for service in services),
        )
