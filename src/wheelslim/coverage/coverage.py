"""How several libraries together, such as those of a wheel, serve each GPU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from wheelslim.coverage.device_code import DeviceCode, Level, Service
from wheelslim.formats.kernels import demangle
from wheelslim.gpus.targets import Gpu, Target, spell_targets
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.unmanaged import UnmanagedCode, describe
from wheelslim.reports.base import GpuChange, Standing, Status

OLDEST_ALWAYS_LISTED = 60  # older NVIDIA GPUs are listed only where they are served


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

    def services(self, gpu: Gpu) -> list[Service]:
        """How each fatbin that holds kernels serves `gpu`."""
        return [service for code in self.codes for service in code.services(gpu).values()]

    def serves(self, gpu: Gpu) -> bool:
        """Whether any container runs on `gpu`, or is too opaque to tell."""
        if services := self.services(gpu):
            return any(service.level for service in services)
        containers = (located.container for code in self.codes for located in code.kept)
        return any(container.vendor == gpu.vendor for container in containers)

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

    def standing(self, gpu: Gpu) -> Standing:
        """The verdict on one GPU."""
        services = self.services(gpu)
        native, jit, missing = _counts(services)
        running = [service for service in services if service.runs]
        status: Status = "jit" if jit else "native"
        if not running:
            may_run = self.serves(gpu) or any(code.may_run_on(gpu) for code in self.unmanaged)
            status = "unknown" if may_run else "cannot-run"
        elif missing:
            status = "partial"
            inert = [s for code in self.codes for s in code.inert_services(gpu).values()]
            native, jit, missing = _counts([*services, *inert])
        targets = {s.target for service in running for s in service.slices if s.target}
        driver = max((service.driver for service in running), default=0) or None
        labels = tuple(map(str, sorted(targets)))
        return Standing(status, native, jit, missing, labels, driver, self.lost_kernels(gpu))

    def changes_from(self, before: Coverage, gpus: Iterable[Gpu]) -> tuple[GpuChange, ...]:
        """The standings of those `gpus` that either side lists."""
        return tuple(
            GpuChange(gpu.id, gpu.names, before.standing(gpu), self.standing(gpu))
            for gpu in gpus
            if before.lists(gpu) or self.lists(gpu)
        )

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
        names = {name for service in self.services(gpu) for name in service.lost_kernels}
        return tuple(sorted(set(map(demangle, names))))

    def oldest_driver(self) -> int | None:
        """The oldest driver with which each library runs on some GPU."""
        needs = [0]
        for code in self.codes:
            running = ([s.driver for s in code.services(g).values() if s.runs] for g in self.gpus)
            needs.append(min((max(drivers) for drivers in running if drivers), default=0))
            needs.append(code.library.needs.driver)
        return max(needs) or None

    def targets(self) -> list[Target]:
        """The targets of all the slices."""
        return sorted({s.target for code in self.codes for s in code.slices() if s.target})

    def spell_code(self) -> str:
        """All the device code that there is, for a message."""
        containers = [pair for code in self.codes for pair in code.kept.items()]
        working = [pair for pair in containers if not pair[0].container.inert] or containers
        targets = sorted({s.target for _, slices in working for s in slices if s.target})
        parts = [spell_targets(targets)] if targets or not self.unmanaged else []
        return ", and ".join([*parts, *([describe(self.unmanaged)] if self.unmanaged else [])])


def _counts(services: Sequence[Service]) -> tuple[int, int, int]:
    """How many are native, JIT and missing. One that lost kernels counts as missing."""
    levels = [service.level for service in services if not service.lost_kernels]
    native, jit = levels.count(Level.NATIVE), levels.count(Level.JIT)
    return native, jit, len(services) - native - jit
