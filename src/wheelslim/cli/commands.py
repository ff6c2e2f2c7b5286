"""Run one command on one input, and put its report into words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from wheelslim.cli.render.markdown import diff_markdown
from wheelslim.cli.render.repair import repair_lines
from wheelslim.errors import InputError, concerning
from wheelslim.options.model import Options
from wheelslim.reports.base import Report
from wheelslim.support.workspace import Invocation


class Call(NamedTuple):
    """One input of a command line, or all the wheels of a release, with what applies to them."""

    paths: Sequence[Path]
    options: Options
    invocation: Invocation
    peers: Sequence[Path] = ()  # for `check`, wheels that may be of the same split
    in_release: bool = False  # for `check`, whether its folder was named
    old: Path = Path()  # for `diff`, what to compare with
    was_paired: bool = False  # for `diff`, whether the command line leaves open which two these are

    @property
    def path(self) -> Path:
        """The only input, or the first."""
        return self.paths[0]

    @property
    def verbose(self) -> bool:
        """Whether to print every row."""
        return self.options.display.verbose


class Result(NamedTuple):
    """A report, its text, and the exit status that it calls for."""

    report: Report
    lines: list[str]
    warnings: tuple[str, ...] = ()  # each starts with what it is about
    status: int = 0


def _about(call: Call, warnings: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{call.path.name}: {text}" for text in warnings)


# Each command imports its code itself, so that --help loads no codec.
def _repair(call: Call) -> Result:
    from wheelslim.commands.repair import repair

    report = repair(call.path, call.options, call.invocation)
    return Result(report, list(repair_lines(report, call.verbose)), _about(call, report.warnings))


def _split(call: Call) -> Result:
    from wheelslim.cli.render.split import split_lines, split_warnings
    from wheelslim.commands.split.command import split

    report = split(call.paths, call.options, call.invocation)
    return Result(report, list(split_lines(report, call.verbose)), split_warnings(report))


def _check(call: Call) -> Result:
    from wheelslim.cli.render.check import check_lines
    from wheelslim.commands.check.command import check

    report = check(call.path, call.options, call.invocation, call.peers, call.in_release)
    return Result(
        report,
        list(check_lines(report, call.verbose)),
        _about(call, report.warnings),
        int(not report.ok),
    )


def _diff(call: Call) -> Result:
    from wheelslim.cli.render.diff import diff_lines
    from wheelslim.commands.diff import diff

    report = diff(call.old, call.path, call.options, call.invocation)
    render = diff_markdown if call.options.display.markdown else diff_lines
    lines = list(render(report, call.verbose))
    if call.was_paired:
        heading = [] if render is diff_markdown else [report.old, f"-> {report.new}"]
        lines = [*heading, *lines, ""]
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
            raise InputError(f"--html needs a file name, and {page} is a folder")
    report = show(call.path, call.options, call.invocation, for_page=bool(page))
    if page:
        with concerning(page):
            save_report(page, render_page(report).encode())
    if not call.options.kernels:
        report = replace(report, kernels=None)
    return Result(report, list(show_lines(report, call.verbose)), _about(call, report.warnings))


COMMANDS = {"repair": _repair, "split": _split, "check": _check, "diff": _diff, "show": _show}
