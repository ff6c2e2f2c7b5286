"""Build the `Inventory` of an input: hash every member, and open those that are libraries."""

from __future__ import annotations

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from wheelslim.errors import InputError, in_wheel
from wheelslim.formats.joiner.reader import kind_of
from wheelslim.gpus.table import NVIDIA
from wheelslim.inventory.checksums import ChecksumReferences, find_checksum_references
from wheelslim.inventory.findings import log_findings
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.joining import AddonFiles
from wheelslim.inventory.library import Cause, LeftAlone, Library
from wheelslim.inventory.members import Member, read_member
from wheelslim.inventory.opening import Copies, open_library
from wheelslim.inventory.survey import survey_slices
from wheelslim.inventory.unmanaged import UnmanagedCode, in_device_wheels
from wheelslim.options.model import SlimmingOptions
from wheelslim.packages.base import Source
from wheelslim.packages.folder.source import FileSource, InstalledSource
from wheelslim.support.spans import Span
from wheelslim.support.workers import Workers
from wheelslim.support.workspace import Workspace


def read_inventory(
    source: Source,
    workspace: Workspace,
    slimming: SlimmingOptions | None = None,
    survey: bool = False,
) -> Inventory:
    """Read an input, and return its inventory.

    Pass `slimming` if the input is to be edited. That has two effects:

    - The input is searched for checksums of its libraries.
    - An object file or a static archive is opened as a library if --arch or --drop-arch applies.

    If `survey` is set too, every slice is decoded in advance, which speeds up planning.
    """
    workers = workspace.workers
    with in_wheel(source.path):
        inventory = _read_contents(source, workspace, slimming)
        log_findings(inventory)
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
    """Return the inventory of an input, without searching for checksums."""
    workers = workspace.workers
    members = _read_members(source, workspace, slimming)
    digests, libraries = workers.together(
        lambda: _digests(members, workers), lambda: _open_libraries(source, members, workers)
    )
    addon_files = {
        name: member.addon_file for name, member in members.items() if member.addon_file is not None
    }
    if isinstance(source, FileSource) and not libraries and not any(addon_files.values()):
        raise InputError(
            "it is neither a wheel nor an ELF library, a PE library, an object file, "
            "a static archive or a fatbin"
        )
    if isinstance(source, InstalledSource) and addon_files:
        addons = AddonFiles(addon_files)
        libraries = tuple(addons.join(library) for library in libraries)

    library_names = {name for library in libraries for name in library.names}
    others = {name: member for name, member in members.items() if name not in library_names}
    left_alone = {
        name: LeftAlone(Cause.UNSUPPORTED, member.left_alone)
        for name, member in others.items()
        if member.left_alone
    }
    loose_code = [code for member in others.values() for code in member.code]
    if not any(library.is_detached or library.containers for library in libraries):
        loose_code += _code_without_host(addon_files)
    return Inventory(
        source,
        digests,
        libraries,
        left_alone,
        tuple(loose_code),
        ChecksumReferences({}, {}),
        addon_files,
        compressed_files=tuple(name for name, member in others.items() if member.is_compressed),
    )


def _read_members(
    source: Source, workspace: Workspace, slimming: SlimmingOptions | None
) -> dict[str, Member]:
    """Read all the members in parallel, and return what was found in each, by name."""
    size_counts = Counter(file.size for file in source.files.values())

    def read(name: str) -> Member:
        may_have_copy = size_counts[source.files[name].size] > 1
        return read_member(name, source, workspace, slimming, may_have_copy)

    def weight(name: str) -> int:
        # Streaming takes little memory. The size still counts, so that large members start first.
        return source.files[name].size // 1024

    members = workspace.workers.map("read", read, list(source.files), weight)
    return dict(zip(source.files, members, strict=True))


def _digests(members: Mapping[str, Member], workers: Workers) -> dict[str, bytes]:
    """Return each member's SHA-256, hashing the libraries that have not been hashed yet."""
    unhashed = {
        name: Span.of_file(member.library)
        for name, member in members.items()
        if member.library and not member.digest
    }
    files = list(unhashed.values())
    found = workers.map("scan", Span.digest, files, lambda file: len(file) // 1024, picklable=True)
    new_digests = dict(zip(unhashed, found, strict=True))
    return {name: member.digest or new_digests[name] for name, member in members.items()}


def _code_without_host(addon_files: Mapping[str, Span]) -> Iterator[UnmanagedCode]:
    """Yield an entry for each add-on file, which says that it holds GPU code of unknown target.

    The targets can be read only together with the wheel that the add-on was split from.
    """
    for name, data in addon_files.items():
        if kind_of(data) != "stand-in":
            yield UnmanagedCode(name, "pack", NVIDIA, target=None, count=1, size=len(data))


def _open_libraries(
    source: Source, members: Mapping[str, Member], workers: Workers
) -> tuple[Library, ...]:
    """Open the members that look like libraries, in parallel. Identical copies are opened once."""
    opened = workers.map(
        "scan",
        partial(open_library, platform=source.platform, workers=workers),
        list(_distinct_libraries(source, members)),
        lambda copies: source.files[copies.names[0]].size,
    )
    libraries = []
    for library in opened:
        if library is None:
            continue
        if members[library.name].left_alone and not library.is_editable:
            # An archive that was opened for --arch, in vain, is reported as in a run without it.
            continue
        libraries.append(_with_absent_code(library, source))
    return tuple(libraries)


def _with_absent_code(library: Library, source: Source) -> Library:
    """Return the library. If a split moved its GPU code out, record that code as absent.

    Nothing is recorded if the `libdevice-*` file that supplies the code is installed as well.
    """
    if not (library.binary and library.is_detached):
        return library
    if isinstance(source, InstalledSource):
        file_names = {posixpath.basename(name) for name in source.files}
        if file_names.intersection(library.device_libraries):
            return library
    absent = in_device_wheels(library.name, library.binary.wrappers)
    return replace(library, unmanaged=(*library.unmanaged, *absent))


def _distinct_libraries(source: Source, members: Mapping[str, Member]) -> Iterator[Copies]:
    """Yield each group of identical libraries. Keep one unpacked file of each; delete the rest."""
    by_content: dict[bytes | str, dict[str, Path]] = defaultdict(dict)
    for name, member in members.items():
        if member.library:
            # A library that has no digest yet has a unique size, and so has no copy.
            by_content[member.digest or name][name] = member.library
    for copies in by_content.values():
        first, *others = copies
        for name in others:
            if not source.path_of(name):
                copies[name].unlink()
        yield Copies(tuple(copies), copies[first])
