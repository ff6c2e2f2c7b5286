"""Read a wheel once, and know every member and every slice in it."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from wheelslim.binary.detect import may_be_binary, why_left_alone
from wheelslim.core.library import Library, Placed, read_library
from wheelslim.core.workspace import Workspace
from wheelslim.errors import InputError
from wheelslim.gpu.model import Slice
from wheelslim.gpu.targets import Gpu, gpus_for
from wheelslim.support.spans import write_file
from wheelslim.wheel import record
from wheelslim.wheel.archive import Archive, Member, open_archive, open_input
from wheelslim.wheel.names import platform_is_arm


@dataclass(frozen=True, eq=False)
class Inventory:
    path: Path
    size: int
    archive: Archive | None  # None for a bare library
    digests: dict[str, bytes]
    libraries: tuple[Library, ...]
    left_alone: dict[str, str]  # members that look like libraries, with the reason

    @property
    def wheel(self) -> Archive:
        assert self.archive
        return self.archive

    @property
    def installed_size(self) -> int:
        return sum(m.size for m in self.archive.members.values()) if self.archive else self.size

    def batches(self) -> list[tuple[Library, Placed, tuple[Slice, ...]]]:
        """Every slice, in the groups that are decoded together."""
        return [
            (library, each, batch)
            for library in self.libraries
            for each in library.placed
            for batch in each.container.batches(each.container.slices)
        ]

    @cached_property
    def record_audit(self) -> record.Audit:
        return record.audit(self.wheel, self.digests)

    @cached_property
    def gpus(self) -> tuple[Gpu, ...]:
        holders = [library for library in self.libraries if library.placed]
        containers = [each.container for library in holders for each in library.placed]
        by_tag = platform_is_arm(self.path.name) if self.archive else None
        hosts = [library.host.is_arm for library in holders if library.host]
        arm = any(by_tag is not False if is_arm is None else is_arm for is_arm in hosts)
        targets = {s.target for container in containers for s in container.slices if s.target}
        return gpus_for(targets, {container.vendor for container in containers}, arm)


class _Unpacked(NamedTuple):
    digest: bytes
    path: Path | None
    left_alone: str


def read_wheel(path: Path, workspace: Workspace) -> Inventory:
    archive = workspace.inputs.enter_context(open_archive(path))
    members = list(archive.members.values())
    if any(".so" in member.name or member.name.endswith((".dll", ".pyd")) for member in members):
        workspace.modeller.start()
    unpacked = workspace.workers.map(
        "read", lambda member: _unpack(archive, member, workspace), members, _streaming_weight
    )
    digests, left_alone = {}, {}
    paths: dict[bytes, Path] = {}
    copies = defaultdict(list)
    for member, (digest, scratch, reason) in zip(members, unpacked, strict=True):
        if not member.is_directory:
            digests[member.name] = digest
        if reason:
            left_alone[member.name] = reason
        if scratch:
            copies[digest].append(member.name)
            if paths.setdefault(digest, scratch) != scratch:
                scratch.unlink()
    libraries = workspace.workers.map(
        "scan",
        lambda digest: read_library(tuple(copies[digest]), paths[digest], workspace.modeller),
        list(paths),
        lambda digest: archive.members[copies[digest][0]].size,
    )
    found = tuple(library for library in libraries if library)
    return Inventory(path, len(archive.data), archive, digests, found, left_alone)


def read_wheel_or_library(path: Path, workspace: Workspace) -> Inventory:
    with open_input(path) as (file, size):
        head = file.read(0, 4)
    if path.suffix == ".whl" or head.startswith(b"PK"):
        return read_wheel(path, workspace)
    library = read_library((path.name,), path, workspace.modeller) if may_be_binary(head) else None
    if library is None:
        raise InputError("it is neither a wheel nor an ELF library, a PE library or a fatbin")
    return Inventory(path, size, None, {}, (library,), {})


def _streaming_weight(member: Member) -> int:
    """Streaming holds little. The size still counts, so that large members start first."""
    return member.size // 1024


def _unpack(archive: Archive, member: Member, workspace: Workspace) -> _Unpacked:
    chunks = archive.chunks(member)
    head = next(chunks, b"")
    reason = "" if member.is_link else why_left_alone(member.name, head)
    wanted = may_be_binary(head) and not (reason or member.is_link)
    digest = hashlib.sha256()

    def hashed(chunk: bytes) -> bytes:
        digest.update(chunk)
        return chunk

    if not wanted:
        for chunk in chain([head], chunks):
            digest.update(chunk)
        return _Unpacked(digest.digest(), None, reason)
    path = workspace.new_path()
    write_file(path, map(hashed, chain([head], chunks)))
    return _Unpacked(digest.digest(), path, "")
