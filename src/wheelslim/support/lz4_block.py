"""Compress and decompress raw LZ4 blocks, which have no frame and no size prefix.

Python 3.11 and later use cramjam, which has wheels for more platforms than the lz4 package. Python
3.10 uses lz4, because cramjam's releases for Python 3.10 lack LZ4-HC.
"""

from __future__ import annotations

import io
import sys
from typing import Any

if sys.version_info >= (3, 11):
    from cramjam import DecompressionError as Lz4Error
    from cramjam import lz4

    _compress = lz4.compress_block

    def _decompress(block: bytes, size: int) -> bytes:
        if int.from_bytes(block[:4], "little") <= size:
            # If such a block is malformed, `decompress_block_into` tries again with its first four
            # bytes as a size prefix. Adding the real prefix leaves no room for that guess.
            return bytes(lz4.decompress_block(size.to_bytes(4, "little") + block))
        # A BytesIO hands its bytes over without a copy, and a slice can be hundreds of megabytes.
        output = io.BytesIO(bytes(size))
        with output.getbuffer() as view:
            written = lz4.decompress_block_into(block, view, output_len=size)
        output.truncate(written)
        return output.getvalue()

else:
    from lz4.block import LZ4BlockError as Lz4Error
    from lz4.block import compress as _compress
    from lz4.block import decompress as _decompress

__all__ = ["Lz4Error", "compress", "decompress"]

BINDING = "cramjam" if sys.version_info >= (3, 11) else "lz4"  # the distribution that is in use


def compress(content: bytes, level: int) -> bytes:
    """Return `content` as an LZ4 block. Level 0 is the fast encoder; higher levels are LZ4-HC."""
    mode: dict[str, Any] = {"mode": "high_compression", "compression": level} if level else {}
    return bytes(_compress(content, store_size=False, **mode))


def decompress(block: bytes, size: int) -> bytes:
    """Return the content of an LZ4 block. Raises Lz4Error if it is malformed or exceeds `size`."""
    return bytes(_decompress(block, size))
