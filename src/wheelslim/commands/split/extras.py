"""--naming extras: a release becomes host wheels, and device wheels that an extra chooses among."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from wheelslim.commands.outputs import finish
from wheelslim.commands.split import release_checks
from wheelslim.commands.split.hosts import HostPlan, build_host, kept_in_host, plan_hosts
from wheelslim.commands.split.parts import DeviceLibrary, UncutWheel, cut_to_fit, write_parts
from wheelslim.commands.split.release_report import (
    DeviceOutput,
    HostOutput,
    Selection,
    release_report,
)
from wheelslim.coverage.coverage import Coverage
from wheelslim.errors import in_wheel
from wheelslim.formats.elf.device_library import Exported
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import LEVELS, Options
from wheelslim.packages.base import Package
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.device_wheel import DeviceWheelWriter, Files, InstalledPath
from wheelslim.packages.wheel.names import device_tags
from wheelslim.packages.wheel.release import DeviceProject
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.packing.builder import Builder
from wheelslim.packing.model import Build, Output
from wheelslim.packing.rewrite import assemble
from wheelslim.pipeline import Published
from wheelslim.plan.groups import Group, release_groups
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.reports.split import SplitReport
from wheelslim.support.workspace import Workspace
from wheelslim.verify.request import Claims, HostClaims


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


class ExtrasSplit:
    """The host wheels and device wheels of one release."""

    def __init__(self, sources: Sequence[WheelSource], given: Sequence[Path], options: Options):
        self._sources, self._given, self._options = sources, given, options
        self._name, self._version = release_checks.release_of(sources)
        self._deflater = Deflater()

    def plan(self, inventories: Sequence[Inventory]) -> list[_Release]:
        split, defaults = self._options.split, self._options.slimming.defaults
        hosts = plan_hosts(self._sources, inventories, canonicalize_name(self._name), self._options)
        detached = [host for host in hosts if host.plan.detachments]
        groups = release_groups([host.plan.after for host in detached], split, defaults)
        project = DeviceProject(
            split.device_name or f"{self._name}-device",
            self._name,
            self._version,
            canonicalize_name(split.cpu_extra),
            tuple(groups[0]),
            tuple(sorted({host.tags.linux_machine for host in detached})),
        )
        release_checks.refuse_clashes(self._sources, project)
        by_source = {host.source: found for host, found in zip(detached, groups, strict=True)}
        planned = [_plan_extras(host, by_source.get(host.source, {}), project) for host in hosts]
        return [_Release(project, planned)]

    def build(self, unit: _Release, builder: Builder, earlier: Sequence[Published]) -> list[Output]:
        project, built = unit.project, []
        for host, _, plans in unit.hosts:
            archive = host.source.archive
            with in_wheel(host.source.path):
                metadata = project.host_metadata(archive.read(archive.metadata_name))
                added = {archive.metadata_name: metadata}
                output = build_host(host, added, self._options, builder, self._deflater)
                selections = {x: builder.encode(p, host.source.files) for x, p in plans.items()}
            built.append((output, {x: _share(host, output, b) for x, b in selections.items()}))
        served = [
            (h.host, shares) for h, (_, shares) in zip(unit.hosts, built, strict=True) if shares
        ]
        wheels = self._device_wheels(served, project, builder.workspace)
        hosts: list[Output] = []
        devices: dict[Path, Output] = {}
        for (host, groups, plans), (output, shares) in zip(unit.hosts, built, strict=True):
            installs = []
            for extra in (None, *project.extras):
                parts = wheels.get((host.source, extra), ())
                coverage = shares[extra].coverage if shares else output.build.coverage
                installs.append(Selection(extra, project.install_command(extra), parts, coverage))
                for number, part in enumerate(parts, 1):
                    named = project.part_name(number), project.version(extra), extra
                    devices[part.path] = DeviceOutput(output.build, part, identity=named)
            claims = _claims(output, groups, plans, project)
            finished = finish(output, claims, self._options, builder.workspace)
            kept = tuple(kept_in_host(host, output))
            hosts.append(
                HostOutput(**vars(finished), selections=installs, kept=kept, groups=groups)
            )
        # A wheel goes up after those that it requires, so that no install meets a gap.
        first_parts = {parts[0].path for parts in wheels.values()}
        return [*sorted(devices.values(), key=lambda d: d.package.path in first_parts), *hosts]

    def _device_wheels(
        self,
        hosts: Sequence[tuple[HostPlan, Mapping[str | None, _Share]]],
        project: DeviceProject,
        workspace: Workspace,
    ) -> dict[tuple[WheelSource, str | None], list[Package]]:
        """The wheels that each extra installs beside each host. Equal code is packed once."""
        slimming, folder = self._options.slimming, self._options.output.wheel_dir
        files = {
            host.tags: {x: write_parts(s.libraries, {}, 1, workspace)[0] for x, s in shares.items()}
            for host, shares in hosts
        }
        tags = device_tags({tag: _fingerprint(by_extra) for tag, by_extra in files.items()})
        makers = {tags[host.tags]: (host, shares) for host, shares in reversed(hosts)}
        level, packed = LEVELS[slimming.effort].deflate, {}
        for extra in (None, *project.extras):
            wheels = [
                UncutWheel(
                    DeviceWheelWriter(
                        host.source.archive, tag, folder, level, self._deflater, workspace
                    ),
                    project,
                    extra,
                    shares[extra].libraries,
                    files[host.tags][extra],
                )
                for tag, (host, shares) in makers.items()
            ]
            packed[extra] = dict(zip(makers, cut_to_fit(wheels, slimming.max_size), strict=True))
        return {(host.source, x): packed[x][tags[host.tags]] for host, _ in hosts for x in packed}

    def report(self, published: Sequence[Published]) -> SplitReport:
        """What was written, what each command installs, and what to upload first."""
        return release_report(published, self._given, self._name, self._version, self._options)


def _plan_extras(host: HostPlan, groups: Mapping[str, Group], project: DeviceProject) -> _Host:
    """Markers cannot tell this wheel from others for its machine, so it needs what they need."""
    if host.tags.linux_machine not in project.machines:
        return _Host(host, {}, {})
    inventory, slimming = host.plan.inventory, host.plan.slimming
    plans = dict.fromkeys((None, *project.extras), host.plan)
    if groups:
        with in_wheel(host.source.path):
            no_gpu = Group(project.cpu_extra, (), ()).slimming(slimming).with_defaults(require=())
            empty = plan_or_refuse(inventory, no_gpu, frozenset(host.plan.before.targets()))
            plans[project.cpu_extra] = empty
            for extra, group in groups.items():
                plans[extra] = (
                    plan_or_refuse(inventory, group.slimming(slimming)) if group.arch else empty
                )
    return _Host(host, groups, plans)


def _share(host: HostPlan, output: Output, selection: Build) -> _Share:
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
        places = (InstalledPath.of(name, host.source.archive) for name in built.plan.names)
        paths = tuple(dict.fromkeys(place._replace(name=detach.soname) for place in places))
        libraries.append(DeviceLibrary(wanted.plan.name, library.host, paths, tuple(containers)))
        codes.append(wanted.plan.after.narrowed(kept).recoded(codecs))
    return _Share(libraries, Coverage.of(output.plan.inventory, codes))


def _fingerprint(files: Mapping[str | None, Files]) -> frozenset[object]:
    return frozenset((x, path, new.digest) for x in files for path, new in files[x].items())


def _claims(
    host: Output,
    groups: Mapping[str, Group],
    plans: Mapping[str | None, Plan],
    project: DeviceProject,
) -> Claims:
    """Which libraries import their code, and which GPUs each extra is for."""
    sonames = {n: p.detach.soname for p in host.plan.libraries if p.detach for n in p.names}
    extras = {
        extra: Claims(groups[extra].arch if extra in groups else (), plans[extra].given_up)
        if groups
        else Claims()
        for extra in project.extras
    }
    return Claims(host=HostClaims(project.name, sonames, extras))
