"""Reports as Markdown, for pull requests and job summaries."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from wheelslim.cli.render.diff import (
    change_cells,
    changed_standings,
    codec_changes,
    diff_sections,
    new_stubs,
)
from wheelslim.cli.render.layout import gpu_runs, shortened, sizes
from wheelslim.cli.terminal import printable
from wheelslim.reports.diff import DiffReport
from wheelslim.support.wording import and_more, listed

NO_PARTNER = "has no partner with the same project and tags, so it was not compared"
_ROWS = 15
_CUT_NOTE = b"\nThe rest does not fit in the job summary.\n\n"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """A name as a code span, in which nothing is a link, a mention or markup."""
    text = printable(shortened(text, 160)).replace("|", "\\|")
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield ""
    for row in (heading, ["---"] * len(heading), *rows):
        yield f"| {' | '.join(row)} |"


def diff_markdown(report: DiffReport, verbose: bool) -> Iterator[str]:
    yield f"### {_code(Path(report.old).name)} to {_code(Path(report.new).name)}"
    yield ""
    yield f"- Size: {sizes(report.size_before, report.size_after)}"
    yield f"- Installed: {sizes(report.installed_before, report.installed_after)}"
    yield from (f"- Codec: {text}" for text in codec_changes(report))
    if report.gpus:
        rows = gpu_runs(report.gpus, changed_standings, merge=False)
        yield from _table(("GPU", "names", "before", "after"), rows)
        if names := list(map(_code, new_stubs(report))):
            yield from ("", f"New stubs, which only trap or return: {listed(names)}")
    else:
        yield "- No GPU's standing changed."
    for heading, changes in diff_sections(report):
        shown = changes if verbose else changes[:_ROWS]
        yield from _table(
            heading, ((_code(name), *rest) for name, *rest in map(change_cells, shown))
        )
        if len(shown) < len(changes):
            yield from ("", f"{and_more(len(changes) - len(shown)).capitalize()}.")


def unpaired(wheel: Path) -> str:
    """A paragraph on a wheel that only one side of a diff has."""
    return f"{_code(str(wheel))} {NO_PARTNER}."


def summary(command: str, wheel: str, lines: Iterable[str]) -> str:
    """A text report, fenced, for the job summary of GitHub Actions."""
    text = "\n".join(map(printable, lines))
    fence = _fence(text, 3)
    return f"### wheelslim {command}: {_code(Path(wheel).name)}\n\n{fence}text\n{text}\n{fence}\n\n"


def clipped(report: str, room: int) -> bytes:
    """A report in at most `room` bytes of UTF-8. It is cut between lines, and its fence closed."""
    data = report.encode()
    if len(data) <= room:
        return data
    opening = re.search(rb"(?m)^(`{3,})text\n", data)
    ending = (opening[1] + b"\n" if opening else b"") + _CUT_NOTE
    kept = data[: data.rfind(b"\n", 0, max(0, room - len(ending))) + 1]
    return kept + ending if len(kept) >= (opening.end() if opening else 1) else b""
