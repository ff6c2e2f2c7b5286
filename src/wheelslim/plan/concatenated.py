"""Keep concatenated slices whole, where nothing asks to take them apart or there is no room."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Concatenation, Slice
from wheelslim.plan.model import LibraryPlan


def with_untouched_fatbins_whole(plan: LibraryPlan) -> LibraryPlan:
    """Return the plan with all slices of each fatbin whose concatenated slices are not taken apart.

    Its ordinary slices stay too, since a driver that cannot read the others might load them.
    """
    staying = {
        slice_
        for located in plan.library.containers
        if located.container.is_concatenated and not plan.takes_apart(located)
        for slice_ in located.container.slices
    }
    if not staying:
        return plan
    return replace(plan, after=_with_slices(plan, staying), twins=plan.twins - staying)


def keeping_whole(plan: LibraryPlan, cramped: Collection[Concatenation]) -> LibraryPlan:
    """Return the plan in which these concatenated slices stay as they are, with all members."""
    members = {slice_ for _, slice_ in plan.library.slices() if slice_.concatenation in cramped}
    # A GPU must not move to other code in only some fatbins: host code may ask which capability
    # one kernel was loaded for, and launch another by the answer.
    undroppable = {
        slice_.target
        for located, slice_ in plan.library.slices()
        if slice_ in members and not located.container.inert
        if slice_.target and any(spec.names(slice_.target) for spec in plan.options.drop_arch)
    }
    staying = members | {s for _, s in plan.library.slices() if s.target in undroppable}
    returning = staying - set(plan.after.slices())
    return replace(
        plan,
        after=_with_slices(plan, staying),
        twins=plan.twins - staying,
        cramped=plan.cramped.union(cramped),
        held_back=plan.held_back | returning,
    )


def _with_slices(plan: LibraryPlan, added: Collection[Slice]) -> DeviceCode:
    """Return the code that the plan keeps, and these slices as well."""
    kept = {*plan.after.slices(), *added}
    return plan.before.without({slice_ for slice_ in plan.before.slices() if slice_ not in kept})
