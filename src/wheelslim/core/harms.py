"""Which GPUs a plan serves worse, and how."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from wheelslim.core.coverage import Harm, lost_kernels, spell_kernels, worst_harm
from wheelslim.core.plan import Plan
from wheelslim.core.standing import listed_gpus
from wheelslim.gpu.archlist import Entry
from wheelslim.gpu.targets import Gpu

HARMS = {Harm.OLDER: "loads older code", Harm.JIT: "moves to JIT", Harm.LOST: "stops running"}


def harms(plan: Plan) -> dict[Gpu, Harm]:
    """The GPUs that the plan serves worse, although --arch did not leave them out."""
    return _harms(plan, only_meant=True)


def lost_gpus(plan: Plan) -> set[Gpu]:
    """The GPUs that stop running, for whatever reason."""
    return {gpu for gpu, level in _harms(plan, only_meant=False).items() if level == Harm.LOST}


def _is_meant(gpu: Gpu, arch: Sequence[Entry]) -> bool:
    own = [entry for entry in arch if entry.gpu.vendor == gpu.vendor]
    return not own or any(
        gpu.number in {each.number for each in entry.gpus}
        or (entry.virtual and gpu.number > entry.gpu.number)
        for entry in own
    )


def _harms(plan: Plan, only_meant: bool) -> dict[Gpu, Harm]:
    changed = [each for each in plan.libraries if each.after is not each.before]
    found = {
        gpu: max(
            (
                worst_harm(each.before, each.after, gpu)
                for each in changed
                if not only_meant or _is_meant(gpu, each.options.arch)
            ),
            default=Harm.NONE,
        )
        for gpu in listed_gpus(plan.inventory.gpus, plan.before)
    }
    return {gpu: level for gpu, level in found.items() if level}


def describe_harms(plan: Plan) -> list[str]:
    """A line for each way in which the plan serves GPUs worse, the worst first."""
    groups = defaultdict(list)
    for gpu, level in harms(plan).items():
        lost = lost_kernels(plan.after, gpu)
        groups[-level, f"loses the {spell_kernels(lost)}" if lost else HARMS[level]].append(gpu)
    return [f"{text}: {'; '.join(map(str, gpus))}" for (_, text), gpus in sorted(groups.items())]
