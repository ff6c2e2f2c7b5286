"""A GPU's standing with a whole wheel, as reports give it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from wheelslim.core.coverage import DeviceCode, Level, Service, is_served, services_of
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
    levels = [service.level for service in services]
    return [levels.count(level) for level in (Level.NATIVE, Level.JIT, Level.MISSING)]


def standing(codes: Sequence[DeviceCode], gpu: Gpu) -> Standing:
    services = services_of(codes, gpu)
    native, jit, missing = _counts(services)
    status: Status = "jit" if jit else "native"
    if not native and not jit:
        status = "unknown" if is_served(codes, gpu) else "cannot-run"
    elif missing:
        status = "partial"
        inert = [service for code in codes for service in code.inert_services(gpu).values()]
        native, jit, missing = _counts([*services, *inert])
    loaded = [pair for service in services for pair in service.slices]
    targets = tuple(map(str, sorted({slice_.target for _, slice_ in loaded if slice_.target})))
    driver = max((each.container.driver(slice_) for each, slice_ in loaded), default=0)
    return Standing(status, native, jit, missing, targets, driver or None)


def listed_gpus(gpus: Iterable[Gpu], codes: Sequence[DeviceCode]) -> list[Gpu]:
    return [
        gpu
        for gpu in gpus
        if gpu.is_listed
        and ((gpu.names and gpu.number >= OLDEST_ALWAYS_LISTED) or is_served(codes, gpu))
    ]


def changes(
    gpus: Iterable[Gpu], before: Sequence[DeviceCode], after: Sequence[DeviceCode]
) -> tuple[GpuChange, ...]:
    return tuple(
        GpuChange(gpu.id, gpu.names, standing(before, gpu), standing(after, gpu))
        for gpu in listed_gpus(gpus, [*before, *after])
    )


def driver_needed(codes: Iterable[DeviceCode]) -> int | None:
    """The oldest driver that loads all of the code on a GPU which has cubins for it."""
    needs = [0]
    for code in codes:
        for each, slices in code.kept.items():
            known = [s for s in slices if s.target]
            cubins = [s for s in known if s.target and not s.target.virtual]
            # An object that kept only its PTX is a fallback for JIT, not a demand on everyone.
            needs += map(each.container.driver, cubins or (known if each.role != "object" else ()))
    return max(needs) or None
