"""The report of `show`, as text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from wheelslim.cli.render import verdicts
from wheelslim.cli.render.advice import advice_lines, unreachable_lines
from wheelslim.cli.render.kernels import kernel_lines
from wheelslim.cli.render.layout import line_width, shortened, wrapped
from wheelslim.cli.render.libraries import library_lines, who_runs_heading
from wheelslim.cli.render.sizes import largest_lines, size_line, size_tables
from wheelslim.reports.show import ShowReport

_KERNEL_ROWS = 10


def show_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    """The size, who can run it and the next step on one screen, or with `verbose`, everything."""
    yield shortened(Path(report.wheel).name or report.wheel, line_width())
    yield from wrapped(size_line(report))
    if report.kernels:
        yield from kernel_lines(report.kernels, None if verbose else _KERNEL_ROWS)
        return
    if not verbose:
        yield from largest_lines(report)
    for path in report.device_files if verbose else ():
        yield from wrapped(f"Device code is read from {Path(path).name}")
    yield from _gpu_lines(report, verbose)
    if verbose:
        yield from library_lines(report)
        yield from size_tables(report)
        yield from unreachable_lines(report)
    yield from advice_lines(report, verbose)
    if not verbose and report.gpus:
        yield "-v has the details and the other ways to slim it."


def _gpu_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    if not report.gpus:
        yield (
            "Whether it has GPU code is unknown: not all was read"
            if report.unread
            else "No GPU code"
        )
        return
    if verdicts.is_environment(report.packages):
        yield from verdicts.environment_lines(report.gpus, report.packages, verbose)
        if any(row.standing.status in ("cannot-run", "partial") for row in report.gpus):
            yield "  wheelslim check --require GPU says why a package blocks it, and what to do."
    else:
        yield who_runs_heading(report)
        yield from verdicts.table_lines(report.gpus, verbose)
        for package in report.packages:
            yield from verdicts.note_lines(package.gpus, verbose)
    if verbose and any(row.standing.driver for row in report.gpus):
        yield from wrapped(verdicts.DRIVER_SCOPE)
