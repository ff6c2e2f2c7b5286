"""Encode slices in parallel, and remember them, so that a second plan costs little."""

from __future__ import annotations

import struct
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain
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
from wheelslim.inventory.library import Library
from wheelslim.options.model import LEVELS, Effort
from wheelslim.plan.model import LibraryPlan, SlicePlan
from wheelslim.support.cache import Cache
from wheelslim.support.scratch import Scratch
from wheelslim.support.sizes import MIB
from wheelslim.support.spans import Piece, Span, joined, total_size
from wheelslim.support.workspace import Workspace

EncodedBatches = Mapping[tuple[Slice, ...], Encoded]
_SMALLEST_SPOOLED = 512
_WORTH_SAMPLING = 128 * MIB  # of decoded slices
_SAMPLED_SHARE, _SMALLEST_SAMPLE, _LARGEST_SAMPLE = 6, 8, 96
_SMALLEST_GAIN = 0.001
_CODECS: tuple[Codec, ...] = get_args(Codec)
_FACTS = struct.Struct("<BQdQQ")


class _Task(NamedTuple):
    container: Container
    batch: tuple[Slice, ...]
    encoding: Encoding | None

    def memory(self) -> int:
        level = self.encoding.zstd_level if self.encoding else 0
        return working_memory(self.container, self.batch, level)

    def at_fast_effort(self) -> _Task:
        """The same task, but leaving a slice as it is unless its content changes."""
        return self._replace(encoding=self.encoding and replace(self.encoding, only_changed=True))

    def identity(self) -> Span | None:
        """Equal bytes for tasks with the same result. None for one that is too quick to share."""
        origin = writer_for(self.container).origin(self.batch)
        if not (origin and self.encoding):
            return None
        entries = self.container.slices if self.container.codec != "raw" else ()
        members = [slice_.start for slice_ in self.batch if slice_.concatenation]
        settings = repr((self.encoding, [entry in self.batch for entry in entries], members))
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
        samples = {
            (plan, kind): _sample(plan.library, *kind)
            for plan in tasks
            for kind in dict.fromkeys(map(_sampled_kind, tasks[plan]))
            if kind and efforts[plan] == "default"
        }
        self._run(chain(*samples.values()))
        futile = {key for key, sample in samples.items() if sample and not self._gains(sample)}
        for plan in tasks:
            tasks[plan] = [
                task.at_fast_effort() if (plan, _sampled_kind(task)) in futile else task
                for task in tasks[plan]
            ]
        self._run(chain(*tasks.values()))
        encoded: dict[LibraryPlan, dict[tuple[Slice, ...], Encoded]] = {plan: {} for plan in tasks}
        errors: dict[LibraryPlan, MalformedError] = {}
        for plan in tasks:
            for task in tasks[plan]:
                if isinstance(result := self._done[task], Encoded):
                    encoded[plan][task.batch] = result
                else:
                    errors.setdefault(plan, result)
        return dict(encoded), errors

    def _gains(self, sample: Sequence[_Task]) -> bool:
        results = [self._done[task] for task in sample]
        after = sum(total_size(new.pieces) for new in results if isinstance(new, Encoded))
        return after < (1 - _SMALLEST_GAIN) * sum(task.batch[0].size for task in sample)

    def _run(self, wanted: Iterable[_Task]) -> None:
        tasks = [task for task in dict.fromkeys(wanted) if task not in self._done]
        identities = {task: identity for task in tasks if (identity := task.identity())}
        spans = list(identities.values())
        found = self._workers.map("encode", Span.fingerprint, spans, len, picklable=True)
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
        results = self._workers.map(
            "encode", self._encode, jobs, lambda j: j.memory, picklable=True
        )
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


def _sampled_kind(task: _Task) -> tuple[bool, Encoding] | None:
    """zstd may have been run harder than we would, so it is tried on a sample first."""
    is_zstd = task.encoding and task.container.codec == "raw" and task.batch[0].codec == "zstd"
    return (task.batch[0].is_ptx, task.encoding) if is_zstd and task.encoding else None


def _sample(library: Library, is_ptx: bool, encoding: Encoding) -> list[_Task]:
    """Slices at even steps through the bytes of their kind. None if there are few.

    Slices that a plan drops count too, so that all plans give a slice the same bytes.
    """
    every = (_Task(at.container, (s,), encoding) for at, s in library.slices() if not s.opaque)
    tasks = [task for task in every if _sampled_kind(task) == (is_ptx, encoding)]
    count = min(len(tasks) // _SAMPLED_SHARE, _LARGEST_SAMPLE)
    content = sum(task.batch[0].content_size for task in tasks)
    if count < _SMALLEST_SAMPLE or content < _WORTH_SAMPLING:
        return []
    ends = list(accumulate(task.batch[0].size for task in tasks))
    return [tasks[bisect(ends, ends[-1] * (step + 0.5) / count)] for step in range(count)]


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
