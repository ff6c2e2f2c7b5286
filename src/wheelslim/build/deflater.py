"""Deflate each distinct content once at each level."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from wheelslim.build.model import Content
from wheelslim.options.model import LEVELS
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace
from wheelslim.wheel.compress import deflate_all

STRONGEST = LEVELS["max"].deflate


class Deflater:
    """Compresses in parallel, into the workspace's spool."""

    def __init__(self, workspace: Workspace, cache_dir: Path | None = None) -> None:
        self._workspace = workspace
        self._done: dict[tuple[bytes, int], Span] = {}

    def deflate(self, contents: Iterable[Content], level: int) -> dict[Content, Span]:
        """Each content as a deflate stream."""
        keys = {content: (content.digest, level) for content in contents}
        todo = {key: content.data for content, key in keys.items() if key not in self._done}
        workers, spool = self._workspace.workers, self._workspace.spool
        self._done |= zip(
            todo, deflate_all(list(todo.values()), level, workers, spool), strict=True
        )
        return {content: self._done[key] for content, key in keys.items()}

    def deflate_within(self, limits: Mapping[Content, int], level: int) -> dict[Content, Span]:
        """The same, but at stronger levels for each content that would be over its limit."""
        streams = self.deflate(limits, level)
        for stronger in sorted(own.deflate for own in LEVELS.values() if own.deflate > level):
            over = [content for content, limit in limits.items() if len(streams[content]) > limit]
            streams |= self.deflate(over, stronger)
        return streams
