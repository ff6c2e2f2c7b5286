"""Make a plan from an inventory and the user's options."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from pathlib import PurePosixPath

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.pe.library import Pe
from wheelslim.inventory.checksums import debug_link_reason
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
    """Return the plan for these options, or raise an error if they cannot be met safely."""
    plan = make_plan(inventory, slimming, obstacles, detachments)
    refuse_if_harmful(plan)
    return plan


def leaving_alone(plan: Plan, obstacles: Obstacles) -> Plan:
    """Return a plan like `plan`, but in which the members in `obstacles` stay unedited."""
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
    """Return the plan for these options, without checking whether it has to be refused."""
    obstacles = obstacles or {}
    detachments = detachments or {}
    plans = []
    for library in inventory.libraries:
        code = DeviceCode(library)
        # Identical copies share a plan, unless the options treat them differently.
        copies = defaultdict(list)
        for name in library.names:
            reason = why_left_alone(inventory, library, name, slimming) or obstacles.get(name)
            copies[slimming.for_member(name), reason].append(name)
        for (options, reason), names in copies.items():
            plan = LibraryPlan(tuple(names), options, inventory.gpus, code, code, reason)
            if not reason:
                plan = _with_edits(plan, detachments)
            plans.append(plan)
    return Plan(inventory, slimming, obstacles, detachments, tuple(plans))


def _with_edits(plan: LibraryPlan, detachments: Detachments) -> LibraryPlan:
    """Choose which slices a library drops and which fatbins it moves out. Return the new plan."""
    selected = select(plan.before, plan.options, plan.gpus)
    twins = spare_twins(selected, plan.options)
    detach = detachments.get(plan.name)
    plan = replace(plan, after=selected.without(twins), twins=twins, detach=detach)
    return with_untouched_fatbins_whole(plan)


def why_left_alone(
    inventory: Inventory, library: Library, name: str, slimming: SlimmingOptions
) -> LeftAlone | None:
    """Return why the member `name`, a copy of `library`, must stay unedited, or else None."""
    if slimming.excludes(name):
        return LeftAlone(Cause.EXCLUDED, "it is excluded")
    options = slimming.for_member(name)
    would_strip = bool(library.strippable(options.strip))
    is_signed = library.binary and library.binary.signed
    if is_signed and (library.containers or would_strip) and not options.remove_signature:
        detail = "it is Authenticode-signed; pass --remove-signature to edit it anyway"
        return LeftAlone(Cause.SIGNED, detail)
    checksum = inventory.checksums.binding.get(name)
    if not checksum and would_strip:
        checksum = _why_needed_as_pe_debug_file(inventory, library)
    if checksum and not options.ignore_checksums:
        detail = f"{checksum}; pass --ignore-checksums to edit it anyway"
        return LeftAlone(Cause.CHECKSUMMED, detail)
    if isinstance(inventory.source, InstalledSource) and library.is_editable:
        detail = _why_skipped(library, options) or _why_links_conflict(inventory, name, slimming)
        return LeftAlone(Cause.EXCLUDED, detail) if detail else None
    return library.left_alone


def _why_skipped(library: Library, options: LibraryOptions) -> str:
    """Return why an installed library should be skipped, or "" if it should be edited.

    It is skipped if it only supplies GPU code to a split package, or if --arch would drop all its
    GPU code.
    """
    if library.is_device_library:  # its fatbins are exported and cannot move, so no disk is freed
        return (
            "it holds the GPU code of a split package; to get less GPU code, install that package "
            "with an extra such as [sm90]"
        )
    vendors = {spec.gpu.vendor for spec in options.arch}
    containers = [
        located.container for located in library.containers if located.container.vendor in vendors
    ]
    with_kernels = [container for container in containers if not container.inert]
    slices = (slice_ for container in with_kernels or containers for slice_ in container.slices)
    understood = {slice_ for slice_ in slices if not slice_.opaque}
    if understood and understood.isdisjoint(DeviceCode(library).wanted_by(options.arch)):
        requested = dict.fromkeys(spec.text for spec in options.arch)
        return f"it has no code for {', '.join(requested)}"
    return ""


def _why_links_conflict(inventory: Inventory, name: str, slimming: SlimmingOptions) -> str:
    """Return a reason to skip a file whose hard links would be edited differently, or else "".

    Editing them would turn one file on disk into several, which take more room.
    """

    def treatment(member: str) -> object:
        is_checksummed = member in inventory.checksums.binding
        return slimming.for_member(member), slimming.excludes(member), is_checksummed

    assert isinstance(inventory.source, InstalledSource)
    for other in inventory.source.hard_links(name):
        stays = slimming.excludes(other) or not slimming.removes(other)
        if stays and treatment(other) != treatment(name):
            return (
                f"it is a hard link to {other}, but the two names would be edited differently, "
                "which would turn one file on disk into two"
            )
    return ""


def _why_needed_as_pe_debug_file(inventory: Inventory, library: Library) -> str:
    """Return a reason not to strip a PE file that is another file's debug file, or else ""."""
    if not isinstance(library.binary, Pe):
        return ""
    file_names = {PurePosixPath(name).name for name in library.names}
    for other in inventory.libraries:
        if other is not library and other.binary and other.binary.debug_link in file_names:
            return debug_link_reason(other)
    return ""
