"""Encode slices in parallel, and remember them, so that a second plan costs little."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args

from wheelslim.errors import MalformedError
from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import Container, Encoded, Encoding, Slice, working_memory
from wheelslim.formats.scan import writer_for
from wheelslim.inventory.library import Cause, LeftAlone
from wheelslim.options.model import LEVELS, Effort
from wheelslim.packing.model import SetbackError
from wheelslim.plan.model import LibraryPlan, SlicePlan
from wheelslim.support.cache import Cache
from wheelslim.support.spans import Piece, Span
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

    def digest(self) -> bytes | None:
        """Equal for tasks that have the same result. None for one that is too quick to share."""
        origin = writer_for(self.container).origin(self.batch)
        if not (origin and self.encoding):
            return None
        entries = self.container.slices if self.container.codec != "raw" else ()
        digest = hashlib.sha256(repr((self.encoding, [s in self.batch for s in entries])).encode())
        for chunk in origin.chunks():
            digest.update(chunk)
        return digest.digest()


def encoding_for(plan: SlicePlan, effort: Effort) -> Encoding | None:
    """How to encode a slice with this plan. None leaves its bytes as they are."""
    if not plan.codec:
        return None
    levels = LEVELS[effort]
    return Encoding(plan.codec, levels.lz4, levels.zstd, plan.strip_debug, effort == "fast")


class Encoder:
    """Encodes the slices that plans keep, none of them twice."""

    def __init__(self, workspace: Workspace, cache_dir: Path | None = None) -> None:
        self._workspace = workspace
        self._cache = Cache(cache_dir, workspace) if cache_dir else None
        self._by_content: dict[bytes | _Task, Encoded | MalformedError] = {}
        self._done: dict[_Task, Encoded | MalformedError] = {}

    def encode(
        self, plans: Iterable[LibraryPlan], effort: Effort
    ) -> dict[LibraryPlan, EncodedBatches]:
        """The kept slices of each plan. Raises `SetbackError` if some do not decode."""
        tasks = {plan: list(_tasks(plan, effort)) for plan in plans}
        self._run(list({t: None for own in tasks.values() for t in own if t not in self._done}))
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

    def _run(self, tasks: Sequence[_Task]) -> None:
        """Do one task of each set that has the same bytes to work from."""
        doers: dict[bytes | _Task, _Task] = {}

        def encode_if_first(task: _Task) -> bytes | _Task:
            key = task.digest() or task
            if key not in self._by_content and doers.setdefault(key, task) is task:
                self._by_content[key] = self._encode(task, key)
            return key

        keys = self._workspace.workers.map("encode", encode_if_first, tasks, _Task.memory)
        for task, key in zip(tasks, keys, strict=True):
            result = self._by_content[key]
            is_about_another = isinstance(result, MalformedError) and doers.get(key) != task
            self._done[task] = self._encode(task, task) if is_about_another else result
        if self._cache:
            self._cache.trim()

    def _encode(self, task: _Task, key: bytes | _Task) -> Encoded | MalformedError:
        writer = writer_for(task.container)
        origin = writer.origin(task.batch)
        entry = self._cache.get(key) if self._cache and isinstance(key, bytes) else None
        if entry and origin and (known := from_entry(entry, origin)):
            return known
        try:
            encoded = writer.encode(task.batch, task.encoding)
        except MalformedError as error:
            return error.with_traceback(None)
        if self._cache and origin and isinstance(key, bytes):
            self._cache.put(key, as_entry(encoded, origin))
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


def as_entry(encoded: Encoded, origin: Span) -> list[Piece]:
    """Its facts, and its bytes unless they are just the `origin` that it was made from."""
    facts = _FACTS.pack(
        _CODECS.index(encoded.codec),
        encoded.debug_removed,
        encoded.debug_share,
        encoded.debug_kept,
        encoded.zstd_saving,
    )
    return [facts, *(() if encoded.pieces == (origin,) else encoded.pieces)]


def from_entry(entry: Span, origin: Span) -> Encoded | None:
    """The reverse of `as_entry`. None if these bytes are no such entry."""
    if len(entry) < _FACTS.size:
        return None
    codec, *numbers = entry.unpack(_FACTS)
    body = entry.part(_FACTS.size) or origin
    return Encoded((body,), _CODECS[codec], *numbers) if codec < len(_CODECS) else None
