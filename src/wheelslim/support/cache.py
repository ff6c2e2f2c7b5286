"""A folder that keeps the results of slow compression between runs.

Each entry is one file of plain bytes, which is named by its key, is put in place whole and starts
with a checksum. So runs share the folder without locks, and any of it may be deleted at any time.
"""

from __future__ import annotations

import hashlib
import os
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import zstandard
from zlib_ng import zlib_ng

from wheelslim.errors import MachineError, MalformedError
from wheelslim.support import lz4_block
from wheelslim.support.spans import CHUNK, Piece, Span, stream, total_size, write_file
from wheelslim.support.workspace import Workspace

SIZE_LIMIT = 2 * 2**30
_BLOCK = 4096  # what even the smallest file takes on a disk
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_OWN_FILE = re.compile(r"[0-9a-f]{64}(?:\.[0-9a-f]{32})?")
_ENCODERS = ("deflate", lz4_block.BINDING, "zlib-ng", "zstandard")
_OWN_CODE = (
    *("formats/*.py", "formats/cuda/*.py", "formats/hip/*.py", "formats/elf/tables.py"),
    *("support/*.py", "packing/encoder.py"),
    *("packages/wheel/deflater.py", "packages/wheel/open_stream.py"),
)


class Cache:
    """Bytes by key. Whatever goes wrong with an entry, it is a miss."""

    def __init__(self, folder: Path, workspace: Workspace) -> None:
        self._folder, self._workspace = folder / "wheelslim", workspace
        self._has_grown = False
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise MachineError(f"--cache-dir {folder} cannot be used: {error.strerror}") from error

    def get(self, key: bytes) -> Span | None:
        """A copy of the entry, which no other run can change."""
        path = self._path(key)
        try:
            entry = Span.of_file(path)
            stated, body = entry.read(0, _CHECKSUM_SIZE), entry.part(_CHECKSUM_SIZE)
            if len(body) <= CHUNK:
                copy = self._workspace.spool.append(body.read())
            else:
                copy = write_file(self._workspace.new_path(), body.chunks())
        except (OSError, MalformedError):
            return None
        with suppress(OSError):
            os.utime(path)
        return copy if _checksum(path, [copy]) == stated else None

    def put(self, key: bytes, pieces: Sequence[Piece]) -> None:
        """Keep these bytes, if the folder takes them."""
        if total_size(pieces) > SIZE_LIMIT // 2:
            return
        path, self._has_grown = self._path(key), True
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
        with suppress(OSError):
            try:
                write_file(unfinished, stream([_checksum(path, pieces), *pieces]))
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)

    def trim(self) -> None:
        """Delete the entries that were used longest ago, until the rest are within the limit."""
        if not self._has_grown:
            return
        self._has_grown, found = False, {}
        with suppress(OSError):
            for path in self._folder.iterdir():
                if _OWN_FILE.fullmatch(path.name):
                    with suppress(OSError):
                        found[path] = path.stat()
        total = 0
        for path in sorted(found, key=lambda path: -found[path].st_mtime_ns):
            total += max(found[path].st_size, _BLOCK)
            if total > SIZE_LIMIT:
                with suppress(OSError):
                    path.unlink()

    def _path(self, key: bytes) -> Path:
        return self._folder / hashlib.sha256(_makers() + key).hexdigest()


def _checksum(path: Path, pieces: Sequence[Piece]) -> bytes:
    """It covers the name too, so an entry is of no use under another key."""
    digest = hashlib.sha256(path.name.encode())
    for chunk in stream(pieces):
        digest.update(chunk)
    return digest.digest()


@cache
def _makers() -> bytes:
    """A digest of all the code that decides an entry's bytes."""
    from importlib.metadata import version

    native = (zstandard.ZSTD_VERSION, zlib_ng.ZLIBNG_RUNTIME_VERSION)
    digest = hashlib.sha256(repr((native, *map(version, _ENCODERS))).encode())
    for pattern in _OWN_CODE:
        for path in sorted(Path(__file__).parents[1].glob(pattern)):
            digest.update(path.read_bytes())
    return digest.digest()
