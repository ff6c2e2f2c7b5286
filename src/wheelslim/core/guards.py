"""Refuse a plan that does not give what was asked."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from wheelslim.core.coverage import (
    DeviceCode,
    Harm,
    harm,
    lost_kernels,
    spell_code,
    spell_kernels,
    spell_targets,
    targets_in,
)
from wheelslim.core.plan import LibraryPlan, Plan, kept_gpus, loaded_by
from wheelslim.core.standing import standing
from wheelslim.core.unmanaged import UnmanagedCode
from wheelslim.errors import InputError, RequirementError
from wheelslim.gpu import scan
from wheelslim.gpu.archlist import Entry
from wheelslim.gpu.targets import Gpu


def enforce(plan: Plan) -> None:
    _refuse_malformed(plan)
    unmanaged = plan.inventory.unmanaged
    for entries, group in _by_arch(plan).items():
        _require_served([each.before for each in group], entries, unmanaged)
        if (
            entries
            and not unmanaged
            and not any(slices for each in group for slices in each.after.kept.values())
        ):
            raise RequirementError(f"--arch {_spelt(entries)} would leave no device code at all")
    required = [replace(entry, real=True) for entry in plan.options.require]
    _require_served(plan.before, required, unmanaged)
    for each in plan.libraries:
        kept = {s for slices in each.after.kept.values() for s in slices}
        for entry in plan.options.require:
            if not loaded_by(each.before, [entry]) <= kept:
                raise RequirementError(
                    f"{entry.gpu} is required, but --arch or --drop-arch removes its code",
                    member=each.names[0],
                )
    if not plan.options.allow_gpu_loss:
        _refuse_gpu_loss(plan)


def _by_arch(plan: Plan) -> dict[tuple[Entry, ...], list[LibraryPlan]]:
    groups = defaultdict(list)
    for each in plan.libraries:
        if each.library.placed:
            groups[each.options.arch].append(each)
    return groups or {plan.options.arch: []}


def _spelt(entries: Iterable[Entry]) -> str:
    return ",".join(dict.fromkeys(entry.text for entry in entries))


def _refuse_malformed(plan: Plan) -> None:
    for each in plan.libraries:
        asked = (each.options.selects or each.options.require) and _may_hold_code(each)
        if each.library.malformed and asked and not plan.options.excludes(each.names[0]):
            raise InputError(
                f"its architectures cannot be chosen, because {each.frozen}",
                member=each.names[0],
                hint="Leave it as it is with --exclude.",
            )


def _may_hold_code(each: LibraryPlan) -> bool:
    """A broken ELF file among test data thwarts nothing. A broken library might."""
    named_so = re.search(r"\.(so|dll|pyd|fatbin)(\.|$)", each.names[0])
    return bool(named_so or each.library.placed) or scan.has_traces(each.library.data)


def _require_served(
    codes: Sequence[DeviceCode], entries: Iterable[Entry], unmanaged: Sequence[UnmanagedCode]
) -> None:
    for entry in entries:
        statuses = (standing(codes, gpu, unmanaged).status for gpu in entry.gpus)
        if entry.real and not entry.optional and all(status == "cannot-run" for status in statuses):
            held = spell_code(codes, unmanaged)
            raise RequirementError(f"{entry.gpu} cannot run this wheel, which holds {held}")


def _refuse_gpu_loss(plan: Plan) -> None:
    reasons: dict[Gpu, str] = {}
    for each in plan.libraries:
        if not each.options.drop_arch:
            continue
        for gpu in kept_gpus(each, plan.inventory.gpus):
            if gpu.is_listed and gpu not in reasons and (reason := _why_lost(each, gpu)):
                reasons[gpu] = reason
    if reasons:
        lines = [f"\n  {gpu}: {reason}" for gpu, reason in sorted(reasons.items())]
        raise RequirementError(
            f"--drop-arch would stop these GPUs from running it:{''.join(lines)}",
            hint="Pass --allow-gpu-loss to drop them all the same.",
        )


def _why_lost(each: LibraryPlan, gpu: Gpu) -> str:
    after = each.after.services(gpu)
    for placed, before in each.before.services(gpu).items():
        if placed not in after or harm(before, after[placed]) != Harm.LOST:
            continue
        loaded = {s.target for s in before.slices if s.target}
        if not any(entry.names(t) for entry in each.options.drop_arch for t in loaded):
            continue  # the size budget gave it up, and reports that itself
        if after[placed].lost_kernels and (lost := lost_kernels([each.after], gpu)):
            moved_to = sorted({s.target for s in after[placed].slices if s.target})
            return (
                f"it would load {spell_targets(moved_to)}, which has no working code "
                f"for the {spell_kernels(lost)}"
            )
        reason = f"it loads {spell_targets(sorted(loaded))}, and nothing that remains fits it"
        newer = [t for t in targets_in([each.after]) if t.virtual and t.number > gpu.number]
        if newer and gpu.vendor == newer[0].vendor:
            reason += f"; {newer[0]} is PTX for newer GPUs, and PTX never runs on older ones"
        return reason
    return ""
