"""Refuse a plan that does not give what was asked, and warn of what it changes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from wheelslim.core.coverage import DeviceCode, Harm, harm, is_served, worst_harm
from wheelslim.core.options import matches
from wheelslim.core.plan import LibraryPlan, Plan, loaded_by
from wheelslim.core.standing import listed_gpus
from wheelslim.errors import InputError, RequirementError
from wheelslim.gpu.archlist import Entry
from wheelslim.gpu.model import HOST_ENTRY
from wheelslim.gpu.targets import Gpu, Target
from wheelslim.sizes import counted

HARMS = {Harm.OLDER: "loads older code", Harm.JIT: "moves to JIT", Harm.LOST: "stops running"}


def enforce(plan: Plan) -> None:
    _refuse_malformed(plan)
    for entries, group in _by_arch(plan).items():
        _require_served([each.before for each in group], entries)
        if entries and not any(slices for each in group for slices in each.after.kept.values()):
            raise RequirementError(f"--arch {_spelt(entries)} would leave no device code at all")
    _require_served(plan.before, plan.options.require)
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
    return ",".join(entry.text for entry in entries)


def _targets(codes: Iterable[DeviceCode]) -> list[Target]:
    found = {s.target for code in codes for slices in code.kept.values() for s in slices}
    return sorted(target for target in found if target)


def _listed(targets: Iterable[Target]) -> str:
    return ", ".join(map(str, targets)) or "no device code"


def _refuse_malformed(plan: Plan) -> None:
    for each in plan.libraries:
        asked = each.options.selects or each.options.require
        if each.library.malformed and asked and not plan.options.excludes(each.names[0]):
            raise InputError(
                f"its architectures cannot be chosen, because {each.frozen}",
                member=each.names[0],
                hint="Leave it as it is with --exclude.",
            )


def _require_served(codes: Sequence[DeviceCode], entries: Iterable[Entry]) -> None:
    for entry in entries:
        if entry.real and not any(is_served(codes, gpu) for gpu in entry.gpus):
            raise RequirementError(
                f"{entry.gpu} cannot run this wheel, which holds {_listed(_targets(codes))}"
            )


def kept_gpus(each: LibraryPlan, gpus: Iterable[Gpu]) -> list[Gpu]:
    """The GPUs that --arch does not give up."""
    named = {entry.gpu.vendor for entry in each.options.arch}
    chosen = [gpu for entry in each.options.arch if entry.real for gpu in entry.gpus]
    return [*chosen, *(gpu for gpu in gpus if gpu.vendor not in named)]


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
        loaded = {s.target for _, s in before.slices if s.target}
        if not any(entry.names(t) for entry in each.options.drop_arch for t in loaded):
            continue  # the size budget gave it up, and reports that itself
        reason = f"it loads {_listed(sorted(loaded))}, and nothing that remains fits it"
        newer = [t for t in _targets([each.after]) if t.virtual and t.number > gpu.number]
        if newer and gpu.vendor == newer[0].vendor:
            reason += f"; {newer[0]} is PTX for newer GPUs, and PTX never runs on older ones"
        return reason
    return ""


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


def warnings(plan: Plan) -> Iterator[str]:
    options, targets = plan.options, _targets(plan.before)
    for entry in options.arch:
        if entry.virtual and not any(code.ptx_for(entry.gpu, entry.suffix) for code in plan.before):
            yield f"--arch {entry.text}: no PTX serves {entry.gpu.id}, so newer GPUs cannot JIT"
    for entry in options.drop_arch:
        if not any(map(entry.names, targets)):
            yield f"--drop-arch {entry.text} matches nothing; the wheel holds {_listed(targets)}"
    for pattern in options.exclude:
        if not any(matches(name, pattern) for name in plan.inventory.digests):
            yield f"--exclude {pattern} matches no member"
    if options.drop_arch or options.given_up:
        yield from describe_harms(harms(plan))
    for each in plan.libraries:
        signed = bool(each.library.host and each.library.host.signed)
        thwarted = (
            each.library.malformed or signed or (each.options.selects and each.library.placed)
        )
        if each.frozen and thwarted and not options.excludes(each.names[0]):
            yield f"{each.names[0]} was kept byte for byte: {each.frozen}"


def opaque_notes(library_code: DeviceCode) -> Iterator[str]:
    reasons = Counter(s.opaque for slices in library_code.kept.values() for s in slices)
    for reason, count in reasons.items():
        if reason and reason != HOST_ENTRY:
            yield f"{counted(count, 'slice')} not understood, and kept: {reason}"
