"""The verdict on one package and one GPU: whether the GPU runs it, and what it lacks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import Level
from wheelslim.coverage.loose_code import loose_code_gaps
from wheelslim.coverage.packages import GpuPackage
from wheelslim.coverage.specialties import find_specialties
from wheelslim.coverage.weights import EXAMPLES, CodeGroup, WeighedCode
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.library import Library
from wheelslim.inventory.unmanaged import describe
from wheelslim.reports.base import Status
from wheelslim.reports.phrases import describe_shortfall
from wheelslim.reports.verdicts import Cause, Shortfall, Verdict
from wheelslim.support.wording import listed

# The causes that can be the builder's intent. Code that is lacking for any other is always a gap.
_BY_DESIGN: tuple[Cause, ...] = ("not_built", "traps", "not_understood")


def judge_package(package: GpuPackage, chosen: Sequence[WeighedCode], gpu: Gpu) -> Verdict:
    """Return the verdict on a package of which `gpu` loads the `chosen` libraries."""
    groups = [
        group
        for weighed in chosen
        for group in weighed.groups
        if not group.is_inert and (gpu in group.services or gpu in group.causes)
    ]
    served = [group for group in groups if group.runs_on(gpu)]
    by_jit = [group for group in served if group.services[gpu].level is Level.JIT]
    install = package.split_host.command_for(gpu) if package.split_host else None
    gaps, specialties = _shortfalls(groups, gpu, is_incomplete=bool(install))
    if served:
        gaps += tuple(loose_code_gaps(package.unmanaged, gpu, sum(group.size for group in groups)))

    status: Status = "native"
    reason = None
    if not served:
        coverage = Coverage([each.code for each in chosen], [gpu], package.unmanaged)
        status, reason = _without_code(package, coverage, groups, gaps, install)
    elif gaps or any(gpu in group.lost_kernels for group in served):
        status = "partial"
    elif by_jit:
        status = "jit"

    driver, driver_reason = _driver([each.code.library for each in chosen], served, gpu)
    return Verdict(
        gpu=gpu.id,
        names=gpu.names,
        status=status,
        reason=reason,
        decides=True,
        driver=driver,
        driver_reason=driver_reason,
        is_mostly_jit=2 * sum(group.size for group in by_jit) > sum(group.size for group in served),
        gaps=gaps,
        specialties=specialties,
        stubs=tuple(sorted({name for group in groups for name in group.stubs.get(gpu, ())})),
        install=install if status != "native" else None,
    )


def _shortfalls(
    groups: Sequence[CodeGroup], gpu: Gpu, is_incomplete: bool
) -> tuple[tuple[Shortfall, ...], tuple[Shortfall, ...]]:
    """Return the gaps and the specialties, one for each library and cause, the largest first.

    `is_incomplete` says that some of a split package's code for `gpu` is not installed.
    """
    running = {group.library for group in groups if group.runs_on(gpu)}
    excused = find_specialties(groups, gpu) if running else set()
    gaps: dict[tuple[Library, Cause], list[CodeGroup]] = defaultdict(list)
    specialties: dict[tuple[Library, Cause], list[CodeGroup]] = defaultdict(list)
    for group in groups:
        cause = group.causes.get(gpu)
        if not cause:
            continue
        if cause == "not_built" and is_incomplete:
            cause = "not_installed"
        if cause not in _BY_DESIGN or group not in excused:
            gaps[group.library, cause].append(group)
        elif group.targets:
            specialties[group.library, cause].append(group)
    total = sum(group.size for group in groups) or 1

    def described(found: dict[tuple[Library, Cause], list[CodeGroup]]) -> tuple[Shortfall, ...]:
        shortfalls = (
            Shortfall(
                member=library.name,
                cause=cause,
                is_whole_library=library not in running,
                share=round(sum(group.size for group in lacked) / total, 4),
                targets=tuple(map(str, sorted({t for group in lacked for t in group.targets}))),
                kernels=tuple(sorted({k for group in lacked for k in group.examples})[:EXAMPLES]),
            )
            for (library, cause), lacked in found.items()
        )
        return tuple(sorted(shortfalls, key=lambda shortfall: -shortfall.share))

    return described(gaps), described(specialties)


def _without_code(
    package: GpuPackage,
    coverage: Coverage,
    groups: Sequence[CodeGroup],
    gaps: Sequence[Shortfall],
    install: str | None,
) -> tuple[Status, str]:
    """Return the status of a GPU that surely runs none of the groups, and the reason for it."""
    (gpu,) = coverage.gpus
    if package.split_host and not groups:
        return "cannot-run", "its code for this GPU is not installed"
    if any(gpu in group.services and group.services[gpu].level for group in groups):
        return (
            "unknown",
            "a Jetson and the other GPUs of its major may not load one another's cubins",
        )
    if fitting := [code for code in package.unmanaged if code.may_run_on(gpu)]:
        if any(code.place == "device_wheel" for code in fitting):
            return "unknown", "its code is in device wheels, and they do not lie beside it"
        return "unknown", f"no fatbin serves it, only {describe(fitting)}"
    if any(gap.cause == "not_understood" for gap in gaps) or (not groups and coverage.serves(gpu)):
        return "unknown", "its device code is not understood"
    if install:
        return "cannot-run", "its code for this GPU is not installed"
    if broken := [gap for gap in gaps if gap.cause in ("traps", "not_linked")]:
        return "cannot-run", listed(list(map(describe_shortfall, broken)), 2, "; ")
    return "cannot-run", f"it holds {coverage.spell_code()}"


def _driver(
    libraries: Sequence[Library], served: Sequence[CodeGroup], gpu: Gpu
) -> tuple[int | None, str | None]:
    """Return the oldest driver that will do, and the reason if host code decides that."""
    if not served:
        return None, None
    driver = max(group.services[gpu].driver for group in served)
    host = max(libraries, key=lambda library: library.needs.driver)
    if gpu.vendor == NVIDIA and host.needs.driver > driver:
        return host.needs.driver, f"{host.name} {host.needs.driver_reason}"
    return driver or None, None
