"""A folder that keeps the results of slow compression between runs.

Each entry is one file. The file is named after the entry's key, and its content starts with a
checksum. It is written under a temporary name and then renamed. So runs can share the folder
without locks, and any entry may be deleted at any time.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from wheelslim.errors import MachineError, MalformedError
from wheelslim.support.scratch import Scratch
from wheelslim.support.spans import CHUNK, Piece, Span, joined, stream, total_size, write_file

SIZE_LIMIT = 2 * 2**30
_DISK_BLOCK = 4096  # even the smallest file takes this much disk space
_CHECKSUM_SIZE = blake3.digest_size
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(?:\.[0-9a-f]{32})?")


class Cache(NamedTuple):
    """A store of bytes by key. A damaged or unreadable entry counts as missing."""

    folder: Path
    salt: bytes  # mixed into every key, so that entries stored under another salt are not found

    def get(self, key: bytes, scratch: Scratch) -> Span | None:
        """Return the entry for `key`, or None if it is missing or damaged.

        The result is a copy in the scratch folder, so that no other run can change it.
        """
        path = self._path(key)
        try:
            entry = Span.of_file(path)
            stored_checksum = entry.read(0, _CHECKSUM_SIZE)
            body = entry.part(_CHECKSUM_SIZE)
            copy = scratch.write(body.chunks()) if len(body) > CHUNK else scratch.spool(body.read())
        except (OSError, MalformedError):
            return None
        with suppress(OSError):
            os.utime(path)  # `_trim` deletes the least recently used entries first
        return copy if _checksum(path, [copy]) == stored_checksum else None

    def put(self, key: bytes, pieces: Sequence[Piece]) -> None:
        """Store `pieces` under `key`, unless they are too large or the write fails."""
        if total_size(pieces) > SIZE_LIMIT // 2:
            return
        path = self._path(key)
        unfinished = path.with_suffix(f".{os.urandom(16).hex()}")
        with suppress(OSError):
            try:
                write_file(unfinished, stream([_checksum(path, pieces), *pieces]))
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)

    def _path(self, key: bytes) -> Path:
        return self.folder / blake3(self.salt + key).hexdigest()


@contextmanager
def trimmed_afterwards(cache_dir: Path, salt: bytes) -> Iterator[Cache]:
    """Open the cache in `cache_dir`, and shrink it to `SIZE_LIMIT` if the block succeeds."""
    folder = cache_dir / "wheelslim"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MachineError(f"--cache-dir {cache_dir} cannot be used: {error.strerror}") from error
    yield Cache(folder, salt)
    with suppress(OSError):
        _trim(folder)


def _trim(folder: Path) -> None:
    """Delete the least recently used entries, until the rest fit in `SIZE_LIMIT`."""
    stats = {}
    for path in folder.iterdir():
        if _ENTRY_NAME.fullmatch(path.name):
            with suppress(OSError):
                stats[path] = path.stat()
    total = 0
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime_ns):
        total += max(stats[path].st_size, _DISK_BLOCK)
        if total > SIZE_LIMIT:
            with suppress(OSError):
                path.unlink()


def _checksum(path: Path, pieces: Sequence[Piece]) -> bytes:
    """Hash an entry together with its file name, so that a renamed entry fails its checksum."""
    return joined([path.name.encode(), *pieces]).fingerprint()
