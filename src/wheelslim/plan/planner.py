"""Make a plan from an inventory and the user's options."""

from __future__ import annotations

from collections import defaultdict
from pathlib import PurePosixPath

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.formats.pe.library import Pe
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Cause, LeftAlone, Library
from wheelslim.options.model import LibraryOptions, SlimmingOptions
from wheelslim.packages.folder.source import InstalledSource
from wheelslim.plan.concatenated import with_untouched_fatbins_whole
from wheelslim.plan.model import Detachments, LibraryPlan, Obstacles, Plan
from wheelslim.plan.refusals import refuse_if_harmful
from wheelslim.plan.selection import select, spare_twins


def plan_or_refuse(
    inventory: Inventory,
    slimming: SlimmingOptions,
    obstacles: Obstacles | None = None,
    detachments: Detachments | None = None,
) -> Plan:
    """A plan that gives what was asked. Raises an error that says why, if there is none."""
    plan = make_plan(inventory, slimming, obstacles, detachments)
    refuse_if_harmful(plan)
    return plan


def leaving_alone(plan: Plan, obstacles: Obstacles) -> Plan:
    """The plan in which these members stay as they are."""
    if obstacles.keys() <= plan.obstacles.keys():
        return plan
    obstacles = {**obstacles, **plan.obstacles}
    return plan_or_refuse(plan.inventory, plan.slimming, obstacles, plan.detachments)


def make_plan(
    inventory: Inventory,
    slimming: SlimmingOptions,
    obstacles: Obstacles | None = None,
    detachments: Detachments | None = None,
) -> Plan:
    """Decide on every library, even if the result would be refused."""
    plans, gpus, obstacles, detachments = [], inventory.gpus, obstacles or {}, detachments or {}
    for library in inventory.libraries:
        code = DeviceCode(library)
        groups = defaultdict(list)
        for name in library.names:
            reason = why_left_alone(inventory, library, name, slimming) or obstacles.get(name)
            groups[slimming.for_member(name), reason].append(name)
        for (options, reason), names in groups.items():
            after = code if reason else select(code, options, gpus)
            twins = frozenset[Slice]() if reason else spare_twins(after, options)
            detach = None if reason else detachments.get(names[0])
            after = after.without(twins)
            plan = LibraryPlan(tuple(names), options, gpus, code, after, reason, detach, twins)
            plans.append(with_untouched_fatbins_whole(plan))
    return Plan(inventory, slimming, obstacles, detachments, tuple(plans))


def why_left_alone(
    inventory: Inventory, library: Library, name: str, slimming: SlimmingOptions
) -> LeftAlone | None:
    """Why the copy of `library` called `name` may not be edited. None if it may."""
    options = slimming.for_member(name)
    if slimming.excludes(name):
        return LeftAlone(Cause.EXCLUDED, "it is excluded")
    stripped = library.strippable(options.strip)
    is_signed = library.binary and library.binary.signed
    if is_signed and (library.containers or stripped) and not options.remove_signature:
        detail = "it is Authenticode-signed; --remove-signature edits it all the same"
        return LeftAlone(Cause.SIGNED, detail)
    reference = inventory.checksums.binding.get(name) or (
        stripped and _debug_link(inventory, library)
    )
    if reference and not options.ignore_checksums:
        return LeftAlone(
            Cause.CHECKSUMMED, f"{reference}; --ignore-checksums edits it all the same"
        )
    if isinstance(inventory.source, InstalledSource) and library.is_editable:
        detail = _why_spared(library, options) or _why_links_conflict(inventory, name, slimming)
        return LeftAlone(Cause.EXCLUDED, detail) if detail else None
    return library.left_alone


def _why_spared(library: Library, options: LibraryOptions) -> str:
    """Why an installed library is skipped: it is a device library, or --arch would empty it."""
    if library.is_device_library:  # its symbols pin each fatbin, so an edit would free no disk
        return "it is from a device wheel; install its package with an extra, such as [sm90]"
    vendors = {spec.gpu.vendor for spec in options.arch}
    containers = [at.container for at in library.containers if at.container.vendor in vendors]
    working = [container for container in containers if not container.inert] or containers
    offered = {s for container in working for s in container.slices if not s.opaque}
    if offered and offered.isdisjoint(DeviceCode(library).wanted_by(options.arch)):
        return f"it has no code for {', '.join(dict.fromkeys(s.text for s in options.arch))}"
    return ""


def _why_links_conflict(inventory: Inventory, name: str, slimming: SlimmingOptions) -> str:
    """Editing only some names of a file would part them, and take more room than before."""

    def treatment(member: str) -> object:
        is_checksummed = member in inventory.checksums.binding
        return slimming.for_member(member), slimming.excludes(member), is_checksummed

    assert isinstance(inventory.source, InstalledSource)
    for other in inventory.source.hard_links(name):
        stays = slimming.excludes(other) or not slimming.removes(other)
        if stays and treatment(other) != treatment(name):
            return f"it is a hard link to {other}, and the two cannot be edited alike"
    return ""


def _debug_link(inventory: Inventory, library: Library) -> str:
    """Says which PE file finds its debug info in this one, if any does."""
    names = {PurePosixPath(name).name for name in library.names}
    for other in inventory.libraries if isinstance(library.binary, Pe) else ():
        if other is not library and other.binary and other.binary.debug_link in names:
            return f"the debug link of {other.name} names it, with a checksum"
    return ""
