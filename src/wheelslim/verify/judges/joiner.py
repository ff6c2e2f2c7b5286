"""Load a joiner in a child process, and hash the fatbins that it really assembles.

A joiner is the small library that assembles fatbins at load time from "packs", the data files that
add-ons install.
"""

from __future__ import annotations

import json
import logging
import platform
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from wheelslim.support.spans import NamedFile, Span
from wheelslim.verify.read.dynamic import DynamicTables, Tag
from wheelslim.verify.read.joiner import joiner_error, read_joiner
from wheelslim.verify.read.library import read_image

_log = logging.getLogger(__name__)

_MACHINES = {"x86_64": "x86-64", "aarch64": "aarch64"}
# What the dynamic linker says about a library on a file system that is mounted noexec.
_NOT_EXECUTABLE = ("failed to map segment", "Operation not permitted", "Permission denied")
_TIMEOUT = 600  # seconds
# The child hashes as many bytes as each container should have. A container of another size still
# gets another hash, since its header states its size.
_CHILD = """
import ctypes, hashlib, json, os, sys
os.environ["WHEELSLIM_QUIET"] = "1"
library, digests = ctypes.CDLL(sys.argv[1]), {}
for symbol, size in json.load(sys.stdin).items():
    start = ctypes.cast(library[symbol], ctypes.c_void_p).value
    digests[symbol] = hashlib.sha256((ctypes.c_char * size).from_address(start)).hexdigest()
json.dump(digests, sys.stdout)
"""


class JoinerRun(NamedTuple):
    """The hashes of the fatbins that a test run assembled from add-ons, or why it could not run."""

    digests: dict[str, str]  # each container's SHA-256, by symbol
    why_not: str = ""  # empty if the joiner ran


def run_joiner(path: str, installed: Mapping[str, Span], scratch: Path) -> JoinerRun:
    """Load the joiner at `path` in a child process, and hash the fatbins that it assembles.

    A joiner is the library that assembles fatbins from the installed add-ons. Only wheelslim's own
    code runs: the joiner's code is checked first, and the user's library is never loaded.
    """
    joined = read_joiner(path, installed)
    if reason := _why_not_here(installed[path]):
        _log.debug("the joiner %s is not run: %s", path, reason)
        return JoinerRun({}, reason)
    sizes = {symbol: len(container.data) for symbol, container in joined.containers.items()}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for name in (path, *joined.packs, *joined.stand_ins):
            _install(installed[name], Path(folder, name))
        child = _run_child(folder, path, sizes)
    if child.returncode and any(sign in child.stderr for sign in _NOT_EXECUTABLE):
        return JoinerRun({}, f"this machine does not allow running code from {scratch}")
    if child.returncode or "wheelslim:" in child.stderr:
        _, _, last_line = child.stderr.strip().rpartition("\n")
        cause = last_line or f"status {child.returncode}"
        raise joiner_error(path, f"fails when it is run: {cause}")
    return JoinerRun(json.loads(child.stdout))


def _run_child(folder: str, path: str, sizes: dict[str, int]) -> subprocess.CompletedProcess[str]:
    """Run `_CHILD`, which loads the library `path` in `folder` and hashes its fatbins."""
    command = [sys.executable, "-I", "-S", "-c", _CHILD, str(Path(folder, path).absolute())]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as child:
        _log.debug("process %d started, to run the joiner %s", child.pid, path)
        try:
            stdout, stderr = child.communicate(json.dumps(sizes), _TIMEOUT)
        except subprocess.TimeoutExpired as error:
            raise joiner_error(path, f"does not finish loading in {_TIMEOUT} s") from error
        finally:
            child.kill()  # does nothing if the child has ended
            child.wait()
            _log.debug("process %d for the joiner ended (status %d)", child.pid, child.returncode)
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)


def _why_not_here(joiner: Span) -> str:
    """Return why this machine cannot load the library `joiner`, or "" if it can."""
    image = read_image(joiner)
    is_64_bit_linux = platform.system() == "Linux" and sys.maxsize > 2**32
    if not is_64_bit_linux or _MACHINES.get(platform.machine()) != image.machine:
        return f"they need Linux on {image.machine}, but this machine has another system or CPU"
    libc = [name for name in DynamicTables(image).texts(Tag.NEEDED) if name.startswith("libc.")]
    if not libc:
        return ""
    needs_glibc = "libc.so.6" in libc
    own_libc, _ = platform.libc_ver()
    if needs_glibc != (own_libc == "glibc"):
        return f"they need {'glibc' if needs_glibc else 'musl'}, which this Python does not use"
    return ""


def _install(data: Span, path: Path) -> None:
    """Make `path` a symbolic link to the file that `data` reads."""
    assert isinstance(data.source, NamedFile)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(data.source.path.absolute())
