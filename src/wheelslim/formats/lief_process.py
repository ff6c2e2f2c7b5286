"""Run LIEF in a subprocess, so that a crash marks one file as malformed."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from wheelslim.errors import MachineError, MalformedError

_WORKER = Path(__file__).with_name("lief_worker.py")
# Take the parent's import path, without the worker's own folder. Importing LIEF makes many objects.
_START = "import gc, json, runpy, sys; gc.disable(); sys.path[:] = json.loads(sys.argv[2]); "
_START += "runpy.run_path(sys.argv[1], run_name='__main__')"
# LIEF copies a whole library into new memory, and much of its time goes to page faults.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_KILLED_FROM_OUTSIDE = (-9, -15, 1)  # Windows has no signals, and gives 1
_PATIENCE_SECONDS = 300


class LiefProcess:
    """A worker process that reads libraries with LIEF, started when it is first needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._ready = False
        self._closed = False
        self._asking = threading.Lock()

    def _start(self) -> subprocess.Popen[str]:
        if self._closed:
            raise MachineError("the run was stopped")
        if self._process is None:
            self._ready = False
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-c", _START, str(_WORKER), json.dumps(_import_path())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=_HUGE_PAGES | os.environ,
            )
        return self._process

    def model(self, kind: str, path: Path) -> dict[str, Any]:
        """The sections, segments and relocations of a file. `kind` is "elf" or "pe"."""
        with self._asking:
            model: dict[str, Any] | str | None = json.loads(self._ask(kind, path))
        if isinstance(model, str):
            raise MemoryError
        if model is None:
            raise MalformedError("LIEF cannot read it")
        return model

    def _ask(self, kind: str, path: Path) -> str:
        process = self._start()
        assert process.stdin and process.stdout
        self._ready = self._ready or process.stdout.readline() == "ready\n"
        watchdog = threading.Timer(_PATIENCE_SECONDS, process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            with contextlib.suppress(OSError):
                print(json.dumps([kind, os.fspath(path)]), file=process.stdin, flush=True)
            answer = process.stdout.readline()
        finally:
            watchdog.cancel()
        if not answer.endswith("\n"):
            status = process.wait()
            self._stop()
            if not self._ready or status in _KILLED_FROM_OUTSIDE:
                hint = None if self._ready else "See what `python -c 'import lief'` says."
                message = f"the worker that runs LIEF died (status {status})"
                raise MachineError(message, hint=hint)
            raise MalformedError("LIEF crashed on it")
        return answer

    def close(self) -> None:
        """End the worker for good."""
        self._closed = True
        self._stop()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()
            for pipe in (process.stdin, process.stdout):
                with contextlib.suppress(OSError):
                    assert pipe
                    pipe.close()


def _import_path() -> list[str]:
    return [os.fspath(entry) for entry in sys.path if entry]
