"""Read a source once: hash every member, and unpack and open those that are libraries."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from wheelslim.errors import InputError, in_wheel
from wheelslim.formats import bare_code, detect
from wheelslim.formats.joiner.reader import kind_of
from wheelslim.gpus.table import NVIDIA
from wheelslim.inventory.checksums import ChecksumReferences, find_checksum_references
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.joining import AddonFiles, is_addon_file
from wheelslim.inventory.library import Cause, LeftAlone, Library
from wheelslim.inventory.opening import Copies, expect_library, open_library
from wheelslim.inventory.survey import survey_slices
from wheelslim.inventory.unmanaged import (
    Location,
    UnmanagedCode,
    find_unmanaged,
    in_device_wheels,
    is_bundle_file,
)
from wheelslim.options.model import SlimmingOptions
from wheelslim.packages.base import Source
from wheelslim.packages.folder.source import FileSource, InstalledSource
from wheelslim.packages.packed import is_packed
from wheelslim.support.spans import Span, write_file
from wheelslim.support.workers import Workers
from wheelslim.support.workspace import Workspace

_PLACES: dict[str, Location] = {
    **dict.fromkeys(detect.UNLINKED, "archive"),
    detect.CODE_OBJECT: "file",
}


class _Member(NamedTuple):
    """What one pass over a member found."""

    digest: bytes | None  # SHA-256; None for a library that is hashed later
    library: Path | None = None  # where it lies, if it may be a library
    left_alone: str = ""
    code: tuple[UnmanagedCode, ...] = ()
    addon_file: Span | None = None
    is_packed: bool = False


def read_inventory(
    source: Source,
    workspace: Workspace,
    slimming: SlimmingOptions | None = None,
    survey: bool = False,
) -> Inventory:
    """Take stock of a source, and with `slimming`, of all that editing it depends on.

    Objects and archives among other files count as libraries only where `slimming` narrows them.
    With `survey`, each slice is also decoded, as a plan needs.
    """
    workers = workspace.workers
    with in_wheel(source.path):
        inventory = _read_contents(source, workspace, slimming)
        if not slimming:
            return inventory
        find_references = partial(
            find_checksum_references, source, inventory.libraries, inventory.digests, workers
        )
        if survey:
            checksums, _ = workers.together(
                find_references, lambda: survey_slices(inventory, workers)
            )
        else:
            checksums = find_references()
        return replace(inventory, checksums=checksums)


def _read_contents(
    source: Source, workspace: Workspace, slimming: SlimmingOptions | None
) -> Inventory:
    """Return the inventory, without the checksum references."""
    workers = workspace.workers
    sizes = Counter(file.size for file in source.files.values())

    def read(name: str) -> _Member:
        may_have_copy = sizes[source.files[name].size] > 1
        return _read_member(name, source, workspace, slimming, may_have_copy)

    # Streaming holds little. The size still counts, so that large members start first.
    found = workers.map("read", read, [*source.files], lambda n: source.files[n].size // 1024)
    members = dict(zip(source.files, found, strict=True))
    digests, libraries = workers.together(
        lambda: _digests(members, workers), lambda: _open_libraries(source, members, workers)
    )
    addon_files = {name: m.addon_file for name, m in members.items() if m.addon_file is not None}
    if isinstance(source, InstalledSource) and addon_files:
        libraries = tuple(map(AddonFiles(addon_files).join, libraries))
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
        ChecksumReferences({}, {}),
        addon_files,
        packed_files=tuple(name for name, member in others.items() if member.is_packed),
    )


def _digests(members: Mapping[str, _Member], workers: Workers) -> dict[str, bytes]:
    """Return each member's SHA-256, after hashing the libraries that still lack theirs."""
    unhashed = {
        name: Span.of_file(member.library)
        for name, member in members.items()
        if member.library and not member.digest
    }
    files = list(unhashed.values())
    found = workers.map("scan", Span.digest, files, lambda file: len(file) // 1024, picklable=True)
    late = dict(zip(unhashed, found, strict=True))
    return {name: member.digest or late[name] for name, member in members.items()}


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
        partial(open_library, platform=source.platform, workers=workers),
        list(_distinct_libraries(source, members)),
        lambda copies: source.files[copies.names[0]].size,
    )
    # An archive that cannot be edited stays the file that it is in any other run.
    libraries = tuple(
        _with_absent_code(library, source)
        for library in opened
        if library and (library.is_editable or not members[library.name].left_alone)
    )
    if isinstance(source, FileSource) and not (
        libraries or any(m.addon_file for m in members.values())
    ):
        raise InputError(
            "it is neither a wheel nor an ELF library, a PE library, an object, an archive "
            "or a fatbin"
        )
    return libraries


def _with_absent_code(library: Library, source: Source) -> Library:
    if not (library.binary and library.is_detached):
        return library
    names = (name.rpartition("/")[2] for name in source.files)
    if isinstance(source, InstalledSource) and any(
        name in library.device_libraries for name in names
    ):
        return library
    absent = in_device_wheels(library.name, library.binary.wrappers)
    return replace(library, unmanaged=(*library.unmanaged, *absent))


def _read_member(
    name: str,
    source: Source,
    workspace: Workspace,
    slimming: SlimmingOptions | None,
    may_have_copy: bool,
) -> _Member:
    """Hash a member, tell what it is, and unpack it if it may hold device code.

    Everything waits for the largest library, so a library is hashed later, while it is opened.
    Only one that may have a copy needs its digest at once.
    """
    chunks, digest = source.chunks(name), hashlib.sha256()
    head = next(chunks, b"")

    def hashed() -> Iterator[bytes]:
        for chunk in chain([head], chunks):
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
    if is_library:
        expect_library(source.files[name].size, workspace.workers)
    if is_library and not (place or may_have_copy):
        if not path:
            path = workspace.scratch.new_path()
            write_file(path, chain([head], chunks))
        data = Span.of_file(path)
        if is_addon_file(name, data, is_library):
            return _Member(data.digest(), addon_file=data)
        return _Member(None, path, is_packed=is_packed(head))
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


def _distinct_libraries(source: Source, members: dict[str, _Member]) -> Iterator[Copies]:
    paths: dict[bytes | str, dict[str, Path]] = defaultdict(dict)
    for name, member in members.items():
        if member.library:
            paths[member.digest or name][name] = member.library
    for copies in paths.values():
        first, *others = copies
        for name in others:
            if not source.path_of(name):
                copies[name].unlink()
        yield Copies(tuple(copies), copies[first])
