"""Make the report on one repaired input. `split` uses it too, for each wheel that it slims."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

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

_LEAST_ZEROED_TO_NOTE = MIB // 16


def repair_report(units: Sequence[Published], options: Options) -> RepairReport:
    """Return the report on one input.

    `units` has one entry for each batch of files that was written. A wheel is a single batch.
    """
    output = _merged([unit.output for unit in units])
    plan, build, packed, source = output.plan, output.build, output.packed, output.source
    limit = 0
    if isinstance(source, WheelSource):
        limit = plan.slimming.max_size or PYPI_LIMIT
    verdicts = units[-1].output.verdicts
    assert verdicts, "every output is finished before it is published"
    before = verdicts.before
    after = verdicts.after()
    return RepairReport(
        wheel=str(source.path),
        output=str(packed.path),
        dry_run=options.output.dry_run,
        changed=packed.changed,
        effort=plan.slimming.effort,
        size_before=source.size,
        size_after=packed.size,
        installed_before=source.installed_size,
        installed_after=packed.installed_size,
        limit=limit,
        room=limit - packed.size if limit else 0,
        savings=_savings(output),
        zstd_saving=_zstd_saving(build),
        driver_before=plan.before.oldest_driver(),
        driver_after=build.coverage.oldest_driver(),
        gpus=after.changes_from(before),
        libraries=tuple(_library_report(built, output) for built in build.libraries),
        left_alone=_left_alone(plan),
        verified=_total([unit.proof for unit in units]),
        warnings=tuple(_warnings(output)),
        removed=tuple(sorted(plan.removals.names)),
        sha256=output.sha256,
        packages_before=before.packages,
        packages=after.packages,
    )


def _merged(outputs: Sequence[Output]) -> Output:
    """Combine the outputs of all the batches of files into one output for the whole input."""
    last = outputs[-1]
    source = last.source
    units = [output.packed for output in outputs]
    # Each unit gives the size that the whole input would have if only that unit were changed.
    size_change = sum(unit.size - source.size for unit in units)
    installed_change = sum(unit.installed_size - source.installed_size for unit in units)
    packed = last.packed._replace(
        size=source.size + size_change,
        installed_size=source.installed_size + installed_change,
        stored_sizes={name: size for unit in units for name, size in unit.stored_sizes.items()},
        changed=any(unit.changed for unit in units),
        warnings=tuple(warning for unit in units for warning in unit.warnings),
    )
    by_name = {built.plan.name: built for output in outputs for built in output.build.libraries}
    libraries = tuple(by_name[plan.name] for plan in last.plan.libraries if plan.name in by_name)
    digest = next((output.sha256 for output in outputs if output.sha256), None)
    savings = {step: sum(output.savings[step] for output in outputs) for step in last.savings}
    return Output(Build(last.plan, libraries), packed, savings=savings, sha256=digest)


def _total(proofs: Sequence[Verification]) -> Verification:
    """Add up what the verifier checked in each batch of files."""
    return Verification(
        members=sum(proof.members for proof in proofs),
        libraries=sum(proof.libraries for proof in proofs),
        fatbins=sum(proof.fatbins for proof in proofs),
        slices=sum(proof.slices for proof in proofs),
        compressed_slices=sum(proof.compressed_slices for proof in proofs),
        unjudged=tuple(dict.fromkeys(note for proof in proofs for note in proof.unjudged)),
    )


def _savings(output: Output) -> dict[str, int]:
    """Return the bytes that each step of the repair saved, or {} if they were not measured."""
    if not output.savings:
        return {}
    savings = dict(output.savings)
    removals = output.plan.removals
    for name in removals.names:
        step = "architectures" if name in removals.code else "removed"
        savings[step] += output.source.files[name].stored_size
    total = output.source.size - output.packed.size
    return savings | {"repacking": total - sum(savings.values())}


def _zstd_saving(build: Build) -> int:
    """Return how many more bytes would be saved if every slice were allowed to use zstd."""
    total = 0
    for built in build.libraries:
        saving = sum(encoded.zstd_saving for encoded in built.encoded.values())
        total += saving * len(built.plan.names)
    return total


def _left_alone(plan: Plan) -> dict[str, str]:
    """Map the name of each library that was not slimmed to the reason why it was kept unchanged."""
    reasons = dict(plan.inventory.left_alone)
    for library in plan.libraries:
        if library.left_alone:
            reasons.update(dict.fromkeys(library.names, library.left_alone))
    return {name: str(why) for name, why in reasons.items() if name not in plan.removals.names}


def _warnings(output: Output) -> Iterator[str]:
    plan = output.plan
    # Both of these may name a file that was skipped, so repeats are left out.
    yield from dict.fromkeys((*output.packed.warnings, *cautions(plan.inventory)))
    yield from _checksum_warnings(output.build)
    yield from plan_warnings(plan, output.build.coverage)
    removed = [code for _, codes in sorted(plan.removals.code.items()) for code in codes]
    if removed:
        yield (
            f"removed {describe(removed)}; none of the GPUs that you keep could run that code. "
            "Test the package, because it may look for the removed files by name"
        )


def _checksum_warnings(build: Build) -> Iterator[str]:
    """Yield a warning for each edited library whose old checksum is stored in another file."""
    references = build.plan.inventory.checksums.binding
    for library in build.rewritten:
        for name in library.names:
            reference = references.get(name)
            if reference and name not in build.plan.removals.names:
                yield f"{name} was edited, although {reference}"


def _library_report(built: BuiltLibrary, output: Output) -> LibraryReport:
    plan = built.plan
    name, *duplicates = (name for name in plan.names if name not in output.plan.removals.names)
    old = output.source.files[name]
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
        notes=tuple(_library_notes(built)),
    )


def _library_notes(built: BuiltLibrary) -> Iterator[str]:
    """Yield a note on each part of a library that the repair could not remove or shrink."""
    library = built.plan.library
    yield from opaque_notes(library)
    if built.rewritten:
        outcome = built.rewritten.outcome
        yield from outcome.notes
        if outcome.zeroed >= _LEAST_ZEROED_TO_NOTE:
            yield (
                f"{human(outcome.zeroed)} of freed space could not be cut out of the file, so it "
                "was zeroed; it takes almost no room in a zip"
            )
    if library.binary and library.binary.external_code:
        yield library.binary.external_code
    if library.unmanaged:
        yield f"it also holds {describe(library.unmanaged)}, which stay as they are"
    strays = [located for located in library.containers if located.stray]
    if strays and not built.plan.options.drops_targets:
        yield (
            f"it has {counted(len(strays), 'fatbin')} among its host data, outside the usual "
            "sections; such fatbins stay as they are unless you give --arch or --drop-arch"
        )
    if debug := sum(encoded.debug_kept for encoded in built.encoded.values()):
        yield (
            f"{human(debug)} of device debug info stays, because wheelslim strips it only from "
            "code for targets older than sm_100"
        )


def opaque_notes(library: Library) -> Iterator[str]:
    """Yield notes on the library's slices that are kept without decoding, one for each reason."""
    counts = Counter(slice_.opaque for _, slice_ in library.slices())
    for reason, count in counts.items():
        slices = counted(count, "slice")
        if reason == LTO_IR:
            yield f"{slices} of {LTO_IR} kept, because the package may link such code at run time"
        elif reason and reason != HOST_ENTRY:
            yield f"{slices} not understood, and kept: {reason}"
