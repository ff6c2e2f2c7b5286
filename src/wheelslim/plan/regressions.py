"""Which GPUs a plan serves worse, and how."""

from __future__ import annotations

from collections import defaultdict

from wheelslim.coverage.device_code import Regression
from wheelslim.gpus.archlist import Intent, intent_for
from wheelslim.gpus.targets import Gpu
from wheelslim.plan.model import Plan
from wheelslim.support.wording import spell_kernels

_WORDS = {
    Regression.OLDER: "loads older code",
    Regression.JIT: "moves to JIT",
    Regression.LOST: "stops running",
}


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
