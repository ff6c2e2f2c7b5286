"""Compare the cubins of a whole input in parallel, so that no plan has to wait for one."""

from __future__ import annotations

from wheelslim.inventory.inventory import Batch, Inventory
from wheelslim.inventory.twin_index import possible_twins
from wheelslim.support.workers import Workers


def find_twins(inventory: Inventory, workers: Workers) -> None:
    """Fill the index of twins of each library."""
    batches = [
        Batch(library, located, (slice_,))
        for library in inventory.libraries
        for located in library.containers
        if not (library.left_alone or located.stray)
        for slice_ in possible_twins([located.container])
    ]

    def learn(batch: Batch) -> None:
        for slice_ in batch.slices:
            batch.library.kernels.twins.learn(slice_)

    workers.map("twins", learn, batches, Batch.memory)
