"""Everything that is printed passes through here, so text from a wheel stays text."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from wheelslim.support.workers import Progress

_STAGES = {
    "auditwheel": "running auditwheel",
    "read": "reading",
    "scan": "finding device code",
    "measure": "measuring",
    "check": "checking slices",
    "encode": "encoding slices",
    "rewrite": "rewriting libraries",
    "pack": "packing",
    "verify": "verifying",
    "report": "adding up savings",
    "publish": "publishing",
}


def printable(text: str) -> str:
    """Escape control and formatting characters."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def emit(lines: Iterable[str], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    for line in map(printable, lines):
        # A CI runner takes these for commands.
        line = line.replace("::", "\\::", 1) if line.lstrip().startswith("::") else line
        line = line.replace("##[", "#\\#[")
        encoding = stream.encoding or "utf-8"
        print(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)
    stream.flush()


@contextmanager
def progress_for(name: str, enabled: bool) -> Iterator[Progress | None]:
    """A bar on a terminal, and a plain line for each stage in a log."""
    if not enabled:
        yield None
    elif sys.stderr.isatty():
        with _bar() as report:
            yield report
    else:
        started, seen = time.monotonic(), set[str]()

        def log(stage: str, done: int, total: int) -> None:
            if stage not in seen:
                heading = [] if seen else [f"wheelslim: {name}"]
                seen.add(stage)
                emit(
                    [*heading, f"  {time.monotonic() - started:5.1f}s {_STAGES[stage]}"], sys.stderr
                )

        yield log


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import console, progress

    columns = (
        progress.SpinnerColumn("line"),
        progress.TextColumn("{task.description:<20}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("")
        yield lambda stage, done, total: bar.update(
            task, description=_STAGES[stage], completed=done, total=total
        )
