"""Folder locks, which keep two runs of wheelslim from changing the same files at once."""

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

_TIMEOUT = 900  # seconds to wait for another run
_RETRY_PAUSE = 0.05  # seconds


@contextmanager
def locked(folder: Path, progress: Progress) -> Iterator[None]:
    """Lock `folder` for the duration of the block.

    Waits while another run holds this folder, or a folder above or below it. Raises MachineError if
    that takes too long.
    """
    deadline = time.monotonic() + _TIMEOUT
    with ExitStack() as held:
        for acquire in _locks(folder.resolve(), held):
            while not _succeeds(acquire):
                if time.monotonic() > deadline:
                    hint = "Try again when the other run has finished."
                    raise MachineError(f"another run of wheelslim is changing {folder}", hint=hint)
                progress("wait", 0, 1)
                time.sleep(_RETRY_PAUSE)
        yield


def _succeeds(acquire: Callable[[], object]) -> bool:
    try:
        acquire()
    except (BlockingIOError, TimeoutError):
        return False
    return True


def _locks(folder: Path, held: ExitStack) -> Iterator[Callable[[], object]]:
    """Yield one function for each lock needed. Calling it takes the lock, or raises if it is held.

    `folder` gets an exclusive lock, and its parents get shared locks. The locks are on the folders
    themselves, so they leave no file behind and end with the process. Windows is the exception:
    there, all runs share one lock file.
    """
    if sys.platform == "win32":  # Windows cannot lock a folder, so all runs share one lock file
        lock = filelock.FileLock(Path(tempfile.gettempdir(), "wheelslim.lock"), timeout=0)
        yield lambda: held.enter_context(lock)
    else:
        for path in (*reversed(folder.parents), folder):
            if os.access(path, os.R_OK):
                descriptor = os.open(path, os.O_RDONLY)
                held.callback(os.close, descriptor)
                mode = fcntl.LOCK_EX if path == folder else fcntl.LOCK_SH
                yield partial(fcntl.flock, descriptor, mode | fcntl.LOCK_NB)
