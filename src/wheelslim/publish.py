"""The publish stage: give verified files their final names, either all of them or none.

Each file is first *staged*: written under a temporary name beside its final path. A staged file is
renamed only after the verifier has passed it. An existing file is never edited in place.
"""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from wheelslim.errors import InputError, MachineError
from wheelslim.packages.base import NewFile
from wheelslim.packages.folder.replacing import copy_attributes, successor_name, temporary_name
from wheelslim.submission import StagedFile, Verified
from wheelslim.support.locks import locked
from wheelslim.support.spans import Span, joined, write_file
from wheelslim.support.wording import listed
from wheelslim.support.workspace import Workspace

logger = logging.getLogger(__name__)


class _Move(NamedTuple):
    """One rename that publishing makes, or one deletion."""

    temporary: Path | None  # None if `path` is to be deleted
    path: Path
    under_lock: bool  # whether this run holds the lock on the folder


class Staging:
    """A set of output files under temporary names, which are published together or discarded."""

    def __init__(self, workspace: Workspace, is_dry_run: bool) -> None:
        self._workspace = workspace
        self._is_dry_run = is_dry_run
        # The installed files that this run has replaced so far: their paths, by old identity.
        self._replaced = workspace.invocation.replaced
        self._files: dict[StagedFile, NewFile] = {}
        self._by_path: dict[Path, StagedFile] = {}
        self._temporaries: list[Path] = []

    def write(self, file: NewFile) -> StagedFile:
        """Write `file` under a temporary name, and return the staged file.

        If a file is already staged for the same final path, return that one and write nothing.
        """
        if file.path in self._by_path:
            return self._by_path[file.path]
        temporary = None
        if file.content is not None:
            temporary = self._write_temporary(file, joined(file.content))
        staged = StagedFile(file.path, file.kind, temporary, file.links)
        self._by_path[file.path] = staged
        self._files[staged] = file
        return staged

    def _write_temporary(self, file: NewFile, content: Span) -> Path:
        """Write a temporary file with the attributes that `file` needs, and return its path."""
        if self._is_dry_run:
            temporary = self._workspace.scratch.new_path()
            write_file(temporary, content.chunks())
            return temporary
        make_folder(file.path.parent)
        temporary = self._track(temporary_name(file.path, under_lock=bool(file.replaces)))
        if not file.replaces:
            _write_durably(temporary, content.chunks())
            _set_permissions(file, temporary)
            return temporary
        # If the old file was a hard link to one that this run has replaced, link them again.
        sibling = self._replaced.get(_identity(file.replaces))
        if sibling and Span.of_file(sibling).equals(content):
            os.link(sibling, temporary)
            return temporary
        _write_durably(temporary, content.chunks(), mode=0o600)
        copy_attributes(file.path, temporary)
        os.utime(temporary, ns=(file.replaces.st_atime_ns, file.replaces.st_mtime_ns))
        return temporary

    def _track(self, temporary: Path) -> Path:
        """Remember a temporary path so that `discard` deletes it, and return the path."""
        self._temporaries.append(temporary)
        return temporary

    def publish(self, verified: Verified) -> None:
        """Rename the verified files into place. If any rename fails, restore all the old files."""
        if self._is_dry_run:
            logger.debug("nothing is published, because this is a dry run")
            return
        self._workspace.invocation.wait_for_turn()
        self._workspace.workers.progress("publish", 0, 1)
        self._workspace.open_inputs.close()  # Windows cannot replace a file that is open
        files = {staged: self._files[staged] for staged in verified.files}
        # All the temporary hard links are made first, so that the next run can finish after a kill.
        moves = [move for staged, file in files.items() for move in self._moves(staged, file)]
        backups: dict[Path, Path | None] = {}
        try:
            for temporary, path, under_lock in moves:
                if len(moves) > 1 or not temporary:  # a single rename is atomic by itself
                    backups[path] = self._back_up(path, under_lock, keep=bool(temporary))
                if temporary:
                    temporary.replace(path)
            verified.check_published()
        except BaseException:
            logger.debug("publishing failed, so wheelslim restores any files that it had replaced")
            self._restore(backups)
            raise
        self.discard()
        for move in moves:
            logger.debug("published %s" if move.temporary else "deleted %s", move.path)
        for file in files.values():
            if file.replaces:
                self._replaced[_identity(file.replaces)] = file.path
            # An emptied folder would keep its package importable.
            for folder in file.prunes:
                with suppress(OSError):
                    folder.rmdir()

    def _moves(self, staged: StagedFile, file: NewFile) -> Iterator[_Move]:
        """Yield the renames that put `file` at its own path, and at each path in `file.links`.

        This creates a temporary hard link for each path in `file.links`. Raise `MachineError` if
        the file to be replaced has changed since wheelslim read it.
        """
        for path in (file.path, *file.links):
            if file.replaces and _identity(path.lstat()) != _identity(file.replaces):
                raise MachineError(
                    f"{path} was changed by another program while wheelslim was working on it",
                    hint="Run the command again.",
                )
        yield _Move(staged.temporary, file.path, under_lock=bool(file.replaces))
        for path in file.links:
            assert staged.temporary and file.replaces
            link = self._track(successor_name(path, file.replaces))
            os.link(staged.temporary, link)
            yield _Move(link, path, under_lock=True)

    def _back_up(self, path: Path, under_lock: bool, keep: bool) -> Path | None:
        """Save the file at `path` under a temporary name, and return that name.

        Return None if there is no such file. With `keep`, the file also stays at `path`.
        """
        if not (path.is_file() or path.is_symlink()):
            return None
        backup = self._track(temporary_name(path, under_lock))
        if not keep:
            return path.replace(backup)
        try:
            os.link(path, backup)
        except OSError:
            shutil.copy2(path, backup)
        return backup

    def _restore(self, backups: Mapping[Path, Path | None]) -> None:
        """Undo a failed publish: move each backup back, and delete the files that were new.

        If a backup cannot be moved back, keep it, and raise a `MachineError` with the backup's
        path.
        """
        stranded = []
        for path, backup in backups.items():
            if backup is None:
                with suppress(OSError):
                    path.unlink(missing_ok=True)
                continue
            try:
                backup.replace(path)
            except OSError:
                self._temporaries.remove(backup)
                with suppress(OSError):  # under its temporary name, the next run would delete it
                    backup = backup.rename(backup.with_suffix(".old"))
                stranded.append(f"the old {path} is now {backup}")
        if stranded:
            raise MachineError(
                "moving the new files into place failed, and could not be undone, "
                f"so move the old files back by hand: {listed(stranded)}"
            )

    def discard(self) -> None:
        """Delete the files that still have temporary names."""
        for temporary in self._temporaries:
            with suppress(OSError):
                temporary.unlink()


@contextmanager
def staging(workspace: Workspace, is_dry_run: bool) -> Iterator[Staging]:
    """Provide a `Staging`, and on exit delete its files that were not published."""
    staged = Staging(workspace, is_dry_run)
    try:
        yield staged
    finally:
        staged.discard()


def save_report(path: Path, content: bytes) -> None:
    """Write a report file atomically, so that it appears whole or not at all."""
    make_folder(path.parent)
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # a pipe or a device, which must not be replaced
        return
    path = path.resolve()
    temporary = temporary_name(path, under_lock=False)
    try:
        _write_durably(temporary, [content])
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """Return a key for a file. Hard links have equal keys, and modifying the file changes it."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def make_folder(folder: Path) -> None:
    """Create an output folder if it does not exist. Raise `InputError` if a file has its name."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    folder.mkdir(parents=True, exist_ok=True)


def hold_folder(folder: Path, workspace: Workspace) -> None:
    """Create an output folder, and lock it against other wheelslim runs until this one is done."""
    make_folder(folder)
    workspace.locks.enter_context(locked(folder, workspace.workers.progress))


def _set_permissions(file: NewFile, temporary: Path) -> None:
    """Give `temporary` the mode `file.mode`.

    If that is None and a file exists at `file.path`, copy the existing file's attributes instead.
    """
    if file.mode is not None:
        temporary.chmod(file.mode)
    elif file.path.is_file():
        try:
            copy_attributes(file.path, temporary)
        except PermissionError:
            shutil.copymode(file.path, temporary)


def _write_durably(path: Path, chunks: Iterable[bytes], mode: int = 0o666) -> None:
    """Write a new file and flush it to the disk, so that it survives a power cut once renamed."""
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = str(path.parent)
        raise
