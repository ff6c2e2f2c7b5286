"""Destinations for files on disk: replace libraries in place, or write a copy of one library.

A *record* is a list of installed files: a wheel's RECORD, or a JSON file in conda-meta. Replacing a
library in place also updates every record that lists it.
"""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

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

# The free disk space to allow for each byte of the libraries that are processed together. Three
# copies of a library exist until it is published, and the rest is a margin.
_FREE_SPACE_PER_BYTE = 8


class _RecordUpdate(NamedTuple):
    """A rewritten RECORD or conda-meta file, and the paths whose entries changed."""

    file: NewFile
    changed_paths: list[Path]


def _packed_files(
    source: InstalledSource, path: Path, edits: Edits, files: Iterable[NewFile]
) -> PackedFiles:
    """Wrap `files` in a `PackedFiles`, with the sizes that `source` will have after `edits`."""
    sizes = {name: source.files[name].size for name in edits.members - edits.removed}
    sizes |= {name: len(content.data) for name, content in edits.contents.items()}
    saved = sum(source.files[name].size - sizes.get(name, 0) for name in edits.members)
    size = source.size - saved
    changed = bool(edits.contents or edits.removed)
    return PackedFiles(path, tuple(files), size, size, sizes, changed)


class CopyDestination(Destination):
    """The output for a single library that is not edited in place: a new file at `path`."""

    source: InstalledSource

    def __init__(self, source: InstalledSource, path: Path) -> None:
        self.source = source
        self._path = path

    def pack(self, edits: Edits, workspace: Workspace) -> PackedFiles:
        ((name, status),) = self.source.listing.files.items()
        data = edits.contents[name].data if edits.contents else Span.of_file(self.source.path)
        file = NewFile(self._path, FileKind.LIBRARY, [data], mode=stat.S_IMODE(status.st_mode))
        return _packed_files(self.source, self._path, edits, [file])


class InPlaceDestination(Destination):
    """The output for --in-place: it replaces installed libraries, and updates RECORD to match."""

    source: InstalledSource

    def __init__(
        self, source: InstalledSource, slimming: SlimmingOptions, is_dry_run: bool
    ) -> None:
        self.source = source
        self._slimming = slimming
        self._is_dry_run = is_dry_run
        self._root = source.location
        self._mounted = mount_points()
        self._real_folder = cache(os.path.realpath)
        self._listed_file = cache(self._find_listed_file)
        self._warnings = source.listing.warnings()
        self._last_unit = frozenset(source.files)
        # For each file, the records that list it. The inner dict serves as an ordered set.
        self._records_of: dict[Path, dict[Path, None]] = defaultdict(dict)
        if not is_dry_run:
            self._read_records()

    def _read_records(self) -> None:
        """Read the RECORD and conda-meta files, and remember which installed files each one lists.

        This reads those inside the input, and those in the input's parent folders.
        """
        inside = [self._root / name for name in sorted(self.source.records)]
        for record in (*inside, *records_above(self.source.path.resolve())):
            try:
                for path in listed_paths(record):
                    self._records_of[self._listed_file(record, path)][record] = None
            except (ValueError, PermissionError) as error:
                self._warnings.append(
                    f"{record} cannot be read, so the hashes and sizes in it were not updated "
                    f"and may be out of date: {error}"
                )

    def units(self, libraries: Sequence[frozenset[str]], jobs: int) -> list[frozenset[str]]:
        """Divide the libraries into batches, so that little disk space is needed at any time.

        Each group in `libraries` stays in one batch. A batch is at most `jobs` times as large as
        the largest group, and is smaller if disk space is short.

        One last batch holds all other members. Publishing that batch deletes the unwanted files. It
        also corrects any RECORD rows that a killed run left out of date.
        """
        self._last_unit = frozenset(self.source.files).difference(*libraries)
        sizes = {names: sum(self.source.files[name].size for name in names) for names in libraries}
        free = min(shutil.disk_usage(path).free for path in (self._root, tempfile.gettempdir()))
        limit = min(jobs * max(sizes.values(), default=0), free // _FREE_SPACE_PER_BYTE)
        units: list[frozenset[str]] = []
        room = 0
        for names, size in sizes.items():
            if not units or size > room:
                units.append(frozenset())
                room = limit
            units[-1] |= names
            room -= size
        return [*units, self._last_unit]

    def irreplaceable(self, names: Iterable[str]) -> Mapping[str, str]:
        if self._is_dry_run:
            return {}
        why_not = cache(partial(why_irreplaceable, mounted=self._mounted))

        def reason_for(name: str) -> str:
            if reason := why_not(self._root / name):
                return reason
            for record in self._records_listing(self._paths_to(name)):
                if reason := why_not(record):
                    return f"it is listed in {record}, which cannot be updated: {reason}"
            return ""

        found: dict[str, str] = {}
        for name in names:
            if reason := reason_for(name):
                for link in self.source.hard_links(name):
                    found.setdefault(link, f"it is a hard link to {name}, which cannot be replaced")
                found[name] = reason
        return found

    def pack(self, edits: Edits, workspace: Workspace) -> PackedFiles:
        is_last = edits.members == self._last_unit
        untouched = dict(self._untouched_states(edits)) if is_last else {}
        updates = list(self._updated_records(untouched | self._edited_states(edits)))
        files = [
            *self._libraries(edits.contents),
            *self._removals(edits.removed),
            *(update.file for update in updates),
        ]
        packed = _packed_files(self.source, self.source.path, edits, files)
        if not is_last:
            return packed

        warnings = list(self._warnings)
        changed = dict.fromkeys(path for update in updates for path in update.changed_paths)
        corrected = [
            self._name(path)
            for path in changed
            if path in untouched and untouched[path] is not GONE
        ]
        if corrected:
            warnings.append(
                f"RECORD did not match these files, and has been corrected: {listed(corrected)}"
            )
        return packed._replace(warnings=tuple(warnings))

    def _libraries(self, contents: Mapping[str, Content]) -> Iterator[NewFile]:
        """Yield a new file for each edited library. Hard links to one file share a new file."""
        covered: set[str] = set()
        for name, content in contents.items():
            if name in covered:
                continue
            links = [other for other in self.source.hard_links(name) if other in contents]
            covered.update(links)
            yield NewFile(
                self._root / name,
                FileKind.LIBRARY,
                [content.data],
                replaces=self.source.listing.files[name],
                links=tuple(self._root / link for link in links),
            )

    def _removals(self, names: Iterable[str]) -> Iterator[NewFile]:
        """Yield a deletion for each member in `names`. Folders left empty are deleted too."""
        for name in sorted(names):
            status = self.source.listing.files[name]
            *parents, _root_itself = Path(name).parents
            folders = tuple(self._root / parent for parent in parents)
            yield NewFile(self._root / name, FileKind.REMOVAL, None, status, prunes=folders)

    def _edited_states(self, edits: Edits) -> dict[Path, FileState]:
        """Return the new digest and size of each edited library, and `GONE` for each removal."""
        states = {}
        for name, content in edits.contents.items():
            for path in self._paths_to(name):
                states[path] = FileState(content.digest, len(content.data), is_new=True)
        for name in edits.removed:
            states[self._root / name] = GONE
        return states

    def _untouched_states(self, edits: Edits) -> Iterator[tuple[Path, FileState]]:
        """Yield the path and true state of each file whose RECORD row may be out of date.

        A killed run may have replaced or deleted a file without updating RECORD. So this yields the
        digest and size of each library that the current run has not replaced. If RECORD lists a
        missing file, this yields `GONE` for it, provided that the options could have deleted it.
        """
        for name in sorted(edits.libraries - edits.removed):
            status = self.source.listing.files[name]
            if (self._root / name).lstat().st_ino == status.st_ino:
                for path in self._paths_to(name):
                    yield path, FileState(edits.digests[name], status.st_size)
        for path in self._records_of:
            name = self._name(path)
            is_absent = name and name not in self.source.files and not os.path.lexists(path)
            if is_absent and self.source.covers(name) and self._would_be_removed(name):
                yield path, GONE

    def _would_be_removed(self, name: str) -> bool:
        """Return whether the options could delete the file `name`.

        --remove deletes any file that it matches. An option that drops GPU architectures, such as
        --arch, can delete a standalone file of GPU code, such as a .cubin.
        """
        if is_code_file_name(name) and self._slimming.for_member(name).drops_targets:
            return True
        return self._slimming.removes(name)

    def _updated_records(self, states: Mapping[Path, FileState]) -> Iterator[_RecordUpdate]:
        """Yield an update for each RECORD or conda-meta file that disagrees with `states`."""
        states = dict(states)
        for record in self._records_listing(states):
            status = record.stat()
            content, paths = update_record(record, partial(self._look_up, states, record))
            is_updated = bool(paths) and not why_irreplaceable(record, self._mounted)
            # conda-meta lists RECORD too, so it needs the state that RECORD will have.
            final = Content.of(content if is_updated else record.read_bytes())
            states[record] = FileState(final.digest, len(final.data))
            if is_updated:
                changed_paths = [self._listed_file(record, path) for path in paths]
                yield _RecordUpdate(
                    NewFile(record, FileKind.RECORD, [content], status), changed_paths
                )

    def _look_up(
        self, states: Mapping[Path, FileState], record: Path, path: str
    ) -> FileState | None:
        """Return the digest and size that the entry `path` in the file `record` should have.

        The answer comes from `states`. Return None if the entry's file is not in `states`, or is
        `record` itself. The entry is then left unchanged.
        """
        file = self._listed_file(record, path)
        return None if file == record else states.get(file)

    def _records_listing(self, files: Iterable[Path]) -> list[Path]:
        """Return the RECORD and conda-meta files that have to change if any of `files` does.

        RECORD files come first, because conda-meta may list a RECORD, and then needs its new hash.
        """
        direct = {record: None for file in files for record in self._records_of.get(file, ())}
        indirect = {other: None for record in direct for other in self._records_of.get(record, ())}
        return sorted(direct | indirect, key=lambda record: record.name != "RECORD")

    def _find_listed_file(self, record: Path, path: str) -> Path:
        """Return the absolute path of the file that `record` lists as `path`.

        This resolves `..` and symbolic links to folders, such as lib64. If the file itself is a
        symbolic link, that link is not followed.
        """
        folder, _, file = path.replace("\\", "/").rpartition("/")
        return Path(self._real_folder(record.parents[1] / folder), file)

    def _paths_to(self, name: str) -> list[Path]:
        """Return the path of a member, followed by the paths of the symbolic links to it."""
        links = [
            link for link in self.source.link_targets if self.source.final_target(link) == name
        ]
        return [self._root / member for member in (name, *links)]

    def _name(self, path: Path) -> str:
        """Return `path` relative to the source's folder, or "" if it is outside that folder."""
        depth = len(self._root.parts)
        if path.parts[:depth] != self._root.parts:
            return ""
        return "/".join(path.parts[depth:])
