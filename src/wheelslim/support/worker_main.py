"""What runs inside a worker process. It imports little, since every worker pays for that."""

from __future__ import annotations

import copyreg
import os
import pickle
import signal
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress

READY = b"!"  # a worker's first answer, once it has started

# Tasks and their results hold the layouts of file formats.
copyreg.pickle(struct.Struct, lambda layout: (struct.Struct, (layout.format,)))


def serve(tasks_handle: int, answers_handle: int, modules: Sequence[str]) -> None:
    """Import `modules`, then read tasks and answer each with its result or its error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    tasks = os.fdopen(_descriptor(tasks_handle), "rb")
    answers = os.fdopen(_descriptor(answers_handle), "wb")
    for module in modules:
        with suppress(ImportError):  # the task that needs the module reports this
            __import__(module)
    answers.write(READY)
    while True:
        answers.flush()
        pickle.dump(_answer(pickle.load(tasks)), answers)


def _descriptor(handle: int) -> int:
    """Return the file descriptor of an inherited pipe, which no later child will inherit."""
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.open_osfhandle(handle, 0)
    os.set_inheritable(handle, False)
    return handle


def _answer(request: bytes) -> bytes:
    try:
        task = pickle.loads(request)
        return pickle.dumps((task(), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        import traceback

        error.__dict__["__notes__"] = [traceback.format_exc()]
        return pickle.dumps((None, error))
