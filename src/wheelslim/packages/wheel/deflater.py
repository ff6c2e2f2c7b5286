"""Deflate members in chunks that workers share, each distinct content once at each level."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import deflate
from blake3 import blake3
from zlib_ng import zlib_ng

from wheelslim.formats.cuda import fatbin
from wheelslim.options.model import LEVELS
from wheelslim.packages.base import Content
from wheelslim.packages.wheel.open_stream import EMPTY_BLOCK, reopened
from wheelslim.support.cache import Cache
from wheelslim.support.scratch import Scratch
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace

STRONGEST = LEVELS["max"].deflate
CHUNK_SIZE = 4 * 2**20
_SMALLEST_CACHED = 2**14


class Chunk(NamedTuple):
    """A part of a member that is deflated by itself. The results, in order, are one stream."""

    data: Span
    is_last: bool
    level: int  # one of libdeflate's, 1 to 12


class Deflater:
    """Compresses in parallel, and remembers the results."""

    def __init__(self) -> None:
        self._done: dict[tuple[int, bytes], Span] = {}

    def deflate(
        self, contents: Iterable[Content], level: int, workspace: Workspace
    ) -> dict[Content, Span]:
        """Each content as a deflate stream."""
        keys = {content: (level, content.digest) for content in contents}
        todo = {key: content.data for content, key in keys.items() if key not in self._done}
        chunked = {key: in_chunks(data, level) for key, data in todo.items()}
        task = partial(_deflate_chunk, scratch=workspace.scratch, cache=workspace.cache)
        every_chunk = [chunk for chunks in chunked.values() for chunk in chunks]
        streams = iter(
            workspace.workers.map(
                "pack", task, every_chunk, lambda c: 3 * len(c.data), picklable=True
            )
        )
        for key, chunks in chunked.items():
            self._done[key] = Span.of_parts(list(islice(streams, len(chunks))))
        return {content: self._done[key] for content, key in keys.items()}


def in_chunks(content: Span, level: int) -> list[Chunk]:
    """Cut a large member at even steps, one of which falls on its first fatbin.

    Builds for several Pythons hold the same device code at different offsets, and so come to have
    most chunks in common.
    """
    if len(content) <= 2 * CHUNK_SIZE:
        return [Chunk(content, True, level)]
    first = next(content.find_all(fatbin.MAGIC), 0) % CHUNK_SIZE or CHUNK_SIZE
    cuts = [0, *range(first, len(content), CHUNK_SIZE), len(content)]
    # A chunk cannot refer to the one before it. One level more makes up for that.
    return [
        Chunk(content.part(start, end - start), end == len(content), min(level + 1, STRONGEST))
        for start, end in pairwise(cuts)
    ]


def _deflate_chunk(chunk: Chunk, scratch: Scratch, cache: Cache | None) -> Span:
    content, (_, is_last, level) = chunk.data.read(), chunk
    if not cache or len(content) < _SMALLEST_CACHED:
        return scratch.spool(deflated(content, is_last, level))
    key = b"deflate %d %d %b" % (level, is_last, blake3(content).digest())
    if not (stream := cache.get(key, scratch)):
        stream = scratch.spool(deflated(content, is_last, level))
        cache.put(key, [stream])
    return stream


def deflated(content: bytes, is_last: bool, level: int) -> bytes:
    """The content of one chunk as deflate blocks."""
    finished = bytes(deflate.deflate_compress(content, level))
    return finished if is_last else reopened(finished, content) or _open_by_zlib(content, level)


def _open_by_zlib(content: bytes, level: int) -> bytes:
    deflater = zlib_ng.compressobj(min(level, zlib_ng.Z_BEST_COMPRESSION), wbits=-15)
    return deflater.compress(content) + deflater.flush(zlib_ng.Z_SYNC_FLUSH)


def padded(stream: Span, extra: int) -> Span:
    """A deflate stream of the same content that is `extra` bytes longer, or up to four more."""
    return Span.of_parts([Span.of_bytes(EMPTY_BLOCK * -(-extra // len(EMPTY_BLOCK))), stream])
