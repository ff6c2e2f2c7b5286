"""Bare LZ4 blocks, through whichever binding of liblz4 this Python has.

cramjam has wheels for more platforms than lz4, but its releases for Python 3.10 lack LZ4-HC.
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
            # The call below would take these bytes for a length if the block did not decode.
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

BINDING = "cramjam" if sys.version_info >= (3, 11) else "lz4"  # its distribution


def compress(content: bytes, level: int) -> bytes:
    """Level 0 is the fast encoder, and the others are LZ4-HC."""
    mode: dict[str, Any] = {"mode": "high_compression", "compression": level} if level else {}
    return bytes(_compress(content, store_size=False, **mode))


def decompress(block: bytes, size: int) -> bytes:
    """The block's content, which is at most `size` bytes."""
    return bytes(_decompress(block, size))
