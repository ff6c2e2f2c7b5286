"""Run one command on one input, and put its report into words."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from wheelslim.cli.markdown import diff_markdown
from wheelslim.cli.page import render_page
from wheelslim.cli.text_repair import check_lines, repair_lines, split_lines, split_warnings
from wheelslim.cli.text_show import diff_lines, show_lines
from wheelslim.core.options import Options
from wheelslim.core.publish import staging
from wheelslim.core.report import Report
from wheelslim.errors import InputError, concerning
from wheelslim.operations.check import check
from wheelslim.operations.diff import diff
from wheelslim.operations.job import refuse_overwrite
from wheelslim.operations.repair import repair
from wheelslim.operations.show import show
from wheelslim.operations.split import split
from wheelslim.support.workers import Progress


class Result(NamedTuple):
    report: Report
    lines: list[str]
    warnings: tuple[str, ...] = ()
    status: int = 0


def run_command(
    path: Path, options: Options, settings: Mapping[str, Any], progress: Progress | None
) -> Result:
    command, verbose = settings["command"], settings.get("verbose", False)
    if command == "repair":
        repaired = repair(path, options, progress)
        return Result(repaired, list(repair_lines(repaired, verbose)), repaired.warnings)
    if command == "split":
        parts = split(path, options, progress)
        return Result(parts, list(split_lines(parts, verbose)), split_warnings(parts))
    if command == "check":
        checked = check(path, options, progress)
        return Result(
            checked, list(check_lines(checked, verbose)), checked.warnings, int(not checked.ok)
        )
    if command == "diff":
        compared = diff(Path(settings["old"]), path, options, progress)
        render = diff_markdown if settings.get("markdown") else diff_lines
        return Result(compared, list(render(compared, verbose)))
    page = Path(settings["html"]) if settings.get("html") else None
    if page:
        refuse_overwrite(path, page, "Give --html another file name.")
        if page.is_dir():
            raise InputError(f"--html needs a file name, and {page} is a folder")
    shown = show(path, options, progress, predict=bool(page) or not options.kernels)
    if page:
        with concerning(page), staging() as staged:
            staged.add(page, [render_page(shown).encode()])
            staged.commit()
    return Result(shown, list(show_lines(shown, verbose)), shown.warnings)
