"""Read and measure one input, and assemble the report of `show`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from wheelslim.commands.repair_report import opaque_notes
from wheelslim.commands.show.advice import WORTH_SUGGESTING, with_advice
from wheelslim.commands.show.gaps import find_gaps
from wheelslim.commands.show.spare_members import find_spare_members
from wheelslim.commands.show.sums import member_sums
from wheelslim.commands.show.unreachable import explain_unreachable
from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.coverage.verdicts import Verdicts, as_rows, judge
from wheelslim.errors import errors_about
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

_LINK_LIMIT = 2**31  # the farthest that a 32-bit relocation reaches
_LINK_WARNING_SHARE = 0.75


def show(
    path: Path, options: Options, invocation: Invocation, for_page: bool = False
) -> ShowReport:
    """Return the report on one input. With `for_page`, include the data for the HTML page too.

    Working out the advice is slow, so --kernels leaves it out, unless `for_page` is true.
    """
    wants_advice = for_page or not options.kernels
    wants_kernels = for_page or options.kernels
    with errors_about(path), open_workspace(invocation) as workspace:
        inventory = inspect_input(path, workspace, to_edit=wants_advice)
        gives_advice = wants_advice and _can_be_slimmed(inventory)
        slimming = SlimmingOptions() if gives_advice else None
        estimates = measure(inventory, workspace.workers, slimming, wants_kernels)
        coverage = Coverage.of(inventory)
        verdicts = judge(inventory, coverage, coverage.listed_gpus(), name_kernels=True)
        parts = parts_of(inventory, estimates)
        size = sum(part.zipped for part in parts)
        report = ShowReport(
            wheel=str(path),
            size=size,
            installed=inventory.source.installed_size,
            limit=PYPI_LIMIT,
            parts=tuple(parts),
            members=tuple(member_sizes(inventory, estimates)),
            targets=tuple(target_costs(inventory, estimates).values()),
            libraries=tuple(_library_facts(code, coverage, verdicts) for code in coverage.codes),
            gpus=as_rows(verdicts.standings),
            gaps=tuple(find_gaps(verdicts)),
            compression=tuple(codec_use(inventory)),
            suggestions=(),  # `with_advice` fills in this field and the next
            build_changes=(),
            kernels=kernel_table(inventory, estimates) if wants_kernels else None,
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
            on_disk=isinstance(inventory.source, FolderSource),
        )
        if gives_advice:
            return with_advice(report, inventory, estimates, options.slimming)
        return report


def _can_be_slimmed(inventory: Inventory) -> bool:
    """Return whether it makes sense to advise a repair of the input.

    It does not if the input comes from a split. Nor does it for a folder in which any library with
    GPU code is only a link to a file elsewhere.
    """
    if inventory.is_split:
        return False
    source = inventory.source
    if isinstance(source, FolderSource):
        with_code = (library for library in inventory.libraries if library.containers)
        return not any(source.is_borrowed(library.name) for library in with_code)
    return True


def _library_facts(code: DeviceCode, coverage: Coverage, verdicts: Verdicts) -> LibraryFacts:
    library = code.library
    standings = {}
    alternatives = []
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
    """Return the size of the address range that a library takes when loaded, or 0 if unknown."""
    return library.binary.loaded_span if library.binary else 0


def _fatbin_bytes(library: Library) -> int:
    return sum(located.size for located in library.embedded_containers())


def _warnings(inventory: Inventory, estimates: Estimates) -> Iterator[str]:
    yield from absent_device_code(inventory)
    yield from cautions(inventory)
    if outside := inventory.unjudged:
        yield (
            "the list of GPUs that can run it may be wrong, because wheelslim can be sure only "
            f"about code in fatbins, and the input also holds {describe(outside)}"
        )
    # Someone who has only installed the packages cannot change how they were built.
    is_for_builder = not inventory.owners
    for library in inventory.libraries:
        if fault := library.fault or estimates.faults.get(library):
            yield f"{library.name} is malformed: {fault}"
        for note in opaque_notes(library):
            if is_for_builder or LTO_IR not in note:
                yield f"{library.name}: {note}"
        if is_for_builder and _loaded_span(library) >= _LINK_LIMIT * _LINK_WARNING_SHARE:
            yield _link_limit_warning(library)


def _link_limit_warning(library: Library) -> str:
    """Return the warning that a library is close to the 2 GiB at which linking fails."""
    span = _loaded_span(library)
    return (
        f"{library.name} spans {human(span)}, {span / _LINK_LIMIT:.0%} of the 2 GiB that "
        "32-bit relocations can reach. A library past that limit fails to link. "
        f"Fatbins make up {_fatbin_bytes(library) / span:.0%} of this one. "
        "Run wheelslim repair on its object files before linking, or build with -Xfatbin "
        "-compress-all, --compress-mode=size, fewer -gencode targets, no -lineinfo, or "
        "-mcmodel=large."
    )
