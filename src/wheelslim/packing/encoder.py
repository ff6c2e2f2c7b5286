"""Encode slices in parallel, and remember them, so that a second plan costs little."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple, get_args

from wheelslim.errors import MalformedError
from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import (
    Container,
    ContainerWriter,
    Encoded,
    Encoding,
    Slice,
    working_memory,
)
from wheelslim.formats.scan import writer_for
from wheelslim.options.model import LEVELS, Effort
from wheelslim.plan.model import LibraryPlan, SlicePlan
from wheelslim.support.cache import Cache
from wheelslim.support.scratch import Scratch
from wheelslim.support.spans import Piece, Span, joined
from wheelslim.support.workspace import Workspace

EncodedBatches = Mapping[tuple[Slice, ...], Encoded]
_SMALLEST_SPOOLED = 512
_CODECS: tuple[Codec, ...] = get_args(Codec)
_FACTS = struct.Struct("<BQdQQ")


class _Task(NamedTuple):
    container: Container
    batch: tuple[Slice, ...]
    encoding: Encoding | None

    def memory(self) -> int:
        level = self.encoding.zstd_level if self.encoding else 0
        return working_memory(self.container, self.batch, level)

    def identity(self) -> Span | None:
        """Equal bytes for tasks with the same result. None for one that is too quick to share."""
        origin = writer_for(self.container).origin(self.batch)
        if not (origin and self.encoding):
            return None
        entries = self.container.slices if self.container.codec != "raw" else ()
        settings = repr((self.encoding, [entry in self.batch for entry in entries]))
        return joined([settings.encode(), origin])


def encoding_for(plan: SlicePlan, effort: Effort) -> Encoding | None:
    """How to encode a slice with this plan. None leaves its bytes as they are."""
    if not plan.codec:
        return None
    levels = LEVELS[effort]
    return Encoding(plan.codec, levels.lz4, levels.zstd, plan.strip_debug, effort == "fast")


class Encoder:
    """Encodes the slices that plans keep. Equal slices are encoded once."""

    def __init__(self, workspace: Workspace) -> None:
        self._workers = workspace.workers
        self._encode = partial(_encode, scratch=workspace.scratch, cache=workspace.cache)
        self._by_digest: dict[bytes, Encoded] = {}
        self._done: dict[_Task, Encoded | MalformedError] = {}

    def encode(
        self, efforts: Mapping[LibraryPlan, Effort]
    ) -> tuple[dict[LibraryPlan, EncodedBatches], dict[LibraryPlan, MalformedError]]:
        """The kept slices of each plan, and the first error of each that has slices with one."""
        tasks = {plan: list(_tasks(plan, effort)) for plan, effort in efforts.items()}
        self._run([t for t in dict.fromkeys(chain(*tasks.values())) if t not in self._done])
        encoded: dict[LibraryPlan, dict[tuple[Slice, ...], Encoded]] = {plan: {} for plan in tasks}
        errors: dict[LibraryPlan, MalformedError] = {}
        for plan in tasks:
            for task in tasks[plan]:
                if isinstance(result := self._done[task], Encoded):
                    encoded[plan][task.batch] = result
                else:
                    errors.setdefault(plan, result)
        return dict(encoded), errors

    def _run(self, tasks: Sequence[_Task]) -> None:
        identities = {task: identity for task in tasks if (identity := task.identity())}
        found = self._workers.map("encode", Span.digest, [*identities.values()], len, plain=True)
        digests = dict(zip(identities, found, strict=True))
        self._do({digests.get(task, task): task for task in reversed(tasks)}.values(), digests)
        # An error names an offset, so each copy of a malformed slice needs its own.
        self._do([task for task in tasks if task not in self._done], digests)
        self._done |= {t: self._by_digest[d] for t, d in digests.items() if d in self._by_digest}

    def _do(self, tasks: Iterable[_Task], digests: Mapping[_Task, bytes]) -> None:
        todo = [task for task in tasks if digests.get(task) not in self._by_digest]
        jobs = [
            _Job(writer_for(t.container), t.batch, t.encoding, digests.get(t), t.memory())
            for t in todo
        ]
        results = self._workers.map("encode", self._encode, jobs, lambda j: j.memory, plain=True)
        for task, result in zip(todo, results, strict=True):
            self._done[task] = result
            if task in digests and isinstance(result, Encoded):
                self._by_digest[digests[task]] = result


class _Job(NamedTuple):
    """A task as a worker gets it: without the rest of a fatbin, which it would only slow down."""

    writer: ContainerWriter
    batch: tuple[Slice, ...]
    encoding: Encoding | None
    digest: bytes | None
    memory: int


def _encode(job: _Job, scratch: Scratch, cache: Cache | None) -> Encoded | MalformedError:
    writer, batch, encoding, digest, _ = job
    origin = writer.origin(batch)
    entry = cache.get(digest, scratch) if cache and digest else None
    if entry and origin and (known := _from_entry(entry, origin)):
        return known
    try:
        encoded = writer.encode(batch, encoding)
    except MalformedError as error:
        return error.with_traceback(None)
    if cache and digest and origin:
        cache.put(digest, _as_entry(encoded, origin))
    pieces = (
        piece if isinstance(piece, Span) or len(piece) < _SMALLEST_SPOOLED else scratch.spool(piece)
        for piece in encoded.pieces
    )
    return replace(encoded, pieces=tuple(pieces))


def _tasks(plan: LibraryPlan, effort: Effort) -> Iterator[_Task]:
    for located, kept in () if plan.left_alone else plan.after.kept.items():
        for batch in located.container.batches(kept):
            encoding = encoding_for(plan.slices[batch[0]], effort) if batch else None
            yield _Task(located.container, batch, encoding)


def _as_entry(encoded: Encoded, origin: Span) -> list[Piece]:
    """Its facts, and its bytes unless they are just the `origin` that it was made from."""
    facts = _FACTS.pack(
        _CODECS.index(encoded.codec),
        encoded.debug_removed,
        encoded.debug_share,
        encoded.debug_kept,
        encoded.zstd_saving,
    )
    return [facts, *(() if encoded.pieces == (origin,) else encoded.pieces)]


def _from_entry(entry: Span, origin: Span) -> Encoded | None:
    """The reverse of `_as_entry`. None if these bytes are no such entry."""
    if len(entry) < _FACTS.size:
        return None
    codec, *numbers = entry.unpack(_FACTS)
    body = entry.part(_FACTS.size) or origin
    return Encoded((body,), _CODECS[codec], *numbers) if codec < len(_CODECS) else None
