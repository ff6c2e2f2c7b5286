"""Reports as Markdown, for pull requests and for the job summary of GitHub Actions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from wheelslim.cli.render import diff
from wheelslim.cli.render.layout import gpu_rows, row_limit, shortened, size_change
from wheelslim.cli.terminal import printable
from wheelslim.reports.diff import DiffReport
from wheelslim.support.wording import and_more, listed

NO_PARTNER = "has no partner with the same project and tags, so it was not compared"
_ROWS = 15  # in each table, without -v
_LONGEST_NAME = 160
_CUT_NOTE = b"\nThe rest does not fit in the job summary.\n\n"


def _fence(text: str, shortest: int) -> str:
    """Return enough backticks to enclose `text` as code: more than it has in a row anywhere.

    The result has at least `shortest` backticks.
    """
    longest_run = max((len(run) for run in re.findall("`+", text)), default=0)
    return "`" * max(shortest, longest_run + 1)


def _code(name: str) -> str:
    """Return `name` as a code span, so that nothing in it becomes a link, a mention or markup."""
    text = printable(shortened(name, _LONGEST_NAME)).replace("|", "\\|")
    if "`" not in text:
        return f"`{text}`"
    fence = _fence(text, shortest=1)
    return f"{fence} {text} {fence}"


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield ""
    for row in (heading, ["---"] * len(heading), *rows):
        yield f"| {' | '.join(row)} |"


def diff_markdown(report: DiffReport, verbose: bool) -> Iterator[str]:
    """Yield the lines of `diff --markdown`."""
    yield f"### {_code(Path(report.old).name)} to {_code(Path(report.new).name)}"
    yield ""
    yield f"- Size: {size_change(report.size_before, report.size_after)}"
    yield f"- Installed: {size_change(report.installed_before, report.installed_after)}"
    for text in diff.codec_changes(report):
        yield f"- Codec: {text}"
    if report.gpus:
        gpus = gpu_rows(report.gpus, diff.before_and_after, merge=False)
        yield from _table(("GPU", "names", "before", "after"), gpus)
    else:
        yield f"- {diff.NO_GPU_CHANGE}"
    if stubs := [_code(name) for name in diff.new_stubs(report)]:
        yield ""
        yield f"{diff.NEW_STUBS}: {listed(stubs)}"
    limit = row_limit(verbose, _ROWS)
    for heading, changes in diff.change_tables(report):
        rows = [diff.change_cells(change) for change in changes[:limit]]
        yield from _table(heading, [(_code(name), *figures) for name, *figures in rows])
        if len(changes) > limit:
            yield ""
            yield f"{and_more(len(changes) - limit).capitalize()}."


def unpaired(wheel: Path) -> str:
    """Return a sentence saying that the other folder has no wheel to compare `wheel` with."""
    return f"{_code(str(wheel))} {NO_PARTNER}."


def summary(command: str, wheel: str, lines: Iterable[str]) -> str:
    """Return a text report as Markdown for the job summary: a heading, and a fenced code block."""
    text = "\n".join(printable(line) for line in lines)
    fence = _fence(text, shortest=3)
    return f"### wheelslim {command}: {_code(Path(wheel).name)}\n\n{fence}text\n{text}\n{fence}\n\n"


def clipped(report: str, room: int) -> bytes:
    """Encode a Markdown report in at most `room` bytes of UTF-8.

    If the report is too long, cut it between two lines, close any open code block, and add a note
    about the cut. Return b"" if there is no room even for the start of the report.
    """
    data = report.encode()
    if len(data) <= room:
        return data
    ending = _CUT_NOTE
    shortest_useful = 1
    if opening_fence := re.search(rb"(?m)^(`{3,})text\n", data):
        ending = opening_fence[1] + b"\n" + _CUT_NOTE
        shortest_useful = opening_fence.end()
    end = data.rfind(b"\n", 0, max(0, room - len(ending))) + 1
    if end < shortest_useful:
        return b""
    return data[:end] + ending
