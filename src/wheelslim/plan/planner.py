"""Make a plan from an inventory and the user's options."""

from __future__ import annotations

from collections import defaultdict

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.gpu.targets import Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.left_alone import Cause, LeftAlone
from wheelslim.inventory.library import Library
from wheelslim.options.model import Slimming
from wheelslim.plan.model import LibraryPlan, Plan, Setbacks
from wheelslim.plan.selection import select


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
            reason = _why_left_alone(inventory, library, name, slimming) or setbacks.get(name)
            groups[slimming.for_member(name), reason].append(name)
        for (options, reason), names in groups.items():
            after = code if reason else select(code, options, gpus, given_up)
            plans.append(LibraryPlan(tuple(names), options, gpus, code, after, reason))
    return Plan(inventory, slimming, given_up, setbacks, tuple(plans))


def _why_left_alone(
    inventory: Inventory, library: Library, name: str, slimming: Slimming
) -> LeftAlone | None:
    options = slimming.for_member(name)
    if slimming.excludes(name):
        return LeftAlone(Cause.EXCLUDED, "it is excluded")
    if library.host and library.host.signed and library.containers and not options.remove_signature:
        detail = "it is Authenticode-signed; --remove-signature edits it all the same"
        return LeftAlone(Cause.SIGNED, detail)
    if (voucher := inventory.vouchers.binding.get(name)) and not options.ignore_checksums:
        return LeftAlone(Cause.VOUCHED_FOR, f"{voucher}; --ignore-checksums edits it all the same")
    return library.left_alone
