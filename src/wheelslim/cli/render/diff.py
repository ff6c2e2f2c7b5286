"""The report of `diff`, as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from wheelslim.cli.render.layout import (
    CODECS,
    gpu_runs,
    gpu_table,
    more_rows,
    signed,
    sizes,
    status,
    table,
    wrapped,
)
from wheelslim.reports.base import GpuChange, Standing
from wheelslim.reports.diff import Change, DiffReport
from wheelslim.support.wording import counted, spell_kernels

_LIST_ROWS = 10


def diff_sections(report: DiffReport) -> Iterator[tuple[tuple[str, ...], Sequence[Change]]]:
    """The headings and changes that the text and the Markdown share."""
    for heading, changes in (
        (("member", "zipped", "installed", "files"), report.members),
        (("target", "~zipped", "installed", "slices"), report.targets),
        (("kernel template", "~zipped", "code", "count"), report.templates),
    ):
        if changes:
            yield heading, changes


def change_cells(change: Change) -> tuple[str, ...]:
    same = change.count_before == change.count_after
    return (
        change.name,
        signed(change.zipped_after - change.zipped_before),
        signed(change.size_after - change.size_before),
        str(change.count_after) if same else f"{change.count_before} -> {change.count_after}",
    )


def changed_standings(change: GpuChange) -> tuple[str, str]:
    def detail(standing: Standing, other: Standing) -> str:
        text = status(standing, brief=True)
        if standing.missing > other.missing and text == status(other, brief=True):
            text += ", less code"
        if standing.targets and other.targets:
            if new := [target for target in standing.targets if target not in other.targets]:
                text += f", {new[0]}"
            if standing.driver != other.driver:
                text += f", driver {standing.driver or 'unknown'}"
        return text

    after = detail(change.after, change.before)
    if change.new_stubs:
        after += f", {counted(len(change.new_stubs), 'new stub')}"
    return detail(change.before, change.after), after


def new_stubs(report: DiffReport) -> list[str]:
    """The kernels that worked on some GPU, and now only trap or return."""
    return sorted({name for change in report.gpus for name in change.new_stubs})


def codec_changes(report: DiffReport) -> Iterator[str]:
    """As in "raw -> zstd, in sm_80, sm_90"."""
    for change in report.codecs:
        old, new = (
            " and ".join(map(CODECS.__getitem__, codecs))
            for codecs in (change.before, change.after)
        )
        yield f"{old} -> {new}, in {', '.join(change.targets)}"


def diff_lines(report: DiffReport, verbose: bool) -> Iterator[str]:
    yield f"size       {sizes(report.size_before, report.size_after)}"
    yield f"installed  {sizes(report.installed_before, report.installed_after)}"
    for text in codec_changes(report):
        yield from wrapped(f"codec      {text}", "", " " * 11)
    for heading, changes in diff_sections(report):
        shown = changes if verbose else changes[:_LIST_ROWS]
        yield ""
        yield from table([heading, *map(change_cells, shown)], "<>>>", None if verbose else 0)
        yield from more_rows(len(changes) - len(shown))
    yield ""
    if report.gpus:
        rows = [("GPU", "", "before", "after"), *gpu_runs(report.gpus, changed_standings, False)]
        yield from gpu_table(rows)
        if names := new_stubs(report):
            yield from wrapped(f"New stubs, which only trap or return: {spell_kernels(names)}", "")
    else:
        yield "No GPU's standing changed."
