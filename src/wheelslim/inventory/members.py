"""Read one member of an input: tell what kind of file it is, and hash or unpack it as needed."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from wheelslim.formats import bare_code, detect
from wheelslim.inventory.joining import is_addon_file
from wheelslim.inventory.opening import expect_library
from wheelslim.inventory.unmanaged import Location, UnmanagedCode, find_unmanaged, is_bundle_file
from wheelslim.options.model import SlimmingOptions
from wheelslim.packages.base import Source
from wheelslim.packages.folder.source import FileSource
from wheelslim.packages.packed import is_packed
from wheelslim.support.spans import Span, write_file
from wheelslim.support.workspace import Workspace

_PTX_PROBE_SIZE = 4096
# Files that are left alone for these reasons are still searched for GPU code.
_LOCATION_BY_REASON: dict[str, Location] = {
    **dict.fromkeys(detect.UNLINKED, "archive"),
    detect.CODE_OBJECT: "file",
}


class Member(NamedTuple):
    """What reading one member of the input found."""

    digest: bytes | None  # its SHA-256; None for a library that is hashed later
    library: Path | None = None  # its file on disk, if it is to be opened as a library
    left_alone: str = ""  # why it is not edited, although it looks like a library
    code: tuple[UnmanagedCode, ...] = ()  # the GPU code in an archive or in a code file
    addon_file: Span | None = None  # its content, if it is a joiner, a pack or a stand-in
    is_compressed: bool = False  # it is a compressed file or a tarball, which is not opened


class _Kind(NamedTuple):
    """What a member's name and first bytes say about it."""

    is_library: bool
    left_alone: str
    code_location: Location | None  # set for an archive or a code file, to be searched for GPU code
    is_compressed: bool


def read_member(
    name: str,
    source: Source,
    workspace: Workspace,
    slimming: SlimmingOptions | None,
    may_have_copy: bool,
) -> Member:
    """Read a member once: classify it, hash it, and unpack it if it may hold GPU code.

    To save time, most libraries are hashed later, while they are opened. If `may_have_copy` is set,
    a library is hashed now, because its digest is needed to find identical copies.
    """
    rest = source.chunks(name)
    head = next(rest, b"")
    chunks = chain([head], rest)
    kind = _classify(name, head, source)
    if kind.is_library:
        expect_library(source.files[name].size, workspace.workers)
    path = source.path_of(name)
    unpack_to = None
    if not path and (kind.is_library or kind.code_location):
        path = unpack_to = workspace.scratch.new_path()

    digest = None
    if not kind.is_library or kind.code_location or may_have_copy:
        digest = _hash_and_unpack(chunks, unpack_to)
    elif unpack_to:
        write_file(unpack_to, chunks)
    if not path:
        return Member(digest, left_alone=kind.left_alone, is_compressed=kind.is_compressed)

    data = Span.of_file(path)
    if is_addon_file(name, data, kind.is_library):
        return Member(digest or data.digest(), addon_file=data)
    if not kind.code_location:
        library = path if kind.is_library else None
        return Member(digest, library, kind.left_alone, is_compressed=kind.is_compressed)

    code = find_unmanaged(name, kind.code_location, [data])
    if code and kind.left_alone in detect.UNLINKED and _chooses_architectures(slimming, name):
        return Member(digest, path, kind.left_alone, code)
    if unpack_to:
        unpack_to.unlink()
    return Member(digest, None, kind.left_alone, code)


def _classify(name: str, head: bytes, source: Source) -> _Kind:
    """Tell what kind of file a member is, from its name and its first bytes."""
    is_ptx = bare_code.looks_like_ptx(head[:_PTX_PROBE_SIZE])
    if source.files[name].is_link:
        return _Kind(False, "", "file" if is_ptx else None, is_compressed=False)
    reason = detect.why_left_alone(name, head)
    if isinstance(source, FileSource) and reason in detect.UNLINKED:
        reason = ""  # the user gave this very object or archive as the input, so it is edited
    location = _LOCATION_BY_REASON.get(reason)
    if is_ptx or is_bundle_file(name, head):
        location = "file"
    is_library = detect.may_be_binary(head) and not reason
    return _Kind(is_library, reason, location, is_packed(head))


def _hash_and_unpack(chunks: Iterable[bytes], path: Path | None) -> bytes:
    """Return the SHA-256 of `chunks`, and write them to `path` on the way if one is given."""
    digest = hashlib.sha256()

    def hashed() -> Iterator[bytes]:
        for chunk in chunks:
            digest.update(chunk)
            yield chunk

    if path:
        write_file(path, hashed())
    else:
        for chunk in chunks:
            digest.update(chunk)
    return digest.digest()


def _chooses_architectures(slimming: SlimmingOptions | None, name: str) -> bool:
    """Return whether --arch or --drop-arch applies to a member."""
    if slimming is None or slimming.excludes(name):
        return False
    return slimming.for_member(name).drops_targets
