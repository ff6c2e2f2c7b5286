"""Group a library's fatbins by the GPUs that run them, and measure the code in each group.

HIP bundles are treated like fatbins, and "container" means either. A stub is a kernel that only
traps, prints or returns.

This step reads slices from the library's file, and stores all that a verdict needs in the groups.
So the groups stay valid after a repair has replaced that file.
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
    """A library's fatbins or bundles that share the same targets and work on the same GPUs."""

    library: Library
    containers: Containers
    size: int  # bytes of instructions, counting one slice of each container
    targets: frozenset[Target]  # the targets whose slices have more than stubs
    is_inert: bool  # the containers have no kernels, so no GPU needs them
    is_emptied: bool  # a repair has dropped all their slices
    services: Mapping[Gpu, Service]  # NO_SERVICE if the GPU loads code that cannot work
    causes: Mapping[Gpu, Cause]  # the reason, for each GPU that cannot run the group
    runners: frozenset[Gpu]  # the GPUs that run the group, except Jetsons and unlisted GPUs
    lost_kernels: Mapping[Gpu, frozenset[str]]  # what a GPU loses by falling back on other slices
    # The last two hold kernel templates, and are empty unless `weigh` was given `name_kernels`.
    stubs: Mapping[Gpu, frozenset[str]]  # the kernels that are stubs on each GPU
    examples: frozenset[str]  # some of the group's kernels, for a report to name

    def runs_on(self, gpu: Gpu) -> bool:
        """Return whether the group has working code that `gpu` is certain to run."""
        return self.services.get(gpu, NO_SERVICE).runs

    @property
    def is_for_no_gpu(self) -> bool:
        """Whether the group is known to work on no GPU.

        That holds if no kept slice has both a known target and a kernel that does work. But the
        answer is False if the group has code that wheelslim does not understand, since that code
        may work.
        """
        return not self.targets and "not_understood" not in self.causes.values()


def total_code_size(groups: Iterable[CodeGroup]) -> int:
    """Return the bytes of instructions in all of `groups` together."""
    return sum(group.size for group in groups)


class WeighedCode(NamedTuple):
    """A library's device code, divided into groups whose sizes have been measured."""

    code: DeviceCode
    groups: tuple[CodeGroup, ...]


def weigh(
    inventory: Inventory,
    codes: Iterable[DeviceCode],
    asked: Iterable[Gpu],
    name_kernels: bool = False,
) -> list[WeighedCode]:
    """Group and measure the device code of each library in `codes`, which come from `inventory`.

    Each group records what a GPU loads from it. It does so for the `asked` GPUs, and for every GPU
    that a report on `inventory` could list. With `name_kernels`, each group also records a few
    kernel names, and the names of its stubs (kernels that do no work).
    """
    listed = {gpu for gpu in inventory.gpus if gpu.is_listed}
    # Whether a Jetson shares cubins with other GPUs is unsure, so no GPU is compared with one.
    compared = frozenset(gpu for gpu in listed if not gpu.chip.is_integrated)
    gpus = sorted(listed.union(asked))
    defined_links = {
        name for library in inventory.libraries for name in library.needs.defined_links
    }
    weighed = []
    for code in codes:
        is_linked = code.library.needs.wanted_links <= defined_links
        weigher = _Weigher(code, gpus, compared, is_linked, name_kernels)
        weighed.append(WeighedCode(code, weigher.groups()))
    return weighed


@dataclass(frozen=True)
class _Weigher:
    """The builder of one library's `CodeGroup` objects."""

    code: DeviceCode
    gpus: Sequence[Gpu]
    compared: frozenset[Gpu]  # the GPUs that may appear in `CodeGroup.runners`
    is_linked: bool  # False if the library's -rdc code lacks its device link, and so cannot load
    name_kernels: bool

    def groups(self) -> tuple[CodeGroup, ...]:
        """Return the library's fatbins and bundles, in groups that every GPU treats alike.

        Equal targets are not enough. Within a group, the same slices hold only stubs (kernels that
        do no work), and the same GPUs have lost kernels.
        """
        losing_gpus = defaultdict(list)
        for gpu in self.gpus:
            for located in self.code.lost_kernels(gpu):
                losing_gpus[located].append(gpu)
        found: dict[Hashable, list[LocatedContainer]] = defaultdict(list)
        for number, alike in enumerate(self.code.judged):
            for located in alike:
                stubbed = tuple(
                    self._has_only_stubs(located, slice_) for slice_ in self.code.kept[located]
                )
                found[number, stubbed, tuple(losing_gpus.get(located, ()))].append(located)
        return tuple(self._group(tuple(containers)) for containers in found.values())

    def _group(self, containers: Containers) -> CodeGroup:
        """Return the `CodeGroup` of containers that every GPU treats alike."""
        first = containers[0]
        services = {}
        causes = {}
        lost_kernels = {}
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
            size=sum(self._size(located) for located in containers),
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
        """Return a pair: what `gpu` loads from a fatbin or bundle, and why it cannot run that.

        The first item is None if wheelslim cannot tell. It is `NO_SERVICE` if the library lacks its
        -rdc device link, or if the loaded kernels only trap or return. The second item is None if
        the GPU runs the code, or if the fatbin holds only LTO-IR.
        """
        service = self.code.service(located, gpu)
        if service is None:
            if self.code.holds_only_lto(located):
                return None, None
            return None, "not_understood"
        if not self.is_linked:
            return NO_SERVICE, "not_linked"
        if not service.runs:
            before = self.code.whole.service(located, gpu) or NO_SERVICE
            cause: Cause = "removed" if before.level > service.level else "not_built"
            return service, cause
        # Stubs that took the place of working kernels are reported as lost kernels.
        has_lost = located in self.code.lost_kernels(gpu)
        loaded = self.code.loaded_slices(located, gpu)
        if not has_lost and all(self._has_only_stubs(located, slice_) for slice_ in loaded):
            return NO_SERVICE, "traps"
        return service, None

    def _has_only_stubs(self, located: LocatedContainer, slice_: Slice) -> bool:
        """Return whether every kernel in a slice is a stub, which only traps, prints or returns."""
        if located.is_host_data:
            return False  # a library may have thousands of these, so they are not decoded
        index = self.code.library.kernels
        if index.is_idle(slice_):
            return True
        if not slice_.target or slice_.is_ptx or has_known_opcodes(slice_.target):
            return False
        # These instructions cannot be read. If the slice is no larger than another target's slice
        # of stubs, it is taken to be stubs too.
        stubs = (s for s in located.container.slices if not s.is_ptx and index.is_idle(s))
        return any(index.code_size(slice_) <= index.code_size(stub) for stub in stubs)

    def _working_targets(self, located: LocatedContainer) -> frozenset[Target]:
        """Return the targets of a container's kept slices. Skip slices whose kernels do no work."""
        return frozenset(
            slice_.target
            for part in self.code.parts_of(located)
            for slice_ in self.code.kept[part]
            if slice_.target and not self._has_only_stubs(part, slice_)
        )

    def _size(self, located: LocatedContainer) -> int:
        """Return the bytes of instructions in the largest original slice of a fatbin or bundle.

        A fatbin from an -rdc device link may have no code. Then return the sum of that measure over
        all the library's object fatbins.
        """
        own, *objects = [self._largest_slice(part) for part in self.code.parts_of(located)]
        return own or sum(objects)

    def _largest_slice(self, located: LocatedContainer) -> int:
        """Return the code size of a container's largest working cubin, or else its largest PTX."""
        working = [s for s in located.container.slices if not self._has_only_stubs(located, s)]
        slices = [s for s in working if s.target and not s.is_ptx] or working
        if located.is_host_data:
            return max((slice_.content_size for slice_ in slices), default=0)
        return max((self.code.library.kernels.code_size(slice_) for slice_ in slices), default=0)

    def _stubs(self, containers: Containers, gpus: Iterable[Gpu]) -> dict[Gpu, frozenset[str]]:
        """Map each GPU to the kernels in `containers` that the build disabled for that GPU.

        The kernel names have no template arguments.
        """
        code = self.code
        index = code.library.kernels
        found = {}
        by_choice: dict[tuple[Slice, ...], frozenset[str]] = {}
        for gpu in gpus:
            choice = code.loaded_slices(containers[0], gpu)
            if choice not in by_choice:
                slices = (s for located in containers for s in code.loaded_slices(located, gpu))
                names = (name for slice_ in slices for name in index.disabled_in(slice_))
                by_choice[choice] = frozenset(template_of(name) for name in names)
            found[gpu] = by_choice[choice]
        return found

    def _examples(self, containers: Containers) -> frozenset[str]:
        """Return kernel names, without template arguments, from the first few of `containers`."""
        templates: set[str] = set()
        for located in containers[:EXAMPLES]:
            names = self.code.library.kernels.names_in(self.code.kept[located])
            templates.update(template_of(name) for name in names)
        # CUB puts its empty kernel in nearly every fatbin.
        return frozenset(name for name in templates if "EmptyKernel" not in name)
