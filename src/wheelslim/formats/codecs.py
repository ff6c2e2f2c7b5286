"""Compress and decompress slices with LZ4, zstd and zlib.

A header can claim any decompressed size, so the claim is checked before memory is allocated.
"""

from __future__ import annotations

import io
import threading
import zlib
from functools import cache
from typing import Literal

import deflate
import zstandard

from wheelslim.errors import MalformedError
from wheelslim.support import lz4_block
from wheelslim.support.limits import MAX_SLICE_BYTES

# zlib is for HIP bundles alone. "concat" marks the members of a concatenated slice.
Codec = Literal["raw", "lz4", "zstd", "zlib", "concat"]

DRIVER_WINDOW_LOG = 23  # 8 MiB, the largest window that NVIDIA's own tools write
_WHOLE_WINDOW_LOG = 27
_MIN_WINDOW_LOG = 10
_MAX_REUSED_LEVEL = 9  # the tables of higher zstd levels are too large for an idle thread to hold
_LZ4_MAX_RATIO = 255
_ZSTD_STEP = 32 * 2**20  # bytes that are decompressed at a time


def check_claimed_size(size: int) -> None:
    """Raise `MalformedError` if a slice's claimed decompressed size exceeds `MAX_SLICE_BYTES`."""
    if size > MAX_SLICE_BYTES:
        raise MalformedError(
            f"a slice claims to decompress to {size:,} bytes, "
            f"which is over wheelslim's limit of {MAX_SLICE_BYTES:,}"
        )


def decode(codec: Codec, data: bytes, size: int) -> bytes:
    """Return `data` decompressed. Raw data is returned unchanged.

    Raise `MalformedError` if compressed data is corrupt, or does not give exactly `size` bytes.
    """
    if codec == "raw":
        return data
    check_claimed_size(size)
    decoder = {"lz4": _decode_lz4, "zstd": _decode_zstd, "zlib": _decode_zlib}[codec]
    try:
        content = decoder(data, size)
    except (lz4_block.Lz4Error, zstandard.ZstdError, zlib.error) as error:
        raise MalformedError(f"a slice's {codec} data does not decompress") from error
    if len(content) != size:
        raise MalformedError(
            f"a slice's {codec} data does not decompress to its declared size of {size:,} bytes"
        )
    return content


def _decode_lz4(data: bytes, size: int) -> bytes:
    if size > len(data) * _LZ4_MAX_RATIO:
        return b""  # the claim is impossible, and `decode` reports the wrong size
    return lz4_block.decompress(data, size)


def _decode_zstd(data: bytes, size: int) -> bytes:
    """Decompress a zstd frame in steps, stopping once it has given more than `size` bytes."""
    reader = zstandard.ZstdDecompressor(max_window_size=2**31).stream_reader(data)
    limit = size + 1  # one byte more, to notice a frame that holds too much
    # A BytesIO grows in place and hands its bytes over, where joining parts would hold them twice.
    content = io.BytesIO(reader.read(min(limit, _ZSTD_STEP)))
    content.seek(0, io.SEEK_END)
    while content.tell() < limit:
        part = reader.read(min(limit - content.tell(), _ZSTD_STEP))
        if not part:
            break
        content.write(part)
    return content.getvalue()


def _decode_zlib(data: bytes, size: int) -> bytes:
    inflater = zlib.decompressobj()
    content = inflater.decompress(data, size + 1)
    if len(content) == size and not inflater.eof:
        raise zlib.error("the stream is cut short")
    return content


def encode_zlib(content: bytes, level: int) -> bytes:
    """Return `content` as a zlib stream. `level` is one of libdeflate's, from 1 to 12."""
    return bytes(deflate.zlib_compress(content, level))


def encode_lz4(content: bytes, level: int) -> bytes:
    """Return `content` as an LZ4 block. Level 0 is the fast encoder, and the others are LZ4-HC."""
    return lz4_block.compress(content, level)


class _Compressors(threading.local):
    """A cache of zstd compressors, one for each thread and level.

    At a low level, setting up a new compressor for each slice would take a tenth of the time.
    """

    def __init__(self) -> None:
        self.for_level = cache(self._new)

    @staticmethod
    def _new(level: int) -> zstandard.ZstdCompressor:
        parameters = zstandard.ZstdCompressionParameters(
            compression_level=level, window_log=DRIVER_WINDOW_LOG
        )
        return zstandard.ZstdCompressor(compression_params=parameters)


_compressors = _Compressors()


def encode_zstd(content: bytes, level: int, whole_window: bool = False) -> bytes:
    """Return `content` as a zstd frame.

    The window is at most 8 MiB, as in NVIDIA's own fatbins. `whole_window` allows up to 128 MiB,
    for HIP bundles, which clang also compresses with a large window.
    """
    if level <= _MAX_REUSED_LEVEL and not whole_window:
        return _compressors.for_level(level).compress(content)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        level,
        source_size=len(content),
        window_log=_window_log(len(content), whole_window),
        enable_ldm=whole_window,
    )
    return zstandard.ZstdCompressor(compression_params=parameters).compress(content)


def zstd_memory(size: int, level: int, whole_window: bool = False) -> int:
    """Estimate the bytes that the zstd encoder allocates to compress `size` bytes at `level`.

    At the highest levels, this is far more than the input itself.
    """
    window = 2 ** _window_log(size, whole_window)
    parameters = zstandard.ZstdCompressionParameters.from_level(level, source_size=window)
    return parameters.estimated_compression_context_size()


def _window_log(size: int, whole_window: bool) -> int:
    """Return the base-2 logarithm of the zstd window to use for an input of `size` bytes."""
    needed = max(_MIN_WINDOW_LOG, (size - 1).bit_length())
    return min(needed, _WHOLE_WINDOW_LOG if whole_window else DRIVER_WINDOW_LOG)
