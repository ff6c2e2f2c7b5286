"""`Source` and `Destination`, through which a pass reads its input and packs its output."""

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

_LONGEST_CHAIN = 40  # of symbolic links, as in Linux


class StoredFile(NamedTuple):
    """One member of a source."""

    size: int
    stored_size: int  # in a wheel, zipped
    is_link: bool = False


class InstalledPackage(NamedTuple):
    """A package of an environment."""

    name: str
    version: str = ""
    metadata: Path | None = None  # its METADATA, if it came in a wheel


class Source(ABC):
    """An input, seen as named files: a wheel, a folder or a single library."""

    noun: str  # what messages call this kind of input
    path: Path  # as the user named it
    location: Path  # the wheel that is read, or the folder that the members' names start from
    size: int
    files: Mapping[str, StoredFile]
    platform: str | None = None  # the platform tags that it claims, if it claims any
    records: frozenset[str] = frozenset()  # files such as RECORD, which each edit updates

    @property
    def installed_size(self) -> int:
        """The size of all the members, unpacked."""
        return sum(file.size for file in self.files.values())

    @abstractmethod
    def reader(self, name: str) -> Reader:
        """Return a function that reads a member. It can be pickled, so a worker can call it."""

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yield a member's content, piece by piece."""
        return self.reader(name)()

    @abstractmethod
    def unversioned(self, name: str) -> str:
        """Return a member's name without the version, for matching it across releases."""

    @abstractmethod
    def path_of(self, name: str) -> Path | None:
        """Return where a member lies on disk, or None if it has to be unpacked first."""

    @abstractmethod
    def stored_size(self, parts: Sequence[Span]) -> int:
        """Estimate the room that these bytes of a member take in this input."""

    @abstractmethod
    def device_sources(self, sonames: Collection[str], extra: str | None = None) -> Sequence[Path]:
        """Return the files beside this input that hold the GPU code which a split moved out.

        With `extra`, return only the files that this extra installs.
        """

    @cached_property
    def link_targets(self) -> Mapping[str, str]:
        """By symbolic link, the member that it names, for those that name one."""
        links = (name for name, file in self.files.items() if file.is_link)
        targets = {name: self._link_target(name) for name in links}
        return {name: target for name, target in targets.items() if target in self.files}

    def _link_target(self, name: str) -> str:
        text = next(self.chunks(name), b"").decode(errors="replace")
        return posixpath.normpath(posixpath.join(posixpath.dirname(name), text))

    def final_target(self, name: str) -> str:
        """The member itself, or the one that its symbolic links lead to."""
        for _ in range(_LONGEST_CHAIN if name in self.link_targets else 0):
            name = self.link_targets.get(name, name)
        return name


@dataclass(frozen=True)
class Content:
    """A file's new bytes, with their SHA-256 digest and CRC."""

    data: Span
    digest: bytes
    crc: int

    @classmethod
    def of(cls, data: Span | bytes) -> Content:
        """Hash these bytes."""
        data = Span.of_bytes(data) if isinstance(data, bytes) else data
        digest, crc = hashlib.sha256(), 0
        for chunk in data.chunks():
            digest.update(chunk)
            crc = zlib_ng.crc32(chunk, crc)
        return cls(data, digest.digest(), crc)


class Edits(NamedTuple):
    """What is to become of the members of one unit."""

    members: frozenset[str]
    contents: Mapping[str, Content]  # of the libraries that changed
    removed: frozenset[str]
    libraries: frozenset[str]  # all those of the source, changed or not
    digests: Mapping[str, bytes]  # SHA-256, of every member as it came
    effort: Effort


class NewFile(NamedTuple):
    """A file to publish, or with no content, to remove."""

    path: Path
    kind: FileKind
    content: Sequence[Piece] | None
    replaces: os.stat_result | None = None  # an installed file, as it was when it was read
    links: tuple[Path, ...] = ()  # that file's other hard links
    prunes: tuple[Path, ...] = ()  # folders that go if its removal empties them, innermost first
    mode: int | None = None  # unless it replaces a file; by default, the umask decides


class PackedFiles(NamedTuple):
    """A source with some edits made, as files that have yet to be written."""

    path: Path
    files: tuple[NewFile, ...]
    size: int
    installed_size: int
    stored_sizes: Mapping[str, int] = MappingProxyType({})  # by the names in the source
    changed: bool = True
    may_grow: bool = False  # as its metadata or its zip structure was rewritten
    warnings: tuple[str, ...] = ()

    def sha256(self) -> str | None:
        """The digest of the file at `path`, unless it is a folder or stays as it is."""
        contents = (file.content for file in self.files if file.path == self.path)
        return next((joined(pieces).digest().hex() for pieces in contents if pieces), None)


class Destination(ABC):
    """Where a source's edited libraries go."""

    source: Source

    def units(self, libraries: Sequence[frozenset[str]], jobs: int) -> list[frozenset[str]]:
        """The sets of members that are published together, in order.

        `libraries` are those that may change, in sets that must not be parted. `jobs` is how
        many could be worked on at once.
        """
        return [frozenset(self.source.files)]

    def irreplaceable(self, names: Iterable[str]) -> Mapping[str, str]:
        """Those of these members that cannot be replaced or removed, each with the reason."""
        return {}

    @abstractmethod
    def pack(self, edits: Edits, workspace: Workspace) -> PackedFiles:
        """Put the edits together with the rest of the source."""
