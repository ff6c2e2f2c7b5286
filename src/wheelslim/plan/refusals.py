"""Raise an error for a plan that would break the input, or would not give what was asked for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import NO_SERVICE, Regression
from wheelslim.coverage.verdicts import judge
from wheelslim.errors import InputError, RequirementError
from wheelslim.formats import scan
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.targets import Gpu, spell_targets
from wheelslim.inventory.cautions import unread_parts
from wheelslim.inventory.library import Cause, LocatedContainer
from wheelslim.inventory.needs import still_needed
from wheelslim.packages.folder.records import is_metadata
from wheelslim.packages.folder.source import FolderSource
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.plan.removals import kept_gpus, kept_gpus_that_run
from wheelslim.reports.phrases import why_not_run
from wheelslim.support.wording import spell_kernels

_REMOVE_HINT = "Narrow the --remove pattern, or keep this member with --exclude."
_NAMED_LIKE_LIBRARY = re.compile(r"\.(so|dll|pyd|fatbin)(\.|$)")


def refuse_if_harmful(plan: Plan) -> None:
    """Raise `InputError` or `RequirementError` if the plan must not be built.

    A plan is refused if it removes a file that is needed, if it cannot meet --arch or --require,
    or if --drop-arch would stop a GPU from running the input.
    """
    _refuse_removing_needed_members(plan)
    _refuse_removing_required_code(plan)
    _refuse_removing_last_code_file(plan)
    plan = plan.remaining
    _refuse_malformed(plan)
    _refuse_unmet_arch(plan)
    _refuse_unmet_require(plan)
    if not plan.slimming.defaults.allow_gpu_loss:
        _refuse_gpu_loss(plan)


def _refuse_malformed(plan: Plan) -> None:
    """Raise `InputError` if --arch or --drop-arch applies to a library that cannot be read."""
    for library in plan.libraries:
        reason = library.left_alone
        is_malformed = reason and reason.cause is Cause.MALFORMED
        if is_malformed and library.options.drops_targets and _may_hold_code(library):
            raise InputError(
                f"--arch and --drop-arch cannot edit this file, because {reason}",
                member=library.name,
                hint="Pass --exclude for this member to keep it as it is.",
            )


def _may_hold_code(plan: LibraryPlan) -> bool:
    """Return whether a malformed file's name or bytes suggest that it holds GPU code.

    A broken ELF file in a package's test data usually holds none.
    """
    if _NAMED_LIKE_LIBRARY.search(plan.name) or plan.library.containers:
        return True
    return scan.has_traces(plan.library.data)


def _refuse_unmet_arch(plan: Plan) -> None:
    """Raise `RequirementError` if the input has no code for a GPU that --arch lists.

    Also raise it if --arch would leave no GPU code at all.
    """
    # One of many wheels may well be pure Python, but a folder without GPU code is a mistake.
    if not plan.inventory.has_device_code and not isinstance(plan.inventory.source, FolderSource):
        return
    libraries_by_arch = defaultdict(list)  # overrides can give libraries different lists
    for library in plan.libraries:
        if library.library.containers:
            libraries_by_arch[library.options.arch].append(library)
    if not libraries_by_arch:
        libraries_by_arch[plan.slimming.defaults.arch] = []
    keeps_files = any(code.member not in plan.removals.code for code in plan.inventory.unmanaged)
    for arch, libraries in libraries_by_arch.items():
        _refuse_gpus_without_code(replace(plan, libraries=tuple(libraries)), arch)
        keeps_slices = any(any(library.after.kept.values()) for library in libraries)
        if arch and not keeps_slices and not keeps_files:
            requested = ",".join(dict.fromkeys(spec.text for spec in arch))
            raise RequirementError(f"--arch {requested} would leave no device code at all")


def _refuse_unmet_require(plan: Plan) -> None:
    """Raise `RequirementError` if a GPU of --require cannot run the input or the output."""
    required = plan.slimming.defaults.require
    _refuse_gpus_without_code(plan, [replace(spec, real=True) for spec in required])
    _refuse_gpus_that_fail_check(plan, [spec.gpu for spec in required if not spec.optional])
    for library in plan.libraries:
        for spec in required:
            if reason := _why_lost(plan, library, spec.gpu):
                raise RequirementError(
                    f"{spec.gpu} is required, but --arch or --drop-arch would drop code that this "
                    f"GPU needs: {reason}",
                    member=library.name,
                )


def _refuse_gpus_that_fail_check(plan: Plan, gpus: Sequence[Gpu]) -> None:
    """Raise `RequirementError` if the input would not pass `check --require` for these GPUs."""
    if not gpus:
        return
    gpus = list(dict.fromkeys(gpus))
    packages = judge(plan.inventory, plan.before, gpus).packages
    for gpu in gpus:
        for member, message in why_not_run(packages, gpu, plan.slimming.defaults.allow_partial):
            raise RequirementError(message, member=member)


def _refuse_gpus_without_code(plan: Plan, specs: Iterable[ArchSpec]) -> None:
    """Raise `RequirementError` if `specs` names a GPU for which the input has no code at all."""
    coverage = plan.before
    for spec in specs:
        if not spec.real or spec.optional:
            continue
        if not any(coverage.may_serve(gpu) for gpu in spec.gpus):
            unread = ". ".join(unread_parts(plan.inventory))
            raise cannot_run(spec.gpu, coverage, plan.inventory.source.noun, unread)


def cannot_run(
    gpu: Gpu, coverage: Coverage, noun: str = "wheel", unread: str = ""
) -> RequirementError:
    """Return the error for a requested GPU that the input has no code for.

    `unread` describes the files that could not be searched for GPU code. It becomes the hint.
    """
    code = coverage.spell_code()
    if unread:
        return RequirementError(
            f"{gpu} cannot run this {noun}, unless the code for that GPU is in a file that "
            f"wheelslim did not read. The other files hold {code}",
            hint=unread,
        )
    return RequirementError(f"{gpu} cannot run this {noun}, which holds {code}")


def _refuse_gpu_loss(plan: Plan) -> None:
    """Raise `RequirementError` if --drop-arch drops slices that a supported GPU needs."""
    reasons: dict[Gpu, str] = {}
    for library in plan.libraries:
        if not library.options.drop_arch:
            continue
        for gpu in kept_gpus(plan.inventory, library.options):
            if gpu not in reasons and (reason := _why_lost(plan, library, gpu)):
                reasons[gpu] = reason
    if reasons:
        raise _gpu_loss_error(reasons)


def _why_lost(plan: Plan, library: LibraryPlan, gpu: Gpu) -> str:
    """Return why `gpu` could no longer run a library after the edit, or "" if it still could."""
    for located, regression in library.after.regressions(gpu).items():
        if regression is Regression.LOST:
            return _describe_loss(plan, library, located, gpu)
    return ""


def _describe_loss(plan: Plan, library: LibraryPlan, located: LocatedContainer, gpu: Gpu) -> str:
    """Return a phrase that explains why `gpu` could no longer use one container."""
    coverage = plan.after.only(library.after)
    before = library.before.service(located, gpu) or NO_SERVICE
    after = library.after.service(located, gpu)
    loaded = spell_targets(sorted(set(before.targets)))
    if after is None or after.doubt:
        return f"it loads {loaded}, and wheelslim does not understand the code that would remain"
    if located in library.after.lost_kernels(gpu):
        replacement = spell_targets(sorted(set(after.targets)))
        kernels = spell_kernels(coverage.lost_kernels(gpu))
        return f"it would load {replacement}, which has no working code for the {kernels}"
    reason = f"it loads {loaded}, and nothing that remains fits it"
    ptx_targets = (target for target in coverage.targets() if target.virtual)
    newer_ptx = next((target for target in ptx_targets if target.number > gpu.number), None)
    if newer_ptx and newer_ptx.vendor == gpu.vendor:
        reason += f"; {newer_ptx} is PTX for newer GPUs, and PTX never runs on older ones"
    return reason


def _refuse_removing_needed_members(plan: Plan) -> None:
    """Raise `InputError` if --remove matches metadata, or a file that another member needs."""
    named = plan.removals.named
    if not named:
        return
    for name in sorted(named):
        if is_metadata(name):
            message = "--remove matches this member, but it is metadata that installers need"
            raise InputError(message, member=name, hint=_REMOVE_HINT)
    for name, user in still_needed(plan.inventory, named):
        message = f"--remove matches this member, but {user} needs it"
        raise InputError(message, member=name, hint=_REMOVE_HINT)


def _refuse_removing_required_code(plan: Plan) -> None:
    """Raise `RequirementError` if the plan removes a code file that a --require GPU can run.

    Code files are members such as .cubin and .ptx files. --arch and --drop-arch can remove them.
    """
    for spec in plan.slimming.defaults.require:
        for name, codes in plan.removals.code.items():
            if any(code.may_run_on(gpu) for code in codes for gpu in spec.gpus):
                raise RequirementError(
                    f"{spec.gpu} is required, but --arch or --drop-arch would remove this file, "
                    "which holds code for that GPU",
                    member=name,
                )


def _refuse_removing_last_code_file(plan: Plan) -> None:
    """Raise `RequirementError` if --drop-arch would leave a GPU with none of its code files.

    Code files are members such as .cubin and .ptx files.
    """
    inventory = plan.inventory
    held_back = plan.removals.held_back
    # One file stands for all that have the same target and options, since there may be thousands.
    staying = {}
    for name, codes in inventory.code_files.items():
        if name not in plan.removals.names and name not in held_back:
            staying.update({code.target: code for code in codes})
    dropped = {}
    for name, codes in held_back.items():
        options = plan.slimming.for_member(name)
        dropped.update({(code.target, options): name for code in codes if code.target})
    reasons = {}
    for (target, options), name in dropped.items():
        for gpu in kept_gpus_that_run(inventory, target, options):
            if not any(code.may_run_on(gpu) for code in staying.values()):
                reasons[gpu] = f"it can run {name} ({target}), but no file that would remain"
    if reasons:
        raise _gpu_loss_error(reasons)


def _gpu_loss_error(reasons: Mapping[Gpu, str]) -> RequirementError:
    """Return the error which says that --drop-arch would break these GPUs, and why for each."""
    lines = [f"\n  {gpu}: {reason}" for gpu, reason in sorted(reasons.items())]
    return RequirementError(
        f"--drop-arch would take away code that these GPUs need:{''.join(lines)}",
        hint="Pass --allow-gpu-loss to drop them all the same.",
    )
