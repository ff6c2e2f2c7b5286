"""Explain an input: where its bytes are, who can run it, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from wheelslim.commands.repair_report import opaque_notes
from wheelslim.commands.show.advice import WORTH_SUGGESTING, with_advice
from wheelslim.commands.show.gaps import find_gaps
from wheelslim.commands.show.sums import member_sums
from wheelslim.commands.show.waste import explain_unreachable, find_spare_members
from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.coverage.verdicts import Verdicts, as_rows, judge
from wheelslim.errors import concerning
from wheelslim.formats.containers import LTO_IR
from wheelslim.inventory.cautions import cautions, unread_parts
from wheelslim.inventory.device_wheels import absent_device_code, inspect_input
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library
from wheelslim.inventory.unmanaged import describe
from wheelslim.options.model import Options, SlimmingOptions
from wheelslim.packages.folder.source import FolderSource
from wheelslim.reports.show import LibraryFacts, ShowReport, UnmanagedCount
from wheelslim.sizing.breakdown import (
    codec_use,
    kernel_table,
    member_sizes,
    parts_of,
    target_costs,
    tiles_of,
)
from wheelslim.sizing.measure import Estimates, measure
from wheelslim.support.sizes import PYPI_LIMIT, human
from wheelslim.support.workspace import Invocation, open_workspace

LINK_LIMIT = 2**31
_LINK_WARNING_SHARE = 0.75


def show(
    path: Path, options: Options, invocation: Invocation, for_page: bool = False
) -> ShowReport:
    """Explain an input. With --kernels, advice is left out unless a page needs it: it is slow."""
    advises = for_page or not options.kernels
    with concerning(path), open_workspace(invocation) as workspace:
        inventory = inspect_input(path, workspace, to_edit=advises)
        source = inventory.source
        advises &= not inventory.is_split  # it is the original that could be made smaller
        if isinstance(source, FolderSource):
            with_code = [library.name for library in inventory.libraries if library.containers]
            advises &= not any(map(source.is_borrowed, with_code))
        slimming = SlimmingOptions() if advises else None
        estimates = measure(inventory, workspace.workers, slimming, options.kernels or for_page)
        coverage = Coverage.of(inventory)
        verdicts = judge(inventory, coverage, coverage.listed_gpus(), name_kernels=True)
        parts = parts_of(inventory, estimates)
        size = sum(part.zipped for part in parts)
        report = ShowReport(
            wheel=str(path),
            size=size,
            installed=source.installed_size,
            limit=PYPI_LIMIT,
            parts=tuple(parts),
            members=tuple(member_sizes(inventory, estimates)),
            targets=tuple(target_costs(inventory, estimates).values()),
            libraries=tuple(_facts(code, coverage, verdicts) for code in coverage.codes),
            gpus=as_rows(verdicts.standings),
            gaps=tuple(find_gaps(verdicts)),
            compression=tuple(codec_use(inventory)),
            suggestions=(),  # `with_advice` adds these and the changes to the build
            build_changes=(),
            kernels=kernel_table(inventory, estimates) if options.kernels or for_page else None,
            warnings=tuple(_warnings(inventory, estimates)),
            unmanaged=tuple(
                UnmanagedCount(code.member, code.place, code.label, code.count, code.size)
                for code in inventory.unmanaged
            ),
            unreachable=tuple(explain_unreachable(coverage, estimates)),
            spare_members=tuple(find_spare_members(inventory, estimates, size * WORTH_SUGGESTING)),
            tiles=tiles_of(inventory, estimates, size) if for_page else (),
            device_files=tuple(map(str, inventory.device_files)),
            packages=verdicts.packages,
            sums=tuple(member_sums(inventory, size * WORTH_SUGGESTING)),
            unread=tuple(unread_parts(inventory)),
            on_disk=isinstance(source, FolderSource),
        )
        return with_advice(report, inventory, estimates, options.slimming) if advises else report


def _facts(code: DeviceCode, coverage: Coverage, verdicts: Verdicts) -> LibraryFacts:
    library = code.library
    standings, alternatives = {}, []
    if library.containers:
        standings = dict(verdicts.libraries[library])
        family = next((family for family in verdicts.alternatives if library in family), [])
        alternatives = [other.name for other in family if other is not library]
    return LibraryFacts(
        member=library.name,
        duplicates=library.names[1:],
        fatbins=len(library.containers),
        driver=coverage.only(code).oldest_driver(),
        loaded_span=_loaded_span(library),
        fatbin_bytes=_fatbin_bytes(library),
        gpus=as_rows(standings),
        alternatives=tuple(alternatives),
    )


def _loaded_span(library: Library) -> int:
    return library.binary.loaded_span if library.binary else 0


def _fatbin_bytes(library: Library) -> int:
    return sum(located.size for located in library.embedded_containers())


def _warnings(inventory: Inventory, estimates: Estimates) -> Iterator[str]:
    yield from absent_device_code(inventory)
    yield from cautions(inventory)
    # Whoever installed an environment can do nothing about how its libraries were built.
    is_for_builder = not inventory.owners
    if unjudged := inventory.unjudged:
        yield f"who can run it is judged by fatbins, but it also holds {describe(unjudged)}"
    for library in inventory.libraries:
        if fault := library.fault or estimates.faults.get(library):
            yield f"{library.name} is malformed: {fault}"
        notes = (note for note in opaque_notes(library) if is_for_builder or LTO_IR not in note)
        yield from (f"{library.name}: {note}" for note in notes)
        if is_for_builder and (span := _loaded_span(library)) >= LINK_LIMIT * _LINK_WARNING_SHARE:
            yield (
                f"{library.name} spans {human(span)}, {span / LINK_LIMIT:.0%} of the 2 GiB at "
                "which 32-bit relocations stop it from linking; "
                f"{_fatbin_bytes(library) / span:.0%} of it is fatbin. "
                "Repair its objects before they are linked, or use -Xfatbin -compress-all, "
                "--compress-mode=size, fewer -gencode targets, no -lineinfo, -mcmodel=large."
            )
