"""Call functions in worker processes, to avoid the GIL and to survive crashes in native code.

The pools of `concurrent.futures` and loky are unsuitable. Their workers keep running if the parent
is killed, and they print to the parent's standard output. One crash fails every task, and the pool
does not say which task crashed. The standard library's workers also run the caller's `__main__`
again.
"""

from __future__ import annotations

import json
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from wheelslim.errors import MachineError
from wheelslim.support import worker_main
from wheelslim.support.sizes import MIB

Result = TypeVar("Result")

_log = logging.getLogger(__name__)

# The script that a worker runs. Imports create many long-lived objects, so the garbage collector
# is set to run less often.
_START = f"""
import gc, json, sys
gc.set_threshold(50_000, 50)
sys.path[:] = json.loads(sys.argv[1])
from {worker_main.__name__} import serve
serve(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
"""
_ENVIRONMENT = {
    # Make glibc return freed buffers of 4 MiB and more to the system, so that an idle worker stays
    # small. Huge pages reduce the page faults that this causes.
    "GLIBC_TUNABLES": (
        f"glibc.malloc.mmap_threshold={4 * MIB}:glibc.malloc.trim_threshold={8 * MIB}"
        ":glibc.malloc.hugetlb=1"
    ),
    # We use none of NumPy's linear algebra, whose threads would burn CPU time during the import.
    "OPENBLAS_NUM_THREADS": "1",
}
_KILLED_FROM_OUTSIDE = (-9, -15, 1)  # SIGKILL, SIGTERM, and a killed process on Windows


class CrashError(MachineError):
    """A worker process crashed while it ran a task."""


class Processes:
    """A set of worker processes. Each call uses an idle worker, or starts a new one.

    `purpose` says in the debug log what the workers are for.
    """

    def __init__(self, purpose: str = "parallel tasks") -> None:
        self._purpose = purpose
        self._all: list[_Process] = []
        self._idle: list[_Process] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self, count: int, modules: Sequence[str] = ()) -> None:
        """Start processes until there are `count`. New ones import `modules` while they wait."""
        with self._lock:
            while len(self._all) < count:
                self._idle.insert(0, self._new(modules))

    def call(self, task: Callable[[], Result], timeout: float | None = None) -> Result:
        """Run a picklable task in a worker, and return its result or raise its exception.

        If the task takes more than `timeout` seconds, the worker is killed and MachineError is
        raised. Whatever the task logged is logged again here, in the calling process.
        """
        request = pickle.dumps(task, pickle.HIGHEST_PROTOCOL)
        with self._lock:
            # The most recently used worker is likeliest to have imported what this task needs.
            process = self._idle.pop() if self._idle else self._new()
        answer = process.ask(request, timeout)
        with self._lock:
            self._idle.append(process)
        result: Result
        result, error, log_records = pickle.loads(answer)
        for logger_name, level, message in log_records:
            logging.getLogger(logger_name).log(level, "%s", message)
        if error:
            raise error
        return result

    def _new(self, modules: Sequence[str] = ()) -> _Process:
        if self._is_closed:
            raise MachineError("the run was stopped")
        process = _Process(modules, self._purpose)
        self._all.append(process)
        return process

    def end_idle(self) -> None:
        """End the workers that have no task, to free their memory."""
        with self._lock:
            idle = self._idle
            self._idle = []
            self._all = [process for process in self._all if process not in idle]
        _end(idle)

    def close(self) -> None:
        """Kill all the processes, whatever they are doing, and start no more."""
        with self._lock:
            self._is_closed = True
            self._idle.clear()
        _end(self._all)


def _end(processes: Sequence[_Process]) -> None:
    """Kill the workers, and wait until they are gone."""
    for process in processes:
        process.stop()
    for process in processes:
        process.wait()
        process.close_pipes()
        process.log_exit()


class _Process(subprocess.Popen[bytes]):
    """One worker process. It exits when its task pipe closes, as happens when the parent dies.

    A busy worker finishes its task before it exits. Tasks and answers travel through dedicated
    pipes rather than stdin and stdout. A `.pth` hook, a preloaded library or a task's native code
    might read or write those standard streams.
    """

    def __init__(self, modules: Sequence[str], purpose: str) -> None:
        their_tasks, our_tasks = os.pipe()
        our_answers, their_answers = os.pipe()
        self._tasks = os.fdopen(our_tasks, "wb")
        self._answers = os.fdopen(our_answers, "rb")
        self._purpose = purpose
        self._is_ready = False
        self._was_stopped = False
        self._is_exit_logged = False
        try:
            handles, inheriting = _to_inherit([their_tasks, their_answers])
            arguments = [json.dumps(_import_path()), *map(str, handles), *modules]
            super().__init__(
                [sys.executable, "-I", "-c", _START, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=_ENVIRONMENT | os.environ,
                **inheriting,
            )
        except BaseException:
            self.close_pipes()
            raise
        finally:
            os.close(their_tasks)
            os.close(their_answers)
        _log.debug("worker process %d for %s started", self.pid, purpose)

    def stop(self) -> None:
        """Kill the worker because it is no longer needed."""
        if self.poll() is None:
            self._was_stopped = True
            self.kill()

    def log_exit(self) -> None:
        """Log the exit status once, and whether we stopped the worker or it died."""
        if self._is_exit_logged:
            return
        self._is_exit_logged = True
        how = "was stopped" if self._was_stopped else "died"
        message = "worker process %d for %s %s (status %d)"
        _log.debug(message, self.pid, self._purpose, how, self.returncode)

    def close_pipes(self) -> None:
        """Close our ends of the worker's pipes."""
        with suppress(OSError):  # flushing a half-sent task fails if the worker is gone
            self._tasks.close()
        self._answers.close()

    def ask(self, request: bytes, timeout: float | None) -> bytes:
        """Send a pickled task, and return the pickled answer."""
        started = time.monotonic()
        watchdog = threading.Timer(timeout or 0, self.kill)
        if timeout:
            watchdog.daemon = True
            watchdog.start()
        try:
            if not self._is_ready:
                self._is_ready = self._answers.read(1) == worker_main.READY
            pickle.dump(request, self._tasks)
            self._tasks.flush()
            return bytes(pickle.load(self._answers))
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.close_pipes()
            self.wait()
            self.log_exit()
            if timeout and time.monotonic() - started >= timeout:
                raise MachineError(f"a worker process gave no answer in {timeout} s") from None
            raise self._why_it_died() from None
        finally:
            watchdog.cancel()

    def _why_it_died(self) -> MachineError:
        """Return the error that explains the death of this worker."""
        message = f"a worker process died (status {self.returncode})"
        if not self._is_ready:
            hint = f"To see the cause, run `{sys.executable} -I -c 'import wheelslim'`."
            return MachineError(f"{message} as it started", hint=hint)
        if self.returncode in _KILLED_FROM_OUTSIDE:
            return MachineError(message, hint="If memory ran out, try -j 1.")
        return CrashError(message)


def _import_path() -> list[str]:
    """Return a `sys.path` that lets a worker import the same packages as this process."""
    # An empty entry is the current folder, which may have changed since wheelslim was found.
    entries = [os.fspath(entry) for entry in sys.path if entry]
    home = str(Path(__file__).parents[2])
    return entries if home in entries else [home, *entries]


def _to_inherit(descriptors: Sequence[int]) -> tuple[list[int], dict[str, Any]]:
    """Return the child's handles for these pipes, and the `Popen` arguments that pass them on."""
    if sys.platform == "win32":
        import msvcrt

        handles = [msvcrt.get_osfhandle(descriptor) for descriptor in descriptors]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})
        return handles, {"startupinfo": startup}
    return list(descriptors), {"pass_fds": descriptors}
