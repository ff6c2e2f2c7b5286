"""Rename the files that the verifier passed into place: all of them, or none."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from wheelslim.errors import InputError, MachineError
from wheelslim.packages.base import NewFile
from wheelslim.packages.folder.replacing import copy_attributes, successor_name, temporary_name
from wheelslim.submission import StagedFile, Verified
from wheelslim.support.locks import locked
from wheelslim.support.spans import Span, joined, write_file
from wheelslim.support.wording import listed
from wheelslim.support.workspace import Workspace


class Staging:
    """Temporary files, each beside its target. Old files are replaced, and never edited."""

    def __init__(self, workspace: Workspace, is_dry_run: bool) -> None:
        self._workspace, self._is_dry_run = workspace, is_dry_run
        self._replaced = workspace.invocation.replaced
        self._files: dict[StagedFile, NewFile] = {}
        self._by_path: dict[Path, StagedFile] = {}
        self._temporaries: list[Path] = []

    def write(self, file: NewFile) -> StagedFile:
        """Write a file under a temporary name, unless its path is staged already."""
        if file.path not in self._by_path:
            temporary = None if file.content is None else self._write(file, joined(file.content))
            self._by_path[file.path] = StagedFile(file.path, file.kind, temporary, file.links)
            self._files[self._by_path[file.path]] = file
        return self._by_path[file.path]

    def _write(self, file: NewFile, content: Span) -> Path:
        if self._is_dry_run:
            write_file(temporary := self._workspace.scratch.new_path(), content.chunks())
            return temporary
        make_folder(file.path.parent)
        temporary = self._temporary(temporary_name(file.path, under_lock=bool(file.replaces)))
        replaced = self._replaced.get(_identity(file.replaces)) if file.replaces else None
        if replaced and Span.of_file(replaced).equals(content):
            os.link(replaced, temporary)  # keep the hard link to a file that this run replaced
        elif file.replaces:
            _write_durably(temporary, content.chunks(), mode=0o600)
            copy_attributes(file.path, temporary)
            os.utime(temporary, ns=(file.replaces.st_atime_ns, file.replaces.st_mtime_ns))
        else:
            _write_durably(temporary, content.chunks())
            _inherit(file, temporary)
        return temporary

    def _temporary(self, path: Path) -> Path:
        self._temporaries.append(path)
        return path

    def publish(self, verified: Verified) -> None:
        """Rename each file and its hard links into place. If one fails, all are put back."""
        if self._is_dry_run:
            return
        self._workspace.invocation.wait_for_turn()
        self._workspace.workers.progress("publish", 0, 1)
        self._workspace.open_inputs.close()  # Windows cannot replace a file that is open
        files = {staged: self._files[staged] for staged in verified.files}
        # Make all the temporary hard links first, so that the next run can finish after a kill.
        moves = [move for staged, file in files.items() for move in self._moves(staged, file)]
        backups: dict[Path, Path | None] = {}
        try:
            for temporary, path, is_locked in moves:
                if len(moves) > 1 or not temporary:  # one rename is atomic by itself
                    backups[path] = self._back_up(path, is_locked, keep=bool(temporary))
                if temporary:
                    temporary.replace(path)
            verified.check_published()
        except BaseException:
            self._put_back(backups)
            raise
        self._replaced |= {_identity(f.replaces): f.path for f in files.values() if f.replaces}
        self.discard()
        # An emptied folder would keep its package importable.
        for folder in (folder for file in files.values() for folder in file.prunes):
            with suppress(OSError):
                folder.rmdir()

    def _put_back(self, backups: Mapping[Path, Path | None]) -> None:
        """An old file that cannot get its name back is kept under another, and never deleted."""
        stranded = []
        for path, backup in backups.items():
            try:
                backup.replace(path) if backup else path.unlink(missing_ok=True)
            except OSError:
                if backup:
                    self._temporaries.remove(backup)
                    with suppress(OSError):  # or the next run would take it for a leftover
                        backup = backup.rename(backup.with_suffix(".old"))
                    stranded.append(f"the old {path} is now {backup}")
        if stranded:
            raise MachineError(f"publishing failed, and could not be undone: {listed(stranded, 5)}")

    def _moves(self, staged: StagedFile, file: NewFile) -> Iterator[tuple[Path | None, Path, bool]]:
        for path in (file.path, *file.links):
            if file.replaces and _identity(path.lstat()) != _identity(file.replaces):
                raise MachineError(f"{path} was changed by another program", hint="Run again.")
        yield staged.temporary, file.path, bool(file.replaces)
        for path in file.links:
            assert staged.temporary and file.replaces
            os.link(staged.temporary, link := self._temporary(successor_name(path, file.replaces)))
            yield link, path, True

    def _back_up(self, path: Path, is_locked: bool, keep: bool) -> Path | None:
        if not (path.is_file() or path.is_symlink()):
            return None
        backup = self._temporary(temporary_name(path, is_locked))
        if not keep:
            return path.replace(backup)
        try:
            os.link(path, backup)
        except OSError:
            shutil.copy2(path, backup)
        return backup

    def discard(self) -> None:
        """Remove the files that still have temporary names."""
        for temporary in self._temporaries:
            with suppress(OSError):
                temporary.unlink()


@contextmanager
def staging(workspace: Workspace, is_dry_run: bool) -> Iterator[Staging]:
    """Stage files, and remove those that are not published."""
    staged = Staging(workspace, is_dry_run)
    try:
        yield staged
    finally:
        staged.discard()


def save_report(path: Path, content: bytes) -> None:
    """Write a report, so that it appears whole or not at all."""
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
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def make_folder(folder: Path) -> None:
    """Make the folder for some outputs, unless it is there."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    folder.mkdir(parents=True, exist_ok=True)


def hold_folder(folder: Path, workspace: Workspace) -> None:
    """Make an output folder and lock it, so that no other run changes it before this publishes."""
    make_folder(folder)
    workspace.locks.enter_context(locked(folder, workspace.workers.progress))


def _inherit(file: NewFile, temporary: Path) -> None:
    """Set the given mode. Without one, copy the old file's attributes, or at least its mode."""
    if file.mode is not None:
        temporary.chmod(file.mode)
    elif file.path.is_file():
        try:
            copy_attributes(file.path, temporary)
        except PermissionError:
            shutil.copymode(file.path, temporary)


def _write_durably(path: Path, chunks: Iterable[bytes], mode: int = 0o666) -> None:
    """Write a new file through to the disk, so that renaming it survives a power cut."""
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = str(path.parent)
        raise
