"""Judge one package on one GPU: whether the GPU runs the package, and which code it lacks.

Code that the GPU lacks is a *specialty* if it was meant only for other GPUs, and a *gap* otherwise.
A gap makes the status "partial".
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import Level
from wheelslim.coverage.loose_code import loose_code_gaps
from wheelslim.coverage.packages import GpuPackage
from wheelslim.coverage.specialties import find_specialties
from wheelslim.coverage.weights import EXAMPLES, CodeGroup, WeighedCode, total_code_size
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.library import Library
from wheelslim.inventory.unmanaged import describe
from wheelslim.reports.base import Status
from wheelslim.reports.phrases import describe_shortfall
from wheelslim.reports.verdicts import Cause, Shortfall, Verdict
from wheelslim.support.wording import listed

# Only code that a GPU lacks for one of these causes can be a specialty. Any other is a gap.
_BY_DESIGN: tuple[Cause, ...] = ("not_built", "traps", "not_understood")
_NOT_INSTALLED = "its code for this GPU is not installed"

_LackedCode = dict[tuple[Library, Cause], list[CodeGroup]]


def judge_package(package: GpuPackage, chosen: Sequence[WeighedCode], gpu: Gpu) -> Verdict:
    """Return whether `gpu` runs `package`, which code the GPU lacks, and which driver it needs.

    `chosen` is the code to judge. If the package has several builds of one library, `chosen` holds
    only the best build for `gpu`.
    """
    groups = _groups_concerning(gpu, chosen)
    served = [group for group in groups if group.runs_on(gpu)]
    by_jit = [group for group in served if group.services[gpu].level is Level.JIT]
    install = package.split_host.command_for(gpu) if package.split_host else None
    gaps, specialties = _shortfalls(groups, gpu, is_incomplete=bool(install))
    if served:
        gaps += tuple(loose_code_gaps(package.unmanaged, gpu, total_code_size(groups)))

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
        is_mostly_jit=2 * total_code_size(by_jit) > total_code_size(served),
        gaps=gaps,
        specialties=specialties,
        stubs=tuple(sorted({name for group in groups for name in group.stubs.get(gpu, ())})),
        install=install if status != "native" else None,
    )


def _groups_concerning(gpu: Gpu, codes: Sequence[WeighedCode]) -> list[CodeGroup]:
    """Return the groups of fatbins that have kernels, and that can be judged for `gpu`."""
    groups = [group for weighed in codes for group in weighed.groups if not group.is_inert]
    return [group for group in groups if gpu in group.services or gpu in group.causes]


def _shortfalls(
    groups: Sequence[CodeGroup], gpu: Gpu, is_incomplete: bool
) -> tuple[tuple[Shortfall, ...], tuple[Shortfall, ...]]:
    """Return the code that `gpu` cannot run, as two lists of report entries: gaps and specialties.

    A specialty is code that was meant only for other GPUs, and a gap is any other missing code.
    Each list has one entry for each library and cause. `is_incomplete` says that the package was
    split, and that some of its code for `gpu` is not installed.
    """
    running = {group.library for group in groups if group.runs_on(gpu)}
    excused = find_specialties(groups, gpu) if running else set()
    gaps: _LackedCode = defaultdict(list)
    specialties: _LackedCode = defaultdict(list)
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
    package_size = total_code_size(groups) or 1
    return _described(gaps, running, package_size), _described(specialties, running, package_size)


def _described(
    lacked: _LackedCode, running: Collection[Library], package_size: int
) -> tuple[Shortfall, ...]:
    """Return a report's entries for code that a GPU lacks, the largest first.

    A library is in `running` if the GPU runs at least some of its code.
    """
    shortfalls = []
    for (library, cause), groups in lacked.items():
        targets = {target for group in groups for target in group.targets}
        kernels = {kernel for group in groups for kernel in group.examples}
        shortfall = Shortfall(
            member=library.name,
            cause=cause,
            is_whole_library=library not in running,
            share=round(total_code_size(groups) / package_size, 4),
            targets=tuple(str(target) for target in sorted(targets)),
            kernels=tuple(sorted(kernels)[:EXAMPLES]),
        )
        shortfalls.append(shortfall)
    return tuple(sorted(shortfalls, key=lambda shortfall: -shortfall.share))


def _without_code(
    package: GpuPackage,
    coverage: Coverage,
    groups: Sequence[CodeGroup],
    gaps: Sequence[Shortfall],
    install: str | None,
) -> tuple[Status, str]:
    """Return (status, reason) for a GPU that is not sure to run any of the fatbins in `groups`.

    The status is "unknown" if the GPU may still find code to run, and otherwise "cannot-run".
    """
    (gpu,) = coverage.gpus
    if package.split_host and not groups:
        return "cannot-run", _NOT_INSTALLED
    if any(gpu in group.services and group.services[gpu].may_run for group in groups):
        return (
            "unknown",
            "it has only cubins for a related GPU; wheelslim does not know whether Jetsons and "
            "other GPUs can load one another's cubins",
        )
    if fitting := [code for code in package.unmanaged if code.may_run_on(gpu)]:
        if any(code.place == "device_wheel" for code in fitting):
            return "unknown", "its GPU code is in add-on wheels, which are not in the same folder"
        return "unknown", f"its only code for this GPU is outside fatbins: {describe(fitting)}"
    if any(gap.cause == "not_understood" for gap in gaps) or (not groups and coverage.serves(gpu)):
        return "unknown", "its device code is in a form that wheelslim does not understand"
    if install:
        return "cannot-run", _NOT_INSTALLED
    if broken := [gap for gap in gaps if gap.cause in ("traps", "not_linked")]:
        reasons = [describe_shortfall(gap) for gap in broken]
        return "cannot-run", listed(reasons, 2, "; ")
    return "cannot-run", f"it holds {coverage.spell_code()}"


def _driver(
    libraries: Sequence[Library], served: Sequence[CodeGroup], gpu: Gpu
) -> tuple[int | None, str | None]:
    """Return (driver, reason): the oldest driver that lets `gpu` run the code in `served`.

    The driver is None if no minimum is known. A reason is given only if a library's host code needs
    a newer driver than the device code does. Otherwise the reason is None.
    """
    if not served:
        return None, None
    driver = max(group.services[gpu].driver for group in served)
    neediest = max(libraries, key=lambda library: library.needs.driver)
    if gpu.vendor == NVIDIA and neediest.needs.driver > driver:
        return neediest.needs.driver, f"{neediest.name} {neediest.needs.driver_reason}"
    return driver or None, None
