"""The encodings of slices. No claimed size is trusted with an allocation."""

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
_STRONGEST_REUSED = 9  # the tables of stronger levels are too large for an idle thread to hold
_LZ4_MAX_RATIO = 255
_ZSTD_STEP = 32 * 2**20


def check_claim(size: int) -> None:
    if size > MAX_SLICE_BYTES:
        raise MalformedError(
            f"a slice claims {size:,} bytes, over the limit of {MAX_SLICE_BYTES:,}"
        )


def decode(codec: Codec, data: bytes, size: int) -> bytes:
    if codec == "raw":
        return data
    check_claim(size)
    decoder = {"lz4": _decode_lz4, "zstd": _decode_zstd, "zlib": _decode_zlib}[codec]
    try:
        content = decoder(data, size)
    except (lz4_block.Lz4Error, zstandard.ZstdError, zlib.error) as error:
        raise MalformedError(f"a slice's {codec} data does not decompress") from error
    if len(content) != size:
        raise MalformedError(f"a slice's {codec} data does not hold the {size:,} bytes it claims")
    return content


def _decode_lz4(data: bytes, size: int) -> bytes:
    if size > len(data) * _LZ4_MAX_RATIO:
        return b""
    return lz4_block.decompress(data, size)


def _decode_zstd(data: bytes, size: int) -> bytes:
    reader = zstandard.ZstdDecompressor(max_window_size=2**31).stream_reader(data)
    most = size + 1  # one more, to notice a frame that holds too much
    # A BytesIO grows in place and hands its bytes over, where joining parts would hold them twice.
    content = io.BytesIO(reader.read(min(most, _ZSTD_STEP)))
    content.seek(0, io.SEEK_END)
    while content.tell() < most and (part := reader.read(min(most - content.tell(), _ZSTD_STEP))):
        content.write(part)
    return content.getvalue()


def _decode_zlib(data: bytes, size: int) -> bytes:
    inflater = zlib.decompressobj()
    content = inflater.decompress(data, size + 1)
    if len(content) == size and not inflater.eof:
        raise zlib.error("the stream is cut short")
    return content


def encode_zlib(content: bytes, level: int) -> bytes:
    """A zlib stream, at one of libdeflate's levels, 1 to 12."""
    return bytes(deflate.zlib_compress(content, level))


def encode_lz4(content: bytes, level: int) -> bytes:
    """Level 0 is the fast encoder, and the others are LZ4-HC."""
    return lz4_block.compress(content, level)


class _Compressors(threading.local):
    """Each thread's zstd compressors. New tables would cost a quick level a tenth of its time."""

    def __init__(self) -> None:
        self.at = cache(self._new)

    @staticmethod
    def _new(level: int) -> zstandard.ZstdCompressor:
        parameters = zstandard.ZstdCompressionParameters(
            compression_level=level, window_log=DRIVER_WINDOW_LOG
        )
        return zstandard.ZstdCompressor(compression_params=parameters)


_compressors = _Compressors()


def encode_zstd(content: bytes, level: int, whole_window: bool = False) -> bytes:
    """`whole_window` lets matches span the input, as in the HIP bundles that clang writes."""
    if level <= _STRONGEST_REUSED and not whole_window:
        return _compressors.at(level).compress(content)
    parameters = zstandard.ZstdCompressionParameters.from_level(
        level,
        source_size=len(content),
        window_log=_window_log(len(content), whole_window),
        enable_ldm=whole_window,
    )
    return zstandard.ZstdCompressor(compression_params=parameters).compress(content)


def zstd_memory(size: int, level: int, whole_window: bool = False) -> int:
    """The encoder's own tables, which at the strongest levels far outweigh its input."""
    window = 2 ** _window_log(size, whole_window)
    parameters = zstandard.ZstdCompressionParameters.from_level(level, source_size=window)
    return parameters.estimated_compression_context_size()


def _window_log(size: int, whole_window: bool) -> int:
    needed = max(10, (size - 1).bit_length())
    return min(needed, _WHOLE_WINDOW_LOG if whole_window else DRIVER_WINDOW_LOG)
