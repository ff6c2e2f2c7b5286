"""Refuse a plan that does not give what was asked."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import NO_SERVICE, Regression
from wheelslim.coverage.verdicts import judge
from wheelslim.errors import InputError, RequirementError
from wheelslim.formats import scan
from wheelslim.gpus.archlist import ArchSpec, Intent, intent_for
from wheelslim.gpus.targets import Gpu, spell_targets
from wheelslim.inventory.cautions import unread_parts
from wheelslim.inventory.library import Cause
from wheelslim.inventory.needs import needs_among
from wheelslim.packages.folder.records import is_metadata
from wheelslim.packages.folder.source import FolderSource
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.plan.removals import kept_runners
from wheelslim.reports.phrases import why_not_run
from wheelslim.support.wording import spell_kernels

_HINT = "Narrow the glob, or keep this member with --exclude."


def refuse_if_harmful(plan: Plan) -> None:
    """Raise an error that says why, unless the plan may be built."""
    _refuse_harmful_removals(plan)
    plan = plan.remaining
    _refuse_malformed(plan)
    _refuse_unmet_arch(plan)
    _refuse_unmet_require(plan)
    if not plan.slimming.defaults.allow_gpu_loss:
        _refuse_gpu_loss(plan)


def _refuse_malformed(plan: Plan) -> None:
    """Raise an error if architectures are to be chosen in a library that cannot be read."""
    for library in plan.libraries:
        reason, options = library.left_alone, library.options
        is_malformed = reason and reason.cause is Cause.MALFORMED
        if is_malformed and (options.narrows) and _may_hold_code(library):
            raise InputError(
                f"its architectures cannot be chosen, because {reason}",
                member=library.name,
                hint="Leave it as it is with --exclude.",
            )


def _may_hold_code(plan: LibraryPlan) -> bool:
    """Whether a malformed file may hold device code, unlike a broken ELF file in test data."""
    named_so = re.search(r"\.(so|dll|pyd|fatbin)(\.|$)", plan.name)
    return bool(named_so or plan.library.containers) or scan.has_traces(plan.library.data)


def _refuse_unmet_arch(plan: Plan) -> None:
    # One of many wheels may well be pure Python, but a folder without device code is a mistake.
    source = plan.inventory.source
    if not plan.inventory.has_device_code and not isinstance(source, FolderSource):
        return
    groups = defaultdict(list)
    for library in plan.libraries:
        if library.library.containers:
            groups[library.options.arch].append(library)
    for arch, libraries in (groups or {plan.slimming.defaults.arch: []}).items():
        group = replace(plan, libraries=tuple(libraries))
        _require_served(group, arch)
        keeps_code = any(slices for code in group.after.codes for slices in code.kept.values())
        removed = plan.removals.code
        keeps_files = any(code.member not in removed for code in plan.inventory.unmanaged)
        if arch and not keeps_code and not keeps_files:
            spelt = ",".join(dict.fromkeys(spec.text for spec in arch))
            raise RequirementError(f"--arch {spelt} would leave no device code at all")


def _refuse_unmet_require(plan: Plan) -> None:
    required = plan.slimming.defaults.require
    _require_served(plan, [replace(spec, real=True) for spec in required])
    _refuse_unless_they_run(plan, [spec.gpu for spec in required if not spec.optional])
    for library in plan.libraries:
        for spec in required:
            if reason := _why_lost(plan, library, spec.gpu):
                raise RequirementError(
                    f"{spec.gpu} is required, but --arch or --drop-arch would stop it: {reason}",
                    member=library.name,
                )


def _refuse_unless_they_run(plan: Plan, gpus: Sequence[Gpu]) -> None:
    """Raise an error if the input would not pass `check --require` for these GPUs."""
    if not gpus:
        return
    gpus = list(dict.fromkeys(gpus))
    packages = judge(plan.inventory, plan.before, gpus).packages
    for gpu in gpus:
        for member, message in why_not_run(packages, gpu, plan.slimming.defaults.allow_partial):
            raise RequirementError(message, member=member)


def _require_served(plan: Plan, specs: Iterable[ArchSpec]) -> None:
    coverage, noun = plan.before, plan.inventory.source.noun
    for spec in specs:
        if spec.real and not spec.optional and not any(map(coverage.may_serve, spec.gpus)):
            raise cannot_run(spec.gpu, coverage, noun, ". ".join(unread_parts(plan.inventory)))


def cannot_run(
    gpu: Gpu, coverage: Coverage, noun: str = "wheel", unread: str = ""
) -> RequirementError:
    """The error for a GPU that was asked for, and has no code. `unread` says what may hold some."""
    message = f"{gpu} cannot run this {noun}, which holds {coverage.spell_code()}"
    return RequirementError(message + " in what was read" * bool(unread), hint=unread or None)


def _refuse_gpu_loss(plan: Plan) -> None:
    reasons: dict[Gpu, str] = {}
    for library in plan.libraries:
        arch = library.options.arch
        named = [gpu for spec in arch for gpu in spec.gpus]
        for gpu in (*named, *plan.inventory.gpus) if library.options.drop_arch else ():
            is_kept = gpu.is_listed and intent_for(gpu, arch) is Intent.KEPT
            if is_kept and gpu not in reasons and (reason := _why_lost(plan, library, gpu)):
                reasons[gpu] = reason
    _refuse_lost_gpus(reasons)


def _why_lost(plan: Plan, library: LibraryPlan, gpu: Gpu) -> str:
    coverage = plan.after.only(library.after)
    for located, regression in library.after.regressions(gpu).items():
        if regression is not Regression.LOST:
            continue
        before = library.before.service(located, gpu) or NO_SERVICE
        after = library.after.service(located, gpu)
        loaded = sorted(set(before.targets))
        if after is None or after.doubt:
            return f"it loads {spell_targets(loaded)}, and what would remain is not understood"
        if located in library.after.lost_kernels(gpu):
            moved_to = spell_targets(sorted(set(after.targets)))
            kernels = spell_kernels(coverage.lost_kernels(gpu))
            return f"it would load {moved_to}, which has no working code for the {kernels}"
        reason = f"it loads {spell_targets(loaded)}, and nothing that remains fits it"
        newer = [t for t in coverage.targets() if t.virtual and t.number > gpu.number]
        if newer and gpu.vendor == newer[0].vendor:
            reason += f"; {newer[0]} is PTX for newer GPUs, and PTX never runs on older ones"
        return reason
    return ""


def _refuse_harmful_removals(plan: Plan) -> None:
    """Raise an error that says why, unless all that the plan leaves out may go."""
    named = plan.removals.named
    for name in filter(is_metadata, sorted(named)):
        raise InputError("--remove names it, but it is metadata", member=name, hint=_HINT)
    for name, user in needs_among(plan.inventory, named) if named else ():
        raise InputError(f"--remove names it, but {user} needs it", member=name, hint=_HINT)
    _refuse_required_files(plan)
    _refuse_last_file(plan)


def _refuse_required_files(plan: Plan) -> None:
    for spec in plan.slimming.defaults.require:
        for name, found in plan.removals.code.items():
            if any(code.may_run_on(gpu) for code in found for gpu in spec.gpus):
                message = f"{spec.gpu} is required, but --arch or --drop-arch removes its code"
                raise RequirementError(message, member=name)


def _refuse_last_file(plan: Plan) -> None:
    """A GPU is lost if --drop-arch names all the files that it could run."""
    inventory, held_back = plan.inventory, plan.removals.held_back
    leaving = plan.removals.names.union(held_back)
    staying = {
        c.target: c for n, found in inventory.code_files.items() if n not in leaving for c in found
    }
    examples = {
        (code.target, plan.slimming.for_member(name)): name
        for name, found in held_back.items()
        for code in found
        if code.target
    }
    lost: dict[Gpu, str] = {
        gpu: f"it could run {name} ({target}), and no file that remains"
        for (target, options), name in examples.items()
        for gpu in kept_runners(inventory, target, options)
        if not any(other.may_run_on(gpu) for other in staying.values())
    }
    _refuse_lost_gpus(lost)


def _refuse_lost_gpus(reasons: dict[Gpu, str]) -> None:
    """Raise the error of --drop-arch, if there is a GPU that it would stop."""
    if reasons:
        lines = [f"\n  {gpu}: {reason}" for gpu, reason in sorted(reasons.items())]
        raise RequirementError(
            f"--drop-arch would stop these GPUs from running it:{''.join(lines)}",
            hint="Pass --allow-gpu-loss to drop them all the same.",
        )
