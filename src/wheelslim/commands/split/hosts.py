"""Plan and build the host wheels of a split, and explain which GPU code has to stay in them.

To *detach* a library is to move its fatbins into add-ons, and edit the library to load them from
there.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from wheelslim.commands.split.release_checks import refuse_split_wheel
from wheelslim.errors import InputError, Remedy, SizeError, in_wheel
from wheelslim.formats.binary import Region
from wheelslim.formats.joiner.parts import why_inseparable
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import LocatedContainer
from wheelslim.options.model import Options
from wheelslim.packages.folder.records import is_metadata
from wheelslim.packages.kinds import refuse_overwrite
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.destination import WheelDestination
from wheelslim.packages.wheel.identity import Identity
from wheelslim.packages.wheel.names import Tags
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.packing.builder import Builder
from wheelslim.packing.growth import make_output
from wheelslim.packing.model import BuildRequest, Output
from wheelslim.packing.rewrite import assemble
from wheelslim.plan.detaching import name_detachment, why_it_stays
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.reports.split import KeptInHost
from wheelslim.sizing.fit import RemedySearch, at_rising_effort
from wheelslim.support.sizes import MIB, as_option, exact, human
from wheelslim.support.spans import total_size
from wheelslim.support.wording import counted

# A suggested limit leaves room for the new metadata, and for a larger wheel for another Python.
_HEADROOM = 1.02
_MEMBERS_IN_AN_ERROR = 5


class HostPlan(NamedTuple):
    """One wheel of the release, and the plan for moving its GPU code to add-ons."""

    source: WheelSource
    plan: Plan
    reasons: Mapping[str, str]  # for each library, why its code has to stay; "" if it can move

    @property
    def tags(self) -> Tags:
        """The Python, ABI and platform tags in the wheel's file name."""
        return Tags.of(self.source.location.name)


def plan_hosts(
    sources: Sequence[WheelSource], inventories: Sequence[Inventory], folder: str, options: Options
) -> list[HostPlan]:
    """Return a plan for each wheel. The files that the split adds go in the top-level `folder`.

    Raise `InputError` if none of the wheels has GPU code that can move to an add-on.
    """
    hosts = []
    for source, inventory in zip(sources, inventories, strict=True):
        with in_wheel(source.path):
            refuse_split_wheel(inventory, folder)
            if not options.output.dry_run:
                output = options.output.wheel_dir / source.location.name
                refuse_overwrite(source.path, output, "Choose another -w folder.")
            unsplit = plan_or_refuse(inventory, options.for_wheel(source.path).slimming)
            hosts.append(_plan_host(source, unsplit, folder))
    if any(host.plan.detachments for host in hosts):
        return hosts
    message = "it holds no fatbins or HIP bundles to move to an add-on"
    if hosts[0].reasons:
        lines = [f"\n  {name}: {why}" for name, why in hosts[0].reasons.items()]
        message = "none of the device code can move to an add-on:"
        message += "".join(lines[:_MEMBERS_IN_AN_ERROR])
    raise InputError(
        message,
        hint="Use wheelslim repair to slim it without a split, or --naming local to give each "
        "group of GPUs a whole wheel.",
    )


def _plan_host(source: WheelSource, unsplit: Plan, folder: str) -> HostPlan:
    """Extend the plan of a repair, `unsplit`, to move out every fatbin that can go to add-ons."""
    is_linux = bool(Tags.of(source.location.name).linux_machine)
    detachments = {}
    reasons = {}
    for library in unsplit.remaining.libraries:
        binary, containers = library.library.binary, library.library.containers
        if not binary or not containers:
            continue
        reason = _why_code_stays(library, unsplit) if is_linux else "only Linux wheels have add-ons"
        if not reason:
            detach = name_detachment(library, unsplit.copies(library), folder)
            reason = binary.why_not_detachable(detach, _room_still_used(containers))
            if not reason:
                detachments[library.name] = detach
        reasons[library.name] = reason
    plan = plan_or_refuse(unsplit.inventory, unsplit.slimming, detachments=detachments)
    return HostPlan(source, plan, reasons)


def _why_code_stays(library: LibraryPlan, plan: Plan) -> str:
    """Return the reason why none of a library's fatbins can move to add-ons, or "" if some can."""
    if reason := why_it_stays(library, plan.removals.names):
        return reason
    movable = (located for located in library.library.containers if located.movable)
    reasons = [why_inseparable(located.container) for located in movable]
    return reasons[0] if all(reasons) else ""


def _room_still_used(containers: Sequence[LocatedContainer]) -> dict[Region, int]:
    """Map each section that has movable fatbins to the size that it must keep once they are gone.

    A fatbin that cannot move keeps its address. So the section must extend to the end of the last
    immovable fatbin. Its size is 0 if every fatbin can move.
    """
    used = {located.region: 0 for located in containers if located.region and located.movable}
    for located in containers:
        if located.region and located.region in used and not located.movable:
            used[located.region] = located.offset + located.size - located.region.offset
    return used


def build_host(
    host: HostPlan,
    added: Mapping[str, bytes],
    options: Options,
    builder: Builder,
    deflater: Deflater,
) -> Output:
    """Build a host wheel. `added` maps the name of each new or replaced member to its content.

    Raise `SizeError`, with ways to make the wheel fit, if it is over --max-size.
    """
    source, plan = host.source, host.plan
    name = source.location.name
    identity = Identity(name, contents=dict(added))
    path = options.output.wheel_dir / name
    destination = WheelDestination(source, path, plan.slimming, deflater, identity)
    request = BuildRequest.for_whole(plan, destination)
    # Hosts share their add-ons, so one host may not raise the effort at which those are encoded.
    build = make_output if plan.detachments else at_rising_effort
    output = build(request, builder)
    limit = plan.slimming.max_size
    if limit and output.packed.size > limit:
        error = _size_error(host, output, limit, options)
        error.remedies += tuple(RemedySearch(request, builder, limit).remedies(may_drop=False))
        raise error
    return output


def _size_error(host: HostPlan, output: Output, limit: int, options: Options) -> SizeError:
    """Return the error for a host wheel that is over `limit`, with advice on raising the limit."""
    needed = as_option(math.ceil(output.packed.size * _HEADROOM / MIB) * MIB)
    addon_limit = options.split.device_max_size or options.slimming.max_size or limit
    flags = ("--max-size", needed, "--device-max-size", as_option(addon_limit))
    cost = "you have to ask the index for a higher limit, but only for the host wheel's project"
    error = SizeError(_why_too_large(host, output, limit))
    error.remedies = (Remedy(flags, output.packed.size, (cost,)),)
    error.hint = (
        "To raise the limit for this wheel alone, move --max-size from the command line to "
        "pyproject.toml, as max-size. Then add this to that file:\n"
        "  [[tool.wheelslim.overrides]]\n"
        f'  wheels = "*-{host.source.platform}.whl"\n'
        f'  max-size = "{needed}"'
    )
    return error


def _why_too_large(host: HostPlan, output: Output, limit: int) -> str:
    """Return the message that a host wheel is over `limit`. For Linux, list its largest members."""
    size, stored = output.packed.size, output.packed.stored_sizes
    excess = f"{exact(size)}, over the limit of {exact(limit)}"
    if not host.tags.linux_machine:
        return (
            f"it takes {excess}. It stays whole, since only wheels for Linux on x86-64 or aarch64 "
            "can have their GPU code moved to add-ons."
        )
    lines = [
        f"the host wheel takes {excess}. No split makes it smaller, since all the GPU code that "
        "can move is already in add-ons. The host wheel's largest members:"
    ]
    libraries = {name for library in output.plan.libraries for name in library.names}
    staying = {kept.member: kept for kept in kept_in_host(host, output)}
    for name in sorted(stored, key=lambda name: -stored[name])[:_MEMBERS_IN_AN_ERROR]:
        if is_metadata(name) or name not in output.source.files:
            continue
        line = f"  {human(stored[name]):>10}  {name}"
        if kept := staying.get(name):
            line += f"; {human(kept.installed)} of GPU code stays in it: {kept.reason}"
        elif name not in libraries and size - stored[name] <= limit:
            line += f"; --remove would cut the wheel to {human(size - stored[name])}"
        lines.append(line)
    return "\n".join(lines)


def kept_in_host(host: HostPlan, output: Output) -> Iterator[KeptInHost]:
    """Yield the GPU code that stays in the host wheel's own files, with its size and the reason."""
    yield from _fatbins_kept(host, output)
    yield from _other_code_kept(output)


def _fatbins_kept(host: HostPlan, output: Output) -> Iterator[KeptInHost]:
    """Yield a row of the report for each library that keeps some or all of its fatbins."""
    for built in output.build.libraries:
        plan = built.plan
        moved = plan.detach.symbols if plan.detach else {}
        staying = [located for located in plan.library.containers if located.offset not in moved]
        if not staying:
            continue
        if plan.left_alone:
            size = sum(located.size for located in staying)
        else:
            size = sum(total_size(assemble(plan, each, built.encoded).pieces) for each in staying)
        if plan.detach:
            reason = (
                f"{counted(len(staying), 'fatbin')} cannot move, since the library's own code "
                "or data may refer to such a fatbin by its address"
            )
        else:
            reason = str(plan.left_alone or host.reasons[plan.name])
        yield KeptInHost(str(output.packed.path), plan.name, size, reason)


def _other_code_kept(output: Output) -> Iterator[KeptInHost]:
    """Yield the report's rows for GPU code outside fatbins.

    There is one row for each member that embeds such code, and one for all the separate files, such
    as .cubin and .ptx files.
    """
    path = str(output.packed.path)
    in_own_files = 0
    by_member = Counter[str]()
    for code in output.plan.remaining.inventory.unmanaged:
        if code.place == "file":
            in_own_files += code.size
        else:
            by_member[code.member] += code.size
    if in_own_files:
        reason = "the package chooses and loads these files itself, so they cannot move"
        yield KeptInHost(path, "(loose code files)", in_own_files, reason)
    for member, size in by_member.items():
        yield KeptInHost(path, member, size, "it is not in a fatbin that the GPU runtime loads")
