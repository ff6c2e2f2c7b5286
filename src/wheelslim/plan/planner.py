"""Make a plan from an inventory and the user's options."""

from __future__ import annotations

from collections import defaultdict
from pathlib import PurePosixPath

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.pe.library import Pe
from wheelslim.gpus.targets import Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Cause, LeftAlone, Library
from wheelslim.options.model import Slimming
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


def why_left_alone(
    inventory: Inventory, library: Library, name: str, slimming: Slimming
) -> LeftAlone | None:
    """Why the copy of `library` called `name` may not be edited. None if it may."""
    options = slimming.for_member(name)
    if slimming.excludes(name):
        return LeftAlone(Cause.EXCLUDED, "it is excluded")
    stripped = library.strippable(options.strip)
    is_signed = library.host and library.host.signed
    if is_signed and (library.containers or stripped) and not options.remove_signature:
        detail = "it is Authenticode-signed; --remove-signature edits it all the same"
        return LeftAlone(Cause.SIGNED, detail)
    voucher = inventory.vouchers.binding.get(name) or (stripped and _debug_link(inventory, library))
    if voucher and not options.ignore_checksums:
        return LeftAlone(Cause.VOUCHED_FOR, f"{voucher}; --ignore-checksums edits it all the same")
    return library.left_alone


def _debug_link(inventory: Inventory, library: Library) -> str:
    """Says which PE file finds its debug info in this one, if any does."""
    names = {PurePosixPath(name).name for name in library.names}
    for other in inventory.libraries if isinstance(library.host, Pe) else ():
        if other is not library and other.host and other.host.debug_link in names:
            return f"the debug link of {other.name} names it, with a checksum"
    return ""
