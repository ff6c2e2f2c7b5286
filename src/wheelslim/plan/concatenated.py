"""Adjust a plan so that it keeps some `nvcc --concat` slices merged.

`nvcc --concat` compresses several slices of a fatbin into one *concatenated slice*. To drop one of
those slices, wheelslim must store the others separately, which takes more room.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Concatenation, Slice
from wheelslim.plan.model import LibraryPlan
from wheelslim.plan.removals import is_dropped_by_name


def with_untouched_fatbins_whole(plan: LibraryPlan) -> LibraryPlan:
    """Return a copy of the plan that drops nothing from a fatbin whose slices stay merged.

    A fatbin from `nvcc --concat` may also have slices that are not merged. Those stay too, because
    a driver that is too old to read merged slices might load them.
    """
    staying: set[Slice] = set()
    for located in plan.library.containers:
        if located.container.is_concatenated and not plan.takes_apart(located):
            staying.update(located.container.slices)
    if not staying:
        return plan
    return replace(plan, after=_with_slices(plan, staying), twins=plan.twins - staying)


def keeping_whole(plan: LibraryPlan, cramped: Collection[Concatenation]) -> LibraryPlan:
    """Return a copy of the plan that keeps every slice of the `cramped` groups.

    Each group is slices that `nvcc --concat` merged, and the library has no room to separate them.

    If --drop-arch names the target of such a slice, that target stays in every fatbin of the
    library. Otherwise a GPU would load different targets from different fatbins. That is unsafe:
    host code may ask which capability one kernel was loaded for, and use the answer to launch
    another kernel.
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
