"""Deflate the members of a wheel in parallel, cutting large members into chunks."""

from __future__ import annotations

import math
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
_SMALLEST_CACHED = 2**14  # a smaller chunk is not worth a file in the cache


class Chunk(NamedTuple):
    """A part of a member that is deflated by itself.

    The deflated chunks of a member, concatenated in order, form one valid deflate stream.
    """

    data: Span
    is_last: bool
    level: int  # libdeflate's compression level, from 1 to 12

    def memory(self) -> int:
        """Return about how many bytes of memory it takes to deflate this chunk."""
        return 3 * len(self.data)


class Deflater:
    """A parallel compressor. It reuses its result if given the same content and level again."""

    def __init__(self) -> None:
        self._done: dict[tuple[int, bytes], Span] = {}

    def deflate(
        self, contents: Iterable[Content], level: int, workspace: Workspace
    ) -> dict[Content, Span]:
        """Return the raw deflate stream of each of `contents`, compressed at this level."""
        keys = {content: (level, content.digest) for content in contents}
        pending = {key: content.data for content, key in keys.items() if key not in self._done}
        chunked = {key: in_chunks(data, level) for key, data in pending.items()}
        all_chunks = [chunk for chunks in chunked.values() for chunk in chunks]
        task = partial(_deflate_chunk, scratch=workspace.scratch, cache=workspace.cache)
        streams = iter(
            workspace.workers.map("pack", task, all_chunks, Chunk.memory, picklable=True)
        )
        for key, chunks in chunked.items():
            self._done[key] = Span.of_parts(list(islice(streams, len(chunks))))
        return {content: self._done[key] for content, key in keys.items()}


def in_chunks(content: Span, level: int) -> list[Chunk]:
    """Cut a large member into chunks of `CHUNK_SIZE`. A small member stays a single chunk.

    The cuts are aligned to the start of the member's first fatbin. Wheels for different Pythons
    hold the same GPU code at different offsets. The alignment makes most chunks equal between those
    wheels, and equal chunks are deflated only once.
    """
    if len(content) <= 2 * CHUNK_SIZE:
        return [Chunk(content, is_last=True, level=level)]
    first_fatbin = next(content.find_all(fatbin.MAGIC), 0)
    first_cut = first_fatbin % CHUNK_SIZE or CHUNK_SIZE
    cuts = [0, *range(first_cut, len(content), CHUNK_SIZE), len(content)]
    # A chunk cannot reuse bytes of the chunk before it. One level more makes up for that loss.
    level = min(level + 1, STRONGEST)
    return [
        Chunk(content.part(start, end - start), end == len(content), level)
        for start, end in pairwise(cuts)
    ]


def _deflate_chunk(chunk: Chunk, scratch: Scratch, cache: Cache | None) -> Span:
    """Deflate one chunk into scratch space, or take the result from the cache."""
    content = chunk.data.read()
    if not cache or len(content) < _SMALLEST_CACHED:
        return scratch.spool(deflated(content, chunk.is_last, chunk.level))
    key = b"deflate %d %d %b" % (chunk.level, chunk.is_last, blake3(content).digest())
    stream = cache.get(key, scratch)
    if not stream:
        stream = scratch.spool(deflated(content, chunk.is_last, chunk.level))
        cache.put(key, [stream])
    return stream


def deflated(content: bytes, is_last: bool, level: int) -> bytes:
    """Return one chunk as deflate blocks. Unless `is_last`, more blocks can be appended."""
    finished = bytes(deflate.deflate_compress(content, level))
    if is_last:
        return finished
    return reopened(finished, content) or _open_by_zlib(content, level)


def _open_by_zlib(content: bytes, level: int) -> bytes:
    """Deflate `content` with zlib, and leave the stream open so that more blocks can follow.

    zlib compresses less well than libdeflate, but libdeflate always ends its stream.
    """
    deflater = zlib_ng.compressobj(min(level, zlib_ng.Z_BEST_COMPRESSION), wbits=-zlib_ng.MAX_WBITS)
    return deflater.compress(content) + deflater.flush(zlib_ng.Z_SYNC_FLUSH)


def padded(stream: Span, extra: int) -> Span:
    """Return a deflate stream, made at least `extra` bytes longer by empty blocks at its start."""
    block_count = math.ceil(extra / len(EMPTY_BLOCK))
    return Span.of_parts([Span.of_bytes(EMPTY_BLOCK * block_count), stream])
