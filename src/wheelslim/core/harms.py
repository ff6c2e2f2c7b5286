"""Which GPUs a plan serves worse, and how."""

from __future__ import annotations

from collections.abc import Sequence

from wheelslim.core.coverage import Harm, worst_harm
from wheelslim.core.plan import Plan
from wheelslim.core.standing import listed_gpus
from wheelslim.gpu.archlist import Entry
from wheelslim.gpu.targets import Gpu

HARMS = {Harm.OLDER: "loads older code", Harm.JIT: "moves to JIT", Harm.LOST: "stops running"}


def harms(plan: Plan) -> dict[Gpu, Harm]:
    """The GPUs that the plan serves worse, although --arch did not leave them out."""
    return _harms(plan, plan.options.arch)


def lost_gpus(plan: Plan) -> set[Gpu]:
    """The GPUs that stop running, for whatever reason."""
    return {gpu for gpu, level in _harms(plan, ()).items() if level == Harm.LOST}


def _is_meant(gpu: Gpu, arch: Sequence[Entry]) -> bool:
    own = [entry for entry in arch if entry.gpu.vendor == gpu.vendor]
    return not own or any(
        gpu.number in {each.number for each in entry.gpus}
        or (entry.virtual and gpu.number > entry.gpu.number)
        for entry in own
    )


def _harms(plan: Plan, arch: Sequence[Entry]) -> dict[Gpu, Harm]:
    changed = [each for each in plan.libraries if each.after is not each.before]
    found = {
        gpu: max((worst_harm(each.before, each.after, gpu) for each in changed), default=Harm.NONE)
        for gpu in listed_gpus(plan.inventory.gpus, plan.before)
        if _is_meant(gpu, arch)
    }
    return {gpu: level for gpu, level in found.items() if level}


def describe_harms(found: dict[Gpu, Harm]) -> list[str]:
    return [
        f"{HARMS[level]}: {'; '.join(map(str, gpus))}"
        for level in reversed(HARMS)
        if (gpus := [gpu for gpu in found if found[gpu] == level])
    ]
