"""What a plan does that its author may not expect."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from wheelslim.core.coverage import (
    DeviceCode,
    lost_kernels,
    spell_code,
    spell_kernels,
    spell_targets,
    targets_in,
)
from wheelslim.core.harms import describe_harms
from wheelslim.core.options import matches
from wheelslim.core.plan import IGNORE_CHECKSUMS_HINT, LibraryPlan, Plan
from wheelslim.core.standing import GpuChange, driver_needed, standing
from wheelslim.core.unmanaged import describe, doubt_about
from wheelslim.gpu.archlist import Entry
from wheelslim.gpu.model import HOST_ENTRY
from wheelslim.gpu.targets import Gpu
from wheelslim.support.sizes import counted


def warnings(plan: Plan) -> Iterator[str]:
    options, unmanaged = plan.options, plan.inventory.unmanaged
    yield from _about_lists(plan)
    for entry in (entry for entry in options.require if not entry.optional):
        found = standing(plan.before, entry.gpu, unmanaged)
        if found.status == "unknown":
            yield f"{entry.gpu} is required, but whether it runs this wheel is unknown"
        elif found.missing:
            yield f"{entry.gpu} is required, but never ran {counted(found.missing, 'fatbin')}"
        if doubt := doubt_about(unmanaged, entry.gpu):
            yield doubt
    if unmanaged and (options.selects or any(each.options.selects for each in plan.libraries)):
        yield f"architectures are not chosen among {describe(unmanaged)}; they are kept"
    if options.min_driver and not options.allows_zstd:
        yield "--min-driver changes nothing below 550.54.14"
    needed = driver_needed(plan.after, plan.inventory.gpus) or 0
    if options.min_driver and needed > options.min_driver[0]:
        yield f"its code was built for driver {needed} or newer, which --min-driver cannot lower"
    globs = [("--exclude", pattern) for pattern in options.exclude]
    globs += [("the override for", each.members) for each in options.overrides]
    for source, pattern in globs:
        if not any(matches(name, pattern) for name in plan.inventory.digests):
            yield f"{source} {pattern} matches no member"
    if options.given_up or any(each.options.drop_arch for each in plan.libraries):
        yield from describe_harms(plan)
    for each in plan.libraries:
        signed = bool(each.library.host and each.library.host.signed)
        thwarted = (
            each.library.malformed or signed or (each.options.selects and each.library.placed)
        )
        thwarted = thwarted or each.frozen.endswith(IGNORE_CHECKSUMS_HINT)
        if each.frozen and thwarted and not options.excludes(each.names[0]):
            yield f"{each.names[0]} was kept byte for byte: {each.frozen}"


def _about_lists(plan: Plan) -> Iterator[str]:
    """An entry of --arch or --drop-arch is judged on the libraries that it applies to."""
    keeping: dict[Entry, list[LibraryPlan]] = {entry: [] for entry in plan.options.arch}
    dropping: dict[Entry, list[LibraryPlan]] = {entry: [] for entry in plan.options.drop_arch}
    for library in plan.libraries:
        for scopes, entries in (
            (keeping, library.options.arch),
            (dropping, library.options.drop_arch),
        ):
            for entry in entries:
                scopes.setdefault(entry, []).append(library)
    for entry, libraries in keeping.items():
        own = replace(plan, libraries=tuple(libraries))
        if entry.virtual and not any(code.ptx_for(entry.gpu, entry.suffix) for code in own.before):
            yield f"{entry.text} asks for PTX, but no PTX serves {entry.gpu.id} and newer GPUs"
        elif not entry.real and (lost := lost_kernels(own.after, entry.gpu)):
            yield f"{entry.text} keeps only PTX: {entry.gpu} loses the {spell_kernels(lost)}"
        elif not entry.real and (count := _newly_missing(own, entry.gpu)):
            yield f"{entry.text} keeps only PTX: {entry.gpu} loses {counted(count, 'fatbin')}"
        elif (
            entry.real
            and not entry.optional
            and standing(own.before, entry.gpu).status == "unknown"
        ):
            yield f"whether {entry.gpu} runs the code that --arch keeps for it is unknown"
    for entry, libraries in dropping.items():
        own = replace(plan, libraries=tuple(libraries))
        if not entry.optional and not any(map(entry.names, targets_in(own.before))):
            held = spell_code(own.before, plan.inventory.unmanaged)
            scope = "wheel holds" if entry in plan.options.drop_arch else "override's members hold"
            yield f"--drop-arch {entry.text} matches nothing; the {scope} {held}"
        elif stayed := [target for target in targets_in(own.after) if entry.names(target)]:
            yield f"--drop-arch {entry.text}: some {spell_targets(stayed)} had to be kept"


def _newly_missing(plan: Plan, gpu: Gpu) -> int:
    return max(0, standing(plan.after, gpu).missing - standing(plan.before, gpu).missing)


def raised_drivers(gpus: Sequence[GpuChange], arch: Sequence[Entry]) -> Iterator[str]:
    """PTX needs the driver of its own toolkit release, which a cubin does not."""
    wanted = {gpu.id for entry in arch for gpu in entry.gpus}
    wants_all = not arch or any(entry.virtual for entry in arch)
    for each in gpus:
        had, needs = each.before.driver or 0, each.after.driver or 0
        raised = had and needs > had and each.after.targets != each.before.targets
        if raised and (wants_all or each.gpu in wanted):
            yield f"{each.names} ({each.gpu}) now needs driver {needs}, where {had} was enough"


def opaque_notes(library_code: DeviceCode) -> Iterator[str]:
    reasons = Counter(s.opaque for slices in library_code.kept.values() for s in slices)
    for reason, count in reasons.items():
        if reason and reason != HOST_ENTRY:
            yield f"{counted(count, 'slice')} not understood, and kept: {reason}"
