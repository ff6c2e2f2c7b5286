"""What a GPU loads from a library, and how well that serves it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from wheelslim.core.library import Library, Placed
from wheelslim.core.unmanaged import UnmanagedCode, describe
from wheelslim.gpu import drivers
from wheelslim.gpu.codecs import Codec
from wheelslim.gpu.kernels import demangle
from wheelslim.gpu.model import HOST_ENTRY, LTO_IR, Slice
from wheelslim.gpu.selection import Shape, choose, choose_ptx, surely_fits
from wheelslim.gpu.targets import NVIDIA, Gpu, Target

Kept = Mapping[Placed, tuple[Slice, ...]]
_KERNELS_NAMED = 5


class Level(IntEnum):
    MISSING = 0
    UNCERTAIN = 1  # it runs only if Jetsons share cubins with the other GPUs of their major
    JIT = 2
    NATIVE = 3


class Service(NamedTuple):
    """How one fatbin, or one device link, serves a GPU."""

    level: Level
    number: float = 0  # of the target that is loaded; for a relink, the mean
    slices: tuple[Slice, ...] = ()
    driver: int = 0
    lost_kernels: frozenset[str] = frozenset()  # which the slices that it loaded before had

    @property
    def runs(self) -> bool:
        return self.level >= Level.JIT

    @property
    def native_share(self) -> float:
        """A relink may mix cubins with PTX."""
        return sum(not _is_ptx(s) for s in self.slices) / max(len(self.slices), 1)


class Harm(IntEnum):
    NONE = 0
    OLDER = 1
    JIT = 2
    LOST = 3


def harm(before: Service, after: Service) -> Harm:
    if after.level < min(before.level, Level.JIT) or after.lost_kernels:
        return Harm.LOST
    if after.level > before.level:
        return Harm.NONE
    if after.native_share < before.native_share:
        return Harm.JIT
    return Harm.OLDER if after.number < before.number else Harm.NONE


class DeviceCode:
    """A library's containers, each with the slices that it keeps."""

    def __init__(
        self,
        library: Library,
        kept: Kept | None = None,
        original: DeviceCode | None = None,
        codecs: Mapping[Slice, Codec] | None = None,
    ) -> None:
        self.library = library
        self._original = original
        self._codecs = codecs or {}
        self.kept: Kept = kept or {each: each.container.slices for each in library.placed}
        # An opaque slice may serve a GPU, but is never trusted to shadow another.
        self._trusted: dict[Placed, Shape] = {
            each: tuple(None if s.opaque else s.target for s in slices)
            for each, slices in self.kept.items()
        }
        self._shapes: dict[Placed, Shape] = {
            each: tuple(s.target for s in slices) for each, slices in self.kept.items()
        }
        self._links = [each for each in self.kept if each.role == "linked"]
        self._objects = [each for each in self.kept if each.role == "object"]
        self._services: dict[Gpu, dict[Placed, Service]] = {}

    def narrowed(self, kept: Kept) -> DeviceCode:
        """The same library with only these slices."""
        return self if kept == self.kept else DeviceCode(self.library, kept, self._original or self)

    def recoded(self, codecs: Mapping[Slice, Codec]) -> DeviceCode:
        """The same slices, some of them in other codecs."""
        return DeviceCode(self.library, self.kept, self._original, codecs)

    def loads(self, gpu: Gpu) -> set[Slice]:
        """Every slice that `gpu` may load."""
        skip_objects = self._links_are_final(gpu)
        return {
            self.kept[each][position]
            for each, shape in self._trusted.items()
            if not (skip_objects and each.role == "object")
            for position in choose(shape, gpu)
        }

    def ptx_for(self, gpu: Gpu, suffix: str) -> set[Slice]:
        return {
            self.kept[each][position]
            for each, shape in self._trusted.items()
            for position in choose_ptx(shape, gpu, suffix)
        }

    def _links_are_final(self, gpu: Gpu) -> bool:
        """Relocatable code is a fallback, and which link an object belongs to is unknown."""
        host = self.library.host
        if not self._links or (host and host.links_elsewhere):
            return False
        return all(
            any(not _is_ptx(self.kept[link][p]) for p in surely_fits(self._trusted[link], gpu))
            for link in self._links
        )

    def services(self, gpu: Gpu) -> dict[Placed, Service]:
        """The service of each container that counts for `gpu`. A link speaks for its objects."""
        if gpu not in self._services:
            self._services[gpu] = self._judge_all(gpu, inert=False)
        return self._services[gpu]

    def inert_services(self, gpu: Gpu) -> dict[Placed, Service]:
        """The same for containers without kernels. Reports count them, but they decide nothing."""
        return self._judge_all(gpu, inert=True)

    def _judge_all(self, gpu: Gpu, inert: bool) -> dict[Placed, Service]:
        return {
            each: service
            for each in self.kept
            if each.container.vendor == gpu.vendor
            and not (each.role == "object" and self._links)
            and inert == (each.container.inert and not (each.role == "linked" and self._objects))
            and (service := self._judge(each, gpu)) is not None
        }

    def _judge(self, each: Placed, gpu: Gpu) -> Service | None:
        service = self._own_service(each, gpu)
        relinks = each.role == "linked" and self._objects
        if relinks and not service.runs:
            service = max(service, self._relinked(gpu), key=lambda s: s.level)
        slices = self.kept[each]
        unsure = any(not s.target and s.opaque not in (HOST_ENTRY, LTO_IR) for s in slices)
        only_lto = bool(slices) and all(s.opaque == LTO_IR for s in slices)
        if not service.level and (unsure or only_lto):
            return None
        before = self._original.services(gpu).get(each) if self._original else None
        if not (before and service.level):
            return service
        return service._replace(
            lost_kernels=self.library.kernels.lost(before.slices, service.slices)
        )

    def _own_service(self, each: Placed, gpu: Gpu) -> Service:
        sure = surely_fits(self._shapes[each], gpu)
        chosen = [self.kept[each][p] for p in sure or choose(self._shapes[each], gpu)]
        if not chosen:
            return Service(Level.MISSING)
        best = max(chosen, key=lambda s: (not _is_ptx(s), s.target.number if s.target else 0))
        level = Level.UNCERTAIN if not sure else Level.JIT if _is_ptx(best) else Level.NATIVE
        driver = each.container.driver(best, self._codecs.get(best, best.codec))
        driver = max(driver, drivers.for_gpu(gpu.number) if gpu.vendor == NVIDIA else 0)
        return Service(level, best.target.number if best.target else 0, (best,), driver)

    def _relinked(self, gpu: Gpu) -> Service:
        services = [self._own_service(each, gpu) for each in self._objects]
        if not all(service.level for service in services):
            return Service(Level.MISSING)
        return Service(
            min(service.level for service in services),
            sum(service.number for service in services) / len(services),
            tuple(slice_ for service in services for slice_ in service.slices),
            max(service.driver for service in services),
        )


def _is_ptx(slice_: Slice) -> bool:
    return bool(slice_.target and slice_.target.virtual)


def services_of(codes: Iterable[DeviceCode], gpu: Gpu) -> list[Service]:
    return [service for code in codes for service in code.services(gpu).values()]


def is_served(codes: Sequence[DeviceCode], gpu: Gpu) -> bool:
    """Whether any of the code runs on `gpu`, or is too opaque to tell."""
    services = services_of(codes, gpu)
    has_vendor = any(each.container.vendor == gpu.vendor for code in codes for each in code.kept)
    return any(service.level for service in services) if services else has_vendor


def lost_kernels(codes: Iterable[DeviceCode], gpu: Gpu) -> tuple[str, ...]:
    """The kernels that the code which `gpu` was moved to lacks, or holds only as stubs."""
    names = {name for service in services_of(codes, gpu) for name in service.lost_kernels}
    return tuple(sorted(set(map(demangle, names))))


def spell_kernels(names: Sequence[str]) -> str:
    shown = [name[:120] + "..." * (len(name) > 120) for name in names[:_KERNELS_NAMED]]
    more = f" and {len(names) - len(shown):,} more" * (len(names) > len(shown))
    return f"{'kernels' if names[1:] else 'kernel'} {', '.join(shown)}{more}"


def worst_harm(before: DeviceCode, after: DeviceCode, gpu: Gpu) -> Harm:
    """Compare two selections from the same library."""
    now = after.services(gpu)
    pairs = ((old, now[each]) for each, old in before.services(gpu).items() if each in now)
    return max((harm(old, new) for old, new in pairs), default=Harm.NONE)


def targets_in(codes: Iterable[DeviceCode]) -> list[Target]:
    found = {s.target for code in codes for slices in code.kept.values() for s in slices}
    return sorted(target for target in found if target)


def spell_targets(targets: Iterable[Target]) -> str:
    return ", ".join(map(str, targets)) or "no device code"


def spell_code(codes: Iterable[DeviceCode], unmanaged: Sequence[UnmanagedCode]) -> str:
    """All the device code that there is, for a message."""
    targets = targets_in(codes)
    parts = [spell_targets(targets)] if targets or not unmanaged else []
    return ", and ".join([*parts, *([describe(unmanaged)] if unmanaged else [])])
