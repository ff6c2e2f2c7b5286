"""Run one command on one input, and render its report as lines of text.

Each function imports the code of its command only when called, so that --help loads no compression
library.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from wheelslim.cli.render.markdown import diff_markdown
from wheelslim.cli.render.repair import repair_lines
from wheelslim.errors import InputError, errors_about
from wheelslim.options.model import Options
from wheelslim.reports.base import Report
from wheelslim.support.workspace import Invocation


class Call(NamedTuple):
    """The arguments for one run of a command."""

    paths: Sequence[Path]  # one input, or all the wheels of a release that is split into add-ons
    options: Options
    invocation: Invocation
    peers: Sequence[Path] = ()  # for `check`: wheels that may come from the same split
    in_release: bool = False  # for `check`: the user named the wheel's whole folder
    old: Path = Path()  # for `diff`: the earlier build
    was_paired: bool = False  # for `diff`: the two builds were found in folders or by patterns

    @property
    def path(self) -> Path:
        """The path of the first input. Most runs of a command have only one input."""
        return self.paths[0]

    @property
    def verbose(self) -> bool:
        """Whether the user asked for the detailed report, as with -v."""
        return self.options.display.verbose


class Result(NamedTuple):
    """The outcome of one run of a command: its report, the text to print, and the exit status."""

    report: Report
    lines: list[str]
    warnings: tuple[str, ...] = ()  # each starts with the name of the wheel that it is about
    status: int = 0


def _with_file_name(call: Call, warnings: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{call.path.name}: {text}" for text in warnings)


def _repair(call: Call) -> Result:
    from wheelslim.commands.repair import repair

    report = repair(call.path, call.options, call.invocation)
    lines = list(repair_lines(report, call.verbose))
    return Result(report, lines, _with_file_name(call, report.warnings))


def _split(call: Call) -> Result:
    from wheelslim.cli.render.split import split_lines, split_warnings
    from wheelslim.commands.split.command import split

    report = split(call.paths, call.options, call.invocation)
    lines = list(split_lines(report, call.verbose))
    return Result(report, lines, split_warnings(report))


def _check(call: Call) -> Result:
    from wheelslim.cli.render.check import check_lines
    from wheelslim.commands.check.command import check

    report = check(call.path, call.options, call.invocation, call.peers, call.in_release)
    lines = list(check_lines(report, call.verbose))
    status = 0 if report.ok else 1
    return Result(report, lines, _with_file_name(call, report.warnings), status)


def _diff(call: Call) -> Result:
    from wheelslim.cli.render.diff import diff_lines
    from wheelslim.commands.diff import diff

    report = diff(call.old, call.path, call.options, call.invocation)
    if call.options.display.markdown:
        lines = list(diff_markdown(report, call.verbose))
    else:
        heading = [report.old, f"-> {report.new}"] if call.was_paired else []
        lines = [*heading, *diff_lines(report, call.verbose)]
    if call.was_paired:
        lines.append("")  # the report of another pair may follow
    return Result(report, lines)


def _show(call: Call) -> Result:
    from wheelslim.cli.render.page import render_page
    from wheelslim.cli.render.show import show_lines
    from wheelslim.commands.show.command import show
    from wheelslim.packages.kinds import refuse_overwrite
    from wheelslim.publish import save_report

    page = call.options.display.html
    if page:
        refuse_overwrite(call.path, page, "Give --html another file name.")
        if page.is_dir():
            raise InputError(f"--html needs a file name, but {page} is a folder")
    report = show(call.path, call.options, call.invocation, for_page=bool(page))
    if page:
        with errors_about(page):
            save_report(page, render_page(report).encode())
    if not call.options.kernels:
        report = replace(report, kernels=None)  # only the page needed them
    lines = list(show_lines(report, call.verbose))
    return Result(report, lines, _with_file_name(call, report.warnings))


COMMANDS = {"repair": _repair, "split": _split, "check": _check, "diff": _diff, "show": _show}
