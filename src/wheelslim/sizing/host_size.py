"""Estimate the size of the host wheel that `split` would leave, without building it.

The host wheel is what remains once the GPU code has moved into add-on wheels. `repair` and `show`
use the estimate to advise a split only if the host is likely to fit the size limit.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from wheelslim.formats.containers import Slice
from wheelslim.formats.joiner.parts import why_inseparable
from wheelslim.packages.folder.source import InstalledSource
from wheelslim.packages.wheel.names import Tags
from wheelslim.plan.detaching import why_it_stays
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.sizing.measure import Estimates

# What a split adds to the host wheel, in zipped bytes, with zip headers and RECORD rows. Each is
# rounded up, so that a split which would not fit is not advised.
_PER_WHEEL = 1024  # the requirements, extras and description in METADATA
_PER_LIBRARY = 6656  # the joiner, which is the small library that loads the add-ons
_PER_TARGET = 768  # a library's placeholder for each add-on, of which a target needs at most one
_PER_CONTAINER = 64  # a fatbin's or bundle's symbol, and its row in the joiner's table
_PER_SLICE = 16  # a slice's row in the joiner's table


def predict_host(plan: Plan, estimates: Estimates) -> int | None:
    """Estimate the size of the wheel once `split` has moved its GPU code into add-ons.

    Return None if no code could move, or if the input is not a Linux wheel.
    """
    source = plan.inventory.source
    if isinstance(source, InstalledSource) or not Tags.of(source.location.name).linux_machine:
        return None
    removed = plan.removals.names
    plan = plan.remaining
    libraries = []
    added = _PER_WHEEL
    for library in plan.libraries:
        containers = _movable_containers(library)
        if containers:
            moving = {slice_ for slices in containers for slice_ in slices}
            library = replace(library, after=library.after.without(moving))
            added += _loader_size(len(containers), moving)
        libraries.append(library)
    size = estimates.predict(replace(plan, libraries=tuple(libraries)))
    if size >= estimates.predict(plan):
        return None
    # The estimate starts from the size of the whole input, so subtract the members to be removed.
    estimated = {name for library in plan.libraries for name in library.names}
    gone = removed.intersection(source.files) - estimated
    return size + added - sum(source.files[name].stored_size for name in gone)


def _movable_containers(library: LibraryPlan) -> list[Sequence[Slice]]:
    """Return the kept slices of each fatbin or bundle that `split` could move out of a library."""
    if why_it_stays(library):
        return []
    return [
        slices
        for located, slices in library.after.kept.items()
        if located.movable and not why_inseparable(located.container)
    ]


def _loader_size(container_count: int, slices: Collection[Slice]) -> int:
    """Estimate the bytes that a split adds to the host wheel to load one library's `slices`."""
    targets = {slice_.target for slice_ in slices}
    tables = _PER_CONTAINER * container_count + _PER_SLICE * len(slices)
    return _PER_LIBRARY + _PER_TARGET * len(targets) + tables
