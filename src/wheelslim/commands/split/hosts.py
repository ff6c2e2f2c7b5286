"""The wheels of a release as hosts: what can leave each of them, and what has to stay."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from wheelslim.commands.split.release_checks import refuse_split_wheel
from wheelslim.errors import InputError, Remedy, SizeError, in_wheel
from wheelslim.formats.host import Region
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
from wheelslim.packing.model import Order, Output
from wheelslim.packing.rewrite import assemble
from wheelslim.plan.detaching import name_detachment, why_it_stays
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.reports.split import KeptInHost
from wheelslim.sizing.fit import fit
from wheelslim.support.sizes import exact, human
from wheelslim.support.spans import total_size
from wheelslim.support.wording import counted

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
            hosts.append(_plan_host(source, plan_or_refuse(inventory, options.slimming), folder))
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
        host, containers = library.library.host, library.library.containers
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
    order, limit = Order.for_whole(plan, destination), plan.slimming.max_size
    if not plan.detachments:
        return fit(order, builder, is_variant=True)
    output = make_output(order, builder)
    if limit and output.package.size > limit:
        raise _too_large(output, order, builder, limit)
    return output


def _too_large(output: Output, order: Order, builder: Builder, limit: int) -> SizeError:
    """The error names the largest members. What --strip all leaves is built, so it is exact."""
    plan, size, stored = output.plan, output.package.size, output.package.stored_sizes
    lines = [
        f"\n  {human(stored[name]):>10}  {name}; --remove leaves {human(size - stored[name])}"
        for name in sorted(stored, key=lambda name: -stored[name])[:_NAMED]
        if not is_metadata(name) and name in output.source.files
    ]
    stripping = plan.slimming.with_defaults(strip="all")
    stripped = plan_or_refuse(plan.inventory, stripping, detachments=plan.detachments)
    left = make_output(order._replace(plan=stripped), builder).package.size
    error = SizeError(
        f"the host wheel takes {exact(size)} without the device code that can leave it, over the "
        f"limit of {exact(limit)}. Its largest members:{''.join(lines)}"
        f"\n--strip all leaves {human(left)}.",
        hint="A host's limit can be raised apart from the new projects', as in --max-size 200MiB "
        "--device-max-size pypi. A --dry-run without a limit lists the device code that stays.",
    )
    if left <= limit:
        error.remedies = (
            Remedy(("--strip", "all"), left, ("backtraces lose the names of static functions",)),
        )
    return error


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
    for code in output.plan.remaining.inventory.unmanaged:
        sizes[code.member, code.place] += code.size
    if loose := sum(size for (_, place), size in sizes.items() if place == "file"):
        yield KeptInHost(path, "(loose code files)", loose, "the package picks among them itself")
    for (member, place), size in sizes.items():
        if place != "file":
            yield KeptInHost(path, member, size, "it is no fatbin that a wrapper points at")
