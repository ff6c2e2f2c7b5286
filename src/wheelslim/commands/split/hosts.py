"""The wheels of a release as hosts: what can leave each of them, and what has to stay."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from wheelslim.commands.split.release_checks import refuse_split_wheel
from wheelslim.errors import InputError, SizeError, in_wheel
from wheelslim.formats.host import Region
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import Options
from wheelslim.packages.kinds import refuse_overwrite
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.destination import WheelDestination
from wheelslim.packages.wheel.identity import Identity
from wheelslim.packages.wheel.names import Tags
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.packing.builder import Builder
from wheelslim.packing.growth import make_output
from wheelslim.packing.model import Order, Output
from wheelslim.packing.rewrite import assemble
from wheelslim.plan.detaching import name_detachment, why_it_stays
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.reports.split import KeptInHost
from wheelslim.sizing.fit import fit
from wheelslim.support.sizes import exact
from wheelslim.support.spans import total_size
from wheelslim.support.wording import counted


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
    sources: Sequence[WheelSource], inventories: Sequence[Inventory], project: str, options: Options
) -> list[HostPlan]:
    """A plan for each wheel. Raises `InputError` unless some device code can leave one."""
    hosts = []
    for source, inventory in zip(sources, inventories, strict=True):
        with in_wheel(source.path):
            refuse_split_wheel(inventory)
            if not options.output.dry_run:
                output = options.output.wheel_dir / source.location.name
                refuse_overwrite(source.path, output, "Choose another -w folder.")
            hosts.append(_plan_host(source, plan_or_refuse(inventory, options.slimming), project))
    if not any(host.plan.detachments for host in hosts):
        reasons = "".join(f"\n  {name}: {why}" for name, why in [*hosts[0].reasons.items()][:5])
        raise InputError(
            f"none of the device code can move to a device wheel:{reasons}"
            if reasons
            else "it holds no fatbins or HIP bundles to move to a device wheel",
            hint="wheelslim repair slims it, and the other namings give whole wheels.",
        )
    return hosts


def _plan_host(source: WheelSource, whole: Plan, project: str) -> HostPlan:
    is_linux = bool(Tags.of(source.location.name).linux_machine)
    detachments, reasons = {}, {}
    for library in whole.libraries:
        host, containers = library.library.host, library.library.containers
        if not host or not containers:
            continue
        reason = why_it_stays(library) if is_linux else "only Linux wheels have device wheels"
        if not reason:
            detach = name_detachment(library, project)
            # What stays cannot move, and so takes at most the room up to its old end.
            used: dict[Region, int] = {
                at.region: 0 for at in containers if at.region and at.movable
            }
            for at in containers:
                if at.region in used and at.region and not at.movable:
                    used[at.region] = at.offset + at.size - at.region.offset
            folders = set(map(posixpath.dirname, library.names))
            beside = {name for path, name in map(posixpath.split, source.files) if path in folders}
            if not (reason := host.why_not_detachable(detach, used, beside)):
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
    if not plan.detachments:
        # With no GPU required, the search for a size gives none up.
        plan = plan_or_refuse(plan.inventory, plan.slimming.with_defaults(require=()))
        return fit(Order.for_whole(plan, destination), builder, is_variant=True)
    output, limit = make_output(Order.for_whole(plan, destination), builder), plan.slimming.max_size
    if limit and output.package.size > limit:
        raise SizeError(
            f"the host wheel takes {exact(output.package.size)} without the device code that can "
            f"leave it, over the limit of {exact(limit)}",
            hint="Try --strip all, --remove or --effort max. Without --max-size, the report of a "
            "--dry-run lists the device code that stays.",
        )
    return output


def kept_in_host(host: HostPlan, output: Output) -> Iterator[KeptInHost]:
    """The device code that everybody downloads, by member, with its size and the reason."""
    path = str(output.package.path)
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
    for code in output.plan.inventory.unmanaged:
        sizes[code.member, code.place] += code.size
    if loose := sum(size for (_, place), size in sizes.items() if place == "file"):
        yield KeptInHost(path, "(loose code files)", loose, "the package picks among them itself")
    for (member, place), size in sizes.items():
        if place != "file":
            yield KeptInHost(path, member, size, "it is no fatbin that a wrapper points at")
