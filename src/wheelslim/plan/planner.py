"""Make a plan from an inventory and the user's options."""

from __future__ import annotations

from collections import defaultdict

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.gpu.targets import Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import Slimming
from wheelslim.plan.left_alone import why_left_alone
from wheelslim.plan.model import LibraryPlan, Plan, Setbacks
from wheelslim.plan.selection import select, without_named
from wheelslim.plan.twins import without_twins


def make_plan(
    inventory: Inventory,
    slimming: Slimming,
    given_up: frozenset[Target] = frozenset(),
    setbacks: Setbacks | None = None,
) -> Plan:
    """Decide on every library. `refusals` says whether the result may be built."""
    plans, gpus, setbacks = [], inventory.gpus, setbacks or {}
    for library in inventory.libraries:
        code = DeviceCode(library)
        groups = defaultdict(list)
        for name in library.names:
            reason = why_left_alone(inventory, library, name, slimming) or setbacks.get(name)
            groups[slimming.for_member(name), reason].append(name)
        for (options, reason), names in groups.items():
            after = code if reason else select(code, options, gpus, given_up)
            plans.append(LibraryPlan(tuple(names), options, gpus, code, after, reason))
    chosen = tuple(map(without_named, without_twins(inventory, plans)))
    return Plan(inventory, slimming, given_up, setbacks, chosen)
