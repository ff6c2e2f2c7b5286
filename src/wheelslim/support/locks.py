"""Keep runs that change the same files from overlapping."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from wheelslim.errors import MachineError
from wheelslim.support.workers import Progress

if sys.platform == "win32":
    import filelock
else:
    import fcntl

_PATIENCE, _PAUSE = 900, 0.05  # seconds


@contextmanager
def locked(folder: Path, progress: Progress) -> Iterator[None]:
    """Wait until no other run holds this folder, or one above or below it, and then hold it."""
    deadline = time.monotonic() + _PATIENCE
    with ExitStack() as held:
        for acquire in _locks(folder.resolve(), held):
            while not _succeeds(acquire):
                if time.monotonic() > deadline:
                    hint = "Run again when it has ended."
                    raise MachineError(f"another run is changing {folder}", hint=hint)
                progress("wait", 0, 1)
                time.sleep(_PAUSE)
        yield


def _succeeds(acquire: Callable[[], object]) -> bool:
    try:
        acquire()
    except (BlockingIOError, TimeoutError):
        return False
    return True


def _locks(folder: Path, held: ExitStack) -> Iterator[Callable[[], object]]:
    """The locks are on the folders themselves, so they leave no file and end with the process."""
    if sys.platform == "win32":  # it cannot lock a folder, so all runs take turns
        lock = filelock.FileLock(Path(tempfile.gettempdir(), "wheelslim.lock"), timeout=0)
        yield lambda: held.enter_context(lock)
    else:
        for path in (*reversed(folder.parents), folder):
            if os.access(path, os.R_OK):
                held.callback(os.close, handle := os.open(path, os.O_RDONLY))
                mode = fcntl.LOCK_EX if path == folder else fcntl.LOCK_SH
                yield partial(fcntl.flock, handle, mode | fcntl.LOCK_NB)
