"""Where the input comes from. The rest of the pass sees only `Source`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace
from wheelslim.wheel import record
from wheelslim.wheel.archive import Archive, open_archive, open_input
from wheelslim.wheel.names import platform_tags


class StoredFile(NamedTuple):
    """One member of a source."""

    size: int
    stored_size: int  # in a wheel, zipped
    is_link: bool = False


class Source(ABC):
    """An input: some files, each under a name."""

    path: Path
    size: int
    files: Mapping[str, StoredFile]
    platform: str | None = None  # the platform tags that it claims, if it claims any
    zip_overhead: int | None = None  # the bytes of its zip's headers; None if it is no zip
    rewritten: frozenset[str] = frozenset()  # lists of its members, which follow every edit

    @property
    def is_zipped(self) -> bool:
        """Whether its stored sizes are zipped ones."""
        return self.zip_overhead is not None

    @property
    def installed_size(self) -> int:
        """The size of all its files, unpacked."""
        return sum(file.size for file in self.files.values())

    @abstractmethod
    def chunks(self, name: str) -> Iterator[bytes]:
        """A member's content."""

    def path_of(self, name: str) -> Path | None:
        """Where a member lies on disk, if it needs no unpacking."""
        return None

    @abstractmethod
    def unversioned(self, name: str) -> str:
        """The name under which a member meets its counterpart in another version."""


class WheelSource(Source):
    """A wheel."""

    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.path, self.size = archive.path, len(archive.data)
        self.files = {
            name: StoredFile(member.size, len(member.data), member.is_link)
            for name, member in archive.members.items()
            if not member.is_directory
        }
        self.platform = platform_tags(archive.path.name)
        self.zip_overhead = self.size - sum(len(m.data) for m in archive.members.values())
        self.rewritten = frozenset({archive.record_name, *record.signatures(archive.dist_info)})
        self._audit: record.Audit | None = None

    def chunks(self, name: str) -> Iterator[bytes]:
        return self.archive.chunks(self.archive.members[name])

    def unversioned(self, name: str) -> str:
        top, slash, rest = name.partition("/")
        stem = self.archive.dist_info.removesuffix(".dist-info")
        is_versioned = slash and top in (f"{stem}.dist-info", f"{stem}.data")
        return f"*{top.removeprefix(stem)}/{rest}" if is_versioned else name

    def record_audit(self, digests: Mapping[str, bytes]) -> record.Audit:
        """What is wrong with RECORD, given the members' SHA-256 digests."""
        self._audit = self._audit or record.audit(self.archive, digests)
        return self._audit


class FileSource(Source):
    """One library by itself."""

    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self.files = {path.name: StoredFile(size, size)}

    def chunks(self, name: str) -> Iterator[bytes]:
        return Span.of_file(self.path).chunks()

    def path_of(self, name: str) -> Path:
        return self.path

    def unversioned(self, name: str) -> str:
        return "(library)"


def open_wheel(path: Path, workspace: Workspace) -> WheelSource:
    """Open a wheel, for as long as the workspace keeps its inputs open."""
    return WheelSource(workspace.inputs.enter_context(open_archive(path)))


def open_source(path: Path, workspace: Workspace) -> Source:
    """Open a wheel or a library, whichever the file is."""
    with open_input(path) as (file, size):
        is_wheel = path.suffix == ".whl" or file.read(0, 2) == b"PK"
    return open_wheel(path, workspace) if is_wheel else FileSource(path, size)
