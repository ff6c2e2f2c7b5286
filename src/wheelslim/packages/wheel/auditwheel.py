"""Run `auditwheel repair` on a wheel before it is slimmed, for the option --auditwheel."""

from __future__ import annotations

import importlib.util
import logging
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from wheelslim.errors import InputError, MachineError
from wheelslim.options.model import InputOptions
from wheelslim.packages.wheel.archive import open_archive
from wheelslim.support.workers import TICK, Workers
from wheelslim.support.workspace import Workspace

_log = logging.getLogger(__name__)

# This does what `python -m auditwheel` does, but keeps the current folder off the import path.
# Starting in another folder would not do, since auditwheel's arguments may hold relative paths.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module('auditwheel', run_name='__main__', alter_sys=True)"
)


def prepare_wheel(wheel: Path, options: InputOptions, workspace: Workspace) -> Path:
    """Return the path of the wheel to slim: auditwheel's output with --auditwheel, else `wheel`."""
    if options.auditwheel_args and not options.auditwheel:
        raise InputError("--auditwheel-args needs --auditwheel")
    return _run_auditwheel(wheel, options, workspace) if options.auditwheel else wheel


def _run_auditwheel(wheel: Path, options: InputOptions, workspace: Workspace) -> Path:
    """Run `auditwheel repair`, and return the wheel that it wrote, or `wheel` if it wrote none."""
    if sys.platform != "linux" or not importlib.util.find_spec("auditwheel"):
        raise InputError(
            "--auditwheel needs Linux, with auditwheel installed",
            hint="On Windows, run delvewheel first and then wheelslim repair --in-place.",
        )
    with open_archive(wheel):
        pass  # for a malformed wheel, this raises a clearer error than auditwheel's traceback
    folder = workspace.scratch.new_path()
    folder.mkdir()
    search_path = [*_patchelf_folders(), os.environ.get("PATH", os.defpath)]
    command = [sys.executable, "-c", _START, "repair", *options.auditwheel_args]
    command += ["-w", str(folder), str(wheel.resolve())]
    _log.debug("running %s", shlex.join(command))
    process = subprocess.Popen(
        command,
        env={
            **os.environ,
            "PATH": os.pathsep.join(search_path),
            "TMPDIR": str(workspace.scratch.folder),
        },
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    output = _wait_for(process, workspace.workers)
    _log.debug("auditwheel exited with status %d", process.returncode)
    # A failed repair can leave a wheel behind, so only the exit status tells success.
    if process.returncode:
        failure = MachineError if process.returncode < 0 else InputError
        raise failure(f"auditwheel failed (status {process.returncode}):\n{_message(output)}")
    wheels = list(folder.glob("*.whl"))
    if len(wheels) > 1:
        raise InputError(f"auditwheel wrote {len(wheels)} wheels, but exactly one was expected")
    return wheels[0] if wheels else wheel


def _wait_for(process: subprocess.Popen[str], workers: Workers) -> str:
    """Wait for a process to end, and return its output. Kill it if wheelslim is interrupted."""
    with process:
        try:
            while True:
                workers.progress("auditwheel", 0, 1)
                with suppress(subprocess.TimeoutExpired):
                    return process.communicate(timeout=TICK)[0]
        finally:
            process.kill()


def _patchelf_folders() -> list[str]:
    """Return [folder] for the program of the PyPI package patchelf, or [] if it is not installed.

    auditwheel needs patchelf on PATH, but pipx and uv put only wheelslim's own script on PATH.
    """
    import importlib.metadata  # slow to import

    try:
        files = importlib.metadata.files("patchelf") or []
    except importlib.metadata.PackageNotFoundError:
        return []
    return [str(Path(file.locate()).resolve().parent) for file in files if file.name == "patchelf"]


def _message(output: str) -> str:
    """Return auditwheel's output, indented, without blank lines and without traceback frames."""
    kept = []
    in_traceback = False
    for line in output.splitlines():
        if line.startswith("Traceback ("):
            in_traceback = True
        elif not line.startswith(" "):
            in_traceback = False
        if line.strip() and not in_traceback:
            kept.append(f"  {line}")
    return "\n".join(kept)
