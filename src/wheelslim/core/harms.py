"""Which GPUs a plan serves worse, and how."""

from __future__ import annotations

from wheelslim.core.coverage import Harm, worst_harm
from wheelslim.core.plan import Plan
from wheelslim.core.standing import listed_gpus
from wheelslim.gpu.targets import Gpu

HARMS = {Harm.OLDER: "loads older code", Harm.JIT: "moves to JIT", Harm.LOST: "stops running"}


def harms(plan: Plan) -> dict[Gpu, Harm]:
    """The listed GPUs that the plan serves worse."""
    changed = [each for each in plan.libraries if each.after is not each.before]
    found = {
        gpu: max((worst_harm(each.before, each.after, gpu) for each in changed), default=Harm.NONE)
        for gpu in listed_gpus(plan.inventory.gpus, plan.before)
    }
    return {gpu: level for gpu, level in found.items() if level}


def describe_harms(found: dict[Gpu, Harm]) -> list[str]:
    return [
        f"{HARMS[level]}: {'; '.join(map(str, gpus))}"
        for level in reversed(HARMS)
        if (gpus := [gpu for gpu in found if found[gpu] == level])
    ]
