"""Installed files as an output: replaced where they lie, or one library copied elsewhere."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from wheelslim.formats.bare_code import is_code_file_name
from wheelslim.options.model import SlimmingOptions
from wheelslim.packages.base import Content, Destination, Edits, NewFile, PackedFiles
from wheelslim.packages.folder.records import (
    GONE,
    FileState,
    listed_paths,
    records_above,
    update_record,
)
from wheelslim.packages.folder.replacing import mount_points, why_irreplaceable
from wheelslim.packages.folder.source import InstalledSource
from wheelslim.submission import FileKind
from wheelslim.support.spans import Span
from wheelslim.support.wording import listed
from wheelslim.support.workspace import Workspace

_FREE_SPACE_PER_BYTE = 8  # a library is held three times over until it is published


def _package(
    source: InstalledSource, path: Path, edits: Edits, files: Iterable[NewFile]
) -> PackedFiles:
    sizes = {name: source.files[name].size for name in edits.members - edits.removed}
    sizes |= {name: len(content.data) for name, content in edits.contents.items()}
    size = source.size + sum(sizes.get(name, 0) - source.files[name].size for name in edits.members)
    return PackedFiles(path, tuple(files), size, size, sizes, bool(edits.contents or edits.removed))


class CopyDestination(Destination):
    """A new file at `path`, for a source that is one library."""

    source: InstalledSource

    def __init__(self, source: InstalledSource, path: Path) -> None:
        self.source, self._path = source, path

    def pack(self, edits: Edits, workspace: Workspace) -> PackedFiles:
        ((name, status),) = self.source.listing.files.items()
        data = edits.contents[name].data if edits.contents else Span.of_file(self.source.path)
        file = NewFile(self._path, FileKind.LIBRARY, [data], mode=stat.S_IMODE(status.st_mode))
        return _package(self.source, self._path, edits, [file])


class InPlaceDestination(Destination):
    """The source itself. Libraries are published with their records, as many as have room."""

    source: InstalledSource

    def __init__(
        self, source: InstalledSource, slimming: SlimmingOptions, is_dry_run: bool
    ) -> None:
        self.source, self._slimming, self._is_dry_run = source, slimming, is_dry_run
        self._root, self._real_folder = source.location, cache(os.path.realpath)
        self._warnings = [f"{n} was skipped: {why}" for n, why in source.listing.skipped.items()]
        self._records_of: dict[Path, dict[Path, None]] = defaultdict(dict)  # by the listed file
        self._rest, self._mounted = frozenset(source.files), mount_points()
        self._listed_file = cache(self._find_listed_file)
        inside = (self._root / name for name in sorted(source.records))
        for record in () if is_dry_run else (*inside, *records_above(source.path.resolve())):
            try:
                for path in listed_paths(record):
                    self._records_of[self._listed_file(record, path)][record] = None
            except (ValueError, PermissionError) as error:
                self._warnings.append(f"{record} cannot be read, and may be out of date: {error}")

    def units(self, libraries: Sequence[frozenset[str]], jobs: int) -> list[frozenset[str]]:
        """Libraries go together while they take no more room than the largest would for each job.

        The last unit is the rest. With it go removals, and what a killed run left in records.
        """
        self._rest = frozenset(self.source.files).difference(*libraries)
        sizes = {names: sum(self.source.files[name].size for name in names) for names in libraries}
        free = min(shutil.disk_usage(path).free for path in (self._root, tempfile.gettempdir()))
        most = min(jobs * max(sizes.values(), default=0), free // _FREE_SPACE_PER_BYTE)
        units, room = list[frozenset[str]](), 0
        for names, size in sizes.items():
            if not units or size > room:
                units.append(frozenset())
                room = most
            units[-1] |= names
            room -= size
        return [*units, self._rest]

    def irreplaceable(self, names: Iterable[str]) -> Mapping[str, str]:
        why_not = cache(partial(why_irreplaceable, mounted=self._mounted))
        found: dict[str, str] = {}
        for name in () if self._is_dry_run else names:
            path = self._root / name
            reason = why_not(path)
            for record in self._records_listing(self._spellings(name)):
                if not reason and why_not(record):
                    reason = f"{record} lists it, and cannot be updated: {why_not(record)}"
            if reason:
                linked = f"it is a hard link to {name}, which cannot be replaced"
                found = dict.fromkeys(self.source.hard_links(name), linked) | found | {name: reason}
        return found

    def pack(self, edits: Edits, workspace: Workspace) -> PackedFiles:
        states = {
            path: FileState(content.digest, len(content.data), is_new=True)
            for name, content in edits.contents.items()
            for path in self._spellings(name)
        }
        states |= {self._root / name: GONE for name in edits.removed}
        is_last = edits.members == self._rest
        untouched = dict(self._untouched(edits)) if is_last else {}
        records = list(self._updated_records(untouched | states))
        files = [*self._libraries(edits.contents), *self._removals(edits.removed)]
        package = _package(self.source, self.source.path, edits, files + [f for f, _ in records])
        mended = {path: None for _, paths in records for path in paths if path in untouched}
        names = [self._name(path) for path in mended if untouched[path] is not GONE]
        warnings = [f"RECORD did not match these files, and is mended: {listed(names)}"] * bool(
            names
        )
        return package._replace(warnings=(*self._warnings, *warnings)) if is_last else package

    def _libraries(self, contents: Mapping[str, Content]) -> Iterator[NewFile]:
        linked: set[str] = set()
        for name, content in contents.items():
            if name not in linked:
                links = [other for other in self.source.hard_links(name) if other in contents]
                linked.update(links)
                status, paths = self.source.listing.files[name], (self._root / n for n in links)
                yield NewFile(
                    self._root / name, FileKind.LIBRARY, [content.data], status, (*paths,)
                )

    def _removals(self, names: Iterable[str]) -> Iterator[NewFile]:
        for name in sorted(names):
            status = self.source.listing.files[name]
            folders = tuple(self._root / folder for folder in list(Path(name).parents)[:-1])
            yield NewFile(self._root / name, FileKind.REMOVAL, None, status, prunes=folders)

    def _untouched(self, edits: Edits) -> Iterator[tuple[Path, FileState]]:
        """The libraries that this run did not replace, and files that an earlier one removed."""
        for name in sorted(edits.libraries - edits.removed):
            status = self.source.listing.files[name]
            if (self._root / name).lstat().st_ino == status.st_ino:
                state = FileState(edits.digests[name], status.st_size)
                yield from ((path, state) for path in self._spellings(name))
        for path in self._records_of:
            name = self._name(path)
            is_absent = name and name not in self.source.files and not os.path.lexists(path)
            if is_absent and self.source.covers(name) and self._would_be_removed(name):
                yield path, GONE

    def _would_be_removed(self, name: str) -> bool:
        is_chosen_among = is_code_file_name(name) and self._slimming.for_member(name).narrows
        return is_chosen_among or self._slimming.removes(name)

    def _updated_records(
        self, states: Mapping[Path, FileState]
    ) -> Iterator[tuple[NewFile, list[Path]]]:
        """Each record that has to change, with the files whose entries do."""
        states = dict(states)
        for record in self._records_listing(states):
            status = record.stat()
            content, paths = update_record(record, partial(self._look_up, states, record))
            is_updated = bool(paths) and not why_irreplaceable(record, self._mounted)
            now = Content.of(content if is_updated else record.read_bytes())
            states[record] = FileState(now.digest, len(now.data))  # conda lists RECORD too
            if is_updated:
                files = [self._listed_file(record, path) for path in paths]
                yield NewFile(record, FileKind.RECORD, [content], status), files

    def _look_up(
        self, states: Mapping[Path, FileState], record: Path, path: str
    ) -> FileState | None:
        file = self._listed_file(record, path)
        return None if file == record else states.get(file)

    def _records_listing(self, files: Iterable[Path]) -> list[Path]:
        """The records that list these files, and then those that list such a record."""
        direct = {record: None for file in files for record in self._records_of.get(file, ())}
        outer = {other: None for record in direct for other in self._records_of.get(record, ())}
        return sorted(direct | outer, key=lambda record: record.name != "RECORD")

    def _find_listed_file(self, record: Path, path: str) -> Path:
        """Where an entry leads, through `..` or a link to a folder such as lib64."""
        folder, _, file = path.replace("\\", "/").rpartition("/")
        return Path(self._real_folder(record.parents[1] / folder), file)

    def _spellings(self, name: str) -> list[Path]:
        """A member's path, and those of the symbolic links to it."""
        links = (
            link for link in self.source.link_targets if self.source.final_target(link) == name
        )
        return [self._root / member for member in (name, *links)]

    def _name(self, path: Path) -> str:
        """Its name as a member. Empty if it lies outside the source."""
        depth = len(self._root.parts)
        return "/".join(path.parts[depth:]) if path.parts[:depth] == self._root.parts else ""
