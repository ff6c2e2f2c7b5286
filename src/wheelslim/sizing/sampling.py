"""Choose the slices that are measured closely, and that stand in for the rest of their kind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from wheelslim.gpu.model import Slice
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import LibraryOptions
from wheelslim.plan.codecs import allowed_codec

_PICKS = 32


def stand_ins(inventory: Inventory) -> dict[Slice, Sequence[Slice]]:
    """Each slice that need not be measured, with the slices that speak for it."""
    kinds = defaultdict(list)
    for library, located, slice_ in inventory.slices():
        if not (located.stray or slice_.opaque):
            codec = allowed_codec(located, slice_, LibraryOptions())
            kinds[library, slice_.target, slice_.codec, codec].append(slice_)
    found: dict[Slice, Sequence[Slice]] = {}
    for slices in kinds.values():
        stride = sum(slice_.size for slice_ in slices) // _PICKS
        small = sorted((s for s in slices if s.size < stride), key=lambda s: s.size)
        if len(small) > _PICKS:
            stride = min(stride, sum(s.size for s in small) // (_PICKS // 2))
            picks = by_size(small, stride, lambda s: s.size)
            found |= {slice_: picks for slice_ in small if slice_ not in picks}
    return found


def by_size(slices: Sequence[Slice], stride: int, size: Callable[[Slice], int]) -> list[Slice]:
    """The slice at every `stride` bytes, so that each pick speaks for as many bytes."""
    picks, position = [], stride // 2
    for slice_ in slices:
        count, position = divmod(position + size(slice_), max(stride, 1))
        picks += [slice_] * count
    return picks
