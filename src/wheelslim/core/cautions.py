"""What a plan does that its author may not expect."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from wheelslim.core.coverage import DeviceCode, spell_targets, targets_in
from wheelslim.core.harms import describe_harms, harms
from wheelslim.core.options import matches
from wheelslim.core.plan import Plan
from wheelslim.core.standing import GpuChange, driver_needed, standing
from wheelslim.gpu.archlist import Entry
from wheelslim.gpu.model import HOST_ENTRY
from wheelslim.gpu.targets import Gpu
from wheelslim.support.sizes import counted


def warnings(plan: Plan) -> Iterator[str]:
    options, targets = plan.options, targets_in(plan.before)
    for entry in options.arch:
        if entry.virtual and not any(code.ptx_for(entry.gpu, entry.suffix) for code in plan.before):
            yield f"{entry.text} asks for PTX, but no PTX serves {entry.gpu.id} and newer GPUs"
        elif not entry.real and (lost := _newly_missing(plan, entry.gpu)):
            yield f"{entry.text} keeps only PTX: {entry.gpu} loses {counted(lost, 'fatbin')}"
    for entry in options.require:
        if missing := standing(plan.before, entry.gpu).missing:
            yield f"{entry.gpu} is required, but never ran {counted(missing, 'fatbin')}"
    for entry in options.drop_arch:
        if not any(map(entry.names, targets)):
            held = spell_targets(targets)
            yield f"--drop-arch {entry.text} matches nothing; the wheel holds {held}"
        elif stayed := [target for target in targets_in(plan.after) if entry.names(target)]:
            yield f"--drop-arch {entry.text}: some {spell_targets(stayed)} had to be kept"
    if options.min_driver and not options.allows_zstd:
        yield "--min-driver changes nothing below 550.54.14"
    if options.min_driver and (needed := driver_needed(plan.after) or 0) > options.min_driver[0]:
        yield f"its code was built for driver {needed} or newer, which --min-driver cannot lower"
    globs = [("--exclude", pattern) for pattern in options.exclude]
    globs += [("the override for", each.members) for each in options.overrides]
    for source, pattern in globs:
        if not any(matches(name, pattern) for name in plan.inventory.digests):
            yield f"{source} {pattern} matches no member"
    if options.drop_arch or options.given_up:
        yield from describe_harms(harms(plan))
    for each in plan.libraries:
        signed = bool(each.library.host and each.library.host.signed)
        thwarted = (
            each.library.malformed or signed or (each.options.selects and each.library.placed)
        )
        if each.frozen and thwarted and not options.excludes(each.names[0]):
            yield f"{each.names[0]} was kept byte for byte: {each.frozen}"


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
