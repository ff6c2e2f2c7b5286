"""Everything that is printed passes through here, so text from a wheel stays text."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TextIO

from wheelslim.support.workers import Progress

LONGEST_SILENCE = 8.0  # seconds
_STAGES = {
    "auditwheel": "running auditwheel",
    "wait": "waiting for another run",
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
        line = line.encode(encoding, "backslashreplace").decode(encoding)
        stream.write(line + "\n")  # one write, so that lines from two threads never mix
    stream.flush()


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
    """A bar on a terminal, and plain lines in a log."""
    if not enabled:
        yield None
    elif allow_bar and sys.stderr.isatty():
        with _bar() as report:
            yield report
    else:
        with closing(_Log(name)) as log:
            yield log.report


class _Log:
    """A line when a stage first starts, and another whenever the log has been silent too long."""

    def __init__(self, name: str) -> None:
        self._name, self._state = name, ""
        self._started = self._written = time.monotonic()
        self._seen: set[str] = set()
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._break_silences, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._ended.set()
        self._thread.join()

    def report(self, stage: str, done: int, total: int) -> None:
        self._state = f"{_STAGES[stage]}, {done:,} of {total:,} done"
        if stage not in self._seen:
            self._write(_STAGES[stage], stage)

    def _break_silences(self) -> None:
        while not self._ended.wait(self._written + LONGEST_SILENCE - time.monotonic()):
            if time.monotonic() - self._written >= LONGEST_SILENCE:
                self._write(self._state or "starting", "")

    def _write(self, text: str, stage: str) -> None:
        with self._lock:
            heading = [] if self._seen else [f"wheelslim: {self._name}"]
            self._seen.add(stage)
            self._written = time.monotonic()
            emit([*heading, f"  {self._written - self._started:5.1f}s {text}"], sys.stderr)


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
