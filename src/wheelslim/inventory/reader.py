"""Read a source once: hash every member, and unpack and open those that are libraries."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from wheelslim.errors import InputError, MalformedError, in_wheel
from wheelslim.formats import bare_code, detect, lief_model
from wheelslim.formats.host import Host
from wheelslim.formats.joiner.reader import kind_of
from wheelslim.formats.lief_model import Model
from wheelslim.formats.pe.library import Pe
from wheelslim.gpus.table import NVIDIA
from wheelslim.inventory.checksums import ChecksumReferences, find_checksum_references
from wheelslim.inventory.host_needs import read_host_needs
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.joining import AddonFiles, is_addon_file
from wheelslim.inventory.kernel_index import KernelIndex
from wheelslim.inventory.library import Cause, LeftAlone, Library
from wheelslim.inventory.locate import locate_containers
from wheelslim.inventory.unmanaged import (
    Place,
    UnmanagedCode,
    find_unmanaged,
    in_device_wheels,
    is_bundle_file,
)
from wheelslim.options.model import Slimming
from wheelslim.packages.base import Source
from wheelslim.packages.packed import is_packed
from wheelslim.support.processes import CrashError
from wheelslim.support.spans import Span, write_file
from wheelslim.support.workers import Workers
from wheelslim.support.workspace import Workspace

_WINDOWS = re.compile(r"\bwin")
_PLACES: dict[str, Place] = {
    **dict.fromkeys(detect.UNLINKED, "archive"),
    detect.CODE_OBJECT: "file",
}


class _Member(NamedTuple):
    """What one pass over a member found."""

    digest: bytes
    library: Path | None = None  # where it lies, if it may be a library
    left_alone: str = ""
    code: tuple[UnmanagedCode, ...] = ()
    addon_file: Span | None = None
    is_packed: bool = False


def read_inventory(
    source: Source, workspace: Workspace, slimming: Slimming | None = None
) -> Inventory:
    """Take stock of a source, and with `slimming`, of all that editing it depends on.

    Objects and archives among other files count as libraries only where `slimming` narrows them.
    """
    workers = workspace.workers
    with in_wheel(source.path):
        read = partial(_read_member, source=source, workspace=workspace, slimming=slimming)
        # Streaming holds little. The size still counts, so that large members start first.
        found = workers.map("read", read, [*source.files], lambda n: source.files[n].size // 1024)
        members = dict(zip(source.files, found, strict=True))
        digests = {name: member.digest for name, member in members.items()}
        addon_files = {
            name: m.addon_file for name, m in members.items() if m.addon_file is not None
        }
        libraries = _open_libraries(source, members, workers)
        if source.is_installed and addon_files:
            libraries = tuple(map(AddonFiles(addon_files).join, libraries))
        checksums = ChecksumReferences({}, {})
        if slimming:
            checksums = find_checksum_references(source, libraries, digests, workers)
    taken = {name for library in libraries for name in library.names}
    others = {name: member for name, member in members.items() if name not in taken}
    loose_code = [code for member in others.values() for code in member.code]
    if not any(library.is_detached or library.containers for library in libraries):
        loose_code += _code_without_host(addon_files)
    return Inventory(
        source,
        digests,
        libraries,
        {n: LeftAlone(Cause.UNSUPPORTED, m.left_alone) for n, m in others.items() if m.left_alone},
        tuple(loose_code),
        checksums,
        addon_files,
        packed_files=tuple(name for name, member in others.items() if member.is_packed),
    )


def _code_without_host(addon_files: dict[str, Span]) -> Iterator[UnmanagedCode]:
    """Yield the joiners and packs of an input that holds nothing else, such as an add-on."""
    for name, data in addon_files.items():
        if kind_of(data) != "stand-in":
            yield UnmanagedCode(name, "pack", NVIDIA, None, 1, len(data))


def _open_libraries(
    source: Source, members: dict[str, _Member], workers: Workers
) -> tuple[Library, ...]:
    opened = workers.map(
        "scan",
        partial(_open_with_lief, platform=source.platform, workers=workers),
        list(_distinct_libraries(source, members)),
        lambda copies: source.files[copies.names[0]].size,
    )
    # An archive that cannot be edited stays the file that it is in any other run.
    libraries = tuple(
        _with_absent_code(library, source)
        for library in opened
        if library and (library.is_editable or not members[library.name].left_alone)
    )
    if source.is_one_library and not (libraries or any(m.addon_file for m in members.values())):
        raise InputError(
            "it is neither a wheel nor an ELF library, a PE library, an object, an archive "
            "or a fatbin"
        )
    return libraries


def _with_absent_code(library: Library, source: Source) -> Library:
    if not (library.host and library.is_detached):
        return library
    names = (name.rpartition("/")[2] for name in source.files)
    if source.is_installed and any(name in library.device_libraries for name in names):
        return library
    absent = in_device_wheels(library.name, library.host.wrappers)
    return replace(library, unmanaged=(*library.unmanaged, *absent))


def _read_member(
    name: str, source: Source, workspace: Workspace, slimming: Slimming | None
) -> _Member:
    chunks, digest = source.chunks(name), hashlib.sha256()
    head = next(chunks, b"")

    def hashed() -> Iterator[bytes]:
        digest.update(head)
        yield head
        for chunk in chunks:
            digest.update(chunk)
            yield chunk

    is_link = source.files[name].is_link
    reason = "" if is_link else detect.why_left_alone(name, head)
    if source.is_one_library and reason in detect.UNLINKED:
        reason = ""  # it was named, so it is meant
    is_library = detect.may_be_binary(head) and not (reason or is_link)
    is_code = bare_code.looks_like_ptx(head[:4096]) or (is_bundle_file(name, head) and not is_link)
    place = "file" if is_code else _PLACES.get(reason)
    path = source.path_of(name)
    if is_library:
        _prepare_workers(workspace.workers, source.files[name].size)
    unpacked = workspace.scratch.new_path() if (is_library or place) and not path else None
    if unpacked:
        write_file(unpacked, hashed())
    else:
        for _ in hashed():
            pass
    path = path or unpacked
    if path and is_addon_file(name, data := Span.of_file(path), is_library):
        return _Member(digest.digest(), addon_file=data)
    if not (place and path):
        packed_file = not is_link and is_packed(head)
        return _Member(digest.digest(), path if is_library else None, reason, is_packed=packed_file)
    code = find_unmanaged(name, place, [Span.of_file(path)])
    is_narrowed = slimming and slimming.for_member(name).narrows and not slimming.excludes(name)
    if is_narrowed and code and reason in detect.UNLINKED:
        return _Member(digest.digest(), path, reason, code)
    if unpacked:
        unpacked.unlink()
    return _Member(digest.digest(), None, reason, code)


def _prepare_workers(workers: Workers, library_size: int) -> None:
    """Start the processes once the input proves large, so that they load while it is inflated."""
    if workers.expect(library_size):
        workers.pool.isolated.start(1, [lief_model.__name__, "lief"])
        workers.pool.start_processes([__name__])


class _Copies(NamedTuple):
    """Members with the same bytes, and a file that holds those."""

    names: tuple[str, ...]
    path: Path


def _distinct_libraries(source: Source, members: dict[str, _Member]) -> Iterator[_Copies]:
    paths: dict[bytes, dict[str, Path]] = defaultdict(dict)
    for name, member in members.items():
        if member.library:
            paths[member.digest][name] = member.library
    for copies in paths.values():
        first, *others = copies
        for name in others:
            if not source.path_of(name):
                copies[name].unlink()
        yield _Copies(tuple(copies), copies[first])


class _ModelNeededError(Exception):
    """Opening a library stopped, since it has device code and LIEF has yet to read it."""


def _open_with_lief(copies: _Copies, platform: str | None, workers: Workers) -> Library | None:
    """Open a library. LIEF runs in the isolated process, and only for those that need it."""
    try:
        return workers.call(_open_library, *copies, platform, None)
    except _ModelNeededError as needed:
        (kind,) = needed.args
    try:
        model = workers.isolated(partial(lief_model.read_model, kind, copies.path))
    except CrashError:
        fault = "LIEF crashed on it"
    except MalformedError as error:
        fault = str(error)
    else:
        return workers.call(_open_library, *copies, platform, model)
    reason = LeftAlone(Cause.MALFORMED, fault)
    return Library(copies.names, Span.of_file(copies.path), left_alone=reason)


def _open_library(
    names: tuple[str, ...], path: Path, platform: str | None, model: Model | None
) -> Library | None:
    """Return the library, or None if the file only starts like one."""

    def lief(kind: Literal["elf", "pe"], path: Path) -> Model:
        if model is None:
            raise _ModelNeededError(kind)
        return model

    data = Span.of_file(path)
    try:
        host = detect.open_host(path, lief)
        if not host:
            return None
        containers = locate_containers(host)
        reason = host.why_left_alone or _why_foreign(host, platform, bool(containers))
        library = Library(
            names,
            data,
            host,
            containers,
            LeftAlone(Cause.UNSUPPORTED, reason) if reason else None,
            kernels=KernelIndex(located.container for located in containers),
            needs=read_host_needs(host),
        )
        place: Place = "embedded" if host.is_linked else "archive"
        return replace(library, unmanaged=find_unmanaged(library.name, place, library.host_parts()))
    except MalformedError as error:
        return Library(names, data, left_alone=LeftAlone(Cause.MALFORMED, str(error)))


def _why_foreign(host: Host, platform: str | None, has_device_code: bool) -> str:
    """A file for another machine is data, like firmware, whose readers may need any byte."""
    if isinstance(host, Pe) and platform and not _WINDOWS.search(platform):
        is_data = host.strippable("all") and not has_device_code
        return "it is for Windows, and the wheel is not" if is_data else ""
    machine = detect.machine_of(host.data.peek(0, 20))
    if not machine or platform is None:
        return ""
    if platform == "any":
        is_native = has_device_code or machine in ("x86_64", "aarch64")
    else:
        is_native = "linux" in platform and f"_{machine}" in platform
    return "" if is_native else f"it is for another machine than the wheel: {machine}"
