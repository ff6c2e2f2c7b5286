"""--naming extras: a release becomes host wheels, and device wheels that an extra chooses among."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from packaging.utils import canonicalize_name

from wheelslim.commands.outputs import finish
from wheelslim.commands.split.hosts import HostPlan, build_host, kept_in_host, plan_hosts
from wheelslim.commands.split.parts import DeviceLibrary, UncutWheel, cut_to_fit, write_parts
from wheelslim.commands.split.release import (
    DeviceOutput,
    HostOutput,
    ReleaseSplit,
    Selection,
    in_order_of_upload,
)
from wheelslim.commands.split.release_checks import refuse_clashes
from wheelslim.coverage.coverage import Coverage
from wheelslim.errors import InputError, in_wheel
from wheelslim.formats.elf.device_library import Exported
from wheelslim.inventory.inventory import Inventory
from wheelslim.packages.base import Package
from wheelslim.packages.wheel.device_wheel import Files, InstalledPath
from wheelslim.packages.wheel.extras import DeviceProject, folder_of
from wheelslim.packages.wheel.names import device_tags
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.packing.builder import Builder
from wheelslim.packing.model import Build, Output
from wheelslim.packing.rewrite import assemble
from wheelslim.pipeline import Published
from wheelslim.plan.groups import Group, release_groups
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.support.workspace import Workspace
from wheelslim.verify.request import Claims


class _Host(NamedTuple):
    """A host, and the plan for its device code under each extra. None is the plain install."""

    host: HostPlan
    groups: Mapping[str, Group]
    plans: Mapping[str | None, Plan]  # empty on a platform without device wheels


class _Release(NamedTuple):
    project: DeviceProject
    hosts: Sequence[_Host]


class _Share(NamedTuple):
    """What one extra keeps of the containers that left one host wheel."""

    libraries: Sequence[DeviceLibrary]
    coverage: Coverage  # of the host and these libraries together


class _BuiltHost(NamedTuple):
    planned: _Host
    output: Output
    shares: Mapping[str | None, _Share]


class ExtrasSplit(ReleaseSplit):
    """The host wheels of one release, and a version of one device project for each extra."""

    caution = (
        " Warning: a lock file holds one version of that project, so an extra in any dependency "
        "group, such as [cpu], takes GPU code from every install. With --naming addons, "
        "extras add up."
    )

    def plan(self, inventories: Sequence[Inventory]) -> list[_Release]:
        split, defaults = self.options.split, self.options.slimming.defaults
        hosts = plan_hosts(self.sources, inventories, folder_of(self.name), self.options)
        detached = [host for host in hosts if host.plan.detachments]
        groups = release_groups([host.plan.remaining.after for host in detached], split, defaults)
        machines = tuple(sorted({host.tags.linux_machine for host in detached}))
        cpu = canonicalize_name(split.cpu_extra)
        project = DeviceProject(self.stem, self.name, self.version, cpu, tuple(groups[0]), machines)
        if cpu in project.gpu_extras:
            hint = "Choose another with --cpu-extra NAME."
            raise InputError(f"the label {cpu} is the extra without GPU code", hint=hint)
        flags = dict.fromkeys(project.gpu_extras, "--variant LABEL=LIST") | {
            cpu: "--cpu-extra NAME"
        }
        hints = {extra: f"Give the new one another name with {flags[extra]}." for extra in flags}
        refuse_clashes(self.sources, [project.name], hints)
        by_source = {host.source: found for host, found in zip(detached, groups, strict=True)}
        planned = [_plan_extras(host, by_source.get(host.source, {}), project) for host in hosts]
        return [_Release(project, planned)]

    def build(self, unit: _Release, builder: Builder, earlier: Sequence[Published]) -> list[Output]:
        project, workspace = unit.project, builder.workspace
        built = [self._build_host(planned, project, builder) for planned in unit.hosts]
        wheels = self._device_wheels([host for host in built if host.shares], project, workspace)
        hosts, devices = [], []
        for planned, output, shares in built:
            selections = []
            for extra in (None, *project.extras):
                parts = wheels.get((planned.host.source, extra), ())
                coverage = shares[extra].coverage if shares else output.build.coverage
                selections.append(Selection(extra, parts, coverage))
                for number, part in enumerate(parts, 1):
                    devices.append(
                        DeviceOutput.of(output, part, project.part_name(number), extra, number)
                    )
            hosts.append(
                HostOutput(
                    **vars(finish(output, _claims(planned, project), self.options, workspace)),
                    selections=selections,
                    kept=tuple(kept_in_host(planned.host, output)),
                    warnings=tuple(_ungrouped_warnings(planned)),
                )
            )
        outputs = in_order_of_upload(devices, hosts)
        self.claim_folder(outputs, workspace)
        return outputs

    def _build_host(self, planned: _Host, project: DeviceProject, builder: Builder) -> _BuiltHost:
        host, archive = planned.host, planned.host.source.archive
        with in_wheel(host.source.path):
            added = {
                archive.metadata_name: project.host_metadata(archive.read(archive.metadata_name))
            }
            output = build_host(host, added, self.options, builder, self.deflater)
            builds = {
                x: builder.encode(plan, host.source.files) for x, plan in planned.plans.items()
            }
        folder = folder_of(self.name)
        return _BuiltHost(
            planned, output, {x: _share(host, output, builds[x], folder) for x in builds}
        )

    def _device_wheels(
        self, hosts: Sequence[_BuiltHost], project: DeviceProject, workspace: Workspace
    ) -> dict[tuple[WheelSource, str | None], list[Package]]:
        """The wheels that each extra installs beside each host. Equal code is packed once."""
        shares = {built.planned.host.tags: built.shares for built in hosts}
        sources = {built.planned.host.tags: built.planned.host.source for built in hosts}
        files = {
            host: {
                x: write_parts(share.libraries, {}, 1, workspace)[0]
                for x, share in by_extra.items()
            }
            for host, by_extra in shares.items()
        }
        tags = device_tags({host: _fingerprint(by_extra) for host, by_extra in files.items()})
        makers, packed = {tags[host]: host for host in reversed(files)}, {}
        for extra in (None, *project.extras):
            wheels = []
            for tag, host in makers.items():
                writer, libraries = (
                    self.writer(sources[host], tag, workspace),
                    shares[host][extra].libraries,
                )
                wheels.append(UncutWheel(writer, project, extra, libraries, files[host][extra]))
            packed[extra] = dict(zip(makers, cut_to_fit(wheels, self.device_limit), strict=True))
        return {(sources[host], x): packed[x][tags[host]] for host in files for x in packed}


def _plan_extras(host: HostPlan, groups: Mapping[str, Group], project: DeviceProject) -> _Host:
    """Markers cannot tell this wheel from others for its machine, so it needs what they need."""
    if host.tags.linux_machine not in project.machines and host.tags.platform != "any":
        return _Host(host, {}, {})
    inventory, slimming = host.plan.inventory, host.plan.slimming
    plans = dict.fromkeys((None, *project.extras), host.plan)
    if groups:
        with in_wheel(host.source.path):
            no_gpu = Group(project.cpu_extra, (), ()).slimming(slimming)
            no_gpu = no_gpu.with_defaults(arch=(), require=())
            empty = plan_or_refuse(inventory, no_gpu, frozenset(host.plan.before.targets()))
            plans[project.cpu_extra] = empty
            for extra, group in groups.items():
                plans[extra] = (
                    plan_or_refuse(inventory, group.slimming(slimming)) if group.arch else empty
                )
    return _Host(host, groups, plans)


def _share(host: HostPlan, output: Output, selection: Build, folder: str) -> _Share:
    """Take the detached containers from `selection`, and the rest as the host has it."""
    chosen = {name: built for built in selection.libraries for name in built.plan.names}
    libraries, codes = [], []
    for built in output.build.libraries:
        detach, library = built.plan.detach, built.plan.library
        if not detach or not library.host:
            codes.append(built.code)
            continue
        wanted, containers = chosen[built.plan.name], []
        kept, codecs = (
            dict(built.plan.after.kept),
            dict(built.rewritten.codecs if built.rewritten else {}),
        )
        for located in library.containers:
            if located.region and located.offset in detach.symbols:
                new = assemble(wanted.plan, located, wanted.encoded)
                symbol, alignment = detach.symbols[located.offset], located.container.alignment
                containers.append(Exported(symbol, located.region.name, alignment, new.pieces))
                kept[located] = wanted.plan.after.kept[located]
                codecs |= new.codecs
        names = output.plan.copies(built.plan)
        copies = (InstalledPath.of(name, host.source.archive) for name in names)
        paths = tuple(
            dict.fromkeys(
                InstalledPath(copy.scheme, f"{folder}/", detach.soname) for copy in copies
            )
        )
        libraries.append(DeviceLibrary(wanted.plan.name, library.host, paths, tuple(containers)))
        codes.append(wanted.plan.after.narrowed(kept).recoded(codecs))
    return _Share(libraries, Coverage.of(output.plan.remaining.inventory, codes))


def _fingerprint(files: Mapping[str | None, Files]) -> frozenset[object]:
    return frozenset((x, path, new.digest) for x in files for path, new in files[x].items())


def _claims(planned: _Host, project: DeviceProject) -> Claims:
    """Which GPUs each extra is for."""
    _, groups, plans = planned
    extras = dict.fromkeys(project.extras, Claims())
    for extra in project.extras if groups else ():
        extras[extra] = Claims(groups[extra].arch if extra in groups else (), plans[extra].given_up)
    return Claims(extras=extras)


def _ungrouped_warnings(planned: _Host) -> Iterator[str]:
    """A warning if some GPUs are in no group. The plain install still serves them."""
    groups = planned.groups.values()
    vendors = {spec.gpu.vendor for group in groups for spec in group.arch}
    served = (
        gpu for gpu in planned.host.plan.remaining.after.served_gpus() if gpu.vendor in vendors
    )
    if left := [gpu for gpu in served if gpu.is_listed and not any(gpu in g.gpus for g in groups)]:
        gpus = "; ".join(map(str, left))
        yield f"these GPUs are in no group, and have to install without an extra: {gpus}"
