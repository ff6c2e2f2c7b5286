"""Warnings about the effects of a plan that the user may not expect."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.gpus.archlist import ArchSpec, Intent, intent_for
from wheelslim.gpus.targets import Gpu, Target, spell_targets
from wheelslim.inventory.library import Cause
from wheelslim.inventory.unmanaged import describe, doubt_about
from wheelslim.options.model import LibraryOptions, matches
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.plan.regressions import describe_regressions
from wheelslim.support.wording import counted, listed, spell_kernels


def plan_warnings(plan: Plan, result: Coverage) -> Iterator[str]:
    """Yield every warning about a plan. `result` says what each GPU loads from the built output."""
    yield from _about_unmatched_globs(plan)
    yield from _about_checksum_lists(plan)
    remaining = plan.remaining
    if remaining.inventory.has_device_code:
        yield from _about_arch(remaining)
    yield from _about_drop_arch(remaining)
    yield from _about_require(remaining)
    yield from _about_unmanaged_code(plan)
    yield from _about_min_driver(remaining, result)
    if any(library.options.drop_arch for library in remaining.libraries):
        yield from describe_regressions(remaining)
    yield from _about_shared_ptx_version(remaining)
    yield from _about_concatenated_slices(remaining)
    yield from _about_members_left_alone(remaining)
    yield from _about_raised_drivers(remaining, result)


def _about_unmatched_globs(plan: Plan) -> Iterator[str]:
    globs = [("--exclude", pattern) for pattern in plan.slimming.exclude]
    globs += [("--remove", pattern) for pattern in plan.slimming.remove]
    globs += [("the override for", override.members) for override in plan.slimming.overrides]
    for origin, pattern in globs:
        if not any(matches(name, pattern) for name in plan.inventory.digests):
            yield f"{origin} {pattern} matches no member"


def _about_checksum_lists(plan: Plan) -> Iterator[str]:
    for checksum_list, names in plan.inventory.checksums.lists_naming(plan.removals.names).items():
        files = counted(len(names), "removed file")
        yield (
            f"the checksum list {checksum_list} still names {files}, such as {names[0]}, "
            "so a check against that list may fail"
        )


def _scopes(
    plan: Plan, specs_of: Callable[[LibraryOptions], tuple[ArchSpec, ...]]
) -> Iterator[tuple[ArchSpec, Plan]]:
    """Yield (entry, plan) for each entry of a GPU list such as --arch.

    Overrides can give libraries different lists. So each yielded plan has only the libraries whose
    list contains the entry.
    """
    scopes: dict[ArchSpec, list[LibraryPlan]] = {}
    for spec in specs_of(plan.slimming.defaults):
        scopes[spec] = []
    for library in plan.libraries:
        for spec in specs_of(library.options):
            scopes.setdefault(spec, []).append(library)
    for spec, libraries in scopes.items():
        yield spec, replace(plan, libraries=tuple(libraries))


def _about_arch(plan: Plan) -> Iterator[str]:
    """Yield a warning for each entry of --arch that may not give its GPU working code."""
    for spec, scope in _scopes(plan, lambda options: options.arch):
        gpu = spec.gpu
        if spec.virtual and not any(code.ptx_for(spec) for code in scope.before.codes):
            yield (
                f"--arch {spec.text} asks to keep PTX, but there is no PTX that runs on "
                f"{gpu.id} and newer GPUs"
            )
        elif not spec.real:
            if loss := _loss_without_cubins(scope, gpu):
                yield f"{spec.text} keeps only PTX: {gpu} loses {loss}"
        elif not spec.optional and scope.before.is_unsure(gpu):
            yield f"wheelslim cannot tell whether {gpu} can run the code that --arch keeps for it"


def _loss_without_cubins(plan: Plan, gpu: Gpu) -> str:
    """Return what `gpu` loses when it keeps only PTX, such as "2 fatbins", or "" if nothing."""
    if kernels := plan.after.lost_kernels(gpu):
        return f"the {spell_kernels(kernels)}"
    fatbins = plan.after.tally(gpu).missing - plan.before.tally(gpu).missing
    return counted(fatbins, "fatbin") if fatbins > 0 else ""


def _about_drop_arch(plan: Plan) -> Iterator[str]:
    """Yield a warning for each --drop-arch entry that matches no code, or leaves some behind."""
    code_files = plan.inventory.code_files
    in_files = _targets_of_files(plan, code_files)
    in_kept_files = _targets_of_files(plan, code_files.keys() - plan.removals.code.keys())
    for spec, scope in _scopes(plan, lambda options: options.drop_arch):
        option = f"--drop-arch {spec.text}"
        if not spec.optional and not _named_by(spec, (*scope.before.targets(), *in_files)):
            if spec in plan.slimming.defaults.drop_arch:
                subject = f"the {plan.inventory.source.noun} holds"
            else:
                subject = "the override's members hold"
            yield f"{option} matches nothing; {subject} {scope.before.spell_code()}"
        elif kept := _named_by(spec, scope.after.targets()):
            yield f"{option}: some {spell_targets(kept)} had to be kept"
        elif kept := _named_by(spec, sorted(in_kept_files)):
            warning = f"{option}: some {spell_targets(kept)} files had to be kept"
            if plan.removals.held_back:
                warning += (
                    ", because the package may look for them by name; "
                    "pass --allow-gpu-loss to remove them anyway"
                )
            yield warning


def _targets_of_files(plan: Plan, names: Iterable[str]) -> set[Target]:
    code_files = plan.inventory.code_files
    return {code.target for name in names for code in code_files[name] if code.target}


def _named_by(spec: ArchSpec, targets: Iterable[Target]) -> list[Target]:
    return [target for target in targets if spec.names(target)]


def _about_require(plan: Plan) -> Iterator[str]:
    """Yield a warning for each --require GPU if the input has GPU code that cannot be judged.

    That is code outside fatbins, such as .cubin files, since the package picks among those by its
    own rules. Code for another vendor's GPUs is ignored.
    """
    for spec in plan.slimming.defaults.require:
        if not spec.optional and (doubt := doubt_about(plan.inventory.unjudged, spec.gpu)):
            yield doubt


def _about_unmanaged_code(plan: Plan) -> Iterator[str]:
    """Yield a warning if --arch or --drop-arch is given, but cannot edit some of the GPU code."""
    decided = plan.removals.names.union(plan.inventory.code_files)
    unmanaged = [code for code in plan.inventory.unmanaged if code.member not in decided]
    options = [plan.slimming.defaults, *(library.options for library in plan.remaining.libraries)]
    if unmanaged and any(each.drops_targets for each in options):
        yield (
            "--arch and --drop-arch cannot edit this code, so all of it is kept: "
            f"{describe(unmanaged)}"
        )


def _about_min_driver(plan: Plan, result: Coverage) -> Iterator[str]:
    """Yield a warning if --min-driver has no effect, or if the code needs a newer driver."""
    options = plan.slimming.defaults
    if not options.min_driver:
        return
    if not options.allows_zstd:
        yield (
            "this --min-driver changes nothing: the flag lets wheelslim compress with zstd, "
            "but only driver 550.54.14 or newer can read zstd"
        )
    needed = result.oldest_driver() or 0
    if needed > options.min_driver[0]:
        yield (
            f"the GPU code was built for driver {needed} or newer, "
            "and --min-driver cannot make it run on an older one"
        )


def _about_shared_ptx_version(plan: Plan) -> Iterator[str]:
    """Yield a warning if the plan changes the PTX version that CUB shares between libraries.

    CUB caches that version once per process, and derives block and grid sizes from it. Those sizes
    are right only if all the libraries that share the cache load code of the same capability.
    """
    gpus: set[Gpu] = set()
    changed = []
    unchanged = []
    for library in plan.libraries:
        binary = library.library.binary
        if not (binary and binary.shares_ptx_version):
            continue
        if moved := _gpus_with_other_capability(plan, library):
            gpus.update(moved)
            changed.append(library.name)
        else:
            unchanged.append(library.name)
    if not gpus:
        return
    sharers = "any other library that uses the same CUB"
    if unchanged:
        sharers = f"{listed(unchanged)} and {sharers}"
    yield (
        f"on {'; '.join(str(gpu) for gpu in sorted(gpus))}, CUB in {listed(changed)} now reports "
        f"a different PTX version. CUB caches that version, and shares it with {sharers}. If one "
        "of those libraries still has the dropped architectures, kernels may be launched with "
        "wrong block or grid sizes. Keep the same architectures in all these libraries"
    )


def _gpus_with_other_capability(plan: Plan, library: LibraryPlan) -> list[Gpu]:
    """Return the GPUs that would load code of another capability after --arch or --drop-arch."""
    if not library.options.drops_targets:
        return []
    gpus = []
    for gpu in plan.before.listed_gpus():
        before = _loaded_capabilities(library.before, gpu)
        after = _loaded_capabilities(library.after, gpu)
        if after and before - after:
            gpus.append(gpu)
    return gpus


def _loaded_capabilities(code: DeviceCode, gpu: Gpu) -> set[int]:
    return {slice_.target.number for slice_ in code.loaded_by([gpu]) if slice_.target}


def _about_concatenated_slices(plan: Plan) -> Iterator[str]:
    """Yield a warning for each library that has to keep unwanted code because of nvcc --concat."""
    for library in plan.libraries:
        if targets := sorted({slice_.target for slice_ in library.held_back if slice_.target}):
            yield (
                f"{library.name} keeps code for {spell_targets(targets)}: nvcc --concat compressed "
                "this unwanted code together with the code that you want. wheelslim cannot "
                "separate the two, because the wanted code would then compress less well, and "
                "would not fit in the library. Build without the unwanted targets, or split the "
                "wheel into add-ons"
            )


def _about_members_left_alone(plan: Plan) -> Iterator[str]:
    for name, obstacle in plan.obstacles.items():
        if obstacle.cause is Cause.IRREPLACEABLE:
            yield f"{name} was skipped: {obstacle}"
    for library in plan.libraries:
        if _is_left_unexpectedly(library):
            yield f"{library.name} was kept byte for byte: {library.left_alone}"


def _is_left_unexpectedly(library: LibraryPlan) -> bool:
    """Return whether a library is left unedited although the user would expect it to change."""
    cause = library.left_alone.cause if library.left_alone else None
    if cause in (Cause.UNSUPPORTED, Cause.NO_GAIN):
        return library.options.drops_targets and bool(library.library.containers)
    return cause in (Cause.MALFORMED, Cause.SIGNED, Cause.CHECKSUMMED)


def _about_raised_drivers(plan: Plan, result: Coverage) -> Iterator[str]:
    """Yield a warning for each GPU that needs a newer driver because it now loads other code.

    This happens when a GPU falls back to PTX, which needs a driver as new as its toolkit.
    """
    for gpu in plan.before.listed_gpus():
        if intent_for(gpu, plan.slimming.defaults.arch) is Intent.GIVEN_UP:
            continue
        old_driver = plan.before.tally(gpu).driver
        new_driver = result.tally(gpu).driver
        if 0 < old_driver < new_driver and _loads_other_code(plan, gpu):
            yield f"{gpu} now needs driver {new_driver}, where {old_driver} was enough"


def _loads_other_code(plan: Plan, gpu: Gpu) -> bool:
    """Return whether the plan makes `gpu` load another architecture, or PTX instead of a cubin."""
    before = {(service.level, service.number) for _, service in plan.before.services(gpu)}
    after = {(service.level, service.number) for _, service in plan.after.services(gpu)}
    return before != after
