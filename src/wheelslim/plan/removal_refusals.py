"""Refuse to leave out a member that something, or some GPU, depends on."""

from __future__ import annotations

from wheelslim.errors import InputError, RequirementError
from wheelslim.gpu.targets import Gpu
from wheelslim.inventory.needs import needs_among
from wheelslim.plan.model import Plan
from wheelslim.plan.removals import kept_runners, removals
from wheelslim.wheel.installed import is_metadata

_HINT = "Narrow the glob, or keep this member with --exclude."


def refuse_harmful_removals(plan: Plan) -> None:
    """Raise an error that says why, unless all that the plan leaves out may go."""
    named = removals(plan).named
    for name in filter(is_metadata, sorted(named)):
        raise InputError("--remove names it, but it is metadata", member=name, hint=_HINT)
    for name, user in needs_among(plan.inventory, named) if named else ():
        raise InputError(f"--remove names it, but {user} needs it", member=name, hint=_HINT)
    _refuse_required_files(plan)
    _refuse_gpu_loss(plan)


def _refuse_required_files(plan: Plan) -> None:
    for spec in plan.slimming.defaults.require:
        for name, found in removals(plan).code.items():
            if any(code.may_run_on(gpu) for code in found for gpu in spec.gpus):
                message = f"{spec.gpu} is required, but --arch or --drop-arch removes its code"
                raise RequirementError(message, member=name)


def _refuse_gpu_loss(plan: Plan) -> None:
    """A GPU is lost if --drop-arch names all the files that it could run."""
    inventory, (named, code, held_back) = plan.inventory, removals(plan)
    leaving = named.union(code, held_back)
    staying = {
        c.target: c for n, own in inventory.code_files.items() if n not in leaving for c in own
    }
    examples = {
        (own.target, plan.slimming.for_member(name)): name
        for name, found in held_back.items()
        for own in found
        if own.target
    }
    lost: dict[Gpu, str] = {
        gpu: f"it could run {name} ({target}), and no file that remains"
        for (target, options), name in examples.items()
        for gpu in kept_runners(inventory, target, options)
        if not any(other.may_run_on(gpu) for other in staying.values())
    }
    refuse_lost_gpus(lost)


def refuse_lost_gpus(reasons: dict[Gpu, str]) -> None:
    """Raise the error of --drop-arch, if there is a GPU that it would stop."""
    if reasons:
        lines = [f"\n  {gpu}: {reason}" for gpu, reason in sorted(reasons.items())]
        raise RequirementError(
            f"--drop-arch would stop these GPUs from running it:{''.join(lines)}",
            hint="Pass --allow-gpu-loss to drop them all the same.",
        )
