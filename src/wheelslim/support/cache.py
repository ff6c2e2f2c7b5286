"""A folder that keeps the results of slow compression between runs.

Each entry is one file of plain bytes, which is named by its key, is put in place whole and starts
with a checksum. So runs share the folder without locks, and any of it may be deleted at any time.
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
_BLOCK = 4096  # what even the smallest file takes on a disk
_CHECKSUM_SIZE = blake3.digest_size
_PACKAGE = Path(__file__).parents[1]
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(?:\.[0-9a-f]{32})?")


class Cache(NamedTuple):
    """Bytes by key. Whatever goes wrong with an entry, it is a miss."""

    folder: Path
    salt: bytes  # a digest of wheelslim's code and of its encoders' versions

    def get(self, key: bytes, scratch: Scratch) -> Span | None:
        """A copy of the entry, which no other run can change."""
        path = self._path(key)
        try:
            entry = Span.of_file(path)
            stated, body = entry.read(0, _CHECKSUM_SIZE), entry.part(_CHECKSUM_SIZE)
            copy = scratch.write(body.chunks()) if len(body) > CHUNK else scratch.spool(body.read())
        except (OSError, MalformedError):
            return None
        with suppress(OSError):
            os.utime(path)
        return copy if _checksum(path, [copy]) == stated else None

    def put(self, key: bytes, pieces: Sequence[Piece]) -> None:
        """Keep these bytes, if the folder takes them."""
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
def trimmed_afterwards(cache_dir: Path) -> Iterator[Cache]:
    """The cache under --cache-dir. It is brought within its limit afterwards."""
    folder = cache_dir / "wheelslim"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MachineError(f"--cache-dir {cache_dir} cannot be used: {error.strerror}") from error
    yield Cache(folder, _code_digest())
    with suppress(OSError):
        _trim(folder)


def _trim(folder: Path) -> None:
    """Delete the entries that were used longest ago, until the rest are within the limit."""
    found, total = {}, 0
    with os.scandir(folder) as entries:
        for entry in entries:
            if _ENTRY_NAME.fullmatch(entry.name):
                with suppress(OSError):
                    found[entry.name] = entry.stat()
    for name in sorted(found, key=lambda name: -found[name].st_mtime_ns):
        total += max(found[name].st_size, _BLOCK)
        if total > SIZE_LIMIT:
            with suppress(OSError):
                (folder / name).unlink()


def _checksum(path: Path, pieces: Sequence[Piece]) -> bytes:
    """Hash an entry together with its file name, so that it is of no use under another key."""
    return joined([path.name.encode(), *pieces]).fingerprint()


def _code_digest() -> bytes:
    """Return a digest that changes with any code that could decide an entry's bytes."""
    # These are slow to import, and only a run with a cache needs their versions.
    from importlib.metadata import version

    import zstandard
    from zlib_ng import zlib_ng

    from wheelslim.support import lz4_block

    encoders = ("deflate", lz4_block.BINDING, "zlib-ng", "zstandard")
    native = (zstandard.ZSTD_VERSION, zlib_ng.ZLIBNG_RUNTIME_VERSION)
    digest = blake3(repr((native, *map(version, encoders))).encode())
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()
