"""The report of `show`, as text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from wheelslim.cli.render.advice import advice_lines, unreachable_lines
from wheelslim.cli.render.environment import environment_lines, is_environment
from wheelslim.cli.render.kernels import kernel_lines
from wheelslim.cli.render.layout import (
    VERBOSE_ROWS,
    line_width,
    shortened,
    wrapped,
    wrapped_rows,
)
from wheelslim.cli.render.libraries import library_lines, who_runs_heading
from wheelslim.cli.render.sizes import largest_lines, size_line, size_tables
from wheelslim.cli.render.verdicts import note_lines, status_table
from wheelslim.reports.show import ShowReport

_DRIVER_SCOPE = (
    "These driver versions are new enough for the GPU code, any linked CUDA runtime, and the "
    "imported driver functions. Functions that are looked up at run time may need a newer driver."
)


def show_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    """Yield the lines of the report: the size, which GPUs run the input, and what to do next."""
    yield shortened(Path(report.wheel).name or report.wheel, line_width())
    yield from wrapped(size_line(report))
    if report.kernels:
        yield from kernel_lines(report.kernels, verbose)
    elif verbose:
        yield from _detailed_lines(report)
    else:
        yield from _brief_lines(report)


def _brief_lines(report: ShowReport) -> Iterator[str]:
    yield from largest_lines(report)
    yield from _gpu_lines(report, verbose=False)
    yield from advice_lines(report, verbose=False)
    if report.gpus:
        yield "Add -v for more detail, and for other ways to save space."


def _detailed_lines(report: ShowReport) -> Iterator[str]:
    rows = [f"Device code is read from {Path(path).name}" for path in report.device_files]
    yield from wrapped_rows(rows, VERBOSE_ROWS, verbose=True)
    yield from _gpu_lines(report, verbose=True)
    if any(row.standing.driver for row in report.gpus):
        yield from wrapped(_DRIVER_SCOPE)
    yield from library_lines(report)
    yield from size_tables(report)
    yield from unreachable_lines(report)
    yield from advice_lines(report, verbose=True)


def _gpu_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    """Yield the section that says which GPUs can run the input."""
    if not report.gpus and report.unread:
        yield "Whether it has GPU code is unknown, because some files were not read"
    elif not report.gpus:
        yield "No GPU code"
    elif is_environment(report.packages):
        yield from environment_lines(report.gpus, report.packages, verbose)
        if any(row.standing.status in ("cannot-run", "partial") for row in report.gpus):
            yield "  To see why a GPU cannot run a package, use wheelslim check --require GPU."
    else:
        yield who_runs_heading(report)
        yield from status_table(report.gpus, verbose)
        for package in report.packages:
            yield from note_lines(package.gpus, verbose)
