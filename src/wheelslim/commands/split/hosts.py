"""The wheels of a release as hosts: what can leave each of them, and what has to stay."""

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
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.reports.split import KeptInHost
from wheelslim.sizing.fit import RemedySearch, at_rising_effort
from wheelslim.support.sizes import MIB, as_option, exact, human
from wheelslim.support.spans import total_size
from wheelslim.support.wording import counted

_HEADROOM = 1.02
_NAMED = 5  # members, in an error


class HostPlan(NamedTuple):
    """One wheel of the release, and the plan by which its device code leaves it."""

    source: WheelSource
    plan: Plan
    reasons: Mapping[str, str]  # by library, why its code cannot leave

    @property
    def tags(self) -> Tags:
        """Those of its file name."""
        return Tags.of(self.source.location.name)


def plan_hosts(
    sources: Sequence[WheelSource], inventories: Sequence[Inventory], folder: str, options: Options
) -> list[HostPlan]:
    """A plan for each wheel, whose libraries are to find their code in the top-level `folder`.

    Raises `InputError` unless some device code can leave one of them.
    """
    hosts = []
    for source, inventory in zip(sources, inventories, strict=True):
        with in_wheel(source.path):
            refuse_split_wheel(inventory, folder)
            if not options.output.dry_run:
                output = options.output.wheel_dir / source.location.name
                refuse_overwrite(source.path, output, "Choose another -w folder.")
            whole = plan_or_refuse(inventory, options.for_wheel(source.path).slimming)
            hosts.append(_plan_host(source, whole, folder))
    if not any(host.plan.detachments for host in hosts):
        reasons = "".join(
            f"\n  {name}: {why}" for name, why in [*hosts[0].reasons.items()][:_NAMED]
        )
        raise InputError(
            f"none of the device code can move to an add-on:{reasons}"
            if reasons
            else "it holds no fatbins or HIP bundles to move to an add-on",
            hint="wheelslim repair slims it, and --naming local gives each group a whole wheel.",
        )
    return hosts


def _plan_host(source: WheelSource, whole: Plan, folder: str) -> HostPlan:
    is_linux = bool(Tags.of(source.location.name).linux_machine)
    detachments, reasons, removed = {}, {}, whole.removals.names
    for library in whole.remaining.libraries:
        host, containers = library.library.binary, library.library.containers
        if not host or not containers:
            continue
        reason = why_it_stays(library, removed) if is_linux else "only Linux wheels have add-ons"
        if not reason:
            reasons_against = [why_inseparable(at.container) for at in containers if at.movable]
            reason = reasons_against[0] if all(reasons_against) else ""
        if not reason:
            detach = name_detachment(library, whole.copies(library), folder)
            # What stays cannot move, and so takes at most the room up to its old end.
            used: dict[Region, int] = {
                at.region: 0 for at in containers if at.region and at.movable
            }
            for at in containers:
                if at.region in used and at.region and not at.movable:
                    used[at.region] = at.offset + at.size - at.region.offset
            if not (reason := host.why_not_detachable(detach, used)):
                detachments[library.name] = detach
        reasons[library.name] = reason
    plan = plan_or_refuse(whole.inventory, whole.slimming, detachments=detachments)
    return HostPlan(source, plan, reasons)


def build_host(
    host: HostPlan,
    added: Mapping[str, bytes],
    options: Options,
    builder: Builder,
    deflater: Deflater,
) -> Output:
    """The host wheel, with these members added or replaced."""
    source, plan, name = host.source, host.plan, host.source.location.name
    path, identity = options.output.wheel_dir / name, Identity(name, contents=dict(added))
    destination = WheelDestination(source, path, plan.slimming, deflater, identity)
    order, limit = BuildRequest.for_whole(plan, destination), plan.slimming.max_size
    # Add-ons are shared among hosts, so a host that has some keeps the effort that was asked for.
    build = make_output if plan.detachments else at_rising_effort
    output = build(order, builder)
    if limit and output.packed.size > limit:
        error = SizeError(_why_too_large(host, output, limit))
        remedies = RemedySearch(order, builder, limit).remedies(may_drop=False)
        # The metadata is yet to grow, and a host for another Python may be a little larger.
        needed = math.ceil(output.packed.size * _HEADROOM / MIB) * MIB
        addon_limit = options.split.device_max_size or options.slimming.max_size or limit
        flags = ("--max-size", as_option(needed), "--device-max-size", as_option(addon_limit))
        cost = "the index has to raise the limit of this project, but not of the add-ons"
        error.remedies = (Remedy(flags, output.packed.size, (cost,)), *remedies)
        error.hint = (
            "To raise the limit for this wheel alone, set max-size in pyproject.toml and not "
            "on the command line, and add:\n"
            "  [[tool.wheelslim.overrides]]\n"
            f'  wheels = "*-{source.platform}.whl"\n'
            f'  max-size = "{as_option(needed)}"'
        )
        raise error
    return output


def _why_too_large(host: HostPlan, output: Output, limit: int) -> str:
    """Say what keeps a wheel of the release over the limit."""
    excess = f"{exact(output.packed.size)}, over the limit of {exact(limit)}"
    if not host.tags.linux_machine:
        return (
            f"it takes {excess}. It stays whole, since only wheels for Linux on x86-64 or aarch64 "
            "can give their GPU code to add-ons."
        )
    lines = [
        f"the host wheel takes {excess}. No split makes it smaller, since it has already given "
        "up all the GPU code that can move. Its largest members:"
    ]
    size, stored = output.packed.size, output.packed.stored_sizes
    libraries = {name for library in output.plan.libraries for name in library.names}
    staying = {kept.member: kept for kept in kept_in_host(host, output)}
    for name in sorted(stored, key=lambda name: -stored[name])[:_NAMED]:
        if is_metadata(name) or name not in output.source.files:
            continue
        line = f"  {human(stored[name]):>10}  {name}"
        if kept := staying.get(name):
            line += f"; {human(kept.installed)} of GPU code stays in it: {kept.reason}"
        elif name not in libraries and size - stored[name] <= limit:
            line += f"; --remove leaves {human(size - stored[name])}"
        lines.append(line)
    return "\n".join(lines)


def kept_in_host(host: HostPlan, output: Output) -> Iterator[KeptInHost]:
    """The device code that everybody downloads, by member, with its size and the reason."""
    path = str(output.packed.path)
    for built in output.build.libraries:
        plan = built.plan
        gone = plan.detach.symbols if plan.detach else {}
        staying = [located for located in plan.library.containers if located.offset not in gone]
        if plan.left_alone:
            size = sum(located.size for located in staying)
        else:
            size = sum(total_size(assemble(plan, at, built.encoded).pieces) for at in staying)
        if staying and plan.detach:
            reason = f"something besides a wrapper may point at {counted(len(staying), 'fatbin')}"
            yield KeptInHost(path, plan.name, size, reason)
        elif staying:
            yield KeptInHost(path, plan.name, size, str(plan.left_alone or host.reasons[plan.name]))
    sizes: Counter[tuple[str, str]] = Counter()
    for code in output.plan.remaining.inventory.unmanaged:
        sizes[code.member, code.place] += code.size
    if loose := sum(size for (_, place), size in sizes.items() if place == "file"):
        yield KeptInHost(path, "(loose code files)", loose, "the package picks among them itself")
    for (member, place), size in sizes.items():
        if place != "file":
            yield KeptInHost(path, member, size, "it is no fatbin that a wrapper points at")
