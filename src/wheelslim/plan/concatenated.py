"""Adjust a plan so that concatenated slices stay whole where they should not be taken apart.

`nvcc --concat` compresses several slices of a fatbin, its *members*, as one *concatenated slice*.
To drop one member, the others must be stored separately, which takes more room.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Concatenation, Slice
from wheelslim.plan.model import LibraryPlan
from wheelslim.plan.removals import is_dropped_by_name


def with_untouched_fatbins_whole(plan: LibraryPlan) -> LibraryPlan:
    """Return the plan, changed to drop nothing from `nvcc --concat` fatbins that stay merged.

    Even the ordinary slices of such a fatbin stay. A driver that is too old to read merged slices
    might load the ordinary ones.
    """
    staying: set[Slice] = set()
    for located in plan.library.containers:
        if located.container.is_concatenated and not plan.takes_apart(located):
            staying.update(located.container.slices)
    if not staying:
        return plan
    return replace(plan, after=_with_slices(plan, staying), twins=plan.twins - staying)


def keeping_whole(plan: LibraryPlan, cramped: Collection[Concatenation]) -> LibraryPlan:
    """Return the plan, changed to keep all the slices that `nvcc --concat` merged into `cramped`.

    If --drop-arch names the target of one of those slices, that target stays in every fatbin of the
    library. Otherwise a GPU would load different targets from different fatbins. That is unsafe:
    host code may ask which capability one kernel was loaded for, and use the answer to launch
    another.
    """
    staying = set()
    undroppable = set()
    for located, slice_ in plan.library.slices():
        if slice_.concatenation not in cramped:
            continue
        staying.add(slice_)
        if not located.container.inert and is_dropped_by_name(slice_.target, plan.options):
            undroppable.add(slice_.target)
    staying.update(slice_ for _, slice_ in plan.library.slices() if slice_.target in undroppable)
    restored = staying - set(plan.after.slices())
    return replace(
        plan,
        after=_with_slices(plan, staying),
        twins=plan.twins - staying,
        cramped=plan.cramped.union(cramped),
        held_back=plan.held_back | restored,
    )


def _with_slices(plan: LibraryPlan, added: Collection[Slice]) -> DeviceCode:
    """Return the GPU code that the plan keeps, plus the slices `added`."""
    kept = {*plan.after.slices(), *added}
    return plan.before.without({slice_ for slice_ in plan.before.slices() if slice_ not in kept})
