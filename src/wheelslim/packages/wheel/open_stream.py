"""Reopen a finished deflate stream, so that another can follow it as part of the same one.

libdeflate makes smaller streams than zlib, and sooner, but marks the last block of each as final.
That mark is one bit, and no binding tells where it lies. So an inflater narrows the place down,
and then proves the edit.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeAlias

from zlib_ng import zlib_ng

Inflater: TypeAlias = Any  # zlib_ng's stubs lack its `copy`

EMPTY_BLOCK = b"\0\0\0\xff\xff"  # a stored one, which ends on a byte boundary
# The empty block's three header bits are zeros, and may fit in the padding of the byte before it.
_ENDINGS = (EMPTY_BLOCK[1:], EMPTY_BLOCK)
_PROBE, _PROBE_CONTENT = b"\x01\x01\x00\xfe\xff!", b"!"  # a final stored block
_LONGEST_BLOCK, _LONGEST_STORED = 320_000, 2**16
_SEARCHED = 8192  # bytes at a time, from the end
_STEP = 16  # bytes: more than any symbol takes, and less than half of a usual block header


def reopened(stream: bytes, content: bytes) -> bytes | None:
    """The `stream` of `content` without a final block. None if that block is not found."""
    head, tail = stream[:-_LONGEST_BLOCK], stream[-_LONGEST_BLOCK:]
    at_tail, done = _advanced(zlib_ng.decompressobj(-15), head)
    for place in _near_last_header(at_tail, tail, content):
        start = max(0, place - _STEP)
        inflater, more = _advanced(at_tail, tail[:start])
        expected = content[done + more :] + _PROBE_CONTENT
        for edited in _possible_edits(tail[start:]):
            if _inflates_to(inflater, edited + _PROBE, expected):
                return head + tail[:start] + edited
    return None


def _advanced(inflater: Inflater, data: bytes) -> tuple[Inflater, int]:
    """A copy of the inflater that has read `data`, and how many bytes that gave."""
    copy = inflater.copy()
    pieces = (data[start : start + _SEARCHED] for start in range(0, len(data), _SEARCHED))
    return copy, sum(len(copy.decompress(piece)) for piece in pieces)


def _near_last_header(at_tail: Inflater, tail: bytes, content: bytes) -> Iterator[int]:
    """Where the last block's header is, to within a step: if it is stored, and if it is coded."""
    lengths = range(1, min(len(tail), _LONGEST_STORED) + 1)
    if stored := bisect_left(lengths, True, key=lambda size: not content.endswith(tail[-size:])):
        yield len(tail) - stored
    # While an inflater reads the code tables in a block's header, it gives nothing.
    inflaters = {0: at_tail.copy()}
    for last, start in pairwise(range(0, len(tail), _SEARCHED)):
        inflaters[start], _ = _advanced(inflaters[last], tail[last:start])
    for start, inflater in reversed(inflaters.items()):
        steps = range(start, min(start + _SEARCHED, len(tail) - _STEP), _STEP)
        silent = {place for place in steps if not inflater.decompress(tail[place : place + _STEP])}
        yield from sorted((place for place in silent if place - _STEP not in silent), reverse=True)


def _possible_edits(rest: bytes) -> Iterator[bytes]:
    """`rest` with each early bit cleared that could be the mark, and with each ending."""
    start = rest[: 2 * _STEP]
    bits = int.from_bytes(start, "little")
    for bit in range(8 * len(start)):
        if bits >> bit & 0b11 == 0b01:  # final, and either stored or with code tables
            edited = (bits ^ 1 << bit).to_bytes(len(start), "little") + rest[len(start) :]
            yield from (edited + ending for ending in _ENDINGS)


def _inflates_to(inflater: Inflater, data: bytes, expected: bytes) -> bool:
    copy = inflater.copy()
    try:
        content = copy.decompress(data, len(expected) + 1)
    except zlib_ng.error:  # type: ignore[misc]
        return False
    return content == expected and copy.eof and not copy.unused_data
