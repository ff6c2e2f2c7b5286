"""Estimate the size of the host wheel that `split` would leave, without building it.

The host wheel is what remains once the GPU code has moved into add-on wheels. `repair` and `show`
use the estimate to advise a split only if the host is likely to fit the size limit.
"""

from __future__ import annotations

from dataclasses import replace

from wheelslim.formats.containers import Slice
from wheelslim.formats.joiner.parts import why_inseparable
from wheelslim.packages.folder.source import InstalledSource
from wheelslim.packages.wheel.names import Tags
from wheelslim.plan.detaching import why_it_stays
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.sizing.measure import Estimates


def predict_host(plan: Plan, estimates: Estimates) -> int | None:
    """Estimate the size of the wheel once `split` has moved its GPU code into add-ons.

    Return None if no code could move, or if the input is not a Linux wheel.
    """
    source = plan.inventory.source
    if isinstance(source, InstalledSource) or not Tags.of(source.location.name).linux_machine:
        return None
    removed = plan.removals.names
    plan = plan.remaining
    host = replace(plan, libraries=tuple(map(_without_movable_code, plan.libraries)))
    size = estimates.predict(host)
    if size >= estimates.predict(plan):
        return None
    # The estimate starts from the size of the whole input, so subtract the members to be removed.
    estimated = {name for library in plan.libraries for name in library.names}
    gone = removed.intersection(source.files) - estimated
    return size - sum(source.files[name].stored_size for name in gone)


def _without_movable_code(library: LibraryPlan) -> LibraryPlan:
    """Return a library's plan without the slices that `split` could move into add-ons."""
    if why_it_stays(library):
        return library
    moving: set[Slice] = set()
    for located, slices in library.after.kept.items():
        if located.movable and not why_inseparable(located.container):
            moving.update(slices)
    return replace(library, after=library.after.without(moving))
