"""Decode each slice once, in parallel, to find twins, stubs and the size of its code."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from wheelslim.errors import MalformedError, in_wheel
from wheelslim.formats.containers import Container, Slice, working_memory
from wheelslim.formats.cuda.twins import CubinIdentity, identify
from wheelslim.formats.kernels import code_size, has_only_stubs
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.kernel_index import cubins_by_capability, possible_twins
from wheelslim.support.workers import Workers


def survey_slices(inventory: Inventory, workers: Workers) -> None:
    """Fill the libraries' indexes, so that no plan or report has to wait for a slice."""
    batches = [batch for batch in inventory.batches() if not batch.located.is_host_data]
    twins = possible_twins(
        cubins
        for library in inventory.libraries
        for located in library.containers
        for cubins in cubins_by_capability(located.container.slices)
    )
    jobs = [
        _Job(replace(located.container, slices=slices), twins.intersection(slices))
        for _, located, slices in batches
    ]
    with in_wheel(inventory.source.path):
        results = workers.map("check", _survey, jobs, _Job.memory, picklable=True)
    for (library, _, slices), found in zip(batches, results, strict=True):
        for slice_, (only_stubs, size, identity) in zip(slices, found, strict=False):
            library.kernels.note_code_size(slice_, size)
            if not only_stubs:
                library.kernels.note_work(slice_)
            if identity:
                library.kernels.twins[slice_] = identity


class _Job(NamedTuple):
    batch: Container  # with only the slices that are decoded together, so that it is quick to send
    to_identify: set[Slice]

    def memory(self) -> int:
        return working_memory(self.batch, self.batch.slices)


class _Found(NamedTuple):
    has_only_stubs: bool
    code_size: int
    identity: CubinIdentity | None


def _survey(job: _Job) -> list[_Found]:
    """Return what is found in each slice, or nothing if one is malformed."""
    slices = job.batch.slices
    try:
        return [
            _Found(
                has_only_stubs(s, content),
                code_size(s, content),
                identify(content) if s in job.to_identify else None,
            )
            for s, content in zip(slices, job.batch.contents(slices), strict=True)
        ]
    except MalformedError:
        return []  # whoever encodes or checks the slice reports that
