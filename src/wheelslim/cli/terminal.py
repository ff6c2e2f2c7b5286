"""Print reports, the debug log and progress.

Names in a wheel are untrusted. So reports and messages are printed with `emit`, which escapes
whatever a terminal or a CI runner would take for a command.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TextIO

from wheelslim.support.workers import Progress

LONGEST_SILENCE = 8.0  # seconds without a progress line, after which one is printed anyway
_STAGES = {
    "auditwheel": "running auditwheel",
    "wait": "waiting for another run",
    "read": "reading",
    "scan": "finding device code",
    "measure": "measuring",
    "check": "checking GPU code",
    "encode": "encoding slices",
    "rewrite": "rewriting libraries",
    "pack": "packing",
    "verify": "verifying",
    "report": "adding up savings",
    "publish": "saving",
}


def printable(text: str) -> str:
    """Return `text` with its control and formatting characters escaped, as in `\\x1b`."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def emit(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """Escape the lines and print them, by default on standard output."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    for line in lines:
        line = _escape_ci_commands(printable(line))
        line = line.encode(encoding, "backslashreplace").decode(encoding)
        stream.write(line + "\n")  # one write, so that lines from two threads never mix
    stream.flush()


def _escape_ci_commands(line: str) -> str:
    """Return `line` escaped so that a CI runner does not take any of it for a command.

    A backslash is added to a leading `::`, and to each `##[`.
    """
    if line.lstrip().startswith("::"):
        line = line.replace("::", "\\::", 1)
    return line.replace("##[", "#\\#[")


class _LogHandler(logging.Handler):
    """A logging handler that prints each record as one escaped line on standard error."""

    def __init__(self) -> None:
        super().__init__()
        self._started = time.time()

    def emit(self, record: logging.LogRecord) -> None:
        level = record.levelname.lower()
        seconds = record.created - self._started
        module = record.name.removeprefix("wheelslim.")
        try:
            line = f"wheelslim: {level}: {seconds:.2f}s {module}: {self.format(record)}"
            emit([line], sys.stderr)
        except Exception:  # a log call must never stop the work that it describes
            self.handleError(record)


@contextmanager
def showing_log() -> Iterator[None]:
    """Print the logger "wheelslim" on standard error, at DEBUG level, during the block."""
    logger = logging.getLogger("wheelslim")
    handler = _LogHandler()
    earlier_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(earlier_level)
        logger.removeHandler(handler)


@contextmanager
def progress_for(name: str, enabled: bool, allow_bar: bool = True) -> Iterator[Progress | None]:
    """Yield a callback that shows the progress of the input `name`. Yield None if not `enabled`.

    The callback draws a progress bar on a terminal, if `allow_bar` is true. Otherwise it prints
    plain lines.
    """
    if not enabled:
        yield None
    elif allow_bar and sys.stderr.isatty():
        with _bar() as report:
            yield report
    else:
        with closing(_ProgressLines(name)) as lines:
            yield lines.report


class _ProgressLines:
    """Prints a line when a stage starts, and after LONGEST_SILENCE seconds without output."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._state = "starting"
        self._started = time.monotonic()
        self._last_write = self._started
        self._seen_stages: set[str] = set()
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._break_silences, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop printing."""
        self._ended.set()
        self._thread.join()

    def report(self, stage: str, done: int, total: int) -> None:
        """Record that `done` of the `total` steps of a stage are finished."""
        self._state = f"{_STAGES[stage]}, {done:,} of {total:,} done"
        if stage not in self._seen_stages:
            self._write(_STAGES[stage], stage)

    def _break_silences(self) -> None:
        while not self._ended.wait(self._last_write + LONGEST_SILENCE - time.monotonic()):
            if time.monotonic() - self._last_write >= LONGEST_SILENCE:
                self._write(self._state, stage="")

    def _write(self, text: str, stage: str) -> None:
        with self._lock:
            heading = [] if self._seen_stages else [f"wheelslim: {self._name}"]
            self._seen_stages.add(stage)
            self._last_write = time.monotonic()
            elapsed = self._last_write - self._started
            emit([*heading, f"  {elapsed:5.1f}s {text}"], sys.stderr)


@contextmanager
def _bar() -> Iterator[Progress]:
    """Show a progress bar during the block, and yield the callback that updates it."""
    from rich import console, progress

    columns = (
        progress.SpinnerColumn("line"),
        progress.TextColumn("{task.description:<20}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("")

        def update(stage: str, done: int, total: int) -> None:
            bar.update(task, description=_STAGES[stage], completed=done, total=total)

        yield update
