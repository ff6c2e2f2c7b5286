"""Installed files as an input: a folder or one library."""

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
_NOT_TEXT = re.compile("[\ud800-\udfff]")


@dataclass
class Listing:
    """What a folder holds, by names with slashes. Sockets, pipes and devices are no part of it."""

    files: dict[str, os.stat_result] = field(default_factory=dict)  # and symbolic links
    leftovers: dict[str, os.stat_result] = field(default_factory=dict)  # of a run that was killed
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason


class InstalledSource(Source):
    """Files that lie unpacked, under the folder `location`."""

    def __init__(self, path: Path, location: Path, listing: Listing, peers: Sequence[Path]) -> None:
        """`peers` are the inputs of the whole command line."""
        self.path, self.location, self.listing, self._peers = path, location, listing, peers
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
        """Return the other names that the input has for the very same file."""
        status = self.listing.files[name]
        names = self._by_inode[status.st_dev, status.st_ino] if status.st_nlink > 1 else ()
        return [other for other in names if other != name]

    @cached_property
    def _by_inode(self) -> dict[tuple[int, int], list[str]]:
        named = {peer.name: peer.stat() for peer in self._peers if peer.is_file()}
        found = defaultdict(list)
        for name, status in (named | self.listing.files).items():
            found[status.st_dev, status.st_ino].append(name)
        return found

    def device_sources(self, sonames: Collection[str], extra: str | None = None) -> Sequence[Path]:
        """Return the joiners and packs beside their host, or in a folder at the packages' top."""
        wanted = set(sonames) - {name.rpartition("/")[2] for name in self.files}
        tops = (self.location, *self.location.parents) if wanted else ()
        found: list[Path] = []
        for folder in (*tops[:1], *(below for top in tops for below in top.glob("*.device*"))):
            # The number at the end of a name is the part's.
            if held := [path for name in sorted(wanted) for path in folder.glob(f"{name[:-1]}*")]:
                found += sorted((*held, *folder.glob("libpack-*"), *folder.glob("*/libpack-*")))
        return found

    @abstractmethod
    def covers(self, name: str) -> bool:
        """Whether a file of this name would be a member, if it were there."""


class FileSource(InstalledSource):
    """One library by itself."""

    noun = "library"

    def __init__(self, path: Path, peers: Sequence[Path] = ()) -> None:
        super().__init__(path, path.parent.resolve(), Listing({path.name: path.stat()}), peers)

    def covers(self, name: str) -> bool:
        return name in self.files

    def unversioned(self, name: str) -> str:
        return "(library)"


class FolderSource(InstalledSource):
    """A folder, such as an installed environment, with all that lies in it."""

    noun = "folder"
    platform = "any"

    def __init__(self, path: Path, follows_links: bool = False) -> None:
        """With `follows_links`, a link to a file elsewhere counts as that file. Never edit then."""
        root = path.resolve()
        listing, self._follows_links = walk(root), follows_links
        self._outward: OutwardLinks = outward_links(root, listing.files)
        if follows_links:
            listing.files.update(self._outward.files)
        super().__init__(path, root, listing, ())
        self.records = frozenset(
            name for name, file in self.files.items() if is_record(name) and not file.is_link
        )

    @cached_property
    def owners(self) -> Mapping[str, InstalledPackage]:
        """For each member, the installed package that lists it."""
        return find_owners(self.location, self.records)

    def is_borrowed(self, name: str) -> bool:
        """Whether a member was read through a symbolic link that leads out of the folder."""
        return name in self._outward.files

    def unread(self) -> Iterator[str]:
        """Yield a warning for each thing in the folder that was not read."""
        yield from (f"{name} was skipped: {why}" for name, why in self.listing.skipped.items())
        yield from self._outward.warnings(self._follows_links)

    def covers(self, name: str) -> bool:
        return not any(f"{name}/".startswith(f"{other}/") for other in self.listing.skipped)

    def _link_target(self, name: str) -> str:
        link, root = self.location / name, self.location
        target = link.parent / link.readlink()
        target = Path(os.path.realpath(target.parent), target.name)
        return target.relative_to(root).as_posix() if root in target.parents else ""

    def unversioned(self, name: str) -> str:
        return _VERSION.sub("-*", name)


def walk(root: Path) -> Listing:
    """List `root`, which has no symbolic link in its path."""
    listing, device = Listing(), root.stat().st_dev
    try:
        waiting = sorted(root.iterdir(), reverse=True)
    except PermissionError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from error
    start = len(root.as_posix().rstrip("/")) + 1
    while waiting:
        path = waiting.pop()
        name = path.as_posix()[start:]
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
                path.open("rb").close()
                listing.files[name] = status
        except (PermissionError, FileNotFoundError) as error:
            listing.skipped[name] = f"it cannot be read: {error.strerror}"
        if len(listing.files) > MAX_MEMBERS:
            raise InputError(f"it has more than the limit of {MAX_MEMBERS:,} files")
    return listing


def _why_skipped(path: Path, status: os.stat_result, device: int) -> str:
    if _NOT_TEXT.search(path.name):
        return "its name is not UTF-8"
    # A Windows junction is a link that passes for a folder.
    if stat.S_ISDIR(status.st_mode) and (status.st_dev != device or path.resolve() != path):
        return "it is a mount point"
    return ""
