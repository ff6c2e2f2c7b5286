"""Open libraries as the planner does, and have them linted."""

import re
import subprocess
import tempfile
from pathlib import Path

from support.programs import tool
from wheelslim.formats.detect import open_binary
from wheelslim.formats.lief_model import read_model


def host_of(data):
    """The `Host` of a library's bytes. Its file goes in the current folder."""
    path = Path(tempfile.mkdtemp(dir=Path.cwd()), "library")
    path.write_bytes(data)
    return open_binary(path, read_model)


def pinned_wrappers(host) -> list[int]:
    """The positions, in file order, of the wrapped containers that hold a pinned offset."""
    starts = sorted({wrapper.target for wrapper in host.wrappers})
    sizes = [16 + int.from_bytes(host.data.read(start + 8, 8), "little") for start in starts]
    return [
        index
        for index, (start, size) in enumerate(zip(starts, sizes, strict=True))
        if any(start <= offset < start + size for offset in host.pinned)
    ]


def lint(path) -> set[str]:
    """eu-elflint's complaints, without the numbers that an edit may change."""
    done = subprocess.run([tool("eu-elflint"), "--gnu-ld", path], capture_output=True, text=True)
    lines = set((done.stdout + done.stderr).splitlines()) - {"No errors"}
    return {re.sub(r"\[ *\d+\]|\b(0x[0-9a-f]+|\d+)\b", "N", line) for line in lines}
