"""Find and run other programs."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

SCRIPTS = Path(sysconfig.get_path("scripts"))
_NEVER_REQUIRED = {"nvcc", "nvlink"}  # CI has no CUDA toolkit


def tool(*names: str) -> str:
    """The first of these programs that is installed. Without any, skip, or in CI, fail."""
    from_nvidia = sorted(Path(sysconfig.get_path("platlib")).glob("nvidia/*/bin"))
    path = os.pathsep.join(map(str, [SCRIPTS, *from_nvidia, os.environ.get("PATH", "")]))
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    message = f"{' or '.join(names)} is not installed"
    if os.environ.get("CI") == "true" and not _NEVER_REQUIRED & set(names):
        pytest.fail(message)
    pytest.skip(message)


def run(*command: object, cwd: Path | None = None, **environment: str) -> str:
    """The standard output of a command that has to succeed."""
    words = list(map(str, command))
    done = subprocess.run(
        words,
        cwd=cwd,
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, f"{words} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return done.stdout
