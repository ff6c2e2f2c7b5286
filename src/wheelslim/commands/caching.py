"""Open the compression cache for the commands that write, `repair` and `split`."""

from __future__ import annotations

from pathlib import Path

from blake3 import blake3

from wheelslim.support.cache import Cache
from wheelslim.support.workspace import Invocation

_SOURCE_FOLDER = Path(__file__).parents[1]


def open_cache(invocation: Invocation, cache_dir: Path | None) -> Cache | None:
    """Return the cache in `cache_dir`, or None if no folder was given."""
    return invocation.cache(cache_dir, _code_digest) if cache_dir else None


def _code_digest() -> bytes:
    """Hash wheelslim's source and its compressors' versions.

    Cached data is valid only while this hash stays the same.
    """
    # These are slow to import, and only a run with a cache needs their versions.
    from importlib.metadata import version

    import zstandard
    from zlib_ng import zlib_ng

    from wheelslim.support import lz4_block

    encoders = ("deflate", lz4_block.BINDING, "zlib-ng", "zstandard")
    native = (zstandard.ZSTD_VERSION, zlib_ng.ZLIBNG_RUNTIME_VERSION)
    digest = blake3(repr((native, *map(version, encoders))).encode())
    for path in sorted(_SOURCE_FOLDER.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()
