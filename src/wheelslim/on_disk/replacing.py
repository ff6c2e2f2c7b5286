"""Replace installed files so that each is whole at every moment. No old file is written to."""

from __future__ import annotations

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from wheelslim.errors import MachineError
from wheelslim.packages.folder.source import Listing
from wheelslim.publish import temporary_name, write_durably


class Replacement:
    """The new content of one file, which has the names `links`, and had `status` when read."""

    def __init__(self, links: Sequence[Path], status: os.stat_result) -> None:
        self._successors = {path: _successor(path, status) for path in links}
        self._old, self._status = links[0], status
        self._mark = _token(self._old.name)[:8]
        self.path = temporary_name(self._old, self._mark + secrets.token_hex(4))

    def write(self, chunks: Iterable[bytes]) -> None:
        """Write it beside the old file, with that one's owner, mode, attributes and time."""
        for leftover in self.path.parent.glob(temporary_name(self._old, f"{self._mark}*").name):
            leftover.unlink()
        write_durably(self.path, chunks, mode=0o600)
        old, new = self._status, self.path.stat()
        # The owner comes first, since changing it clears set-user-ID bits and capabilities.
        if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
            try:
                shutil.chown(self.path, old.st_uid, old.st_gid)
            except PermissionError as error:
                message = f"{self._old} belongs to another user or group, which could not be kept"
                raise MachineError(message, hint="Run as its owner, or as root.") from error
        shutil.copystat(self._old, self.path)
        os.utime(self.path, ns=(old.st_atime_ns, old.st_mtime_ns))

    def commit(self) -> None:
        """Give it the old file's names."""
        for path, successor in self._successors.items():
            if _successor(path, path.lstat()) != successor:
                raise MachineError(f"{path} was changed by another program", hint="Run again.")
        # All links exist before the first rename, so that `finish_killed_run` can keep them one.
        _, *others = self._successors
        for path in others:
            os.link(self.path, self._successors[path])
        self.path.replace(self._old)
        for path in others:
            self._successors[path].replace(path)

    def discard(self) -> None:
        """Remove its temporary names, unless it has taken a real one."""
        if self.path.exists():
            for temporary in (*self._successors.values(), self.path):
                with suppress(OSError):
                    temporary.unlink()


@contextmanager
def replacing(
    links: Sequence[Path], status: os.stat_result, chunks: Iterable[bytes]
) -> Iterator[Replacement]:
    """Write a replacement, and remove it unless it is committed."""
    replacement = Replacement(links, status)
    try:
        replacement.write(chunks)
        yield replacement
    finally:
        replacement.discard()


def _token(state: object) -> str:
    return hashlib.sha256(ascii(state).encode()).hexdigest()[:16]


def _successor(path: Path, status: os.stat_result) -> Path:
    """A temporary name that tells a later run which file, in which state, is to be replaced."""
    state = path.name, status.st_ino, status.st_size, status.st_mtime_ns
    return temporary_name(path, _token(state))


def finish_killed_run(root: Path, listing: Listing) -> None:
    """Remove temporary files, but for links to a file that is in its place: those follow it."""
    placed = {status.st_ino for status in listing.files.values()}
    linked = {root / name for name, status in listing.leftovers.items() if status.st_ino in placed}
    for name, status in listing.files.items() if linked else ():
        if (successor := _successor(root / name, status)) in linked:
            successor.replace(root / name)
    for name in listing.leftovers:
        (root / name).unlink(missing_ok=True)


def remove_files(root: Path, names: Iterable[str]) -> None:
    """Remove files, and the folders that this empties, which would keep a package importable."""
    for name in names:
        (root / name).unlink()
        with suppress(OSError):
            for folder in list(Path(name).parents)[:-1]:
                (root / folder).rmdir()
