"""The report of `repair`, as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from wheelslim.cli.render.layout import (
    PARTS,
    against_limit,
    gpu_runs,
    gpu_table,
    more_rows,
    sizes,
    status,
    table,
    wrapped,
)
from wheelslim.cli.render.verdicts import environment_lines, is_environment, loss_lines, note_lines
from wheelslim.cli.terminal import printable
from wheelslim.reports.base import GpuChange, GpuStanding
from wheelslim.reports.repair import RepairReport
from wheelslim.support.sizes import MIB, PYPI_LIMIT, exact, human
from wheelslim.support.wording import counted, listed, spell_kernels

_SHOWN = 3


def room(report: RepairReport) -> str:
    limit = "PyPI's limit" if report.limit == PYPI_LIMIT else "the limit"
    return f"{against_limit(report.size_after, report.limit, limit)} of {exact(report.limit)}"


def proof(report: RepairReport) -> str:
    verified = report.verified
    parts = [f"RECORD and {counted(verified.members, 'member')}"] * bool(verified.members)
    if verified.libraries:
        libraries = counted(verified.libraries, "library", "libraries")
        parts.append(f"host code of {libraries} unchanged")
    if verified.slices:
        slices = counted(verified.slices, "kept slice")
        fatbins = counted(verified.fatbins, "fatbin")
        parts.append(f"{slices} in {fatbins} with the same content")
    return "; ".join(parts)


def standings(change: GpuChange) -> tuple[str, str]:
    after = status(change.after, brief=True)
    if change.after.targets and change.after.targets != change.before.targets:
        target = change.after.targets[0]
        after = f"{after} ({target})"
    return status(change.before, brief=True), after


def _drivers(report: RepairReport) -> str:
    needs = [(library.driver_before, library.driver_after) for library in report.libraries]
    before, after = (sorted({pair[side] or 0 for pair in needs} - {0}) for side in (0, 1))
    spelt = [
        f"{drivers[0]} to {drivers[-1]} by library"
        if drivers[1:]
        else "".join(map(str, drivers)) or "any"
        for drivers in (before, after)
    ]
    if before != after:
        return " -> ".join(spelt)
    raised = any((gpu.after.driver or 0) > (gpu.before.driver or 0) > 0 for gpu in report.gpus)
    return f"{spelt[0]}, but newer for some GPUs" if raised else f"{spelt[0]}, as before"


def repair_lines(report: RepairReport, verbose: bool) -> Iterator[str]:
    """The report, line by line. Only a wheel has a limit."""
    is_edited = not report.limit and report.output == report.wheel
    done, planned = ("Slimmed", "Would slim") if is_edited else ("Wrote", "Would write")
    if is_edited and not report.changed:
        done = planned = "Unchanged:"
    yield f"{planned if report.dry_run else done} {report.output}"
    if not report.changed:
        yield f"  nothing to slim: {'left as it was' if is_edited else 'passed through'}"
    yield f"  size       {sizes(report.size_before, report.size_after)}"
    if report.limit:
        yield f"  installed  {sizes(report.installed_before, report.installed_after)}"
        yield f"  room       {room(report)}"
    if report.removed:
        files = counted(len(report.removed), "file")
        yield f"  removed    {files}{'' if verbose else ', which -v lists'}"
    if report.driver_before or report.driver_after:
        yield f"  driver     {_drivers(report)}"
    if report.zstd_saving > max(MIB, report.size_after // 20):
        yield f"  tip        --min-driver 550 would save about {human(report.zstd_saving)} more"
    steps = [(PARTS[step], human(size)) for step, size in report.savings.items() if size > 0]
    if verbose and steps:
        yield "Saved by (estimated shares)"
        yield from table(steps, "<>")
    if report.gpus:
        yield from _gpu_lines(report, verbose)
    if verbose and report.libraries:
        yield "Libraries"
        libraries = [
            (
                library.member,
                sizes(library.size_before, library.size_after) if library.changed else "unchanged",
            )
            for library in report.libraries
        ]
        yield from table(libraries, "<<", flexible=0)
    if verbose and report.removed:
        yield "Removed"
        yield from (f"  {name}" for name in report.removed)
    if notes := list(_notes(report, verbose)):
        yield "Notes"
        for note in notes if verbose else notes[:_SHOWN]:
            yield from wrapped(printable(note))
        yield from more_rows(0 if verbose else len(notes) - _SHOWN)
    if verified := proof(report):
        yield from wrapped(f"Verified: {verified}", "")
    for note in report.verified.unjudged:
        yield from wrapped(f"Not judged here: {note}", "")


def _gpu_lines(report: RepairReport, verbose: bool) -> Iterator[str]:
    if not is_environment(report.packages):
        yield "GPUs"
        rows = [("", "", "before", "after"), *gpu_runs(report.gpus, standings, not verbose)]
        yield from gpu_table(rows)
        for package in report.packages:
            # The table says what was given up, so only the gaps that it came with need words.
            kept = [v for v in package.gpus if all(gap.cause != "removed" for gap in v.gaps)]
            yield from note_lines(kept, verbose)
        return
    losses = list(loss_lines(report.packages_before, report.packages))
    gpus = [GpuStanding(change.gpu, change.names, change.after) for change in report.gpus]
    if losses and not verbose:  # they say the rest
        gpus = [row for row in gpus if row.standing.status in ("native", "jit")] or gpus
    yield from environment_lines(gpus, report.packages, verbose, losses)


def _notes(report: RepairReport, verbose: bool) -> Iterator[str]:
    """The notes, those that matter most first, since only a few are shown."""
    for change in report.gpus:
        if lost := change.after.lost_kernels:
            yield f"{change.names} ({change.gpu}) loses the {spell_kernels(lost)}"
    libraries = {name for lib in report.libraries for name in (lib.member, *lib.duplicates)}
    others = defaultdict(list)
    for name, reason in report.left_alone.items():
        if name in libraries or verbose:
            yield f"{name} is left alone: {reason}"
        else:
            others[reason].append(name)
    for reason, names in others.items():
        yield f"{listed(names, 1)} {'are' if names[1:] else 'is'} left alone: {reason}"
    yield from (f"{lib.member}: {note}" for lib in report.libraries for note in lib.notes)
    for library in report.libraries:
        if library.duplicates:
            yield f"{library.member} has identical duplicates: {', '.join(library.duplicates)}"
