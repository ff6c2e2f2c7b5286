"""Sort a library's containers into groups that GPUs treat alike, and weigh the code in each.

This reads slices. The groups then hold all that a verdict needs, so they stay true after a repair
has replaced the library's file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wheelslim.coverage.device_code import NO_SERVICE, Containers, DeviceCode, Service
from wheelslim.formats.containers import Slice
from wheelslim.formats.kernels import has_known_opcodes, template_of
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.reports.verdicts import Cause

EXAMPLES = 3  # how many kernels a report names for code that a GPU lacks


@dataclass(frozen=True, eq=False)
class CodeGroup:
    """Containers of one library that are built alike, and that work on the same GPUs."""

    library: Library
    containers: Containers
    size: int  # bytes of instructions, counting one slice of each container
    targets: frozenset[Target]  # those that have more than stubs
    is_inert: bool  # without kernels, so that no GPU misses it
    is_emptied: bool  # a repair has left it no slice
    services: Mapping[Gpu, Service]  # NO_SERVICE where what the GPU loads cannot work
    causes: Mapping[Gpu, Cause]  # for each GPU that cannot run it, why
    runners: frozenset[Gpu]  # the GPUs that run it, of those that others are compared with
    lost_kernels: Mapping[Gpu, frozenset[str]]  # through a move to other slices
    stubs: Mapping[Gpu, frozenset[str]]  # templates; empty unless kernels were to be named
    examples: frozenset[str]  # templates; likewise

    def runs_on(self, gpu: Gpu) -> bool:
        """Whether `gpu` surely has working code for it."""
        return self.services.get(gpu, NO_SERVICE).runs

    @property
    def is_for_no_gpu(self) -> bool:
        """Whether it was emptied, or has nothing but stubs for every target."""
        return not self.targets and "not_understood" not in self.causes.values()


class WeighedCode(NamedTuple):
    """A library's device code, with its groups."""

    code: DeviceCode
    groups: tuple[CodeGroup, ...]


def weigh(
    inventory: Inventory,
    codes: Iterable[DeviceCode],
    asked: Iterable[Gpu],
    name_kernels: bool = False,
) -> list[WeighedCode]:
    """Weigh libraries of `inventory` for its own GPUs, and for those that are `asked` about."""
    listed = {gpu for gpu in inventory.gpus if gpu.is_listed}
    # Whether a Jetson shares cubins with other GPUs is unsure, so no GPU is compared with one.
    compared = frozenset(gpu for gpu in listed if not gpu.chip.is_integrated)
    gpus = sorted(listed.union(asked))
    links = {name for library in inventory.libraries for name in library.needs.defined_links}
    weighed = []
    for code in codes:
        is_linked = code.library.needs.wanted_links <= links
        weigher = _Weigher(code, gpus, compared, is_linked, name_kernels)
        weighed.append(WeighedCode(code, weigher.groups()))
    return weighed


@dataclass(frozen=True)
class _Weigher:
    """Makes the groups of one library."""

    code: DeviceCode
    gpus: Sequence[Gpu]
    compared: frozenset[Gpu]
    is_linked: bool  # False if its relocatable code has no device link, so that it cannot load
    name_kernels: bool

    def groups(self) -> tuple[CodeGroup, ...]:
        """Divide containers that are built alike further, by their stubs and their losses."""
        losing = defaultdict(list)
        for gpu in self.gpus:
            for located in self.code.lost_kernels(gpu):
                losing[located].append(gpu)
        found: dict[Hashable, list[LocatedContainer]] = defaultdict(list)
        for number, alike in enumerate(self.code.judged):
            for located in alike:
                idle = tuple(self._is_idle(located, slice_) for slice_ in self.code.kept[located])
                found[number, idle, tuple(losing.get(located, ()))].append(located)
        return tuple(self._group(tuple(containers)) for containers in found.values())

    def _group(self, containers: Containers) -> CodeGroup:
        first = containers[0]
        services, causes, lost_kernels = {}, {}, {}
        for gpu in self.gpus:
            if gpu.vendor != first.container.vendor:
                continue
            service, cause = self._working_service(first, gpu)
            if service is not None:
                services[gpu] = service
            if cause:
                causes[gpu] = cause
            lost = self.code.lost_kernels(gpu)
            if first in lost:
                lost_kernels[gpu] = frozenset[str]().union(*(lost[each] for each in containers))
        return CodeGroup(
            library=self.code.library,
            containers=containers,
            size=sum(map(self._size, containers)),
            targets=self._working_targets(first),
            is_inert=self.code.is_inert(first),
            is_emptied=not any(self.code.kept[part] for part in self.code.parts_of(first)),
            services=services,
            causes=causes,
            runners=self.compared.intersection(services).difference(causes),
            lost_kernels=lost_kernels,
            stubs=self._stubs(containers, services) if self.name_kernels else {},
            examples=self._examples(containers) if self.name_kernels else frozenset(),
        )

    def _working_service(
        self, located: LocatedContainer, gpu: Gpu
    ) -> tuple[Service | None, Cause | None]:
        """Return how a container serves `gpu`, and the cause if the GPU cannot run it."""
        service = self.code.service(located, gpu)
        if service is None:
            return None, None if self.code.holds_only_lto(located) else "not_understood"
        if not self.is_linked:
            return NO_SERVICE, "not_linked"
        if not service.runs:
            before = self.code.whole.service(located, gpu) or NO_SERVICE
            return service, "removed" if before.level > service.level else "not_built"
        # Stubs that took the place of working kernels are reported as lost kernels.
        has_lost = located in self.code.lost_kernels(gpu)
        loaded = self.code.loaded_slices(located, gpu)
        if not has_lost and all(self._is_idle(located, slice_) for slice_ in loaded):
            return NO_SERVICE, "traps"
        return service, None

    def _is_idle(self, located: LocatedContainer, slice_: Slice) -> bool:
        """Whether a slice has nothing but stubs."""
        if located.is_host_data:
            return False  # a library may have thousands of these, so they are not decoded
        index = self.code.library.kernels
        if index.is_idle(slice_):
            return True
        if not slice_.target or slice_.is_ptx or has_known_opcodes(slice_.target):
            return False
        # Code that is not read, and is no larger than the stubs for another GPU, is stubs too.
        stubs = (s for s in located.container.slices if not s.is_ptx and index.is_idle(s))
        return any(index.code_size(slice_) <= index.code_size(stub) for stub in stubs)

    def _working_targets(self, located: LocatedContainer) -> frozenset[Target]:
        return frozenset(
            slice_.target
            for part in self.code.parts_of(located)
            for slice_ in self.code.kept[part]
            if slice_.target and not self._is_idle(part, slice_)
        )

    def _size(self, located: LocatedContainer) -> int:
        """Return the size of a container as it came. An empty device link weighs as its objects."""
        own, *objects = map(self._largest_slice, self.code.parts_of(located))
        return own or sum(objects)

    def _largest_slice(self, located: LocatedContainer) -> int:
        """Return the size of the code in the largest working cubin, or else in the largest PTX."""
        working = [s for s in located.container.slices if not self._is_idle(located, s)]
        slices = [s for s in working if s.target and not s.is_ptx] or working
        if located.is_host_data:
            return max((slice_.content_size for slice_ in slices), default=0)
        return max(map(self.code.library.kernels.code_size, slices), default=0)

    def _stubs(self, containers: Containers, gpus: Iterable[Gpu]) -> dict[Gpu, frozenset[str]]:
        """Return for each GPU the templates of the stubs that it loads from these containers."""
        code, index = self.code, self.code.library.kernels
        found = {}
        by_choice: dict[tuple[Slice, ...], frozenset[str]] = {}
        for gpu in gpus:
            choice = code.loaded_slices(containers[0], gpu)
            if choice not in by_choice:
                slices = (s for located in containers for s in code.loaded_slices(located, gpu))
                names = (name for slice_ in slices for name in index.disabled_in(slice_))
                by_choice[choice] = frozenset(map(template_of, names))
            found[gpu] = by_choice[choice]
        return found

    def _examples(self, containers: Containers) -> frozenset[str]:
        index, kept = self.code.library.kernels, self.code.kept
        names = (
            name for located in containers[:EXAMPLES] for name in index.names_in(kept[located])
        )
        # CUB puts its empty kernel in nearly every fatbin.
        return frozenset(name for name in map(template_of, names) if "EmptyKernel" not in name)
