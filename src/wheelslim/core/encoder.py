"""Encode slices in parallel, and remember them, so that a second plan costs little."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from wheelslim.core.library import Library, Placed
from wheelslim.core.plan import LibraryPlan
from wheelslim.core.workspace import Workspace
from wheelslim.errors import MalformedError
from wheelslim.gpu.model import Encoded, Encoding, Slice
from wheelslim.support.spans import Span


class Job(NamedTuple):
    placed: Placed
    batch: tuple[Slice, ...]
    encoding: Encoding | None

    def memory(self) -> int:
        level = self.encoding.zstd_level if self.encoding else 0
        return self.placed.container.working_memory(self.batch, level)


def jobs_for(plan: LibraryPlan, placed: Placed) -> Iterator[Job]:
    encoding = None if placed.stray else plan.options.encoding
    for batch in placed.container.batches(plan.after.kept[placed]):
        yield Job(placed, batch, encoding)


class Encoder:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._done: dict[Job, Encoded] = {}

    def __getitem__(self, job: Job) -> Encoded:
        return self._done[job]

    def prepare(self, plans: Iterable[LibraryPlan]) -> dict[Library, str]:
        """Encode what the plans keep. Returns the libraries that turned out to be malformed."""
        owners = {
            job: plan.library
            for plan in plans
            if not plan.frozen
            for placed in plan.after.kept
            for job in jobs_for(plan, placed)
            if job not in self._done
        }
        results = self._workspace.workers.map("encode", self._encode, list(owners), Job.memory)
        malformed: dict[Library, str] = {}
        for (job, library), result in zip(owners.items(), results, strict=True):
            if isinstance(result, Encoded):
                self._done[job] = result
            else:
                malformed.setdefault(library, result)
        return malformed

    def _encode(self, job: Job) -> Encoded | str:
        try:
            encoded = job.placed.container.encode(job.batch, job.encoding)
        except MalformedError as error:
            return str(error)
        spool = self._workspace.spool
        pieces = (
            p if isinstance(p, Span) or len(p) < 512 else spool.append(p) for p in encoded.pieces
        )
        return replace(encoded, pieces=tuple(pieces))
