"""Explain an input: where its bytes are, who can run it, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from wheelslim.analysis.advice import Advice, advise
from wheelslim.analysis.gaps import find_gaps
from wheelslim.analysis.repair_report import opaque_notes
from wheelslim.coverage.coverage import Coverage
from wheelslim.errors import concerning
from wheelslim.inventory.inspection import inspect_input
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library
from wheelslim.inventory.unmanaged import describe
from wheelslim.options.model import Options, Slimming
from wheelslim.reports.gpus import GpuStanding
from wheelslim.reports.show import LibraryFacts, ShowReport, UnmanagedCount
from wheelslim.sizing.breakdown import codec_use, member_sizes, parts_of, target_costs
from wheelslim.sizing.estimates import Estimates
from wheelslim.sizing.kernel_table import kernel_table
from wheelslim.sizing.measure import measure
from wheelslim.support.sizes import PYPI_LIMIT, human
from wheelslim.support.workers import Progress
from wheelslim.support.workspace import open_workspace

LINK_LIMIT = 2**31
_LINK_WARNING_SHARE = 0.75


def show(
    path: Path, options: Options, progress: Progress | None = None, predict: bool = True
) -> ShowReport:
    """Explain a wheel or library. `predict` estimates what repair would save, which is slow."""
    with concerning(path), open_workspace(options.jobs, progress) as workspace:
        inventory = inspect_input(path, workspace, to_edit=predict)
        slimming = Slimming() if predict else None
        estimates = measure(inventory, workspace.workers, slimming, options.kernels)
        coverage, parts = Coverage.of(inventory), parts_of(inventory, estimates)
        size = sum(part.zipped for part in parts)
        advice = advise(inventory, estimates, size) if predict else Advice({}, ())
        return ShowReport(
            wheel=str(path),
            size=size,
            installed=inventory.source.installed_size,
            limit=PYPI_LIMIT,
            parts=tuple(parts),
            members=tuple(member_sizes(inventory, estimates)),
            targets=tuple(
                replace(cost, saving=advice.savings.get(target))
                for target, cost in target_costs(inventory, estimates).items()
            ),
            libraries=tuple(
                _facts(code.library, coverage.only(code).oldest_driver()) for code in coverage.codes
            ),
            gpus=tuple(
                GpuStanding(gpu.id, gpu.names, coverage.standing(gpu))
                for gpu in coverage.listed_gpus()
            ),
            gaps=tuple(find_gaps(coverage)),
            compression=tuple(codec_use(inventory)),
            suggestions=advice.suggestions,
            kernels=kernel_table(inventory, estimates) if options.kernels else None,
            warnings=tuple(_warnings(inventory, estimates)),
            unmanaged=tuple(
                UnmanagedCount(code.member, code.place, code.label, code.count, code.size)
                for code in inventory.unmanaged
            ),
        )


def _facts(library: Library, driver: int | None = None) -> LibraryFacts:
    span = library.host.loaded_span if library.host else 0
    fatbin_bytes = sum(located.size for located in library.containers)
    return LibraryFacts(
        library.name, library.names[1:], len(library.containers), driver, span, fatbin_bytes
    )


def _warnings(inventory: Inventory, estimates: Estimates) -> Iterator[str]:
    if unmanaged := inventory.unmanaged:
        yield f"who can run it is judged by fatbins, but it also holds {describe(unmanaged)}"
    for library in inventory.libraries:
        if fault := library.fault or estimates.faults.get(library):
            yield f"{library.name} is malformed: {fault}"
        yield from (f"{library.name}: {note}" for note in opaque_notes(library))
        facts = _facts(library)
        if (span := facts.loaded_span) >= LINK_LIMIT * _LINK_WARNING_SHARE:
            yield (
                f"{library.name} spans {human(span)}, {span / LINK_LIMIT:.0%} of the 2 GiB at "
                "which 32-bit relocations stop it from linking; "
                f"{facts.fatbin_bytes / span:.0%} of it is fatbin. "
                "Slimming does not help the linker. These do: -Xfatbin -compress-all, "
                "--compress-mode=size, fewer -gencode targets, no -lineinfo, -mcmodel=large."
            )
