"""Which cubins can go because every GPU that loads them would fall back to a twin."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.gpus.selection import Shape, best_fits
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.library import LocatedContainer

# Whether, in this container, the first of two twins may give way to the second.
Permit = Callable[[LocatedContainer, Slice, Slice], bool]


def spare_twins(code: DeviceCode, gpus: Sequence[Gpu], permits: Permit) -> frozenset[Slice]:
    """The cubins of `code` without which each of `gpus` still loads the same instructions."""
    spare: set[Slice] = set()
    index, gpus = code.library.kernels.twins, tuple(gpus)
    for located, kept in code.kept.items():
        pairs = frozenset(
            (kept.index(gone), kept.index(instead))
            for gone, instead in index.pairs(located.container)
            if gone in kept and instead in kept and permits(located, gone, instead)
        )
        if pairs:
            shape = tuple(slice_.target for slice_ in kept)
            spare.update(kept[position] for position in _spare_positions(shape, pairs, gpus))
    return frozenset(spare)


@lru_cache(maxsize=2**12)
def _spare_positions(
    shape: Shape, pairs: frozenset[tuple[int, int]], gpus: tuple[Gpu, ...]
) -> frozenset[int]:
    """`pairs` are the positions of a cubin that may go, and of a twin that may stand in for it."""
    readings = [(gpu, apart) for gpu in gpus for apart in (False, True)]
    loaded = {reading: best_fits(shape, *reading) for reading in readings}

    def can_lose(gone: frozenset[int]) -> bool:
        rest = tuple(None if position in gone else target for position, target in enumerate(shape))
        for reading, positions in loaded.items():
            instead = best_fits(rest, *reading) if gone.intersection(positions) else None
            if instead is not None and not (
                instead
                and all((old, new) in pairs for old in gone & set(positions) for new in instead)
            ):
                return False
        return True

    # The newest and most special go first. One that goes can free another, so the search restarts.
    candidates = {old for old, _ in pairs} & {old for fits in loaded.values() for old in fits}
    order = sorted(candidates, key=lambda position: shape[position] or (), reverse=True)
    gone = frozenset[int]()
    while larger := next(filter(can_lose, (gone | {p} for p in order if p not in gone)), None):
        gone = larger
    return gone
