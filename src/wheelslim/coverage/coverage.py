"""How several libraries together, such as those of a wheel, serve each GPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from wheelslim.coverage.device_code import Containers, DeviceCode, Level, Service
from wheelslim.formats.kernels import demangle
from wheelslim.gpus.targets import Gpu, Target, spell_targets
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.unmanaged import UnmanagedCode, describe

OLDEST_ALWAYS_LISTED = 60  # older NVIDIA GPUs are listed only where they are served


class Tally(NamedTuple):
    """What one GPU loads, as counts of fatbins. Whether it runs a package is for `Verdicts`."""

    native: int
    jit: int
    missing: int
    targets: tuple[str, ...]
    driver: int  # that those targets need, or 0

    @classmethod
    def of(cls, services: Iterable[tuple[Containers, Service]]) -> Tally:
        """Return the tally of these groups of containers."""
        levels, targets, driver = Counter[Level](), set[Target](), 0
        for containers, service in services:
            levels[service.level] += len(containers)
            if service.runs:
                targets.update(service.targets)
                driver = max(driver, service.driver)
        missing = levels[Level.MISSING] + levels[Level.UNCERTAIN]
        labels = tuple(map(str, sorted(targets)))
        return cls(levels[Level.NATIVE], levels[Level.JIT], missing, labels, driver)


@dataclass(frozen=True, eq=False)
class Coverage:
    """The device code of some libraries, and the GPUs that could be asked to run it."""

    codes: Sequence[DeviceCode]
    gpus: Sequence[Gpu]
    unmanaged: Sequence[UnmanagedCode] = ()

    @classmethod
    def of(cls, inventory: Inventory, codes: Iterable[DeviceCode] | None = None) -> Coverage:
        """The coverage of an input: as it came, or with `codes` for its libraries."""
        codes = map(DeviceCode, inventory.libraries) if codes is None else codes
        return cls(tuple(codes), inventory.gpus, inventory.unmanaged)

    def only(self, code: DeviceCode) -> Coverage:
        """The coverage of one library."""
        return replace(self, codes=(code,), unmanaged=code.library.unmanaged)

    def services(self, gpu: Gpu) -> list[tuple[Containers, Service]]:
        """Return how each group of containers with kernels serves `gpu`."""
        return [pair for code in self.codes for pair in code.services(gpu)]

    def tally(self, gpu: Gpu) -> Tally:
        """Return what `gpu` loads."""
        return Tally.of(self.services(gpu))

    def serves(self, gpu: Gpu) -> bool:
        """Whether any container runs on `gpu`, or is too opaque to tell."""
        if services := self.services(gpu):
            return any(service.level for _, service in services)
        containers = (alike[0].container for code in self.codes for alike in code.groups)
        return any(container.vendor == gpu.vendor for container in containers)

    def may_serve(self, gpu: Gpu) -> bool:
        """Whether it `serves` a GPU, or has code outside containers that the GPU could run."""
        return self.serves(gpu) or any(code.may_run_on(gpu) for code in self.unmanaged)

    def is_unsure(self, gpu: Gpu) -> bool:
        """Whether it may serve a GPU, but no container surely does."""
        return self.may_serve(gpu) and not self.tally(gpu).targets

    def served_gpus(self) -> list[Gpu]:
        """The GPUs that it `serves`."""
        return list(filter(self.serves, self.gpus))

    def lists(self, gpu: Gpu) -> bool:
        """Whether a report has a row for `gpu`."""
        return gpu.is_listed and bool(
            (gpu.names and gpu.number >= OLDEST_ALWAYS_LISTED)
            or self.serves(gpu)
            or any(code.target and code.may_run_on(gpu) for code in self.unmanaged)
        )

    def listed_gpus(self) -> list[Gpu]:
        """The GPUs that it `lists`."""
        return list(filter(self.lists, self.gpus))

    def without_twins(self) -> Coverage:
        """Return the same code, less each cubin that has a twin of the same capability."""
        codes = []
        for code in self.codes:
            index = code.library.kernels.twins
            spare = {slice_ for slices in code.kept.values() for slice_ in index.spare(slices)}
            codes.append(code.as_installed(spare))
        return replace(self, codes=codes)

    def lost_kernels(self, gpu: Gpu) -> tuple[str, ...]:
        """The kernels that the code which `gpu` was moved to lacks, or holds only as stubs."""
        lost = (names for code in self.codes for names in code.lost_kernels(gpu).values())
        names = frozenset[str]().union(*lost)
        return tuple(sorted(set(map(demangle, names))))

    def oldest_driver(self) -> int | None:
        """The oldest driver with which each library runs on some GPU."""
        needs = [0]
        for code in self.codes:
            tallies = (Tally.of(code.services(gpu)) for gpu in self.gpus)
            needs.append(min((tally.driver for tally in tallies if tally.targets), default=0))
            needs.append(code.library.needs.driver)
        return max(needs) or None

    def targets(self) -> list[Target]:
        """The targets of all the slices."""
        slices = (s for code in self.codes for alike in code.groups for s in code.kept[alike[0]])
        return sorted({slice_.target for slice_ in slices if slice_.target})

    def spell_code(self) -> str:
        """All the device code that there is, for a message."""
        containers = [(at, code.kept[at]) for code in self.codes for at, *_ in code.groups]
        working = [pair for pair in containers if not pair[0].container.inert] or containers
        targets = sorted({s.target for _, slices in working for s in slices if s.target})
        parts = [spell_targets(targets)] if targets or not self.unmanaged else []
        return ", and ".join([*parts, *([describe(self.unmanaged)] if self.unmanaged else [])])
