"""Find the GPUs that a plan makes worse off: they load older code, need JIT, or stop running."""

from __future__ import annotations

from collections import defaultdict

from wheelslim.coverage.device_code import Regression
from wheelslim.gpus.archlist import Intent, intent_for
from wheelslim.gpus.targets import Gpu
from wheelslim.plan.model import Plan
from wheelslim.support.wording import spell_kernels

_PHRASES = {
    Regression.OLDER: "loads older code",
    Regression.JIT: "moves to JIT",
    Regression.LOST: "stops running",
}


def regressions(plan: Plan, least: Intent = Intent.THROUGH_PTX) -> dict[Gpu, Regression]:
    """Return the GPUs that the plan makes worse off, each with its worst regression in any library.

    By default, GPUs that --arch leaves out are skipped. To include them, pass `Intent.GIVEN_UP` as
    `least`.
    """
    changed = [library for library in plan.libraries if library.after is not library.before]
    worst = {}
    for gpu in plan.before.listed_gpus():
        found: set[Regression] = set()
        for library in changed:
            if intent_for(gpu, library.options.arch) >= least:
                found.update(library.after.regressions(gpu).values())
        if any(found):
            worst[gpu] = max(found)
    return worst


def lost_gpus(plan: Plan) -> set[Gpu]:
    """Return the GPUs that the plan would stop from running, even if --arch leaves them out."""
    found = regressions(plan, Intent.GIVEN_UP)
    return {gpu for gpu, regression in found.items() if regression is Regression.LOST}


def describe_regressions(plan: Plan) -> list[str]:
    """Return a line such as "moves to JIT: H100" for each kind of regression, the worst first."""
    groups = defaultdict(list)
    for gpu, regression in regressions(plan).items():
        lost = plan.after.lost_kernels(gpu)
        phrase = f"loses the {spell_kernels(lost)}" if lost else _PHRASES[regression]
        groups[-regression, phrase].append(str(gpu))
    return [f"{phrase}: {'; '.join(gpus)}" for (_, phrase), gpus in sorted(groups.items())]
