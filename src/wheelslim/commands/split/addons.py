"""Split a release into host wheels, and add-ons that can be installed in any mix."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from wheelslim.commands.outputs import finish
from wheelslim.commands.split.folder import hold_folder
from wheelslim.commands.split.hosts import HostPlan, build_host, kept_in_host, plan_hosts
from wheelslim.commands.split.packs import HostCode, Written
from wheelslim.commands.split.release import AddonOutput, HostOutput, Selection, release_report
from wheelslim.commands.split.release_checks import (
    refuse_clashes,
    refuse_harm_to_earlier_run,
    release_of,
)
from wheelslim.errors import InputError, SizeError, in_wheel
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import LEVELS, Options
from wheelslim.packages.base import Package
from wheelslim.packages.wheel.addons import EVERY_GPU_EXTRA, AddonProjects, folder_of, part_of
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.destination import WheelDestination
from wheelslim.packages.wheel.device_wheel import DeviceWheelWriter
from wheelslim.packages.wheel.names import Tags, device_tags
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.packing.builder import Builder
from wheelslim.packing.growth import better_left_encoded
from wheelslim.packing.model import Order, Output
from wheelslim.pipeline import Published
from wheelslim.plan.detaching import with_detachments
from wheelslim.plan.places import Places, choose_places, extra_of
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.plan.refusals import cannot_run
from wheelslim.reports.split import SplitReport
from wheelslim.support.sizes import exact, human
from wheelslim.support.workspace import Workspace

_LONGEST_LABEL = 30  # it is part of each pack's file name
_ESTIMATE_MARGIN = 1.02


class _Release(NamedTuple):
    projects: AddonProjects
    hosts: Sequence[HostPlan]
    places: Sequence[Places]  # by host


class _Host(NamedTuple):
    """A host whose slices are encoded."""

    planned: HostPlan
    code: HostCode


class _Addons(NamedTuple):
    """The files of a release, as it is cut into parts."""

    written: Mapping[Tags, Written]  # by host
    wheels: Mapping[tuple[Tags, str], Sequence[Package]]  # each part, by host and place


class AddonsSplit:
    """The host wheels of one release, and a project for each place of their device code."""

    def __init__(self, sources: Sequence[WheelSource], given: Sequence[Path], options: Options):
        self.sources, self.given, self.options = sources, given, options
        self.name, self.version = release_of(sources)
        self.deflater = Deflater()

    def report(self, published: Sequence[Published]) -> SplitReport:
        """Describe the wheels that were published."""
        return release_report(published, self.given, self.options)

    def plan(self, inventories: Sequence[Inventory]) -> list[_Release]:
        hosts = plan_hosts(self.sources, inventories, folder_of(self.name), self.options)
        places = [choose_places(host.plan, self._variants()) for host in hosts]
        projects = self._projects(hosts, places)
        refuse_clashes(self.sources, map(projects.name, projects.places), projects.extras)
        return [_Release(projects, hosts, places)]

    def _variants(self) -> Sequence[tuple[str, Sequence[ArchSpec]]]:
        variants = self.options.split.variants
        names = {canonicalize_name(label) for label, _ in variants}
        if len(names) < len(variants):
            raise InputError("two labels give the same project")
        for name in names:
            if len(name) > _LONGEST_LABEL or name == EVERY_GPU_EXTRA or "-part" in name:
                raise InputError(f"{name} cannot be a label", hint="Choose a short, plain one.")
        return variants

    def _projects(self, hosts: Sequence[HostPlan], places: Sequence[Places]) -> AddonProjects:
        """The same for every wheel, since installers read one wheel's requirements for all."""
        split = self.options.split
        coverages = [host.plan.remaining.after for host in hosts if host.plan.detachments]
        served = sorted({gpu for coverage in coverages for gpu in coverage.served_gpus()})
        every = sorted(
            {p for found in places for p in found.of_slice.values()}, key=lambda p: (len(p), p)
        )
        if not every:
            raise InputError("none of its slices is understood, so none can move to an add-on")

        def needed_by(gpus: Sequence[Gpu]) -> list[str]:
            return [p for p in every if any(p in found.for_gpus(gpus) for found in places)]

        def named_by(arch: Iterable[ArchSpec]) -> list[Gpu]:
            for spec in arch:
                if not spec.optional and {g[:2] for g in spec.gpus}.isdisjoint(
                    g[:2] for g in served
                ):
                    raise cannot_run(spec.gpu, coverages[0])
            return [gpu for spec in arch for gpu in spec.gpus]

        gpus = {extra_of(gpu): [gpu] for gpu in served if gpu.is_listed and not gpu.is_future}
        for label, arch in split.variants:
            gpus[canonicalize_name(label)] = [*gpus.get(label, ()), *named_by(arch)]
        prefix = f"{canonicalize_name(split.extra_prefix)}-" if split.extra_prefix else ""
        return AddonProjects(
            split.device_name or f"{self.name}-device",
            self.name,
            self.version,
            every if split.default_gpus is None else needed_by(named_by(split.default_gpus)),
            {prefix + x: needed_by(gpus[x]) for x in gpus} | {prefix + EVERY_GPU_EXTRA: every},
            {prefix + x: ", ".join(dict.fromkeys(map(_short_name, gpus[x]))) for x in gpus},
        )

    def build(self, unit: _Release, builder: Builder, earlier: Sequence[Published]) -> list[Output]:
        projects, workspace = unit.projects, builder.workspace
        hosts = [self._encode(*pair, builder) for pair in zip(unit.hosts, unit.places, strict=True)]
        addons = self._cut_to_fit(hosts, projects, workspace)
        host_outputs = [self._build_host(host, addons, projects, builder) for host in hosts]
        by_path = {}
        for host, output in zip(hosts, host_outputs, strict=True):
            for place in projects.places:
                extra = projects.first_extra(place)
                for part, wheel in enumerate(addons.wheels[host.planned.tags, place], 1):
                    if wheel.path not in by_path:
                        addon = AddonOutput.of(
                            output, wheel, projects.name(part_of(place, part)), extra
                        )
                        by_path[wheel.path] = (part == 1, addon)
        # A wheel goes up after those that it requires: later parts, first parts, and then hosts.
        in_order = [addon for _, addon in sorted(by_path.values(), key=lambda pair: pair[0])]
        outputs: list[Output] = [*in_order, *host_outputs]
        if not self.options.output.dry_run:
            folder = self.options.output.wheel_dir
            hold_folder(folder, workspace)
            refuse_harm_to_earlier_run(folder, [output.package for output in outputs])
        return outputs

    def _encode(self, planned: HostPlan, places: Places, builder: Builder) -> _Host:
        """A first build of the host shows which libraries really give up their code."""
        source, lightly = planned.source, set[str]()
        with in_wheel(source.path):
            if planned.plan.detachments:
                metadata = {
                    source.archive.metadata_name: source.archive.read(source.archive.metadata_name)
                }
                settled = build_host(planned, metadata, self.options, builder, self.deflater).plan
                planned = planned._replace(plan=settled)
                # With every pack, the fatbins are to be the very ones that `repair` gives.
                whole = plan_or_refuse(settled.inventory, replace(settled.slimming, max_size=None))
                repair = WheelDestination(source, source.path, whole.slimming, self.deflater)
                lightly = better_left_encoded(Order.for_whole(whole, repair), builder)
            build = builder.encode(planned.plan, source.files, lightly)
            return _Host(
                planned, HostCode(build, places, source.archive, builder.workspace.workers)
            )

    def _cut_to_fit(
        self, hosts: Sequence[_Host], projects: AddonProjects, workspace: Workspace
    ) -> _Addons:
        """Each add-on in as few parts as fit, and in as many on every platform."""
        limit = self.options.split.device_max_size or self.options.slimming.max_size
        counts = {
            place: max(_least_parts(h.code, place, limit) for h in hosts)
            for place in projects.places
        }
        while True:
            addons = self._pack(hosts, projects, counts, workspace)
            over = {
                place: wheel
                for (_, place), parts in addons.wheels.items()
                for wheel in parts
                if limit and wheel.size > limit
            }
            if not (limit and over):
                return addons
            for place, wheel in over.items():
                _refuse_if_uncuttable(
                    wheel, [h.code.zipped_sizes(place) for h in hosts], counts[place], limit
                )
                counts[place] += 1

    def _pack(
        self,
        hosts: Sequence[_Host],
        projects: AddonProjects,
        counts: Mapping[str, int],
        workspace: Workspace,
    ) -> _Addons:
        """Hosts with equal code share add-ons. One without code in a place gets empty ones."""
        written = {host.planned.tags: host.code.write(projects, counts) for host in hosts}
        sources = {host.planned.tags: host.planned.source for host in hosts}
        folder, level = self.options.output.wheel_dir, LEVELS[self.options.slimming.effort].deflate
        wheels = {}
        for place, count in counts.items():
            parts = [part_of(place, part) for part in range(1, count + 1)]
            files = {
                host: [new.packs.get(part, {}) for part in parts] for host, new in written.items()
            }
            tags = device_tags(
                {host: frozenset(p for f in files[host] for p in f) for host in files}
            )
            packed: dict[Tags, list[Package]] = {}
            for host, source in sources.items():
                archive = source.archive
                writer = DeviceWheelWriter(
                    archive, tags[host], folder, level, self.deflater, workspace
                )
                metadata = archive.read(archive.metadata_name)
                packed[tags[host]] = wheels[host, place] = packed.get(tags[host]) or [
                    writer.pack(
                        projects.name(parts[part - 1]),
                        str(self.version),
                        projects.addon_metadata(metadata, place, part, count),
                        held,
                    )
                    for part, held in enumerate(files[host], 1)
                ]
        return _Addons(written, wheels)

    def _build_host(
        self, host: _Host, addons: _Addons, projects: AddonProjects, builder: Builder
    ) -> HostOutput:
        planned, archive = host.planned, host.planned.source.archive
        metadata = projects.host_metadata(archive.read(archive.metadata_name))
        written = addons.written[planned.tags]
        planned = planned._replace(plan=with_detachments(planned.plan, written.detachments))
        added = {**written.members, archive.metadata_name: metadata}
        with in_wheel(planned.source.path):
            output = build_host(planned, added, self.options, builder, self.deflater)
        selections = []
        for extra, more in [(None, ()), *projects.extras.items()]:
            places = [p for p in projects.places if p in more or p in projects.default]
            wheels = [wheel for place in places for wheel in addons.wheels[planned.tags, place]]
            selections.append(Selection(extra, wheels, host.code.coverage(places)))
        return HostOutput(
            **vars(finish(output, self.options, builder.workspace)),
            projects=projects,
            selections=selections,
            kept=(
                *kept_in_host(planned, output),
                *host.code.kept_in_joiners(str(output.package.path)),
            ),
        )


def _short_name(gpu: Gpu) -> str:
    return gpu.names.partition(",")[0] or gpu.id


def _least_parts(code: HostCode, place: str, limit: int | None) -> int:
    """By an estimate, which spares deflating a large add-on just to learn that it is too large."""
    if not limit or sum(map(len, code.slices_in(place).values())) <= limit:
        return 1
    sizes = code.zipped_sizes(place)
    return min(len(sizes), 1 + int(sum(sizes.values()) / _ESTIMATE_MARGIN) // limit)


def _refuse_if_uncuttable(
    wheel: Package, slices: Sequence[Mapping[bytes, int]], parts: int, limit: int
) -> None:
    largest = max(size for sizes in slices for size in (0, *sizes.values()))
    if parts >= max(map(len, slices)) or largest > limit * _ESTIMATE_MARGIN:
        raise SizeError(
            f"{wheel.path.name} takes {exact(wheel.size)}, over the limit of {exact(limit)}. "
            f"More parts would not help: its largest slice alone takes about {human(largest)}",
            hint="Try --min-driver 550 or --effort max, or build it from smaller sources.",
        )
