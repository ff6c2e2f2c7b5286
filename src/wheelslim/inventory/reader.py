"""Read a source once: hash every member, and unpack and open those that are libraries."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from wheelslim.errors import InputError, MalformedError
from wheelslim.formats import bare_code, detect
from wheelslim.formats.host import Host
from wheelslim.formats.lief_process import LiefProcess
from wheelslim.formats.pe.library import Pe
from wheelslim.inventory.checksums import Vouchers, find_vouchers
from wheelslim.inventory.digest_search import USUAL_ALGORITHMS, FileDigests
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.kernel_index import KernelIndex
from wheelslim.inventory.library import Cause, LeftAlone, Library
from wheelslim.inventory.locate import locate_containers
from wheelslim.inventory.twin_search import find_twins
from wheelslim.inventory.unmanaged import (
    Place,
    UnmanagedCode,
    find_unmanaged,
    in_device_wheels,
    is_bundle_file,
)
from wheelslim.options.model import Slimming
from wheelslim.packages.base import FileSource, Source
from wheelslim.support.spans import Span, write_file
from wheelslim.support.workspace import Workspace

_LIBRARY_NAME = re.compile(r"\.(?:so|dll|pyd)\b")
_WINDOWS = re.compile(r"\bwin")
_LARGE_LIBRARY = 8 * 2**20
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


def read_inventory(
    source: Source, workspace: Workspace, to_edit: bool = True, slimming: Slimming | None = None
) -> Inventory:
    """Take stock of a source. Only `to_edit` searches for what vouches for its libraries.

    Objects and archives among other files count as libraries only where `slimming` narrows them.
    """
    workers, names = workspace.workers, list(source.files)

    def weight(name: str) -> int:
        return source.files[name].size

    file_digests = FileDigests()

    def while_lief_reads(path: Path) -> None:
        """Do now what a library with device code will need next."""
        import_module("wheelslim.formats.references.search")
        if to_edit and len(names) > 1:
            with ThreadPoolExecutor(workers.jobs) as hashers:
                list(hashers.map(partial(file_digests.of, Span.of_file(path)), USUAL_ALGORITHMS))

    with closing(LiefProcess(while_lief_reads)) as lief:
        # Only device code needs LIEF, and only a long wait for it is worth loading it in advance.
        if any(weight(name) > _LARGE_LIBRARY and _LIBRARY_NAME.search(name) for name in names):
            lief.start()
        # Streaming holds little. The size still counts, so that large members start first.
        read = workers.map(
            "read",
            lambda name: _read_member(source, name, workspace, _narrows(slimming, name)),
            names,
            lambda name: weight(name) // 1024,
        )
        members = dict(zip(names, read, strict=True))
        distinct = list(_distinct_libraries(source, members))
        for copies in distinct:
            file_digests.note_sha256(Span.of_file(copies.path), members[copies.names[0]].digest)
        opened = workers.map(
            "scan",
            lambda copies: _open_library(*copies, source.platform, lief),
            distinct,
            lambda copies: weight(copies.names[0]),
        )
    # An archive that cannot be edited stays the file that it is in any other run.
    libraries = tuple(
        _with_absent_code(library, source)
        for library in opened
        if library and (library.is_editable or not members[library.name].left_alone)
    )
    if isinstance(source, FileSource) and not libraries:
        raise InputError(
            "it is neither a wheel nor an ELF library, a PE library, an object, an archive "
            "or a fatbin"
        )
    digests = {name: member.digest for name, member in members.items()}
    taken = {name for library in libraries for name in library.names}
    members = {name: member for name, member in members.items() if name not in taken}
    drops_twins = slimming and not slimming.defaults.keep_twins
    with workers.head_start(lambda: find_twins(libraries if drops_twins else (), workers)):
        vouchers = (
            find_vouchers(source, libraries, file_digests, workers) if to_edit else Vouchers({}, {})
        )
    return Inventory(
        source,
        digests,
        libraries,
        {n: LeftAlone(Cause.UNSUPPORTED, m.left_alone) for n, m in members.items() if m.left_alone},
        tuple(code for member in members.values() for code in member.code),
        vouchers,
    )


def _with_absent_code(library: Library, source: Source) -> Library:
    if not (library.host and library.is_detached):
        return library
    if any(name.rpartition("/")[2] in library.device_libraries for name in source.files):
        return library  # as in an installed package
    absent = in_device_wheels(library.name, library.host.wrappers)
    return replace(library, unmanaged=(*library.unmanaged, *absent))


def _narrows(slimming: Slimming | None, name: str) -> bool:
    if not slimming or slimming.excludes(name):
        return False
    options = slimming.for_member(name)
    return bool(options.arch or options.drop_arch)


def _read_member(source: Source, name: str, workspace: Workspace, narrowed: bool) -> _Member:
    chunks, digest = source.chunks(name), hashlib.sha256()
    if source.files[name].size > _LARGE_LIBRARY:
        chunks = workspace.workers.read_ahead(chunks)
    head = next(chunks, b"")

    def hashed() -> Iterator[bytes]:
        digest.update(head)
        yield head
        for chunk in chunks:
            digest.update(chunk)
            yield chunk

    is_link = source.files[name].is_link
    reason = "" if is_link else detect.why_left_alone(name, head)
    if isinstance(source, FileSource) and reason in detect.UNLINKED:
        reason = ""  # it was named, so it is meant
    is_library = detect.may_be_binary(head) and not (reason or is_link)
    is_code = bare_code.looks_like_ptx(head[:4096]) or (is_bundle_file(name, head) and not is_link)
    place = "file" if is_code else _PLACES.get(reason)
    path = source.path_of(name)
    scratch = workspace.new_path() if (is_library or place) and not path else None
    if scratch:
        write_file(scratch, hashed())
    else:
        for _ in hashed():
            pass
    path = path or scratch
    if not (place and path):
        return _Member(digest.digest(), path if is_library else None, reason)
    code = find_unmanaged(name, place, [Span.of_file(path)])
    if narrowed and code and reason in detect.UNLINKED:
        return _Member(digest.digest(), path, reason, code)
    if scratch:
        scratch.unlink()
    return _Member(digest.digest(), None, reason, code)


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


def _open_library(
    names: tuple[str, ...], path: Path, platform: str | None, lief: LiefProcess
) -> Library | None:
    """None if the file only starts like a library."""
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
        is_own = has_device_code or machine in ("x86_64", "aarch64")
    else:
        is_own = "linux" in platform and f"_{machine}" in platform
    return "" if is_own else f"it is for another machine than the wheel: {machine}"
