"""Deflate a member in stretches, which workers share and which fit in memory."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import deflate
from zlib_ng import zlib_ng

from wheelslim.support.spans import Span
from wheelslim.wheel.open_stream import EMPTY_BLOCK, reopened

STRETCH = 4 * 2**20


class Stretch(NamedTuple):
    """A part of a member that is deflated by itself. The results, in order, are one stream."""

    data: Span
    is_last: bool


def stretches(content: Span, landmark: bytes) -> list[Stretch]:
    """Cut a large member at even steps, one of which falls on the first `landmark` in it.

    So members that differ only before the landmark have their other stretches in common.
    """
    if len(content) <= 2 * STRETCH:
        return [Stretch(content, is_last=True)]
    first = next(content.find_all(landmark), 0) % STRETCH or STRETCH
    cuts = [0, *range(first, len(content), STRETCH), len(content)]
    return [
        Stretch(content.part(start, end - start), end == len(content))
        for start, end in pairwise(cuts)
    ]


def deflated(content: bytes, is_last: bool, level: int) -> bytes:
    """The content of one stretch as deflate blocks, at one of libdeflate's levels, 1 to 12."""
    finished = bytes(deflate.deflate_compress(content, level))
    return finished if is_last else reopened(finished, content) or _open_by_zlib(content, level)


def _open_by_zlib(content: bytes, level: int) -> bytes:
    deflater = zlib_ng.compressobj(min(level, zlib_ng.Z_BEST_COMPRESSION), wbits=-15)
    return deflater.compress(content) + deflater.flush(zlib_ng.Z_SYNC_FLUSH)


def padded(stream: Span, extra: int) -> Span:
    """A deflate stream of the same content that is `extra` bytes longer, or up to four more."""
    return Span.of_parts([Span.of_bytes(EMPTY_BLOCK * -(-extra // len(EMPTY_BLOCK))), stream])
