"""Which GPUs the user means to keep, and which of them a plan serves worse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum

from wheelslim.coverage.device_code import Regression
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.targets import Gpu
from wheelslim.plan.model import Plan
from wheelslim.support.wording import spell_kernels

_WORDS = {
    Regression.OLDER: "loads older code",
    Regression.JIT: "moves to JIT",
    Regression.LOST: "stops running",
}


class Intent(IntEnum):
    """What --arch says about one GPU."""

    GIVEN_UP = 0
    THROUGH_PTX = 1  # only PTX was asked for it: worth a warning, but no refusal
    KEPT = 2


def intent_for(gpu: Gpu, arch: Sequence[ArchSpec]) -> Intent:
    """What the list `arch` means for `gpu`. A vendor that it does not name keeps all its GPUs."""
    specs = [spec for spec in arch if spec.gpu.vendor == gpu.vendor]
    naming = [spec for spec in specs if any(named.includes(gpu) for named in spec.gpus)]
    if not specs or any(spec.real for spec in naming):
        return Intent.KEPT
    by_ptx = naming or any(spec.virtual and gpu.number > spec.gpu.number for spec in specs)
    return Intent.THROUGH_PTX if by_ptx else Intent.GIVEN_UP


def regressions(plan: Plan, least: Intent = Intent.THROUGH_PTX) -> dict[Gpu, Regression]:
    """The GPUs that the plan serves worse. By default, not those that --arch gives up."""
    changed = [library for library in plan.libraries if library.after is not library.before]
    worst = {
        gpu: max(
            (
                regression
                for library in changed
                if intent_for(gpu, library.options.arch) >= least
                for regression in library.after.regressions(gpu).values()
            ),
            default=Regression.NONE,
        )
        for gpu in plan.before.listed_gpus()
    }
    return {gpu: regression for gpu, regression in worst.items() if regression}


def lost_gpus(plan: Plan) -> set[Gpu]:
    """The GPUs that stop running, for whatever reason."""
    found = regressions(plan, Intent.GIVEN_UP)
    return {gpu for gpu, regression in found.items() if regression is Regression.LOST}


def describe_regressions(plan: Plan) -> list[str]:
    """A line for each way in which the plan serves GPUs worse, the worst first."""
    groups = defaultdict(list)
    for gpu, regression in regressions(plan).items():
        lost = plan.after.lost_kernels(gpu)
        words = f"loses the {spell_kernels(lost)}" if lost else _WORDS[regression]
        groups[-regression, words].append(gpu)
    return [f"{words}: {'; '.join(map(str, gpus))}" for (_, words), gpus in sorted(groups.items())]
