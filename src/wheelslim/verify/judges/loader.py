"""Ask the system's dynamic linker what each library resolves to, before and after a split.

It runs in trace mode, as under `ldd -r`, so no constructor runs. But it is not hardened against
hostile files, and so is only for `split`, whose inputs the user has built.
"""

from __future__ import annotations

import os
import platform
import posixpath
import re
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.support.spans import NamedFile, Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.libraries import STAGE

Installed = Mapping[str, Span]  # ELF files, by paths such as "platlib/a.so"


class _Machine(NamedTuple):
    elf_number: int
    glibc_loader: str


_MACHINES = {
    "x86_64": _Machine(62, "/lib64/ld-linux-x86-64.so.2"),
    "aarch64": _Machine(183, "/lib/ld-linux-aarch64.so.1"),
}
_TRACING = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_WARN": "yes", "LD_BIND_NOW": "yes", "LC_ALL": "C"}
_TRACING["LD_PRELOAD"] = "libc.so.6"  # any process has it, so a joiner does not ask for it
_ET_DYN, _SECONDS = 3, 300
_RESOLVED = re.compile(r"\t(?:\S+ => )?(.+) \(0x[0-9a-f]+\)")
_MUSL_WENT_ON = ("Error relocating ", "Error loading shared library ")
_ROOT = "$SITE"


class Trace(NamedTuple):
    """What the linker said of one library."""

    status: int
    files: tuple[str, ...]  # that it loaded, in order; installed ones start with `_ROOT`
    complaints: frozenset[str]  # every other line, since it may report errors and exit 0

    @property
    def is_complete(self) -> bool:
        """Absent libraries and symbols do not stop it, though they set musl's exit status."""
        went_on = (line.startswith(_MUSL_WENT_ON) for line in self.complaints)
        return self.status == 0 or (self.status > 0 and any(went_on))


def trace(command: Sequence[str], root: Path, path: str) -> Trace:
    """Run the linker on the library at `path`, among the files below `root`."""
    try:
        child = subprocess.run(
            [*command, str(root / path)],
            env={} if "--list" in command else _TRACING,
            cwd=root,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
        )
    except (subprocess.TimeoutExpired, OSError) as error:
        return Trace(-1, (), frozenset([str(error)]))
    text = os.fsdecode(child.stdout + b"\n" + child.stderr).replace(str(root), _ROOT)
    files, complaints = [], set()
    for line in map(str.rstrip, text.splitlines()):
        if match := _RESOLVED.fullmatch(line):
            files.append(posixpath.normpath(match[1]))
        elif line:
            complaints.add(line.strip())
    return Trace(child.returncode, tuple(files), frozenset(complaints))


def why_no_loader(platform_tag: str) -> str:
    """Why this machine cannot link the libraries of such a wheel. Empty if it can."""
    if platform_tag != "any" and not (
        sys.platform == "linux" and f"_{platform.machine()}" in platform_tag
    ):
        return f"the wheel is for {platform_tag.partition('.')[0]}"
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return "this is not Linux on x86-64 or aarch64"
    path = _command(platform_tag)[0]
    return "" if os.access(path, os.X_OK) else f"there is no {path}"


def _command(platform_tag: str) -> list[str]:
    if platform_tag.startswith("musllinux"):
        return [f"/lib/ld-musl-{platform.machine()}.so.1", "--list"]
    return [_MACHINES[platform.machine()].glibc_loader]


def is_for_loader(head: bytes) -> bool:
    """Whether a file that starts so is a shared library for this machine."""
    kind, machine = (int.from_bytes(head[at : at + 2], "little") for at in (16, 18))
    here = _MACHINES[platform.machine()].elf_number
    return head.startswith(b"\x7fELF\2\1") and (kind, machine) == (_ET_DYN, here)


class LoaderJudge:
    """Compares installs with that of one input, whose libraries are `originals`."""

    def __init__(self, platform_tag: str, originals: Installed, workspace: Workspace) -> None:
        self._command, self._originals = _command(platform_tag), originals
        self._workspace = workspace
        self._before: dict[str, Trace] = {}

    def check(
        self,
        edited: Installed,
        removed: Collection[str],
        installs: Sequence[Installed],
        hosts: Collection[str],
    ) -> set[str]:
        """Raise unless each library links as it did, with each of these sets of device files.

        After the first set, only the `hosts` that load such files are traced again. Returns why
        some libraries could not be judged.
        """
        kept = {path: data for path, data in self._originals.items() if path not in removed}
        if not self._before:
            self._before = self._trace(kept, list(kept))
        changed = {f"{_ROOT}/{path}" for path in edited}
        paths = [
            path
            for path, before in self._before.items()
            if path in kept and (path in edited or changed.intersection(before.files))
        ]
        stopped = [path for path in paths if not self._before[path].is_complete]
        paths = [path for path in paths if path not in stopped]
        for added in installs:
            for path, after in self._trace({**kept, **edited, **added}, paths).items():
                _compare(path, self._before[path], after, added)
            paths = [path for path in paths if path in hosts]
        return {_why_stopped(self._before[path]) for path in stopped[:1]}

    def _trace(self, files: Installed, paths: Sequence[str]) -> dict[str, Trace]:
        if not paths:
            return {}
        root = self._workspace.scratch.new_path().resolve()
        _install(files, root)
        traces = self._workspace.workers.map(
            STAGE, lambda path: trace(self._command, root, path), paths, lambda _: 0
        )
        shutil.rmtree(root)
        return dict(zip(paths, traces, strict=True))


def _why_stopped(before: Trace) -> str:
    if any("failed to map segment" in line for line in before.complaints):
        return "libraries in the temporary folder may not be run"
    said = min(before.complaints, default=f"status {before.status}").replace(f"{_ROOT}/", "")
    return f"it stops on the input too: {said[:200]}"


def _compare(path: str, before: Trace, after: Trace, added: Collection[str]) -> None:
    gained = {f"{_ROOT}/{name}" for name in added}
    old, new = ([f for f in t.files if f not in gained] for t in (before, after))
    faults = sorted(after.complaints - before.complaints)
    if after.status not in (0, before.status) or not after.is_complete:
        faults.append(f"it ends with status {after.status}")
    faults += (f"{name} is no longer loaded" for name in old if name not in new)
    # For a library that needs no other, glibc does not list even itself.
    surplus = (name for name in new if name not in old and (old or name.startswith(_ROOT)))
    faults += (f"{name} is newly loaded" for name in surplus)
    if faults:
        fault = faults[0].replace(f"{_ROOT}/", "")
        member = path.partition("/")[2]
        raise VerificationError(f"the system's linker refuses it: {fault}", member=member)


def _install(files: Installed, root: Path) -> None:
    """Hard links cost nothing. But the linker takes two links to one file for one library."""
    linked = set()
    for path, data in files.items():
        assert isinstance(data.source, NamedFile)
        if ".." in path.split("/") or path.startswith("/"):
            raise VerificationError("it would be installed outside its folder", member=path)
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if data not in linked:
            try:
                os.link(data.source.path, root / path)
                linked.add(data)
                continue
            except OSError:
                pass  # not every file system has them
        shutil.copyfile(data.source.path, root / path)
