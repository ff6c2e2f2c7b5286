"""--naming extras: a release becomes host wheels, and device wheels that an extra chooses among."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from packaging.utils import canonicalize_name

from wheelslim.commands.split import release_checks
from wheelslim.commands.split.device_wheels import DeviceWheelPacker, Files, write_parts
from wheelslim.commands.split.hosts import Choice, HostWheel, Shares, choose_detachments, share_of
from wheelslim.commands.split.parts import DeviceWheel, cut_to_fit
from wheelslim.commands.split.release_report import DeviceWheels, release_report, ungrouped_warnings
from wheelslim.errors import InputError, SizeError, in_wheel
from wheelslim.gpus.targets import Gpu
from wheelslim.options.model import LEVELS, Options, Slimming
from wheelslim.packages.wheel.identity import Identity
from wheelslim.packages.wheel.names import Tags, device_tags
from wheelslim.packages.wheel.release import DeviceProject
from wheelslim.packing.model import Package
from wheelslim.pipeline import Delivery, EncodedPlan, Input, Output
from wheelslim.plan.groups import Group, release_groups
from wheelslim.plan.regressions import lost_gpus
from wheelslim.publish import refuse_overwrite
from wheelslim.reports.split import Release
from wheelslim.sizing.fit import fit
from wheelslim.support.sizes import exact
from wheelslim.verification import library_request
from wheelslim.verify.request import HostRequest


@dataclass(frozen=True, kw_only=True)
class SplitRelease(Delivery):
    """The host wheels and device wheels of a release."""

    project: DeviceProject
    release: Release
    gpus: Sequence[Sequence[Gpu]]  # that each host serves
    left_out: Sequence[Gpu]  # by --arch or --drop-arch
    warnings: tuple[str, ...]


def make_release(inputs: Sequence[Input], options: Options) -> SplitRelease:
    """Build the host wheels, and then the device wheels from what left them."""
    name, version = release_checks.release_of(inputs)
    folder, slimming = options.output.wheel_dir, options.slimming
    wholes, choices = {}, {}
    for origin in inputs:
        release_checks.refuse_split_wheel(origin)
        with in_wheel(origin.path):
            if not options.output.dry_run:
                output = folder / origin.source.path.name
                refuse_overwrite(origin.path, output, "Choose another -w folder.")
            wholes[origin] = origin.slimmer.encode(slimming)
            choices[origin] = choose_detachments(origin, wholes[origin], canonicalize_name(name))
    detached = [origin for origin in inputs if choices[origin].detachments]
    if not detached:
        raise _nothing_to_move(choices[inputs[0]])
    coverages = [wholes[origin].plan.after for origin in detached]
    all_groups = release_groups(coverages, options.split, slimming.defaults)
    project = DeviceProject(
        options.split.device_name or f"{name}-device",
        name,
        version,
        canonicalize_name(options.split.cpu_extra),
        tuple(all_groups[0]),
        tuple(sorted({_tags(origin).linux_machine for origin in detached})),
    )
    release_checks.refuse_clashes(inputs, project)
    groups, hosts = dict(zip(detached, all_groups, strict=True)), []
    for origin in inputs:
        with in_wheel(origin.path):
            package = _host_package(origin, choices[origin], project, slimming)
            shares = _shares(origin, package, wholes[origin], groups.get(origin, {}), project)
        hosts.append(HostWheel(origin, package, choices[origin], groups.get(origin, {}), shares))
    device_wheels = _device_wheels([host for host in hosts if host.shares], project, slimming)
    files = [file for own in device_wheels.values() for parts in own.values() for file in parts]
    return SplitRelease(
        [
            Output(h.origin, h.package, folder / h.package.file_name, _request(h, project))
            for h in hosts
        ],
        device_wheels_by_path={folder / file.file_name: file.pieces for file in files},
        project=project,
        release=release_report(project, hosts, device_wheels, folder),
        gpus=[host.package.plan.after.served_gpus() for host in hosts],
        left_out=sorted({gpu for host in hosts for gpu in lost_gpus(host.package.plan)}),
        warnings=tuple(ungrouped_warnings(hosts)),
    )


def _tags(origin: Input) -> Tags:
    return Tags.of(origin.source.path.name)


def _nothing_to_move(choice: Choice) -> InputError:
    reasons = "".join(f"\n  {member}: {why}" for member, why in list(choice.reasons.items())[:5])
    return InputError(
        f"none of the device code can move to a device wheel:{reasons}"
        if reasons
        else "it holds no fatbins or HIP bundles to move to a device wheel",
        hint="wheelslim repair slims it, and the other namings give whole wheels.",
    )


def _host_package(
    origin: Input, choice: Choice, project: DeviceProject, slimming: Slimming
) -> Package:
    archive = origin.source.archive
    member = f"{archive.dist_info}/METADATA"
    identity = Identity(
        archive.path.name, contents={member: project.host_metadata(archive.read(member))}
    )
    make = partial(origin.slimmer.make, origin.destination(identity))
    if not choice.detachments:
        # With no GPU required, the search for a size gives none up.
        return fit(
            make, slimming.with_defaults(require=()), origin.workspace.workers, is_variant=True
        )
    package = make(slimming, detachments=choice.detachments)
    if slimming.max_size and package.size > slimming.max_size:
        raise SizeError(
            f"the host wheel takes {exact(package.size)} without the device code that can leave "
            f"it, over the limit of {exact(slimming.max_size)}",
            hint="Try --strip all, --remove or --effort max. Without --max-size, the report of a "
            "--dry-run lists the device code that stays.",
        )
    return package


def _shares(
    origin: Input,
    host: Package,
    whole: EncodedPlan,
    groups: Mapping[str, Group],
    project: DeviceProject,
) -> Shares:
    """Markers cannot tell this wheel from others for its machine, so it needs what they need."""
    if _tags(origin).linux_machine not in project.machines:
        return {}
    slimming, selections = whole.plan.slimming, dict.fromkeys((None, *project.extras), whole)
    if groups:
        no_gpu = Group(project.cpu_extra, (), ()).slimming(slimming).with_defaults(require=())
        empty = origin.slimmer.encode(no_gpu, given_up=frozenset(whole.plan.before.targets()))
        selections[project.cpu_extra] = empty
        for extra, group in groups.items():
            selections[extra] = (
                origin.slimmer.encode(group.slimming(slimming)) if group.arch else empty
            )
    return {extra: share_of(origin, host, selection) for extra, selection in selections.items()}


def _device_wheels(
    hosts: Sequence[HostWheel], project: DeviceProject, slimming: Slimming
) -> DeviceWheels:
    """The wheels that each extra installs beside each host. Hosts with equal code share them."""
    workspace, deflater = hosts[0].origin.workspace, hosts[0].origin.deflater
    files: dict[HostWheel, dict[str | None, Files]] = {
        host: {
            x: write_parts(share.libraries, {}, 1, workspace)[0] for x, share in host.shares.items()
        }
        for host in hosts
    }
    tags = device_tags(
        {
            _tags(host.origin): frozenset(
                (extra, place, content.digest)
                for extra, own in files[host].items()
                for place, content in own.items()
            )
            for host in hosts
        }
    )
    makers = {tags[_tags(host.origin)]: host for host in reversed(hosts)}
    level = LEVELS[slimming.effort].deflate
    deflater.deflate(
        [c for h in makers.values() for own in files[h].values() for c in own.values()], level
    )
    packed = {}
    for extra in hosts[0].shares:
        wheels = [
            DeviceWheel(
                DeviceWheelPacker(
                    project, own, host.origin.source.archive, workspace, deflater, level
                ),
                extra,
                host.shares[extra].libraries,
                files[host][extra],
            )
            for own, host in makers.items()
        ]
        for own, parts in zip(makers, cut_to_fit(wheels, slimming.max_size), strict=True):
            packed[own, extra] = parts
    return {
        host: {extra: packed[tags[_tags(host.origin)], extra] for extra in host.shares}
        for host in hosts
    }


def _request(host: HostWheel, project: DeviceProject) -> HostRequest:
    """What the verifier is told: which libraries may import code, and what each extra asks."""
    plans = [plan for plan in host.package.plan.libraries if plan.detach]
    sonames = {name: plan.detach.soname for plan in plans if plan.detach for name in plan.names}
    extras = {
        extra: {name: library_request(host.shares[extra].plan, name) for name in sonames}
        for extra in project.extras
    }
    return HostRequest(project.name, sonames, extras)
