"""Where the input comes from. The rest of the pass sees only `Source`."""

from __future__ import annotations

import os
import posixpath
import re
import stat
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from wheelslim.packages.folder.records import is_ledger
from wheelslim.packages.folder.source import Listing, walk
from wheelslim.packages.wheel import record
from wheelslim.packages.wheel.archive import Archive, open_archive, open_input
from wheelslim.packages.wheel.names import platform_tags
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace

_VERSION = re.compile(r"-[^-/]+(?=\.dist-info/)")
_LONGEST_CHAIN = 40  # of symbolic links, as in Linux


class StoredFile(NamedTuple):
    """One member of a source."""

    size: int
    stored_size: int  # in a wheel, zipped
    is_link: bool = False


class Source(ABC):
    """An input: some files, each under a name."""

    noun: str  # what messages call it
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

    @abstractmethod
    def unversioned(self, name: str) -> str:
        """The name under which a member meets its counterpart in another version."""


class WheelSource(Source):
    """A wheel."""

    noun = "wheel"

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


class DiskSource(Source):
    """Files that lie unpacked, under the folder `root`."""

    def __init__(self, path: Path, root: Path, listing: Listing) -> None:
        self.path, self.root, self.listing = path, root, listing
        self.files = {
            name: StoredFile(status.st_size, status.st_size, stat.S_ISLNK(status.st_mode))
            for name, status in listing.files.items()
        }
        self.size = self.installed_size

    def chunks(self, name: str) -> Iterator[bytes]:
        if self.files[name].is_link:
            return iter([os.fsencode((self.root / name).readlink())])
        return Span.of_file(self.root / name).chunks()

    def path_of(self, name: str) -> Path | None:
        return None if self.files[name].is_link else self.root / name

    def status(self, name: str) -> os.stat_result:
        """A member's status when it was listed."""
        return self.listing.files[name]

    def link_groups(self, names: Iterable[str]) -> list[list[str]]:
        """These members, with those together that are hard links to one another."""
        groups = defaultdict(list)
        for name in names:
            status = self.status(name)
            groups[(status.st_dev, status.st_ino) if status.st_nlink > 1 else name].append(name)
        return list(groups.values())

    @abstractmethod
    def covers(self, name: str) -> bool:
        """Whether a file of this name would be a member, if it were there."""


class FileSource(DiskSource):
    """One library by itself."""

    noun = "library"

    def __init__(self, path: Path) -> None:
        super().__init__(path, path.parent.resolve(), Listing({path.name: path.stat()}))

    def covers(self, name: str) -> bool:
        return name in self.files

    def unversioned(self, name: str) -> str:
        return "(library)"


class FolderSource(DiskSource):
    """A folder, such as an installed environment, with all that lies in it."""

    noun = "folder"
    platform = "any"

    def __init__(self, path: Path) -> None:
        super().__init__(path, path.resolve(), walk(path.resolve()))
        self.rewritten = frozenset(
            name for name, file in self.files.items() if is_ledger(name) and not file.is_link
        )

    def covers(self, name: str) -> bool:
        return not any(f"{name}/".startswith(f"{other}/") for other in self.listing.skipped)

    def _link_target(self, name: str) -> str:
        link = self.root / name
        target = link.parent / link.readlink()
        target = Path(os.path.realpath(target.parent), target.name)
        return target.relative_to(self.root).as_posix() if self.root in target.parents else ""

    def unversioned(self, name: str) -> str:
        return _VERSION.sub("-*", name)


def open_wheel(path: Path, workspace: Workspace) -> WheelSource:
    """Open a wheel, for as long as the workspace keeps its inputs open."""
    return WheelSource(workspace.inputs.enter_context(open_archive(path)))


def open_source(path: Path, workspace: Workspace) -> Source:
    """Open a wheel, a library or a folder, whichever lies at `path`."""
    if is_wheel(path):
        return open_wheel(path, workspace)
    return FolderSource(path) if path.is_dir() else FileSource(path)


def is_wheel(path: Path) -> bool:
    """Whether the input is to be read as a wheel. Raises `InputError` if it cannot be read."""
    if path.is_dir():
        return False
    with open_input(path) as (file, _):
        return path.suffix == ".whl" or file.read(0, 2) == b"PK"
