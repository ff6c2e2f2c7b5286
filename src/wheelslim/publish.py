"""Give verified files their names: all of them, or none."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wheelslim.errors import InputError, MachineError
from wheelslim.support.spans import write_file

_LOCK_PATIENCE = 60  # seconds; a holder only renames a few files


class Staging:
    """Files under temporary names, each in the folder of its destination."""

    def __init__(self, rehearsal: Path | None = None) -> None:
        self.files: dict[Path, Path] = {}
        self._rehearsal = rehearsal

    def add(self, destination: Path, chunks: Iterable[bytes]) -> Path:
        """Write a file that is to become `destination`. Returns its temporary path."""
        if self._rehearsal:
            write_file(temporary := temporary_name(self._rehearsal / "dry-run"), chunks)
            return temporary
        folder = destination.parent
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is not a folder")
        folder.mkdir(parents=True, exist_ok=True)
        temporary = self.files[destination] = temporary_name(destination)
        write_durably(temporary, chunks)
        if destination.is_file():
            shutil.copymode(destination, temporary)
        return temporary

    def commit(self) -> None:
        """Give every file its name. If one fails, the others get their old content back."""
        backups: dict[Path, Path | None] = {}
        try:
            for destination, temporary in self.files.items():
                # One rename is atomic by itself. Several need a way back.
                if len(self.files) > 1:
                    backups[destination] = _back_up(destination)
                temporary.replace(destination)
        except BaseException:
            for destination, backup in backups.items():
                with suppress(OSError):
                    backup.replace(destination) if backup else destination.unlink()
            raise
        finally:
            for backup in filter(None, backups.values()):
                backup.unlink(missing_ok=True)

    def discard(self) -> None:
        """Remove the files that still have their temporary names."""
        for temporary in self.files.values():
            with suppress(OSError):
                temporary.unlink()


def temporary_name(destination: Path, token: str = "") -> Path:
    """A hidden name beside `destination`, with a random token unless one is given."""
    return destination.with_name(f".wheelslim-{token or os.urandom(8).hex()}.partial")


def write_durably(path: Path, chunks: Iterable[bytes], mode: int = 0o666) -> None:
    """Write a new file through to the disk, so that renaming it survives a power cut."""
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        error.filename = str(path.parent)
        raise


def _back_up(destination: Path) -> Path | None:
    if not destination.is_file():
        return None
    backup = temporary_name(destination)
    try:
        os.link(destination, backup)
    except OSError:
        shutil.copy2(destination, backup)
    return backup


@contextmanager
def staging(rehearsal: Path | None = None) -> Iterator[Staging]:
    """Stage files, and remove those that are not committed. A dry run names a scratch folder."""
    staged = Staging(rehearsal)
    try:
        yield staged
    finally:
        staged.discard()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs from updating the file at `path`, whose folder exists."""
    import filelock

    # A soft lock is a file that exists only while it is held, so nothing is left behind.
    lock = filelock.SoftFileLock(path.with_name(f".{path.name}.lock"))
    try:
        held = lock.acquire(timeout=_LOCK_PATIENCE)
    except filelock.Timeout as error:
        hint = f"If none is running, remove {lock.lock_file}."
        raise MachineError(f"another run is updating {path}", hint=hint) from error
    with held:
        yield


def refuse_overwrite(original: Path, output: Path, hint: str) -> None:
    """Raise an error if writing `output` would destroy the input."""
    # Resolved, since "missing/.." leads nowhere until its folders have been made.
    real = Path(os.path.realpath(output))
    if real.exists() and original.exists() and real.samefile(original):
        raise InputError(f"the output {output} would overwrite the input", hint=hint)
