"""Deflate each distinct content once."""

from __future__ import annotations

from collections.abc import Iterable

from wheelslim.core.options import LEVELS
from wheelslim.core.rewrite import Content
from wheelslim.core.workspace import Workspace
from wheelslim.support.spans import Span
from wheelslim.wheel.compress import deflate_all

STRONGEST = LEVELS["max"].deflate


class Deflater:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._done: dict[tuple[bytes, int], Span] = {}

    def prepare(self, contents: Iterable[Content], level: int) -> None:
        """Compress in parallel what has not been compressed yet."""
        todo = {(c.digest, level): c.data for c in contents if (c.digest, level) not in self._done}
        workers, spool = self._workspace.workers, self._workspace.spool
        spans = deflate_all(list(todo.values()), level, workers, spool)
        self._done |= zip(todo, spans, strict=True)

    def deflated(self, content: Content, level: int) -> Span:
        self.prepare([content], level)
        return self._done[content.digest, level]

    def fits(self, content: Content, level: int, size: int) -> bool:
        """Whether it zips to `size` or less. If not at `level`, a stronger one stands in for it."""
        for stronger in sorted(levels.deflate for levels in LEVELS.values()):
            if stronger > level and len(self.deflated(content, level)) > size:
                self._done[content.digest, level] = self.deflated(content, stronger)
        return len(self.deflated(content, level)) <= size
