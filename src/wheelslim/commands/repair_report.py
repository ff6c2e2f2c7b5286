"""The report on one written output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from wheelslim.formats.containers import HOST_ENTRY, LTO_IR
from wheelslim.inventory.library import Library
from wheelslim.inventory.unmanaged import describe
from wheelslim.packing.model import BuiltLibrary, Package
from wheelslim.plan.removals import removals
from wheelslim.plan.warnings import plan_warnings
from wheelslim.reports.repair import LibraryReport, RepairReport, Verification
from wheelslim.sizing.savings import SavingsEstimator
from wheelslim.support.sizes import MIB, PYPI_LIMIT, human
from wheelslim.support.wording import counted
from wheelslim.support.workers import Workers


class RepairReporter:
    """Reports on the outputs of one run."""

    def __init__(self, workers: Workers, dry_run: bool) -> None:
        self._zipped = SavingsEstimator(workers)
        self._on_disk = SavingsEstimator(workers, is_zipped=False)
        self._dry_run = dry_run

    def report(
        self,
        wheel: Path,
        output: Path,
        package: Package,
        proof: Verification,
        warnings: Sequence[str] = (),
    ) -> RepairReport:
        """The report on a verified package. `warnings` are added to those that it finds."""
        plan, build, inventory = package.plan, package.build, package.plan.inventory
        limit = (plan.slimming.max_size or PYPI_LIMIT) if inventory.source.is_zipped else 0
        left_alone = {**inventory.left_alone}
        left_alone |= {n: p.left_alone for p in plan.libraries if p.left_alone for n in p.names}
        return RepairReport(
            wheel=str(wheel),
            output=str(output),
            dry_run=self._dry_run,
            changed=package.changed,
            effort=plan.slimming.effort,
            size_before=inventory.source.size,
            size_after=package.size,
            installed_before=inventory.source.installed_size,
            installed_after=package.installed_size,
            limit=limit,
            room=limit - package.size if limit else 0,
            savings=self._savings(package),
            zstd_saving=sum(
                encoded.zstd_saving * len(built.plan.names)
                for built in build.libraries
                for encoded in built.encoded.values()
            ),
            driver_before=plan.before.oldest_driver(),
            driver_after=build.coverage.oldest_driver(),
            given_up=tuple(map(str, sorted(plan.given_up))),
            gpus=build.coverage.changes_from(plan.before, inventory.gpus),
            libraries=tuple(
                _library_report(built, package)
                for built in build.libraries
                if not package.removed.issuperset(built.plan.names)
            ),
            left_alone={n: str(why) for n, why in left_alone.items() if n not in package.removed},
            verified=proof,
            warnings=(
                *package.warnings,
                *_outdated_digests(package),
                *plan_warnings(plan, build.coverage),
                *_removed_code(package),
                *warnings,
            ),
            removed=tuple(sorted(package.removed)),
        )

    def _savings(self, package: Package) -> dict[str, int]:
        source, code = package.plan.inventory.source, removals(package.plan).code
        savings = (self._zipped if source.is_zipped else self._on_disk).savings(package)
        savings.setdefault("removed", 0)
        for name in package.removed:
            size = source.files[name].stored_size
            savings["architectures" if name in code else "removed"] += size
            savings["repacking"] -= size
        return savings


def _removed_code(package: Package) -> Iterator[str]:
    files = removals(package.plan).code
    if found := [code for name in sorted(package.removed) for code in files.get(name, ())]:
        yield (
            f"removed {describe(found)}; no GPU that is kept could run them, "
            "but the package may look for them by name"
        )


def _library_report(built: BuiltLibrary, package: Package) -> LibraryReport:
    plan = built.plan
    name, *duplicates = (name for name in plan.names if name not in package.removed)
    old = package.plan.inventory.source.files[name]
    return LibraryReport(
        member=name,
        duplicates=tuple(duplicates),
        changed=built.rewritten is not None,
        size_before=old.stored_size,
        size_after=package.stored_sizes[name],
        installed_before=old.size,
        installed_after=len(built.rewritten.content.data) if built.rewritten else old.size,
        slices_before=len(plan.slices),
        slices_after=len(list(plan.after.slices())),
        driver_before=package.plan.before.only(plan.before).oldest_driver(),
        driver_after=package.plan.before.only(built.code).oldest_driver(),
        notes=tuple(_notes(built, package.plan.narrows(plan.options))),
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
    if library.host and library.host.external_code:
        yield library.host.external_code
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


def _outdated_digests(package: Package) -> Iterator[str]:
    vouchers = package.plan.inventory.vouchers
    for name in (name for plan in package.build.rewritten for name in plan.names):
        if name in package.removed:
            continue
        if voucher := vouchers.binding.get(name):
            yield f"{name} was edited, although {voucher}"
        if sbom := vouchers.sboms.get(name):
            yield f"{name} was edited, so its digest in {sbom} is out of date"
