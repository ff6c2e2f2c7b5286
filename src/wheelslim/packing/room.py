"""Find the concatenated slices whose members would not fit in the library once taken apart.

Members that are compressed together take less room than apart, and a library's sections cannot
grow. Fatbins that can move share their room, so one may grow by what another gives up.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from wheelslim.formats.containers import Concatenation
from wheelslim.inventory.library import LocatedContainer
from wheelslim.packing.encoder import EncodedBatches
from wheelslim.plan.model import LibraryPlan
from wheelslim.support.spans import total_size


def cramped_concatenations(plan: LibraryPlan, encoded: EncodedBatches) -> set[Concatenation]:
    """Return the concatenated slices that have to stay whole, so that all the rest fits."""
    new_sizes = Counter(
        {
            batch[0].concatenation: total_size(new.pieces)
            for batch, new in encoded.items()
            if batch and batch[0].concatenation
        }
    )
    if not new_sizes:
        return set()
    cramped: set[Concatenation] = set()
    for neighbours in _sharing_room(plan):
        slices = (slice_ for located in neighbours for slice_ in located.container.slices)
        concatenations = {slice_.concatenation for slice_ in slices if slice_.concatenation}
        growth = {each: new_sizes[each] - len(each.stored) for each in concatenations}
        # What ordinary slices give up is not spent, or a default repair could be smaller.
        if sum(growth.values()) > 0:
            cramped.update(each for each in concatenations if growth[each] > 0)
    return cramped


def _sharing_room(plan: LibraryPlan) -> Iterator[Sequence[LocatedContainer]]:
    """Yield each run of movable containers in one section, and each other container by itself.

    Those that leave for add-ons have all the room that they need, and are left out.
    """
    host = plan.library.binary
    if host and not host.is_linked:
        # An object's symbols mark the ends of its fatbins, and can only follow those that shrink.
        yield from ([located] for located in plan.library.containers)
        return
    run: list[LocatedContainer] = []
    for located in plan.library.containers:
        if plan.detaches(located):
            continue
        if run and not (located.movable and run[-1].movable and located.region == run[-1].region):
            yield run
            run = []
        run.append(located)
    yield run
