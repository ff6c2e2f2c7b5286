"""A GPU's standing with a whole wheel, as reports give it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from wheelslim.core.coverage import DeviceCode, Level, Service, is_served, lost_kernels, services_of
from wheelslim.core.unmanaged import UnmanagedCode
from wheelslim.gpu.targets import Gpu

Status = Literal["native", "jit", "partial", "cannot-run", "unknown"]
OLDEST_ALWAYS_LISTED = 60  # older NVIDIA GPUs are listed only where they are served


@dataclass(frozen=True)
class Standing:
    """How a wheel serves one GPU. The counts are of fatbins; a device link is one."""

    status: Status
    native: int
    jit: int
    missing: int
    targets: tuple[str, ...]
    driver: int | None
    lost_kernels: tuple[str, ...] = ()  # by a move to older code or PTX; their fatbins are missing


@dataclass(frozen=True)
class GpuChange:
    gpu: str
    names: str
    before: Standing
    after: Standing

    @property
    def changed(self) -> bool:
        """More fatbins that run as the others do are no change."""
        old, new = ((s.status, s.missing, s.targets, s.driver) for s in (self.before, self.after))
        return old != new and not self.before.status == self.after.status == "cannot-run"


def _counts(services: Sequence[Service]) -> list[int]:
    levels = [service.level for service in services if not service.lost_kernels]
    native, jit = levels.count(Level.NATIVE), levels.count(Level.JIT)
    return [native, jit, len(services) - native - jit]


def standing(
    codes: Sequence[DeviceCode], gpu: Gpu, unmanaged: Sequence[UnmanagedCode] = ()
) -> Standing:
    services = services_of(codes, gpu)
    native, jit, missing = _counts(services)
    running = [service for service in services if service.runs]
    status: Status = "jit" if jit else "native"
    if not running:
        may_run = is_served(codes, gpu) or any(code.may_run_on(gpu) for code in unmanaged)
        status = "unknown" if may_run else "cannot-run"
    elif missing:
        status = "partial"
        inert = [service for code in codes for service in code.inert_services(gpu).values()]
        native, jit, missing = _counts([*services, *inert])
    targets = {s.target for service in running for s in service.slices if s.target}
    driver = max((service.driver for service in running), default=0)
    labels = tuple(map(str, sorted(targets)))
    return Standing(status, native, jit, missing, labels, driver or None, lost_kernels(codes, gpu))


def listed_gpus(
    gpus: Iterable[Gpu], codes: Sequence[DeviceCode], unmanaged: Sequence[UnmanagedCode] = ()
) -> list[Gpu]:
    return [
        gpu
        for gpu in gpus
        if gpu.is_listed
        and (
            (gpu.names and gpu.number >= OLDEST_ALWAYS_LISTED)
            or is_served(codes, gpu)
            or any(code.target and code.may_run_on(gpu) for code in unmanaged)
        )
    ]


def changes(
    gpus: Iterable[Gpu],
    before: Sequence[DeviceCode],
    after: Sequence[DeviceCode],
    unmanaged_before: Sequence[UnmanagedCode],
    unmanaged_after: Sequence[UnmanagedCode],
) -> tuple[GpuChange, ...]:
    return tuple(
        GpuChange(
            gpu.id,
            gpu.names,
            standing(before, gpu, unmanaged_before),
            standing(after, gpu, unmanaged_after),
        )
        for gpu in listed_gpus(gpus, [*before, *after], [*unmanaged_before, *unmanaged_after])
    )


def driver_needed(codes: Iterable[DeviceCode], gpus: Sequence[Gpu]) -> int | None:
    """The oldest driver with which each of these libraries runs on some GPU."""
    needs = [0]
    for code in codes:
        running = ([s.driver for s in code.services(gpu).values() if s.runs] for gpu in gpus)
        needs.append(min((max(drivers) for drivers in running if drivers), default=0))
    return max(needs) or None
