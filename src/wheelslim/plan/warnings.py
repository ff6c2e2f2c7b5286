"""What a plan does that its author may not expect."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from wheelslim.coverage.coverage import Coverage
from wheelslim.gpus.archlist import ArchSpec, intent_for
from wheelslim.gpus.targets import Gpu, spell_targets
from wheelslim.inventory.library import Cause
from wheelslim.inventory.unmanaged import UnmanagedCode, describe, doubt_about
from wheelslim.options.model import LibraryOptions, matches
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.plan.regressions import describe_regressions
from wheelslim.support.wording import counted, listed, spell_kernels


def plan_warnings(plan: Plan, result: Coverage) -> Iterator[str]:
    """The warnings about a plan, whose built slices give the coverage `result`."""
    yield from _about_globs(plan)
    yield from _about_checksum_lists(plan)
    whole, plan = plan, plan.remaining
    if plan.inventory.has_device_code:
        yield from _about_arch(plan)
    yield from _about_drop_arch(plan)
    yield from _about_require(plan)
    unmanaged = _not_chosen_among(whole)
    options = [plan.slimming.defaults, *(library.options for library in plan.libraries)]
    if unmanaged and any(each.narrows for each in options):
        yield f"architectures are not chosen among {describe(unmanaged)}; they are kept"
    yield from _about_min_driver(plan, result)
    if any(library.options.drop_arch for library in plan.libraries):
        yield from describe_regressions(plan)
    yield from _about_shared_ptx_version(plan)
    yield from _about_concatenated_slices(plan)
    for name, obstacle in plan.obstacles.items():
        if obstacle.cause is Cause.IRREPLACEABLE:
            yield f"{name} was skipped: {obstacle}"
    for library in plan.libraries:
        if _is_left_unexpectedly(library):
            yield f"{library.name} was kept byte for byte: {library.left_alone}"
    yield from _about_raised_drivers(plan, result)


def _not_chosen_among(plan: Plan) -> list[UnmanagedCode]:
    decided = plan.removals.names.union(plan.inventory.code_files)
    return [code for code in plan.inventory.unmanaged if code.member not in decided]


def _about_checksum_lists(plan: Plan) -> Iterator[str]:
    for holder, names in plan.inventory.checksums.lists_naming(plan.removals.names).items():
        files = counted(len(names), "removed file")
        yield f"the checksum list {holder} still names {files}, such as {names[0]}"


def _scopes(
    plan: Plan, specs_of: Callable[[LibraryOptions], tuple[ArchSpec, ...]]
) -> Iterator[tuple[ArchSpec, Plan]]:
    """Each item of a list, with the plan for the libraries that it applies to."""
    scopes: dict[ArchSpec, list[LibraryPlan]] = {s: [] for s in specs_of(plan.slimming.defaults)}
    for library in plan.libraries:
        for spec in specs_of(library.options):
            scopes.setdefault(spec, []).append(library)
    return ((spec, replace(plan, libraries=tuple(plans))) for spec, plans in scopes.items())


def _about_arch(plan: Plan) -> Iterator[str]:
    for spec, scope in _scopes(plan, lambda options: options.arch):
        before, after = scope.before.tally(spec.gpu), scope.after.tally(spec.gpu)
        if spec.virtual and not any(code.ptx_for(spec) for code in scope.before.codes):
            yield f"{spec.text} asks for PTX, but no PTX serves {spec.gpu.id} and newer GPUs"
        elif not spec.real and (lost := scope.after.lost_kernels(spec.gpu)):
            kernels = spell_kernels(lost)
            yield f"{spec.text} keeps only PTX: {spec.gpu} loses the {kernels}"
        elif not spec.real and after.missing > before.missing:
            fatbins = counted(after.missing - before.missing, "fatbin")
            yield f"{spec.text} keeps only PTX: {spec.gpu} loses {fatbins}"
        elif spec.real and not spec.optional and scope.before.is_unsure(spec.gpu):
            yield f"whether {spec.gpu} runs the code that --arch keeps for it is unknown"


def _about_drop_arch(plan: Plan) -> Iterator[str]:
    files, removed = plan.inventory.code_files, plan.removals.code
    loose = {code.target for found in files.values() for code in found if code.target}
    left = {c.target for name in files.keys() - removed.keys() for c in files[name] if c.target}
    for spec, scope in _scopes(plan, lambda options: options.drop_arch):
        if not spec.optional and not any(map(spec.names, (*scope.before.targets(), *loose))):
            is_flag = spec in plan.slimming.defaults.drop_arch
            holder = f"{plan.inventory.source.noun} holds" if is_flag else "override's members hold"
            held = scope.before.spell_code()
            yield f"--drop-arch {spec.text} matches nothing; the {holder} {held}"
        elif stayed := list(filter(spec.names, scope.after.targets())):
            yield f"--drop-arch {spec.text}: some {spell_targets(stayed)} had to be kept"
        elif stayed := sorted(filter(spec.names, left)):
            yield (
                f"--drop-arch {spec.text}: some {spell_targets(stayed)} files had to be kept"
                + "; --allow-gpu-loss removes those that a GPU may look for by name"
                * bool(plan.removals.held_back)
            )


def _about_shared_ptx_version(plan: Plan) -> Iterator[str]:
    """Libraries that share CUB's PTX version agree on launch shapes only if they load alike."""
    sharing = [
        p for p in plan.libraries if p.library.binary and p.library.binary.shares_ptx_version
    ]
    moved = {library: list(_moved_gpus(plan, library)) for library in sharing}
    if gpus := sorted({gpu for found in moved.values() for gpu in found}):
        changed = listed([library.name for library in sharing if moved[library]])
        others = [library.name for library in sharing if not moved[library]]
        yield (
            f"on {'; '.join(map(str, gpus))}, CUB in {changed} now gives another PTX version, "
            f"and shares it with {f'{listed(others)} and ' * bool(others)}any library that has "
            "the same CUB. One that keeps the dropped code may launch kernels with wrong shapes"
        )


def _moved_gpus(plan: Plan, library: LibraryPlan) -> Iterator[Gpu]:
    """Yield the GPUs that --arch or --drop-arch makes load code of another capability."""
    if not library.options.narrows:
        return
    for gpu in plan.before.listed_gpus():
        before, after = (
            {slice_.target.number for slice_ in code.loaded_by([gpu]) if slice_.target}
            for code in (library.before, library.after)
        )
        if after and before - after:
            yield gpu


def _about_require(plan: Plan) -> Iterator[str]:
    for gpu in (spec.gpu for spec in plan.slimming.defaults.require if not spec.optional):
        if doubt := doubt_about(plan.inventory.unjudged, gpu):
            yield doubt


def _about_min_driver(plan: Plan, result: Coverage) -> Iterator[str]:
    options = plan.slimming.defaults
    if not options.min_driver:
        return
    if not options.allows_zstd:
        yield "--min-driver changes nothing below 550.54.14"
    if (needed := result.oldest_driver() or 0) > options.min_driver[0]:
        yield f"its code was built for driver {needed} or newer, which --min-driver cannot lower"


def _about_concatenated_slices(plan: Plan) -> Iterator[str]:
    for library in plan.libraries:
        if targets := sorted({s.target for s in library.held_back if s.target}):
            yield (
                f"{library.name} keeps code for {spell_targets(targets)}: nvcc --concat compressed "
                "it together with code that stays, which would take more room by itself. "
                "To be rid of it, build without these targets, or split the wheel into add-ons"
            )


def _about_globs(plan: Plan) -> Iterator[str]:
    globs = [("--exclude", pattern) for pattern in plan.slimming.exclude]
    globs += [("--remove", pattern) for pattern in plan.slimming.remove]
    globs += [("the override for", override.members) for override in plan.slimming.overrides]
    for origin, pattern in globs:
        if not any(matches(name, pattern) for name in plan.inventory.digests):
            yield f"{origin} {pattern} matches no member"


def _is_left_unexpectedly(library: LibraryPlan) -> bool:
    cause = library.left_alone.cause if library.left_alone else None
    if cause in (Cause.UNSUPPORTED, Cause.NO_GAIN):
        return library.options.narrows and bool(library.library.containers)
    return cause in (Cause.MALFORMED, Cause.SIGNED, Cause.CHECKSUMMED)


def _loads_other_code(plan: Plan, gpu: Gpu) -> bool:
    """Whether `gpu` loads other code than before."""
    before, after = (
        {(s.level, s.number) for _, s in side.services(gpu)} for side in (plan.before, plan.after)
    )
    return before != after


def _about_raised_drivers(plan: Plan, result: Coverage) -> Iterator[str]:
    """PTX needs the driver of its own toolkit release, which a cubin does not."""
    for gpu in plan.before.listed_gpus():
        if not intent_for(gpu, plan.slimming.defaults.arch):
            continue
        had, needs = (side.tally(gpu).driver for side in (plan.before, result))
        if 0 < had < needs and _loads_other_code(plan, gpu):
            yield f"{gpu} now needs driver {needs}, where {had} was enough"
