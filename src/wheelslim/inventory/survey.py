"""Decode each slice once, in parallel, to learn what plans and reports will ask about it.

They ask three things: how large the slice's code is, whether any of its kernels does work, and what
its hash is. The hash is used to find duplicate cubins.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from wheelslim.errors import MalformedError, in_wheel
from wheelslim.formats.containers import Container, Slice, working_memory
from wheelslim.formats.cuda.twins import CubinIdentity, identify
from wheelslim.formats.kernels import code_size, has_only_stubs
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.twin_index import cubins_by_capability, possible_twins
from wheelslim.support.workers import Workers


def survey_slices(inventory: Inventory, workers: Workers) -> None:
    """Decode the slices in parallel, and store what is found in each library's `KernelIndex`.

    Without this, a plan or a report would decode them one at a time, as it needs them.
    """
    batches = [batch for batch in inventory.batches() if not batch.located.is_host_data]
    to_identify: set[Slice] = set()
    for library in inventory.libraries:
        for located in library.containers:
            to_identify |= possible_twins(cubins_by_capability(located.container.slices))
    jobs = [
        _Job(replace(located.container, slices=slices), to_identify.intersection(slices))
        for _, located, slices in batches
    ]
    with in_wheel(inventory.source.path):
        results = workers.map("check", _survey, jobs, _Job.memory, picklable=True)
    for batch, batch_facts in zip(batches, results, strict=True):
        kernels = batch.library.kernels
        for slice_, facts in zip(batch.slices, batch_facts, strict=False):
            kernels.note_code_size(slice_, facts.code_size)
            if not facts.has_only_stubs:
                kernels.note_work(slice_)
            if facts.identity:
                kernels.twins[slice_] = facts.identity


class _Job(NamedTuple):
    """The slices that a worker is to decode together."""

    container: Container  # a copy with only those slices, so that it is quick to send
    to_identify: set[Slice]  # the cubins to hash, because they may be duplicates

    def memory(self) -> int:
        return working_memory(self.container, self.container.slices)


class _SliceFacts(NamedTuple):
    has_only_stubs: bool
    code_size: int
    identity: CubinIdentity | None


def _survey(job: _Job) -> list[_SliceFacts]:
    """Return the facts about each slice of a job, or an empty list if any slice is malformed."""
    slices = job.container.slices
    try:
        return [
            _SliceFacts(
                has_only_stubs(slice_, content),
                code_size(slice_, content),
                identify(content) if slice_ in job.to_identify else None,
            )
            for slice_, content in zip(slices, job.container.contents(slices), strict=True)
        ]
    except MalformedError:
        return []  # the fault is reported when the slice is encoded or checked
