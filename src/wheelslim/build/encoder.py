"""Encode slices in parallel, and remember them, so that a second plan costs little."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from wheelslim.build.model import SetbackError
from wheelslim.errors import MalformedError
from wheelslim.gpu.encoding import Encoded, Encoding
from wheelslim.gpu.memory import working_memory
from wheelslim.gpu.model import Container, Slice
from wheelslim.gpu.writers import writer_for
from wheelslim.inventory.left_alone import Cause, LeftAlone
from wheelslim.options.model import LEVELS, Effort
from wheelslim.plan.model import LibraryPlan, SlicePlan
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace

EncodedBatches = Mapping[tuple[Slice, ...], Encoded]
_SMALLEST_SPOOLED = 512


class _Task(NamedTuple):
    container: Container
    batch: tuple[Slice, ...]
    encoding: Encoding | None

    def memory(self) -> int:
        level = self.encoding.zstd_level if self.encoding else 0
        return working_memory(self.container, self.batch, level)


def encoding_for(plan: SlicePlan, effort: Effort) -> Encoding | None:
    """How to encode a slice with this plan. None leaves its bytes as they are."""
    if not plan.codec:
        return None
    levels = LEVELS[effort]
    return Encoding(plan.codec, levels.lz4, levels.zstd, plan.strip_debug, effort == "fast")


class Encoder:
    """Encodes the slices that plans keep, none of them twice."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._done: dict[_Task, Encoded | MalformedError] = {}

    def encode(
        self, plans: Iterable[LibraryPlan], effort: Effort
    ) -> dict[LibraryPlan, EncodedBatches]:
        """The kept slices of each plan. Raises `SetbackError` if some do not decode."""
        tasks = {plan: list(_tasks(plan, effort)) for plan in plans}
        todo = list({t: None for own in tasks.values() for t in own if t not in self._done})
        results = self._workspace.workers.map("encode", self._encode, todo, _Task.memory)
        self._done |= zip(todo, results, strict=True)
        encoded: dict[LibraryPlan, dict[tuple[Slice, ...], Encoded]] = {plan: {} for plan in tasks}
        setbacks: dict[str, LeftAlone] = {}
        for plan, own in tasks.items():
            for task in own:
                if isinstance(result := self._done[task], Encoded):
                    encoded[plan][task.batch] = result
                else:
                    reason = LeftAlone(Cause.MALFORMED, str(result))
                    setbacks = dict.fromkeys(plan.library.names, reason) | setbacks
        if setbacks:
            raise SetbackError(setbacks)
        return dict(encoded)

    def _encode(self, task: _Task) -> Encoded | MalformedError:
        try:
            encoded = writer_for(task.container).encode(task.batch, task.encoding)
        except MalformedError as error:
            return error.with_traceback(None)
        spool = self._workspace.spool
        pieces = (
            piece
            if isinstance(piece, Span) or len(piece) < _SMALLEST_SPOOLED
            else spool.append(piece)
            for piece in encoded.pieces
        )
        return replace(encoded, pieces=tuple(pieces))


def _tasks(plan: LibraryPlan, effort: Effort) -> Iterator[_Task]:
    for located, kept in () if plan.left_alone else plan.after.kept.items():
        for batch in located.container.batches(kept):
            encoding = encoding_for(plan.slices[batch[0]], effort) if batch else None
            yield _Task(located.container, batch, encoding)
