"""Work out what a GPU loads from one library, and whether dropping slices makes that worse.

A container is a fatbin or a HIP bundle, and a slice is its code for one target. An opaque slice is
one that wheelslim does not understand.

A library built with -rdc has a fatbin for each object file (role "object"), and one from the device
link (role "linked"). If the linked fatbin has no code for a GPU, the driver links the objects'
fatbins at load time, which is called a relink here.
"""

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

Kept = Mapping[LocatedContainer, tuple[Slice, ...]]  # the slices that each container keeps
# A group of containers that are built alike. Judging the first one judges them all.
Containers = tuple[LocatedContainer, ...]


class Level(IntEnum):
    """The kind of code that a fatbin or bundle has for a GPU, ordered from worst to best."""

    MISSING = 0  # no slice fits the GPU
    UNCERTAIN = 1  # a slice fits only if Jetsons share cubins with other GPUs of their major
    JIT = 2  # the code is compiled at load time
    NATIVE = 3  # the GPU loads machine code


class Regression(IntEnum):
    """How much worse off an edit of a fatbin or bundle leaves a GPU. A higher value is worse."""

    NONE = 0
    OLDER = 1  # the GPU now loads code that was built for an older architecture
    JIT = 2  # the GPU now compiles PTX where it had machine code
    LOST = 3  # the GPU loses the container, or some of its kernels


class Doubt(IntEnum):
    """How much a GPU depends on a slice that wheelslim does not understand. Higher is worse."""

    NONE = 0
    PREFERS_OPAQUE = 1  # the GPU would pick such a slice, but an understood slice fits too
    ONLY_OPAQUE = 2  # no understood slice fits the GPU


class Service(NamedTuple):
    """What one GPU loads from one fatbin or HIP bundle, and which driver that code needs."""

    level: Level
    targets: tuple[Target, ...] = ()  # of the loaded slice; for a relink, one for each object
    position: int | None = None  # the index of the loaded slice; None for a relink or no slice
    driver: int = 0  # the oldest driver that loads the code on this GPU; 0 if unknown
    doubt: Doubt = Doubt.NONE

    @property
    def runs(self) -> bool:
        """Whether the container has code that the GPU is certain to run, natively or by JIT."""
        return self.level >= Level.JIT

    @property
    def may_run(self) -> bool:
        """Whether the GPU can load a slice, or might be able to.

        The doubtful case is a Jetson's cubin on another GPU, or the reverse. It is not confirmed
        that such a cubin loads.
        """
        return self.level is not Level.MISSING

    @property
    def number(self) -> float:
        """The architecture number of the loaded slice, such as 90 for sm_90, or 0 if none loads.

        If the driver links -rdc objects at load time, the GPU loads one slice from each object.
        The number is then their mean, so that two results can still be ranked by one number.
        """
        return sum(target.number for target in self.targets) / max(len(self.targets), 1)

    @property
    def native_share(self) -> float:
        """The fraction of the slices loaded by the GPU that are machine code and not PTX."""
        native = [target for target in self.targets if not target.virtual]
        return len(native) / max(len(self.targets), 1)

    def regression_from(self, before: Service) -> Regression:
        """Return how much worse the code that the GPU loads now is than what it loaded `before`."""
        if self.level < min(before.level, Level.JIT):
            return Regression.LOST
        if before.may_run and self.doubt > before.doubt:
            return Regression.LOST  # a slice that is not understood is no replacement
        if self.level > before.level:
            return Regression.NONE
        if self.native_share < before.native_share:
            return Regression.JIT
        return Regression.OLDER if self.number < before.number else Regression.NONE


NO_SERVICE = Service(Level.MISSING)


class DeviceCode:
    """The device code of one library: either all its slices, or only those that a plan keeps.

    The methods say which slices each GPU loads. A library may have thousands of containers (fatbins
    or HIP bundles), but most have the same targets and codecs. Such containers form a group, and
    each group is judged only once.
    """

    def __init__(
        self,
        library: Library,
        kept: Kept | None = None,
        whole: DeviceCode | None = None,
        codecs: Mapping[Slice, Codec] | None = None,
        has_losses: bool = False,
    ) -> None:
        """Describe `library` with the `kept` slices, which are all of them by default.

        `whole` is the library's original, unedited `DeviceCode`. `codecs` has the new codec of each
        slice that is encoded again. `regressions` and `lost_kernels` compare with `whole` only if
        `has_losses` is set, and otherwise find nothing.
        """
        self.library = library
        if not kept:
            kept = {located: located.container.slices for located in library.containers}
        self.kept: Kept = kept
        self.whole = whole or self
        self._has_losses = has_losses
        self._codecs = codecs or {}
        self._links = [located for located in self.kept if located.role == "linked"]
        self._objects = [located for located in self.kept if located.role == "object"]
        self._services: dict[tuple[LocatedContainer, Gpu], Service | None] = {}
        self._lost_kernels: dict[Gpu, dict[LocatedContainer, frozenset[str]]] = {}

    @cached_property
    def groups(self) -> list[Containers]:
        """The library's fatbins and bundles, in groups. Any GPU treats a group's members alike."""
        found: dict[Hashable, list[LocatedContainer]] = defaultdict(list)
        if self.whole is self:
            for located in self.kept:
                found[self._way_built(located)].append(located)
        else:
            for number, alike in enumerate(self.whole.groups):
                for located in alike:
                    found[number, self._way_edited(located)].append(located)
        return [tuple(alike) for alike in found.values()]

    @cached_property
    def judged(self) -> list[Containers]:
        """The groups of fatbins or bundles that decide whether a GPU runs the library.

        These are all the groups, unless the library has a fatbin from an -rdc device link. Then the
        fatbins of the object files are left out, because they are judged as parts of the linked
        fatbin.
        """
        if not self._links:
            return self.groups
        return [alike for alike in self.groups if alike[0].role != "object"]

    @cached_property
    def _representatives(self) -> Mapping[LocatedContainer, LocatedContainer]:
        """A map from each container to the first container of its group."""
        return {located: alike[0] for alike in self.groups for located in alike}

    def slices(self) -> Iterator[Slice]:
        """Return the kept slices of all the containers."""
        return (slice_ for slices in self.kept.values() for slice_ in slices)

    def narrowed(self, kept: Kept) -> DeviceCode:
        """Return the library's device code with only the `kept` slices, as a repair leaves it."""
        if kept == self.kept:
            return self
        return DeviceCode(self.library, kept, self.whole, has_losses=True)

    def without(self, gone: Collection[Slice]) -> DeviceCode:
        """Return the library's device code with the slices in `gone` dropped."""
        kept = {
            located: tuple(slice_ for slice_ in slices if slice_ not in gone)
            for located, slices in self.kept.items()
        }
        return self.narrowed(kept)

    def recoded(self, codecs: Mapping[Slice, Codec]) -> DeviceCode:
        """Return the library's device code with each slice in `codecs` given that new codec."""
        if not self._codecs and all(slice_.codec == codec for slice_, codec in codecs.items()):
            return self
        return DeviceCode(self.library, self.kept, self.whole, codecs, self._has_losses)

    def as_installed(self, absent: Collection[Slice]) -> DeviceCode:
        """Return the device code that a user has if the `absent` slices are not installed.

        `without` removes slices too, but its result reports regressions and lost kernels. This
        method's result reports none.
        """
        return DeviceCode(self.library, self.without(absent).kept, self.whole, self._codecs)

    def loaded_by(self, gpus: Iterable[Gpu]) -> set[Slice]:
        """Return the kept slices that any of `gpus` may load, except those in an unknown format."""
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
        """Return the slices that none of `gpus` would load, each mapped to its container.

        Slices that wheelslim does not understand are never included. Nor are AMD slices, since a
        future AMD GPU may load a generic target that no GPU loads today.
        """
        loaded = self.loaded_by(gpus)
        return {
            slice_: located
            for located, slice_ in self.library.slices()
            if slice_ not in loaded and not slice_.opaque and located.container.vendor == NVIDIA
        }

    def ptx_for(self, spec: ArchSpec) -> set[Slice]:
        """Return the PTX slices that the GPU of `spec` would load if there were no cubins."""
        found: set[Slice] = set()
        for alike in self.groups:
            positions = choose_ptx(self._trusted_shape(alike[0]), spec.gpu, spec.suffix)
            found.update(self._slices_at(alike, positions))
        return found

    def wanted_by(self, specs: Iterable[ArchSpec]) -> set[Slice]:
        """Return the slices that a GPU list, such as the value of --arch, asks to keep."""
        wanted: set[Slice] = set()
        for spec in specs:
            if spec.real:
                wanted |= self.loaded_by(spec.gpus)
            if spec.virtual:
                wanted |= self.ptx_for(spec)
        return wanted

    def parts_of(self, located: LocatedContainer) -> Containers:
        """Return `located`, followed by the fatbins that it may have been linked from.

        If an -rdc device link made `located`, all of the library's object fatbins are added, since
        the file does not say which were linked. Otherwise nothing is added.
        """
        return (located, *self._objects) if located.role == "linked" else (located,)

    def is_inert(self, located: LocatedContainer) -> bool:
        """Return whether a fatbin or bundle has no kernels.

        A fatbin from an -rdc device link is assumed to have kernels if the library also has object
        fatbins, since the driver can link those at load time.
        """
        return located.container.inert and not self._can_relink(located)

    def holds_only_lto(self, located: LocatedContainer) -> bool:
        """Return whether all kept slices of a container are LTO-IR, which no GPU loads directly."""
        slices = self.kept[located]
        return bool(slices) and all(slice_.opaque == LTO_IR for slice_ in slices)

    def services(self, gpu: Gpu) -> list[tuple[Containers, Service]]:
        """Return a pair for each group of fatbins or bundles: the group, and what `gpu` loads.

        A group is left out if it has no kernels or is for another vendor. It is also left out if
        wheelslim cannot tell what `gpu` loads from it.
        """
        found = []
        for alike in self.judged:
            first = alike[0]
            if first.container.vendor != gpu.vendor or self.is_inert(first):
                continue
            service = self.service(first, gpu)
            if service is not None:
                found.append((alike, service))
        return found

    def service(self, located: LocatedContainer, gpu: Gpu) -> Service | None:
        """Return what `gpu` loads from a fatbin or bundle, and which driver that code needs.

        Return None if wheelslim cannot tell. That happens if the only candidates for `gpu` are
        slices of unknown target, or if the fatbin holds only LTO-IR.
        """
        key = self._representatives[located], gpu
        if key not in self._services:
            self._services[key] = self._judge(*key)
        return self._services[key]

    def loaded_slices(self, located: LocatedContainer, gpu: Gpu) -> tuple[Slice, ...]:
        """Return the slices that `gpu` loads in order to run a fatbin or bundle.

        That is usually one slice, or none if the GPU can load none. If the driver has to link -rdc
        objects at load time, the result has one slice for each object.
        """
        service = self.service(located, gpu)
        if service is None or not service.may_run:
            return ()
        if service.position is not None:
            return (self.kept[located][service.position],)
        return tuple(s for part in self._objects for s in self.loaded_slices(part, gpu))

    def lost_kernels(self, gpu: Gpu) -> Mapping[LocatedContainer, frozenset[str]]:
        """Map each fatbin or bundle to the mangled names of the kernels that `gpu` lost in it.

        When its slice is dropped, a GPU may fall back on another slice. A kernel is lost if that
        other slice lacks it or has only a stub for it. A fatbin or bundle is left out if the GPU
        can now load nothing from it.
        """
        if gpu not in self._lost_kernels:
            self._lost_kernels[gpu] = dict(self._find_lost_kernels(gpu))
        return self._lost_kernels[gpu]

    def regressions(self, gpu: Gpu) -> dict[LocatedContainer, Regression]:
        """Map each fatbin or bundle that the edit made worse for `gpu` to how much worse it is."""
        if not self._has_losses:
            return {}
        found: dict[LocatedContainer, Regression] = {}
        for alike in self.judged:
            first = alike[0]
            if first.container.vendor != gpu.vendor or self.is_inert(first):
                continue
            old = self.whole.service(first, gpu)
            if old is None:
                continue
            # A container that is left with only unknown code no longer counts as serving the GPU.
            new = self.service(first, gpu) or NO_SERVICE
            if regression := new.regression_from(old):
                found.update(dict.fromkeys(alike, regression))
        return found | dict.fromkeys(self.lost_kernels(gpu), Regression.LOST)

    def _find_lost_kernels(self, gpu: Gpu) -> Iterator[tuple[LocatedContainer, frozenset[str]]]:
        """Yield (fatbin or bundle, mangled kernel names) wherever `gpu` has lost kernels."""
        if not self._has_losses:
            return
        for alike, service in self.services(gpu):
            before = self.whole.loaded_slices(alike[0], gpu)
            if not service.may_run or before == self.loaded_slices(alike[0], gpu):
                continue
            for located in alike:
                before = self.whole.loaded_slices(located, gpu)
                after = self.loaded_slices(located, gpu)
                if lost := self.library.kernels.lost(before, after):
                    yield located, lost

    def _way_built(self, located: LocatedContainer) -> Hashable:
        """Return a key for grouping fatbins and bundles. Any GPU treats equal keys alike."""
        container = located.container
        slices = tuple(
            (s.target, s.opaque, container.oldest_driver(s, s.codec), s.codec, s.ptx_version)
            for s in self.kept[located]
        )
        return container.vendor, container.inert, container.toolkit, located.role, slices

    def _way_edited(self, located: LocatedContainer) -> Hashable:
        """Return a key that says which original slices a container keeps, and in which codecs."""
        slices = self.kept[located]
        positions = tuple(map(self.whole.kept[located].index, slices))
        codecs = tuple(map(self._codecs.get, slices))
        return positions, codecs

    def _slices_at(self, alike: Containers, positions: Collection[int]) -> Iterator[Slice]:
        """Return the kept slices at these positions in each container of a group."""
        return (self.kept[located][position] for located in alike for position in positions)

    def _trusted_shape(self, located: LocatedContainer) -> Shape:
        """Return the target of each kept slice, with None for a slice in an unknown format.

        A GPU might load such a slice. Its target is hidden all the same, so that it cannot make a
        slice in a known format look unneeded.
        """
        return tuple(None if slice_.opaque else slice_.target for slice_ in self.kept[located])

    def _links_are_final(self, gpu: Gpu) -> bool:
        """Return whether `gpu` can do without the fatbins of the library's -rdc object files.

        The driver needs those fatbins only to redo the device link at load time. The result is
        False if the library has no fatbin from a device link, or if another library links its
        objects. Otherwise it is True if every linked fatbin has a cubin for `gpu`. All of them need
        one, because the file does not say which objects belong to which link.
        """
        binary = self.library.binary
        if not self._links or (binary and binary.links_elsewhere):
            return False
        return all(self._has_cubin_for(link, gpu) for link in self._links)

    def _has_cubin_for(self, located: LocatedContainer, gpu: Gpu) -> bool:
        positions = surely_fits(self._trusted_shape(located), gpu)
        return any(not self.kept[located][position].is_ptx for position in positions)

    def _can_relink(self, located: LocatedContainer) -> bool:
        return located.role == "linked" and bool(self._objects)

    def _judge(self, located: LocatedContainer, gpu: Gpu) -> Service | None:
        """Compute the result of `service`, without using the cache.

        A fatbin from an -rdc device link may have no code that `gpu` is sure to run. Then the
        fatbins of all the library's object files are tried too.
        """
        service = self._direct_service(located, gpu)
        if self._can_relink(located) and not service.runs:
            relinked = self._relinked(gpu)
            if relinked.level > service.level:
                service = relinked
        if service.may_run:
            return service
        slices = self.kept[located]
        has_unknown = any(not s.target and s.opaque not in (HOST_ENTRY, LTO_IR) for s in slices)
        if has_unknown or self.holds_only_lto(located):
            return None
        return service

    def _direct_service(self, located: LocatedContainer, gpu: Gpu) -> Service:
        """Return what `gpu` loads from this fatbin or bundle itself, ignoring any -rdc objects."""
        slices = self.kept[located]
        shape = tuple(slice_.target for slice_ in slices)
        sure = surely_fits(shape, gpu)
        fitting = {}
        for position in sure or choose(shape, gpu):
            if target := shape[position]:
                fitting[position] = target
        if not fitting:
            return NO_SERVICE
        # Where the driver's choice is not known, assume machine code, and then the newest target.
        position = max(fitting, key=lambda p: (not fitting[p].virtual, fitting[p].number))
        best = slices[position]
        if not sure:
            level = Level.UNCERTAIN
        elif best.is_ptx:
            level = Level.JIT
        else:
            level = Level.NATIVE
        driver = located.container.oldest_driver(best, self._codecs.get(best, best.codec))
        if gpu.vendor == NVIDIA:
            driver = max(driver, drivers.for_gpu(gpu.number))
        doubt = Doubt.NONE
        if best.opaque:
            has_known_code = bool(choose(self._trusted_shape(located), gpu))
            doubt = Doubt.PREFERS_OPAQUE if has_known_code else Doubt.ONLY_OPAQUE
        return Service(level, (fitting[position],), position, driver, doubt)

    def _relinked(self, gpu: Gpu) -> Service:
        """Return what `gpu` loads if the driver links the -rdc object fatbins at load time."""
        services = [self.service(located, gpu) or NO_SERVICE for located in self._objects]
        if not all(service.may_run for service in services):
            return NO_SERVICE
        return Service(
            level=min(service.level for service in services),
            targets=tuple(target for service in services for target in service.targets),
            driver=max(service.driver for service in services),
            doubt=max(service.doubt for service in services),
        )
