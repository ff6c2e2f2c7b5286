"""Run a built joiner with the system's loader, and see what it lays out."""

from __future__ import annotations

import json
import platform
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.support.spans import NamedFile, Span
from wheelslim.verify.read.dynamic import DynamicTables, Tag
from wheelslim.verify.read.joiner import read_joiner
from wheelslim.verify.read.library import read_image

_MACHINES = {"x86_64": "x86-64", "aarch64": "aarch64"}
_NOT_EXECUTABLE = ("failed to map segment", "Operation not permitted", "Permission denied")
_SECONDS = 600
# It reads each container's expected size, which covers the header that states the real one.
_CHILD = """
import ctypes, hashlib, json, os, sys
os.environ["WHEELSLIM_QUIET"] = "1"
library, digests = ctypes.CDLL(sys.argv[1]), {}
for symbol, size in json.load(sys.stdin).items():
    start = ctypes.cast(library[symbol], ctypes.c_void_p).value
    digests[symbol] = hashlib.sha256((ctypes.c_char * size).from_address(start)).hexdigest()
json.dump(digests, sys.stdout)
"""


class Ran(NamedTuple):
    """What a joiner really laid out, or why it could not be run."""

    digests: dict[str, str]  # each container's SHA-256, by symbol
    why_not: str = ""


def run_joiner(path: str, installed: Mapping[str, Span], scratch: Path) -> Ran:
    """Load the joiner installed at `path` and its packs, and nothing else, in a child process.

    It is read first, so that no code but the committed build runs.
    """
    joined = read_joiner(path, installed)
    if reason := _why_not_here(installed[path]):
        return Ran({}, reason)
    sizes = {symbol: len(container.data) for symbol, container in joined.containers.items()}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for name in (path, *joined.packs, *joined.stand_ins):
            _install(installed[name], Path(folder, name))
        command = [sys.executable, "-I", "-S", "-c", _CHILD, str(Path(folder, path).absolute())]
        try:
            child = subprocess.run(
                command, input=json.dumps(sizes), capture_output=True, text=True, timeout=_SECONDS
            )
        except subprocess.TimeoutExpired as error:
            raise VerificationError(f"the joiner {path} does not finish") from error
    if child.returncode and any(sign in child.stderr for sign in _NOT_EXECUTABLE):
        return Ran({}, f"libraries in {scratch} may not be run")
    if child.returncode or "wheelslim:" in child.stderr:
        last_line = child.stderr.strip().rpartition("\n")[2] or f"status {child.returncode}"
        raise VerificationError(f"the joiner {path} fails when it is run: {last_line}")
    return Ran(json.loads(child.stdout))


def _why_not_here(joiner: Span) -> str:
    image = read_image(joiner)
    is_wide = sys.maxsize > 2**32
    if (platform.system(), _MACHINES.get(platform.machine()), is_wide) != (
        "Linux",
        image.machine,
        True,
    ):
        return f"it is for Linux on {image.machine}"
    libc = [name for name in DynamicTables(image).texts(Tag.NEEDED) if name.startswith("libc.")]
    needs_glibc = "libc.so.6" in libc
    if libc and needs_glibc != (platform.libc_ver()[0] == "glibc"):
        return f"it is for {'glibc' if needs_glibc else 'musl'}"
    return ""


def _install(data: Span, path: Path) -> None:
    assert isinstance(data.source, NamedFile)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(data.source.path.absolute())
