"""Estimate the host wheel that `split` would leave, so that only a split that fits is advised."""

from __future__ import annotations

from dataclasses import replace

from wheelslim.formats.joiner.parts import why_inseparable
from wheelslim.packages.folder.source import InstalledSource
from wheelslim.packages.wheel.names import Tags
from wheelslim.plan.detaching import why_it_stays
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.sizing.measure import Estimates


def predict_host(plan: Plan, estimates: Estimates) -> int | None:
    """Return the wheel's size without the code that add-ons could take. None if there is none."""
    source = plan.inventory.source
    if isinstance(source, InstalledSource) or not Tags.of(source.location.name).linux_machine:
        return None
    removed, plan = plan.removals.names, plan.remaining
    host = replace(plan, libraries=tuple(map(_without_movable_code, plan.libraries)))
    size = estimates.predict(host)
    if size >= estimates.predict(plan):
        return None
    # The estimate starts from the whole input, which still holds the members that are left out.
    estimated = {name for library in plan.libraries for name in library.names}
    gone = removed.intersection(source.files) - estimated
    return size - sum(source.files[name].stored_size for name in gone)


def _without_movable_code(library: LibraryPlan) -> LibraryPlan:
    if why_it_stays(library):
        return library
    moving = {
        slice_
        for located, slices in library.after.kept.items()
        if located.movable and not why_inseparable(located.container)
        for slice_ in slices
    }
    return replace(library, after=library.after.without(moving))
