"""How several libraries together, such as those of a wheel, serve each GPU."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from wheelslim.coverage.device_code import DeviceCode, Level, Service
from wheelslim.formats.containers import Slice
from wheelslim.formats.kernels import demangle
from wheelslim.gpus.selection import Shape, best_fits
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Gpu, Target, spell_targets
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import LocatedContainer
from wheelslim.inventory.unmanaged import UnmanagedCode, describe
from wheelslim.reports.base import GpuChange, Standing, Status

OLDEST_ALWAYS_LISTED = 60  # older NVIDIA GPUs are listed only where they are served
# Whether, in this container, the first of two twins may give way to the second.
Permit = Callable[[LocatedContainer, Slice, Slice], bool]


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

    def without_twins(self, staying: Collection[Target] = ()) -> Coverage:
        """The same code with no cubin twice, but for the twins of `staying` that guide CUB."""

        def distinct(code: DeviceCode) -> DeviceCode:
            guides_cub, alive = code.library.kernels.twins.guides_cub, code.loaded_by(self.gpus)
            # As in a repair, a cubin that no GPU loads does not stand between two twins.
            dead = {s for s in code.slices() if s not in alive and s.target not in staying}
            code = code.without({s for s in dead if s.target and s.target.vendor == NVIDIA})
            twins = spare_twins(
                code, self.gpus, lambda _, s, __: not (s.target in staying and guides_cub(s))
            )
            return DeviceCode(code.library, code.without(twins).kept)

        return replace(self, codes=tuple(map(distinct, self.codes)))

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


def spare_twins(code: DeviceCode, gpus: Sequence[Gpu], permits: Permit) -> frozenset[Slice]:
    """The cubins of `code` without which each of `gpus` still loads the same instructions."""
    spare: set[Slice] = set()
    index, gpus = code.library.kernels.twins, tuple(gpus)
    for located, kept in code.kept.items():
        pairs = frozenset(
            (kept.index(gone), kept.index(instead))
            for gone, instead in index.pairs(located.container)
            if gone in kept and instead in kept and permits(located, gone, instead)
        )
        if pairs:
            shape = tuple(slice_.target for slice_ in kept)
            spare.update(kept[position] for position in _spare_positions(shape, pairs, gpus))
    return frozenset(spare)


@lru_cache(maxsize=2**12)
def _spare_positions(
    shape: Shape, pairs: frozenset[tuple[int, int]], gpus: tuple[Gpu, ...]
) -> frozenset[int]:
    """`pairs` are the positions of a cubin that may go, and of a twin that may stand in for it."""
    readings = [(gpu, apart) for gpu in gpus for apart in (False, True)]
    loaded = {reading: best_fits(shape, *reading) for reading in readings}

    def can_lose(gone: frozenset[int]) -> bool:
        rest = tuple(None if position in gone else target for position, target in enumerate(shape))
        for reading, positions in loaded.items():
            instead = best_fits(rest, *reading) if gone.intersection(positions) else None
            if instead is not None and not (
                instead
                and all((old, new) in pairs for old in gone & set(positions) for new in instead)
            ):
                return False
        return True

    # The newest and most special go first. One that goes can free another, so the search restarts.
    candidates = {old for old, _ in pairs} & {old for fits in loaded.values() for old in fits}
    order = sorted(candidates, key=lambda position: shape[position] or (), reverse=True)
    gone = frozenset[int]()
    while larger := next(filter(can_lose, (gone | {p} for p in order if p not in gone)), None):
        gone = larger
    return gone
