"""Compare the cubins of a whole input in parallel, so that no plan has to wait for one."""

from __future__ import annotations

from collections.abc import Iterable

from wheelslim.inventory.inventory import Batch
from wheelslim.inventory.library import Library
from wheelslim.inventory.twin_index import possible_twins
from wheelslim.support.workers import Workers


def find_twins(libraries: Iterable[Library], workers: Workers) -> None:
    """Fill the index of twins of each library."""
    batches = [
        Batch(library, located, (slice_,))
        for library in libraries
        for located in library.containers
        if not (library.left_alone or located.stray)
        for slice_ in possible_twins([located.container])
    ]

    def learn(batch: Batch) -> None:
        for slice_ in batch.slices:
            batch.library.kernels.twins.learn(slice_)

    workers.map("twins", learn, batches, Batch.memory)
