"""Deflate each distinct content once at each level."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from wheelslim.build.cache import Cache
from wheelslim.build.model import Content
from wheelslim.options.model import LEVELS
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace
from wheelslim.wheel.compress import deflate_all

STRONGEST = LEVELS["max"].deflate
_SMALLEST_CACHED = 2**14


class Deflater:
    """Compresses in parallel, into the workspace's spool."""

    def __init__(self, workspace: Workspace, cache_dir: Path | None = None) -> None:
        self._workspace = workspace
        self._cache = Cache(cache_dir, workspace) if cache_dir else None
        self._done: dict[bytes, Span] = {}

    def deflate(self, contents: Iterable[Content], level: int) -> dict[Content, Span]:
        """Each content as a deflate stream."""
        keys = {content: b"deflate %d %b" % (level, content.digest) for content in contents}
        todo = {key: content.data for content, key in keys.items() if key not in self._done}
        workers, spool = self._workspace.workers, self._workspace.spool
        cached = [key for key, data in todo.items() if len(data) >= _SMALLEST_CACHED]
        if self._cache:
            entries = workers.map("pack", self._cache.get, cached, lambda key: 0)
            self._done |= {key: entry for key, entry in zip(cached, entries, strict=True) if entry}
            todo = {key: data for key, data in todo.items() if key not in self._done}
        streams = deflate_all(list(todo.values()), level, workers, spool)
        self._done |= zip(todo, streams, strict=True)
        if self._cache:
            for key in todo.keys() & cached:
                self._cache.put(key, [self._done[key]])
            self._cache.trim()
        return {content: self._done[key] for content, key in keys.items()}

    def deflate_within(self, limits: Mapping[Content, int], level: int) -> dict[Content, Span]:
        """The same, but at stronger levels for each content that would be over its limit."""
        streams = self.deflate(limits, level)
        for stronger in sorted(own.deflate for own in LEVELS.values() if own.deflate > level):
            over = [content for content, limit in limits.items() if len(streams[content]) > limit]
            streams |= self.deflate(over, stronger)
        return streams
