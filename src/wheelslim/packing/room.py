"""Find the merged slices that cannot be separated, because the library has no room.

`nvcc --concat` compresses several slices as one. Stored separately they take more room, and a
library's sections cannot grow. But a fatbin may grow by as much as its neighbours shrink, provided
that all of them can move.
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
    """Return the `nvcc --concat` slice groups that would outgrow their space if separated."""
    new_sizes: Counter[Concatenation] = Counter()
    for batch, result in encoded.items():
        if batch and batch[0].concatenation:
            new_sizes[batch[0].concatenation] = total_size(result.pieces)
    if not new_sizes:
        return set()
    cramped: set[Concatenation] = set()
    for neighbours in _sharing_room(plan):
        slices = (slice_ for located in neighbours for slice_ in located.container.slices)
        concatenations = {slice_.concatenation for slice_ in slices if slice_.concatenation}
        growth = {each: new_sizes[each] - len(each.stored) for each in concatenations}
        # Room that ordinary slices free is not counted. If it were used up, the result could be
        # larger than that of a repair without --arch.
        if sum(growth.values()) > 0:
            cramped.update(each for each in concatenations if growth[each] > 0)
    return cramped


def _sharing_room(plan: LibraryPlan) -> Iterator[Sequence[LocatedContainer]]:
    """Yield groups of fatbins or bundles that share their space in the library.

    One member of a group may grow by as much as the others shrink. The members are neighbours in
    one section, and all can move. A fatbin that cannot move is a group by itself. Fatbins that go
    to add-ons are left out, since their size has no limit there.
    """
    binary = plan.library.binary
    if binary and not binary.is_linked:
        # In an object file, symbols mark the ends of fatbins, so no fatbin may grow.
        for located in plan.library.containers:
            yield [located]
        return
    group: list[LocatedContainer] = []
    for located in plan.library.containers:
        if plan.detaches(located):
            continue
        if group and not _can_share_room(group[-1], located):
            yield group
            group = []
        group.append(located)
    yield group


def _can_share_room(one: LocatedContainer, other: LocatedContainer) -> bool:
    return one.movable and other.movable and one.region == other.region
