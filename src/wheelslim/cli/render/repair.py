"""The report of `repair`, as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from wheelslim.cli.render.environment import environment_lines, is_environment, loss_lines
from wheelslim.cli.render.layout import (
    SIZE_LABELS,
    VERBOSE_NAMES,
    VERBOSE_ROWS,
    against_limit,
    gpu_rows,
    gpu_table,
    more_rows,
    row_limit,
    size_change,
    skipped_check_lines,
    status,
    table,
    wrapped,
    wrapped_rows,
)
from wheelslim.cli.render.verdicts import note_lines
from wheelslim.reports.base import GpuChange, GpuStanding
from wheelslim.reports.repair import RepairReport, Verification
from wheelslim.support.sizes import MIB, PYPI_LIMIT, exact, human
from wheelslim.support.wording import counted, listed, spell_kernels

_NOTES = 3  # printed without -v


def repair_lines(report: RepairReport, verbose: bool) -> Iterator[str]:
    """Yield the lines of the report: sizes, GPUs, notes, and what was verified."""
    yield from _heading_lines(report)
    yield from _summary_lines(report, verbose)
    if verbose:
        yield from _savings_lines(report)
    if report.gpus and is_environment(report.packages):
        yield from _environment_lines(report, verbose)
    elif report.gpus:
        yield from _gpu_lines(report, verbose)
    if verbose:
        yield from _library_lines(report)
        yield from _removed_lines(report)
    notes = list(_notes(report, verbose))
    if notes:
        yield "Notes"
    yield from wrapped_rows(notes, row_limit(verbose, _NOTES), verbose)
    if verified := _describe_verification(report.verified):
        yield from wrapped(f"Verified: {verified}", indent="")
    yield from skipped_check_lines(report.verified.unjudged)


def _heading_lines(report: RepairReport) -> Iterator[str]:
    """Yield a line that names the output, and a second if there was nothing to slim."""
    is_wheel = report.limit > 0  # only a wheel has a size limit
    edits_files_in_place = not is_wheel and report.output == report.wheel
    if not edits_files_in_place:
        yield f"{'Would write' if report.dry_run else 'Wrote'} {report.output}"
        if not report.changed:
            yield "  nothing to slim: passed through unchanged"
    elif report.changed:
        yield f"{'Would slim' if report.dry_run else 'Slimmed'} {report.output}"
    else:
        yield f"Unchanged: {report.output}"
        yield "  nothing to slim: left as it was"


def _summary_lines(report: RepairReport, verbose: bool) -> Iterator[str]:
    """Yield the rows on size, space left under the size limit, removed files and driver."""
    yield f"  size       {size_change(report.size_before, report.size_after)}"
    if report.limit:
        limit_name = "PyPI's limit" if report.limit == PYPI_LIMIT else "the limit"
        room = against_limit(report.size_after, report.limit, limit_name)
        yield f"  installed  {size_change(report.installed_before, report.installed_after)}"
        yield f"  room       {room} of {exact(report.limit)}"
    if report.removed:
        files = counted(len(report.removed), "file")
        flag = "-v" if len(report.removed) <= VERBOSE_ROWS else "--json"
        yield f"  removed    {files}" if verbose else f"  removed    {files}, which {flag} lists"
    if report.driver_before or report.driver_after:
        yield f"  driver     {_describe_driver_change(report)}"
    worth_a_tip = max(MIB, report.size_after // 20)
    if report.zstd_saving > worth_a_tip:
        yield f"  tip        --min-driver 550 would save about {human(report.zstd_saving)} more"


def _describe_driver_change(report: RepairReport) -> str:
    """Return a phrase such as "525 -> 550" or "580, as before"."""
    before = {library.driver_before for library in report.libraries if library.driver_before}
    after = {library.driver_after for library in report.libraries if library.driver_after}
    if before != after:
        return f"{_driver_range(before)} -> {_driver_range(after)}"
    for gpu in report.gpus:
        if gpu.before.driver and gpu.after.driver and gpu.after.driver > gpu.before.driver:
            return f"{_driver_range(before)}, but newer for some GPUs"
    return f"{_driver_range(before)}, as before"


def _driver_range(drivers: Iterable[int]) -> str:
    """Return the drivers that the libraries need: "any", "550" or "525 to 550 by library"."""
    ordered = sorted(drivers)
    if not ordered:
        return "any"
    if len(ordered) == 1:
        return str(ordered[0])
    return f"{ordered[0]} to {ordered[-1]} by library"


def _savings_lines(report: RepairReport) -> Iterator[str]:
    rows = [(SIZE_LABELS[step], human(size)) for step, size in report.savings.items() if size > 0]
    if rows:
        yield "Saved by each step (estimates)"
        yield from table(rows, "<>")


def _gpu_lines(report: RepairReport, verbose: bool) -> Iterator[str]:
    """Yield the table of each GPU's status before and after, with notes on code that GPUs lack."""
    yield "GPUs"
    rows = gpu_rows(report.gpus, _before_and_after, merge=not verbose)
    yield from gpu_table([("", "", "before", "after"), *rows])
    for package in report.packages:
        # The table already shows which GPUs lost code in this repair, so they get no note.
        unaffected = [
            verdict
            for verdict in package.gpus
            if all(gap.cause != "removed" for gap in verdict.gaps)
        ]
        yield from note_lines(unaffected, verbose)


def _before_and_after(change: GpuChange) -> tuple[str, str]:
    """Return two table cells: a GPU's status before the repair, and after it.

    If the GPU now loads other targets, the second cell names one, as in "JIT (compute_80)".
    """
    after = status(change.after, brief=True)
    if change.after.targets and change.after.targets != change.before.targets:
        after += f" ({change.after.targets[0]})"
    return status(change.before, brief=True), after


def _environment_lines(report: RepairReport, verbose: bool) -> Iterator[str]:
    """Yield which installed packages each GPU can still run, and which it no longer can."""
    losses = list(loss_lines(report.packages_before, report.packages))
    gpus = [GpuStanding(change.gpu, change.names, change.after) for change in report.gpus]
    running = [row for row in gpus if row.standing.status in ("native", "jit")]
    if losses and running and not verbose:
        gpus = running  # the lines on losses name the other GPUs
    yield from environment_lines(gpus, report.packages, verbose, losses)


def _library_lines(report: RepairReport) -> Iterator[str]:
    """Yield the table of the largest libraries, with their sizes before and after."""
    if not report.libraries:
        return
    largest_first = sorted(report.libraries, key=lambda library: -library.size_before)
    rows = []
    for library in largest_first[:VERBOSE_ROWS]:
        change = size_change(library.size_before, library.size_after)
        rows.append((library.member, change if library.changed else "unchanged"))
    yield "Libraries"
    yield from table(rows, "<<", flexible=0)
    yield from more_rows(len(report.libraries), VERBOSE_ROWS, verbose=True)


def _removed_lines(report: RepairReport) -> Iterator[str]:
    if report.removed:
        yield "Removed"
    for name in report.removed[:VERBOSE_ROWS]:
        yield f"  {name}"
    yield from more_rows(len(report.removed), VERBOSE_ROWS, verbose=True)


def _notes(report: RepairReport, verbose: bool) -> Iterator[str]:
    """Yield the report's notes, the most important first, since only a few may be printed."""
    for change in report.gpus:
        if lost := change.after.lost_kernels:
            yield f"{change.names} ({change.gpu}) loses the {spell_kernels(lost)}"
    yield from _left_alone_notes(report, verbose)
    for library in report.libraries:
        for note in library.notes:
            yield f"{library.member}: {note}"
    for library in report.libraries:
        if library.duplicates:
            duplicates = listed(library.duplicates, VERBOSE_NAMES)
            yield f"{library.member} has identical duplicates: {duplicates}"


def _left_alone_notes(report: RepairReport, verbose: bool) -> Iterator[str]:
    """Yield notes that say why files were not edited.

    Each library gets a note of its own. Other files share a note if they have the same reason.
    """
    libraries: set[str] = set()
    for library in report.libraries:
        libraries.update((library.member, *library.duplicates))
    others_by_reason = defaultdict(list)
    for name, reason in report.left_alone.items():
        if name in libraries:
            yield f"{name} is left alone: {reason}"
        else:
            others_by_reason[reason].append(name)
    most_names = VERBOSE_NAMES if verbose else 1
    for reason, names in others_by_reason.items():
        verb = "is" if len(names) == 1 else "are"
        yield f"{listed(names, most_names)} {verb} left alone: {reason}"


def _describe_verification(verified: Verification) -> str:
    """Return a summary of what the verifier checked, or "" if there was nothing to check."""
    parts = []
    if verified.members:
        parts.append(f"RECORD and {counted(verified.members, 'member')}")
    if verified.libraries:
        libraries = counted(verified.libraries, "library", "libraries")
        parts.append(f"host code of {libraries} unchanged")
    if verified.slices:
        slices = counted(verified.slices, "kept slice")
        fatbins = counted(verified.fatbins, "fatbin")
        parts.append(f"{slices} in {fatbins} with the same content")
    return "; ".join(parts)
