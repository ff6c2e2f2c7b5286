"""Split a release into host wheels, and add-ons that can be installed in any mix."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from wheelslim.commands.outputs import finish
from wheelslim.commands.split.addon_wheels import AddonPacker, AddonWheels, EncodedHost
from wheelslim.commands.split.hosts import HostPlan, build_host, kept_in_host, plan_hosts
from wheelslim.commands.split.packs import HostCode
from wheelslim.commands.split.release import HostOutput, Selection, release_report
from wheelslim.commands.split.release_checks import (
    refuse_clashes,
    refuse_mix_with_earlier_run,
    release_of,
)
from wheelslim.errors import InputError, SizeError, in_wheel
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import Options
from wheelslim.packages.base import PackedFiles
from wheelslim.packages.wheel.addons import (
    EVERY_GPU_EXTRA,
    AddonProjects,
    folder_of,
)
from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.destination import WheelDestination
from wheelslim.packages.wheel.pypi_rules import pypi_refusals
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.packing.builder import Builder
from wheelslim.packing.growth import better_left_encoded
from wheelslim.packing.model import BuildRequest, Output
from wheelslim.pipeline import Published
from wheelslim.plan.detaching import with_detachments
from wheelslim.plan.pack_labels import PackLabels, choose_pack_labels, extra_of
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.plan.refusals import cannot_run
from wheelslim.publish import hold_folder
from wheelslim.reports.split import SplitReport
from wheelslim.support.pypi_zip import bomb_shortfall

_LONGEST_LABEL = 30  # it is part of each pack's file name


class _Release(NamedTuple):
    projects: AddonProjects
    hosts: Sequence[HostPlan]
    places: Sequence[PackLabels]  # by host
    # If small groups stay in the hosts: a function that plans the release with those moved too.
    with_small_groups: Callable[[], _Release] | None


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
        return [self._release(hosts, moves_small_groups=False)]

    def _release(self, hosts: Sequence[HostPlan], moves_small_groups: bool) -> _Release:
        """Decide which add-ons there are. Groups that --variant names always get one."""
        variants = self._variants()
        places = [choose_pack_labels(host.plan, variants) for host in hosts]
        moving = {place for each in places for place in each.of_slice.values()}
        small = moving.difference(
            (canonicalize_name(label) for label, _ in variants),
            *(each.worth_a_project() for each in places),
        )
        with_small_groups = None
        if small and not moves_small_groups:
            places = [each.only(moving - small) for each in places]
            with_small_groups = partial(self._release, hosts, moves_small_groups=True)
        hosts = list(map(_without_needless_joiners, hosts, places))
        projects = self._projects(hosts, places)
        refuse_clashes(self.sources, map(projects.name, projects.places), projects.extras)
        return _Release(projects, hosts, places, with_small_groups)

    def _variants(self) -> Sequence[tuple[str, Sequence[ArchSpec]]]:
        variants = self.options.split.variants
        names = {canonicalize_name(label) for label, _ in variants}
        if len(names) < len(variants):
            raise InputError("two labels give the same project")
        for name in names:
            if len(name) > _LONGEST_LABEL or name == EVERY_GPU_EXTRA or "-part" in name:
                raise InputError(f"{name} cannot be a label", hint="Choose a short, plain one.")
        return variants

    def _projects(self, hosts: Sequence[HostPlan], places: Sequence[PackLabels]) -> AddonProjects:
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
        """Build every wheel of the release, in the order of upload."""
        projects, workspace = unit.projects, builder.workspace
        hosts = [self._encode(*pair, builder) for pair in zip(unit.hosts, unit.places, strict=True)]
        addons = AddonPacker(hosts, projects, self.options, self.deflater, workspace).pack_to_fit()
        try:
            host_outputs = [self._build_host(host, addons, projects, builder) for host in hosts]
        except SizeError:
            if not unit.with_small_groups:
                raise
            return self.build(unit.with_small_groups(), builder, earlier)
        outputs: list[Output] = [*addons.outputs(host_outputs, projects), *host_outputs]
        if not self.options.output.dry_run:
            folder = self.options.output.wheel_dir
            hold_folder(folder, workspace)
            refuse_mix_with_earlier_run(folder, [output.packed for output in outputs], projects)
        return outputs

    def _encode(self, planned: HostPlan, places: PackLabels, builder: Builder) -> EncodedHost:
        """A first build of the host shows which libraries really give up their code."""
        source, fast_members = planned.source, set[str]()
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
                fast_members = better_left_encoded(BuildRequest.for_whole(whole, repair), builder)
            build = builder.encode(planned.plan, source.files, fast_members)
            return EncodedHost(
                planned, HostCode(build, places, source.archive, builder.workspace.workers)
            )

    def _build_host(
        self, host: EncodedHost, addons: AddonWheels, projects: AddonProjects, builder: Builder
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
            pypi_refusals=_why_pypi_refuses(archive, metadata, output.packed),
            kept=(
                *kept_in_host(planned, output),
                *host.code.kept_in_joiners(str(output.packed.path)),
            ),
        )


def _why_pypi_refuses(original: Archive, metadata: bytes, host: PackedFiles) -> list[str]:
    """Return each reason why PyPI would refuse a host wheel that has this new METADATA."""
    reasons = list(pypi_refusals(original, host.path.name, metadata))
    if bomb_shortfall(host.size, host.installed_size):
        reasons.append("it unpacks to over 64 MiB and 50 times its size, like a zip bomb")
    return reasons


def _short_name(gpu: Gpu) -> str:
    return gpu.names.partition(",")[0] or gpu.id


def _without_needless_joiners(host: HostPlan, places: PackLabels) -> HostPlan:
    """Return the plan in which a library keeps its code if none of that goes to an add-on."""
    plan, reasons = host.plan, dict(host.reasons)
    detachments = dict(plan.detachments)
    for library in plan.libraries:
        slices = (slice_ for kept in library.after.kept.values() for slice_ in kept)
        if library.detach and places.of_slice.keys().isdisjoint(slices):
            del detachments[library.name]
            reasons[library.name] = "none of its code belongs to an add-on"
    if detachments != plan.detachments:
        plan = plan_or_refuse(plan.inventory, plan.slimming, detachments=detachments)
    return HostPlan(host.source, plan, reasons)
