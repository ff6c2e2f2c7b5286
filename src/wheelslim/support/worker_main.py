"""The main loop of a worker process. It imports little, so that workers start quickly."""

from __future__ import annotations

import copyreg
import logging
import os
import pickle
import signal
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress

READY = b"!"  # what a worker sends first, once it has started

# Tasks and results may contain `struct.Struct` objects, which pickle does not support by itself.
copyreg.pickle(struct.Struct, lambda layout: (struct.Struct, (layout.format,)))


class _LogCollector(logging.Handler):
    """Collects what a task logs, so that the records can travel to the parent with the answer."""

    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[str, int, str]] = []  # the logger's name, the level, the message

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.name, record.levelno, record.getMessage()))


def serve(tasks_handle: int, answers_handle: int, modules: Sequence[str]) -> None:
    """Import `modules`, then read tasks from one pipe and write their answers to the other."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    tasks = os.fdopen(_descriptor(tasks_handle), "rb")
    answers = os.fdopen(_descriptor(answers_handle), "wb")
    log = _LogCollector()
    package_logger = logging.getLogger(__name__.partition(".")[0])
    package_logger.addHandler(log)
    package_logger.setLevel(logging.DEBUG)  # the parent filters by its own level
    for module in modules:
        with suppress(ImportError):  # the task that needs the module reports this
            __import__(module)
    answers.write(READY)
    while True:
        answers.flush()
        pickle.dump(_answer(pickle.load(tasks), log), answers)
        log.records.clear()


def _descriptor(handle: int) -> int:
    """Return the file descriptor of a pipe from the parent, and hide it from child processes."""
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.open_osfhandle(handle, 0)
    os.set_inheritable(handle, False)
    return handle


def _answer(request: bytes, log: _LogCollector) -> bytes:
    """Run a pickled task, and return a pickle of its result, its exception and its log records."""
    try:
        task = pickle.loads(request)
        result = task()
        return pickle.dumps((result, None, log.records), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        import traceback

        error.__dict__["__notes__"] = [traceback.format_exc()]
        return pickle.dumps((None, error, log.records))
