"""Bare LZ4 blocks, through whichever binding of liblz4 this Python has.

cramjam has wheels for more platforms than lz4, but its releases for Python 3.10 lack LZ4-HC.
"""

from __future__ import annotations

import sys
from typing import Any

if sys.version_info >= (3, 11):
    from cramjam import DecompressionError as Lz4Error
    from cramjam import lz4

    _compress, _decompress = lz4.compress_block, lz4.decompress_block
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
    """At most `size` bytes. Given as an argument, cramjam would pad the result to that size."""
    return bytes(_decompress(size.to_bytes(4, "little") + block))
