"""`Source` and `Destination`, the interfaces for reading an input and for packing its output.

A *member* is one file of an input, named by its relative path with forward slashes. A *unit* is a
set of members that are built, verified and published together.
"""

from __future__ import annotations

import hashlib
import os
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from zlib_ng import zlib_ng

from wheelslim.options.model import Effort
from wheelslim.submission import FileKind
from wheelslim.support.spans import Piece, Reader, Span, joined
from wheelslim.support.workspace import Workspace

_MAX_LINK_DEPTH = 40  # Linux also gives up after following this many symbolic links


class StoredFile(NamedTuple):
    """The sizes of one member of an input, and whether the member is a symbolic link."""

    size: int  # uncompressed
    stored_size: int  # the compressed size in a wheel; equal to `size` for a file on disk
    is_link: bool = False


class InstalledPackage(NamedTuple):
    """A package that pip, uv or conda installed into an environment."""

    name: str
    version: str = ""
    metadata: Path | None = None  # the path of its METADATA file; None for a conda package


class Source(ABC):
    """An input, seen as named files: a wheel, a folder or a single library."""

    noun: str  # what messages call this kind of input
    path: Path  # the path that the user gave
    location: Path  # the wheel file that is read, or the folder that member names are relative to
    size: int  # the size of the wheel file, or the total size of the files on disk
    files: Mapping[str, StoredFile]  # by member name
    platform: str | None = None  # a wheel's platform tags, "any" for a folder, None for a library
    records: frozenset[str] = frozenset()  # members such as RECORD, which list the other members

    @property
    def installed_size(self) -> int:
        """The total uncompressed size of all members."""
        return sum(file.size for file in self.files.values())

    @abstractmethod
    def reader(self, name: str) -> Reader:
        """Return a function that yields the content of a member in chunks.

        The function can be pickled, so a worker process can call it.
        """

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yield a member's content, piece by piece."""
        return self.reader(name)()

    @abstractmethod
    def unversioned(self, name: str) -> str:
        """Return a member's name without the package version, for comparing two releases."""

    @abstractmethod
    def path_of(self, name: str) -> Path | None:
        """Return a member's path on disk, or None if it is inside a zip or is a symbolic link."""

    @abstractmethod
    def stored_size(self, parts: Sequence[Span]) -> int:
        """Estimate how much space these byte ranges of a member take up in the input.

        In a wheel that is their size after deflate. On disk it is simply their length.
        """

    @abstractmethod
    def device_sources(self, sonames: Collection[str], extra: str | None = None) -> Sequence[Path]:
        """Find the GPU code that `split` moved out of this input, and return the files with it.

        For a wheel, return the add-ons in the wheel's folder. If `extra` is given, return only the
        add-ons that this extra installs. For installed files, return the loader libraries named in
        `sonames`, and the files of GPU code that they load.
        """

    @cached_property
    def link_targets(self) -> Mapping[str, str]:
        """A map from each symbolic link to its target. Only targets that are members appear."""
        links = (name for name, file in self.files.items() if file.is_link)
        targets = {name: self._link_target(name) for name in links}
        return {name: target for name, target in targets.items() if target in self.files}

    def _link_target(self, name: str) -> str:
        text = next(self.chunks(name), b"").decode(errors="replace")
        return posixpath.normpath(posixpath.join(posixpath.dirname(name), text))

    def final_target(self, name: str) -> str:
        """Follow symbolic links from the member `name`, and return the member where they end."""
        for _ in range(_MAX_LINK_DEPTH):
            if name not in self.link_targets:
                break
            name = self.link_targets[name]
        return name


@dataclass(frozen=True)
class Content:
    """The bytes of a file to write, with their SHA-256 digest and CRC-32."""

    data: Span
    digest: bytes
    crc: int

    @classmethod
    def of(cls, data: Span | bytes) -> Content:
        """Return a `Content` for `data`, computing its digest and CRC."""
        if isinstance(data, bytes):
            data = Span.of_bytes(data)
        digest = hashlib.sha256()
        crc = 0
        for chunk in data.chunks():
            digest.update(chunk)
            crc = zlib_ng.crc32(chunk, crc)
        return cls(data, digest.digest(), crc)


class Edits(NamedTuple):
    """The changes to make to a set of members that are published together."""

    members: frozenset[str]  # every member of the set, whether or not it changes
    contents: Mapping[str, Content]  # the new content of each library that changed
    removed: frozenset[str]  # the members to leave out or delete
    libraries: frozenset[str]  # every library of the source, whether or not it changed
    digests: Mapping[str, bytes]  # the SHA-256 digest of each member before the edits
    effort: Effort  # how hard to compress


class NewFile(NamedTuple):
    """One change on disk: a file to write, or a file to delete if `content` is None."""

    path: Path
    kind: FileKind
    content: Sequence[Piece] | None
    replaces: os.stat_result | None = None  # the status of the installed file when it was read
    links: tuple[Path, ...] = ()  # other hard links to the replaced file, which are replaced too
    prunes: tuple[Path, ...] = ()  # folders to delete if they end up empty, innermost first
    mode: int | None = None  # permissions for a file that replaces none; None follows the umask


class PackedFiles(NamedTuple):
    """An output that is packed but not yet written: its files, its sizes and any warnings."""

    path: Path  # the output wheel, library or folder
    files: tuple[NewFile, ...]
    size: int
    installed_size: int
    stored_sizes: Mapping[str, int] = MappingProxyType({})  # by each member's name in the input
    changed: bool = True  # False if the output equals the input
    may_grow: bool = False  # True if new metadata or a mended zip justifies a larger output
    warnings: tuple[str, ...] = ()

    def sha256(self) -> str | None:
        """Return the SHA-256 of the output wheel or library, as a hex string.

        Return None if no file will be written at `self.path`. That happens when the output is a
        folder, or when an installed library does not change.
        """
        for file in self.files:
            if file.path == self.path and file.content:
                return joined(file.content).digest().hex()
        return None


class Destination(ABC):
    """The output for one source. It combines the edited libraries with the unchanged members."""

    source: Source

    def units(self, libraries: Sequence[frozenset[str]], jobs: int) -> list[frozenset[str]]:
        """Divide the members into sets that are published one after another.

        By default there is a single set. `libraries` lists groups of libraries that may change. A
        group is never divided between sets. `jobs` is how many libraries can be processed at once.
        """
        return [frozenset(self.source.files)]

    def irreplaceable(self, names: Iterable[str]) -> Mapping[str, str]:
        """Return the members among `names` that cannot be replaced or removed, with the reasons."""
        return {}

    @abstractmethod
    def pack(self, edits: Edits, workspace: Workspace) -> PackedFiles:
        """Combine the edits with the unchanged members, and return the files to write."""
