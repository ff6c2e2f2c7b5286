"""The report on one written output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from itertools import chain

from wheelslim.formats.containers import HOST_ENTRY, LTO_IR
from wheelslim.inventory.cautions import cautions
from wheelslim.inventory.library import Library
from wheelslim.inventory.unmanaged import describe
from wheelslim.options.model import Options
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.packing.model import Build, BuiltLibrary, Output
from wheelslim.pipeline import Published
from wheelslim.plan.model import Plan
from wheelslim.plan.warnings import plan_warnings
from wheelslim.reports.repair import LibraryReport, RepairReport, Verification
from wheelslim.support.sizes import MIB, PYPI_LIMIT, human
from wheelslim.support.wording import counted


def repair_report(units: Sequence[Published], options: Options) -> RepairReport:
    """The report on one input, which was published in these units."""
    output = _as_one([unit.output for unit in units])
    plan, build, package, source = output.plan, output.build, output.packed, output.source
    removed = plan.removals
    limit = 0
    if isinstance(source, WheelSource):
        limit = plan.slimming.max_size or PYPI_LIMIT
    left_alone = {**plan.inventory.left_alone}
    left_alone |= {n: p.left_alone for p in plan.libraries if p.left_alone for n in p.names}
    verdicts = units[-1].output.verdicts
    assert verdicts, "every output is finished before it is published"
    before, after = verdicts.before, verdicts.after()
    # The destination names skipped files too.
    warnings = dict.fromkeys((*package.warnings, *cautions(plan.inventory)))
    return RepairReport(
        wheel=str(source.path),
        output=str(package.path),
        dry_run=options.output.dry_run,
        changed=package.changed,
        effort=plan.slimming.effort,
        size_before=source.size,
        size_after=package.size,
        installed_before=source.installed_size,
        installed_after=package.installed_size,
        limit=limit,
        room=limit - package.size if limit else 0,
        savings=_savings(output),
        zstd_saving=sum(
            encoded.zstd_saving * len(built.plan.names)
            for built in build.libraries
            for encoded in built.encoded.values()
        ),
        driver_before=plan.before.oldest_driver(),
        driver_after=build.coverage.oldest_driver(),
        gpus=after.changes_from(before),
        libraries=tuple(_library_report(built, output) for built in build.libraries),
        left_alone={n: str(why) for n, why in left_alone.items() if n not in removed.names},
        verified=_total([unit.proof for unit in units]),
        warnings=(
            *warnings,
            *_outdated_digests(build),
            *plan_warnings(plan, build.coverage),
            *_removed_code(plan),
        ),
        removed=tuple(sorted(removed.names)),
        sha256=output.sha256,
        packages_before=before.packages,
        packages=after.packages,
    )


def _as_one(outputs: Sequence[Output]) -> Output:
    """The output that the units' outputs add up to."""
    last, packages = outputs[-1], [output.packed for output in outputs]
    by_name = {built.plan.name: built for output in outputs for built in output.build.libraries}
    libraries = (by_name[plan.name] for plan in last.plan.libraries if plan.name in by_name)
    source, extra_units = last.source, len(outputs) - 1
    package = last.packed._replace(
        size=sum(p.size for p in packages) - extra_units * source.size,
        installed_size=sum(p.installed_size for p in packages)
        - extra_units * source.installed_size,
        stored_sizes={name: size for p in packages for name, size in p.stored_sizes.items()},
        changed=any(p.changed for p in packages),
        warnings=tuple(warning for p in packages for warning in p.warnings),
    )
    digest = next((output.sha256 for output in outputs if output.sha256), None)
    savings = {step: sum(output.savings[step] for output in outputs) for step in last.savings}
    return Output(Build(last.plan, tuple(libraries)), package, savings=savings, sha256=digest)


def _total(proofs: Sequence[Verification]) -> Verification:
    *counts, notes = zip(*map(astuple, proofs), strict=True)
    members, libraries, fatbins, slices, compressed = map(sum, counts)
    unjudged = tuple(dict.fromkeys(chain(*notes)))
    return Verification(members, libraries, fatbins, slices, compressed, unjudged)


def _savings(output: Output) -> dict[str, int]:
    """Return the bytes that each step saved. It is empty if nobody asked for these shares."""
    if not output.savings:
        return {}
    source, removals, savings = output.source, output.plan.removals, dict(output.savings)
    for name in removals.names:
        step = "architectures" if name in removals.code else "removed"
        savings[step] += source.files[name].stored_size
    return savings | {"repacking": source.size - output.packed.size - sum(savings.values())}


def _removed_code(plan: Plan) -> Iterator[str]:
    if found := [code for _, codes in sorted(plan.removals.code.items()) for code in codes]:
        yield (
            f"removed {describe(found)}; no GPU that is kept could run them, "
            "but the package may look for them by name"
        )


def _library_report(built: BuiltLibrary, output: Output) -> LibraryReport:
    plan = built.plan
    name, *duplicates = (name for name in plan.names if name not in output.plan.removals.names)
    old = output.plan.inventory.source.files[name]
    return LibraryReport(
        member=name,
        duplicates=tuple(duplicates),
        changed=built.rewritten is not None,
        size_before=old.stored_size,
        size_after=output.packed.stored_sizes[name],
        installed_before=old.size,
        installed_after=len(built.rewritten.content.data) if built.rewritten else old.size,
        slices_before=len(plan.slices),
        slices_after=len(list(plan.after.slices())),
        driver_before=output.plan.before.only(plan.before).oldest_driver(),
        driver_after=output.plan.before.only(built.code).oldest_driver(),
        notes=tuple(_notes(built, plan.options.narrows)),
    )


def _notes(built: BuiltLibrary, is_narrowed: bool) -> Iterator[str]:
    library = built.plan.library
    yield from opaque_notes(library)
    if built.rewritten:
        outcome = built.rewritten.outcome
        yield from outcome.notes
        if outcome.zeroed >= MIB // 16:
            zeroed = human(outcome.zeroed)
            yield f"{zeroed} that was freed stays in the file, zeroed; a zip compresses that away"
    if library.binary and library.binary.external_code:
        yield library.binary.external_code
    if library.unmanaged:
        yield f"it also holds {describe(library.unmanaged)}, which stay as they are"
    if not is_narrowed and (strays := sum(located.stray for located in library.containers)):
        fatbins = counted(strays, "fatbin")
        yield f"{fatbins} among its host data: only --arch and --drop-arch edit those"
    if debug := sum(encoded.debug_kept for encoded in built.encoded.values()):
        yield f"{human(debug)} of device debug info stays: it is stripped only below sm_100"


def opaque_notes(library: Library) -> Iterator[str]:
    """A line for each reason why slices of this library are not understood."""
    for reason, count in Counter(slice_.opaque for _, slice_ in library.slices()).items():
        if reason == LTO_IR:
            yield f"{counted(count, 'slice')} of {LTO_IR} kept, since it may be linked at run time"
        elif reason and reason != HOST_ENTRY:
            yield f"{counted(count, 'slice')} not understood, and kept: {reason}"


def _outdated_digests(build: Build) -> Iterator[str]:
    checksums = build.plan.inventory.checksums
    for name in (name for plan in build.rewritten for name in plan.names):
        if name in build.plan.removals.names:
            continue
        if reference := checksums.binding.get(name):
            yield f"{name} was edited, although {reference}"
