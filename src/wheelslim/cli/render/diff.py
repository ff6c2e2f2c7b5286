"""The report of `diff` as text. The Markdown report uses the same cells and phrases."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from wheelslim.cli.render.layout import (
    CODECS,
    gpu_rows,
    gpu_table,
    more_rows,
    row_limit,
    signed,
    size_change,
    status,
    table,
    wrapped,
)
from wheelslim.reports.base import GpuChange, Standing
from wheelslim.reports.diff import Change, DiffReport
from wheelslim.support.wording import counted, spell_kernels

NO_GPU_CHANGE = "GPU support did not change."
NEW_STUBS = "New stubs: kernels that worked before, and now only trap or return"
_ROWS = 10  # in each table, without -v


def diff_lines(report: DiffReport, verbose: bool) -> Iterator[str]:
    """Yield the lines of the report: the sizes, the tables of changes, and the affected GPUs."""
    yield f"size       {size_change(report.size_before, report.size_after)}"
    yield f"installed  {size_change(report.installed_before, report.installed_after)}"
    label = "codec      "
    for text in codec_changes(report):
        yield from wrapped(label + text, indent="", hanging=" " * len(label))
    limit = row_limit(verbose, _ROWS)
    for heading, changes in change_tables(report):
        rows = [change_cells(change) for change in changes[:limit]]
        yield ""
        yield from table([heading, *rows], "<>>>", flexible=None if verbose else 0)
        yield from more_rows(len(changes), limit, verbose)
    yield ""
    if not report.gpus:
        yield NO_GPU_CHANGE
        return
    rows = list(gpu_rows(report.gpus, before_and_after, merge=False))
    yield from gpu_table([("GPU", "", "before", "after"), *rows])
    if stubs := new_stubs(report):
        yield from wrapped(f"{NEW_STUBS}: {spell_kernels(stubs)}", indent="")


def change_tables(report: DiffReport) -> Iterator[tuple[tuple[str, ...], Sequence[Change]]]:
    """Yield the column headings and the changes of each table that is not empty."""
    if report.members:
        yield ("member", "zipped", "installed", "files"), report.members
    if report.targets:
        yield ("target", "~zipped", "installed", "slices"), report.targets
    if report.templates:
        yield ("kernel template", "~zipped", "code", "count"), report.templates


def change_cells(change: Change) -> tuple[str, ...]:
    """Return the table row for a file, target or kernel template that changed.

    The cells are its name, the change in zipped size, the change in unzipped size, and its count.
    """
    count = str(change.count_after)
    if change.count_before != change.count_after:
        count = f"{change.count_before} -> {change.count_after}"
    return (
        change.name,
        signed(change.zipped_after - change.zipped_before),
        signed(change.size_after - change.size_before),
        count,
    )


def before_and_after(change: GpuChange) -> tuple[str, str]:
    """Return the table cells that say how a GPU runs the old build and the new build."""
    before = _status_with_differences(change.before, change.after)
    after = _status_with_differences(change.after, change.before)
    if change.new_stubs:
        after += f", {counted(len(change.new_stubs), 'new stub')}"
    return before, after


def _status_with_differences(standing: Standing, other: Standing) -> str:
    """Return a GPU's status in one build, such as "native, sm_80, driver 550".

    The target, the driver and "less code" appear only where they differ from the `other` build.
    """
    text = status(standing, brief=True)
    if standing.missing > other.missing and text == status(other, brief=True):
        text += ", less code"
    if standing.targets and other.targets:
        only_here = [target for target in standing.targets if target not in other.targets]
        if only_here:
            text += f", {only_here[0]}"
        if standing.driver != other.driver:
            text += f", driver {standing.driver or 'unknown'}"
    return text


def new_stubs(report: DiffReport) -> list[str]:
    """Return the names of the kernels that worked on some GPU, and now only trap or return."""
    return sorted({name for change in report.gpus for name in change.new_stubs})


def codec_changes(report: DiffReport) -> Iterator[str]:
    """Yield a phrase for each change of compression, such as "raw -> zstd, in sm_80, sm_90"."""
    for change in report.codecs:
        old = " and ".join(CODECS[codec] for codec in change.before)
        new = " and ".join(CODECS[codec] for codec in change.after)
        yield f"{old} -> {new}, in {', '.join(change.targets)}"
