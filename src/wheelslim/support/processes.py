"""Call functions in other Python processes, which have a GIL each and may crash by themselves.

`concurrent.futures` has such a pool, but its workers run the caller's `__main__` again, cannot be
killed in the middle of a task, and do not tell which task one of them died of.
"""

from __future__ import annotations

import copyreg
import json
import os
import pickle
import signal
import struct
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from wheelslim.errors import MachineError

Result = TypeVar("Result")

# Imports make many objects that stay, so the collector runs seldom.
_START = "import gc, json, sys; gc.set_threshold(50_000, 50); sys.path[:] = json.loads(sys.argv[1])"
_START += "\nfrom wheelslim.support.processes import serve; serve(sys.argv[2:])"
_ENVIRONMENT = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # much of LIEF's time goes to page faults
    "OPENBLAS_NUM_THREADS": "1",
}
_READY = b"!"
_KILLED_FROM_OUTSIDE = (-9, -15, 1)  # Windows has no signals, and gives 1

copyreg.pickle(struct.Struct, lambda layout: (struct.Struct, (layout.format,)))


class CrashError(MachineError):
    """A task brought its process down."""


class Processes:
    """Worker processes. A call takes an idle one, or starts another."""

    def __init__(self) -> None:
        self._all: list[_Process] = []
        self._idle: list[_Process] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self, count: int, *modules: str) -> None:
        """Have so many at least. New ones import `modules` while they wait for their first task."""
        with self._lock:
            while len(self._all) < count:
                self._idle.insert(0, self._new(*modules))

    def call(self, task: Callable[[], Result], patience: float | None = None) -> Result:
        """Run a task that can be pickled. After `patience` seconds, its process is killed."""
        request = pickle.dumps(task, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            # The one that worked last is likeliest to have imported what this task needs.
            process = self._idle.pop() if self._idle else self._new()
        answer = process.ask(request, patience)
        with self._lock:
            self._idle.append(process)
        result: Result
        result, error = pickle.loads(answer)
        if error:
            raise error
        return result

    def _new(self, *modules: str) -> _Process:
        if self._is_closed:
            raise MachineError("the run was stopped")
        self._all.append(_Process(*modules))
        return self._all[-1]

    def close(self) -> None:
        """Kill them all, whatever they are doing."""
        with self._lock:
            self._is_closed = True
            self._idle.clear()
        for process in self._all:
            process.kill()
        for process in self._all:
            with suppress(OSError):  # a task may have been on its way to it
                process.__exit__(None, None, None)
            process.wait()


class _Process(subprocess.Popen[bytes]):
    """One worker. It ends when its input does, so it never outlives this process by long."""

    def __init__(self, *modules: str) -> None:
        # An empty entry is the current folder, which may have changed since wheelslim was found.
        home, entries = str(Path(__file__).parents[2]), [os.fspath(e) for e in sys.path if e]
        import_path = json.dumps(entries if home in entries else [home, *entries])
        super().__init__(
            [sys.executable, "-I", "-c", _START, import_path, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_ENVIRONMENT | os.environ,
        )
        self._is_ready = False

    def ask(self, request: bytes, patience: float | None) -> bytes:
        assert self.stdin and self.stdout
        started, watchdog = time.monotonic(), threading.Timer(patience or 0, self.kill)
        if patience:
            watchdog.daemon = True
            watchdog.start()
        try:
            self._is_ready = self._is_ready or self.stdout.read(1) == _READY
            pickle.dump(request, self.stdin)
            self.stdin.flush()
            return bytes(pickle.load(self.stdout))
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            with suppress(OSError):
                self.stdin.close()
            message = f"a worker process died (status {self.wait()})"
            if patience and time.monotonic() - started >= patience:
                raise MachineError(f"a worker process gave no answer in {patience} s") from None
            if not self._is_ready:
                hint = f"See what `{sys.executable} -c 'import wheelslim.pipeline'` says."
                raise MachineError(f"{message} as it started", hint=hint) from None
            if self.returncode not in _KILLED_FROM_OUTSIDE:
                raise CrashError(message) from None
            raise MachineError(message, hint="If memory ran out, try -j 1.") from None
        finally:
            watchdog.cancel()


def serve(modules: list[str]) -> None:
    """What a worker does: read tasks, and answer each with its result or its error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    # Whatever native code prints must not land among the answers.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for module in modules:
        __import__(module)
    answers.write(_READY)
    while True:
        answers.flush()
        pickle.dump(_answer(pickle.load(sys.stdin.buffer)), answers)


def _answer(request: bytes) -> bytes:
    try:
        return pickle.dumps((pickle.loads(request)(), None), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        error.__dict__["__notes__"] = [traceback.format_exc()]
        return pickle.dumps((None, error))
