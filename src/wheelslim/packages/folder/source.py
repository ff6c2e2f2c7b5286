"""`FolderSource` and `FileSource`, which present a folder or a single library as an input."""

from __future__ import annotations

import os
import re
import stat
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from wheelslim.errors import InputError
from wheelslim.packages.base import InstalledPackage, Source, StoredFile
from wheelslim.packages.folder.links import OutwardLinks, outward_links
from wheelslim.packages.folder.owners import find_owners
from wheelslim.packages.folder.records import is_record
from wheelslim.packages.folder.replacing import LEFTOVER, TEMPORARY
from wheelslim.support.limits import MAX_MEMBERS
from wheelslim.support.spans import Reader, Span, total_size

_VERSION = re.compile(r"-[^-/]+(?=\.dist-info/)")
_NOT_TEXT = re.compile("[\ud800-\udfff]")  # Python decodes invalid UTF-8 in a name to surrogates


@dataclass
class Listing:
    """The contents of a folder, by relative path. Sockets, pipes and devices are left out."""

    # Regular files and symbolic links.
    files: dict[str, os.stat_result] = field(default_factory=dict)
    # Temporary files that a killed run of wheelslim left behind.
    leftovers: dict[str, os.stat_result] = field(default_factory=dict)
    # Files and folders that were not read, each with the reason.
    skipped: dict[str, str] = field(default_factory=dict)

    def warnings(self) -> list[str]:
        """Return a warning for each file or folder that was skipped."""
        return [f"{name} was skipped: {reason}" for name, reason in self.skipped.items()]


class InstalledSource(Source):
    """An input whose members are ordinary files on disk, under the folder `location`."""

    def __init__(self, path: Path, location: Path, listing: Listing, peers: Sequence[Path]) -> None:
        """Create a source whose members are the files in `listing`.

        `peers` are all the inputs on the command line. The method `hard_links` looks for links
        among them, as well as among the members.
        """
        self.path = path
        self.location = location
        self.listing = listing
        self._peers = peers
        self.files = {
            name: StoredFile(status.st_size, status.st_size, stat.S_ISLNK(status.st_mode))
            for name, status in listing.files.items()
        }
        self.size = self.installed_size

    def reader(self, name: str) -> Reader:
        if self.files[name].is_link:
            return Span.of_bytes(os.fsencode((self.location / name).readlink())).chunks
        return Span.of_file(self.location / name).chunks

    def path_of(self, name: str) -> Path | None:
        return None if self.files[name].is_link else self.location / name

    def stored_size(self, parts: Sequence[Span]) -> int:
        return total_size(parts)

    def hard_links(self, name: str) -> Sequence[str]:
        """Return the hard links to the member `name`: other members, and other inputs."""
        status = self.listing.files[name]
        if status.st_nlink <= 1:
            return []
        return [other for other in self._by_inode[status.st_dev, status.st_ino] if other != name]

    @cached_property
    def _by_inode(self) -> dict[tuple[int, int], list[str]]:
        """The names of the members and of the other inputs, grouped by device and inode number."""
        named = {peer.name: peer.stat() for peer in self._peers if peer.is_file()}
        found = defaultdict(list)
        for name, status in (named | self.listing.files).items():
            found[status.st_dev, status.st_ino].append(name)
        return found

    def device_sources(self, sonames: Collection[str], extra: str | None = None) -> Sequence[Path]:
        """Find the GPU code that `split` moved out of this input, and return the files with it.

        The result has the loader libraries named in `sonames`, and the files of GPU code beside
        them. A loader is skipped if the input already contains it. This searches the input's
        folder, and any NAME.device folder directly inside that folder or one of its ancestors.
        """
        own_names = {name.rpartition("/")[2] for name in self.files}
        wanted = sorted(set(sonames) - own_names)
        if not wanted:
            return []
        folders = [self.location]
        for parent in (self.location, *self.location.parents):
            folders += parent.glob("*.device*")
        found: list[Path] = []
        for folder in folders:
            # A library that was cut into parts has a file for each: NAME.so.1, NAME.so.2 and so on.
            libraries = [path for name in wanted for path in folder.glob(f"{name[:-1]}*")]
            if libraries:
                packs = [*folder.glob("libpack-*"), *folder.glob("*/libpack-*")]
                found += sorted(libraries + packs)
        return found

    @abstractmethod
    def covers(self, name: str) -> bool:
        """Return whether a file at this relative path would be part of the input if it existed."""


class FileSource(InstalledSource):
    """A single library as an input. Its only member is the library itself."""

    noun = "library"

    def __init__(self, path: Path, peers: Sequence[Path] = ()) -> None:
        super().__init__(path, path.parent.resolve(), Listing({path.name: path.stat()}), peers)

    def covers(self, name: str) -> bool:
        return name in self.files

    def unversioned(self, name: str) -> str:
        return "(library)"


class FolderSource(InstalledSource):
    """A folder, such as an installed environment, whose members are all the files below it."""

    noun = "folder"
    platform = "any"

    def __init__(self, path: Path, follows_links: bool = False) -> None:
        """List the folder at `path`.

        With `follows_links`, a symbolic link to a file outside the folder is read as that file.
        Such a source must not be edited.
        """
        root = path.resolve()
        listing = walk(root)
        self._follows_links = follows_links
        self._outward: OutwardLinks = outward_links(root, listing.files)
        if follows_links:
            listing.files.update(self._outward.files)
        super().__init__(path, root, listing, ())
        self.records = frozenset(
            name for name, file in self.files.items() if is_record(name) and not file.is_link
        )

    @cached_property
    def owners(self) -> Mapping[str, InstalledPackage]:
        """The installed package that each member belongs to, according to RECORD and conda-meta."""
        return find_owners(self.location, self.records)

    def is_borrowed(self, name: str) -> bool:
        """Return whether a member is a symbolic link to a file outside the folder."""
        return name in self._outward.files

    def unread(self) -> Iterator[str]:
        """Yield warnings about the files, subfolders and symbolic links that were not read."""
        yield from self.listing.warnings()
        yield from self._outward.warnings(self._follows_links)

    def covers(self, name: str) -> bool:
        return not any(f"{name}/".startswith(f"{other}/") for other in self.listing.skipped)

    def _link_target(self, name: str) -> str:
        """Return the relative path that a symbolic link points to, or "" if that is outside."""
        link = self.location / name
        target = link.parent / link.readlink()
        target = Path(os.path.realpath(target.parent), target.name)
        if self.location not in target.parents:
            return ""
        return target.relative_to(self.location).as_posix()

    def unversioned(self, name: str) -> str:
        return _VERSION.sub("-*", name)


def walk(root: Path) -> Listing:
    """List everything below the folder `root`, whose path must not contain a symbolic link."""
    listing = Listing()
    device = root.stat().st_dev
    try:
        waiting = sorted(root.iterdir(), reverse=True)
    except PermissionError as error:
        raise InputError(f"the folder cannot be read: {error.strerror}") from error
    prefix_length = len(root.as_posix().rstrip("/")) + 1
    while waiting:
        path = waiting.pop()
        name = path.as_posix()[prefix_length:]
        try:
            status = path.lstat()
            if reason := _why_skipped(path, status, device):
                listing.skipped[name] = reason
            elif stat.S_ISDIR(status.st_mode):
                waiting += sorted(path.iterdir(), reverse=True)
            elif LEFTOVER.fullmatch(path.name):
                listing.leftovers[name] = status
            elif TEMPORARY.fullmatch(path.name):
                continue  # another run is writing an output here
            elif stat.S_ISLNK(status.st_mode):
                listing.files[name] = status
            elif stat.S_ISREG(status.st_mode):
                path.open("rb").close()  # raises if the file is unreadable
                listing.files[name] = status
        except (PermissionError, FileNotFoundError) as error:
            listing.skipped[name] = f"it cannot be read: {error.strerror}"
        if len(listing.files) > MAX_MEMBERS:
            raise InputError(f"the folder is over wheelslim's limit of {MAX_MEMBERS:,} files")
    return listing


def _why_skipped(path: Path, status: os.stat_result, device: int) -> str:
    """Return why a file or folder is left out of the listing, or "" if it belongs there."""
    if _NOT_TEXT.search(path.name):
        return "its name is not UTF-8"
    # A Windows junction looks like a folder, but resolves to another path.
    if stat.S_ISDIR(status.st_mode) and (status.st_dev != device or path.resolve() != path):
        return "it is a mount point"
    return ""
