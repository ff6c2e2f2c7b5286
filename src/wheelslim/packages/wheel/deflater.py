"""Deflate members in chunks that workers share, each distinct content once at each level."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import deflate
from zlib_ng import zlib_ng

from wheelslim.formats.cuda import fatbin
from wheelslim.options.model import LEVELS
from wheelslim.packages.wheel.open_stream import EMPTY_BLOCK, reopened
from wheelslim.packing.model import Content
from wheelslim.support.cache import Cache
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace

STRONGEST = LEVELS["max"].deflate
_SMALLEST_CACHED = 2**14
STRETCH = 4 * 2**20


class Deflater:
    """Compresses in parallel, into the workspace's spool."""

    def __init__(self, workspace: Workspace, cache_dir: Path | None = None) -> None:
        self._workspace = workspace
        self._cache = Cache(cache_dir, workspace) if cache_dir else None
        self._done: dict[tuple[int, bytes], Span] = {}

    def deflate(self, contents: Iterable[Content], level: int) -> dict[Content, Span]:
        """Each content as a deflate stream."""
        keys = {content: (level, content.digest) for content in contents}
        todo = {key: content.data for content, key in keys.items() if key not in self._done}
        # Builds for several Pythons hold the same device code, each at an offset of its own.
        cut = {key: stretches(data, fatbin.MAGIC) for key, data in todo.items()}
        # A stretch cannot refer to the one before it. One level more makes up for that.
        stronger = min(level + 1, STRONGEST)
        jobs = [(part, stronger if len(own) > 1 else level) for own in cut.values() for part in own]
        streams = iter(
            self._workspace.workers.map(
                "pack", lambda job: self._deflate(*job), jobs, lambda job: 3 * len(job[0].data)
            )
        )
        for key, own in cut.items():
            self._done[key] = Span.of_parts(list(islice(streams, len(own))))
        if self._cache:
            self._cache.trim()
        return {content: self._done[key] for content, key in keys.items()}

    def deflate_within(self, limits: Mapping[Content, int], level: int) -> dict[Content, Span]:
        """The same, but at stronger levels for each content that would be over its limit."""
        streams = self.deflate(limits, level)
        for stronger in sorted(own.deflate for own in LEVELS.values() if own.deflate > level):
            over = [content for content, limit in limits.items() if len(streams[content]) > limit]
            streams |= self.deflate(over, stronger)
        return streams

    def _deflate(self, stretch: Stretch, level: int) -> Span:
        content, spool = stretch.data.read(), self._workspace.spool
        if not self._cache or len(content) < _SMALLEST_CACHED:
            return spool.append(deflated(content, stretch.is_last, level))
        key = b"deflate %d %d %b" % (level, stretch.is_last, hashlib.sha256(content).digest())
        if not (stream := self._cache.get(key)):
            stream = spool.append(deflated(content, stretch.is_last, level))
            self._cache.put(key, [stream])
        return stream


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
