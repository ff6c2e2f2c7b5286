"""Reopen a finished deflate stream, so that more blocks can be appended to it.

libdeflate compresses better and faster than zlib, but always marks its last block as final. The
mark is a single bit in that block's header, and no Python binding reports the bit's position. So
this module first uses an inflater to find roughly where the header is. It then tries clearing each
candidate bit in turn, until the edited stream inflates to the right content.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeAlias

from zlib_ng import zlib_ng

Inflater: TypeAlias = Any  # zlib_ng's stubs lack its `copy`

EMPTY_BLOCK = b"\0\0\0\xff\xff"  # an empty stored block, which ends on a byte boundary
# The empty block's three header bits are zeros, and may fit in the padding of the byte before it.
_ENDINGS = (EMPTY_BLOCK[1:], EMPTY_BLOCK)
# A final stored block and its content. It is appended to test that a stream can be continued.
_PROBE = b"\x01\x01\x00\xfe\xff!"
_PROBE_CONTENT = b"!"
_LONGEST_BLOCK = 320_000  # the last block's header is sought in this many bytes at the end
_LONGEST_STORED = 2**16  # the limit for a stored (uncompressed) block
_WINDOW = 8192  # the stream is searched backwards, this many bytes at a time
_STEP = 16  # bytes: more than any symbol takes, and less than half of a usual block header


def reopened(stream: bytes, content: bytes) -> bytes | None:
    """Return the deflate `stream` of `content`, edited so that more blocks can follow it.

    Return None if the header of the stream's final block cannot be found.
    """
    head = stream[:-_LONGEST_BLOCK]
    tail = stream[-_LONGEST_BLOCK:]
    at_tail, from_head = _advanced(zlib_ng.decompressobj(-zlib_ng.MAX_WBITS), head)
    for offset in _near_last_header(at_tail, tail, content):
        start = max(0, offset - _STEP)
        inflater, from_tail = _advanced(at_tail, tail[:start])
        expected = content[from_head + from_tail :] + _PROBE_CONTENT
        for edited in _possible_edits(tail[start:]):
            if _inflates_to(inflater, edited + _PROBE, expected):
                return head + tail[:start] + edited
    return None


def _advanced(inflater: Inflater, data: bytes) -> tuple[Inflater, int]:
    """Feed `data` to a copy of an inflater. Return the copy, and how many bytes it produced."""
    copy = inflater.copy()
    pieces = (data[start : start + _WINDOW] for start in range(0, len(data), _WINDOW))
    return copy, sum(len(copy.decompress(piece)) for piece in pieces)


def _near_last_header(at_tail: Inflater, tail: bytes, content: bytes) -> Iterator[int]:
    """Yield offsets in `tail` that may be within `_STEP` bytes of the last block's header.

    `tail` is the end of the stream. The inflater `at_tail` has read the stream up to `tail`.
    """
    # If the last block is stored, the stream and the content end in the same bytes.
    lengths = range(1, min(len(tail), _LONGEST_STORED) + 1)
    common_length = bisect_left(lengths, True, key=lambda size: not content.endswith(tail[-size:]))
    if common_length:
        yield len(tail) - common_length

    # Otherwise its header holds Huffman tables. An inflater produces no output while it reads them.
    inflaters = {0: at_tail.copy()}  # by the offset up to which each has read
    for previous, start in pairwise(range(0, len(tail), _WINDOW)):
        inflaters[start], _ = _advanced(inflaters[previous], tail[previous:start])
    for start, inflater in reversed(inflaters.items()):
        offsets = range(start, min(start + _WINDOW, len(tail) - _STEP), _STEP)
        silent = {at for at in offsets if not inflater.decompress(tail[at : at + _STEP])}
        starts_of_silence = [at for at in silent if at - _STEP not in silent]
        yield from sorted(starts_of_silence, reverse=True)


def _possible_edits(rest: bytes) -> Iterator[bytes]:
    """Yield edited copies of `rest`, the end of a deflate stream, for the caller to test.

    Each copy has a different bit near its start cleared, in case that bit marks the final block. An
    empty block is appended too, so that the stream ends on a byte boundary.
    """
    start = rest[: 2 * _STEP]
    bits = int.from_bytes(start, "little")
    for bit in range(8 * len(start)):
        if bits >> bit & 0b11 == 0b01:  # final, and either stored or with code tables
            edited = (bits ^ 1 << bit).to_bytes(len(start), "little") + rest[len(start) :]
            yield from (edited + ending for ending in _ENDINGS)


def _inflates_to(inflater: Inflater, data: bytes, expected: bytes) -> bool:
    """Return whether `data` makes the inflater produce exactly `expected`, and ends the stream."""
    copy = inflater.copy()
    try:
        content = copy.decompress(data, len(expected) + 1)
    except zlib_ng.error:  # type: ignore[misc]
        return False
    return content == expected and copy.eof and not copy.unused_data
