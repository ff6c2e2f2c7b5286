"""Read a wheel once, and know every member and every slice in it."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from wheelslim.binary.detect import ARCHIVE, CODE_OBJECT, OBJECT_FILE, may_be_binary, why_left_alone
from wheelslim.core.library import Library, Placed, read_library
from wheelslim.core.unmanaged import Place, UnmanagedCode, find_unmanaged
from wheelslim.core.vouchers import Members, Vouchers, find_vouchers
from wheelslim.core.workspace import Workspace
from wheelslim.errors import InputError
from wheelslim.gpu import bare_code
from wheelslim.gpu.model import Slice
from wheelslim.gpu.targets import Gpu, gpus_for
from wheelslim.support.spans import write_file
from wheelslim.wheel import record
from wheelslim.wheel.archive import Archive, Member, open_archive, open_input
from wheelslim.wheel.names import platform_is_arm

_PLACES: dict[str, Place] = {ARCHIVE: "archive", OBJECT_FILE: "archive", CODE_OBJECT: "file"}


@dataclass(frozen=True, eq=False)
class Inventory:
    path: Path
    size: int
    archive: Archive | None  # None for a bare library
    digests: dict[str, bytes]
    libraries: tuple[Library, ...]
    left_alone: dict[str, str]  # members that look like libraries, with the reason
    loose_code: tuple[UnmanagedCode, ...] = ()  # in members that are no libraries
    vouchers: Vouchers = field(default_factory=lambda: Vouchers({}, {}))

    @cached_property
    def unmanaged(self) -> tuple[UnmanagedCode, ...]:
        return (*(code for lib in self.libraries for code in lib.unmanaged), *self.loose_code)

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
        targets |= {code.target for code in self.unmanaged if code.target}
        vendors = {c.vendor for c in containers} | {code.vendor for code in self.unmanaged}
        return gpus_for(targets, vendors, arm or (not hosts and by_tag is not False))


class _Unpacked(NamedTuple):
    digest: bytes
    path: Path | None
    left_alone: str
    code: tuple[UnmanagedCode, ...] = ()


def read_wheel(path: Path, workspace: Workspace, to_edit: bool = True) -> Inventory:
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
    for member, (digest, scratch, reason, _) in zip(members, unpacked, strict=True):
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
    loose = tuple(code for member in unpacked for code in member.code)
    inventory = Inventory(path, len(archive.data), archive, digests, found, left_alone, loose)
    if not to_edit:
        return inventory
    rewritten = {archive.record_name, *record.signatures(archive.dist_info)}
    sizes = {name: archive.members[name].size for name in digests if name not in rewritten}
    others = Members(sizes, lambda name: archive.chunks(archive.members[name]))
    return replace(inventory, vouchers=find_vouchers(found, others, digests, workspace.workers))


def read_wheel_or_library(path: Path, workspace: Workspace, to_edit: bool = False) -> Inventory:
    with open_input(path) as (file, size):
        head = file.read(0, 4)
    if path.suffix == ".whl" or head.startswith(b"PK"):
        return read_wheel(path, workspace, to_edit)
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

    place = "file" if bare_code.looks_like_ptx(head[:4096]) else _PLACES.get(reason)
    if not wanted and not place:
        for chunk in chain([head], chunks):
            digest.update(chunk)
        return _Unpacked(digest.digest(), None, reason)
    path = workspace.new_path()
    data = write_file(path, map(hashed, chain([head], chunks)))
    if place:
        code = find_unmanaged(member.name, place, [data])
        path.unlink()
        return _Unpacked(digest.digest(), None, reason, code)
    return _Unpacked(digest.digest(), path, "")
