"""Split a release into host wheels, and add-ons that can be installed in any combination.

`__init__.py` in this folder explains the terms host wheel, add-on, pack label and joiner.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from wheelslim.commands.outputs import finish
from wheelslim.commands.split.addon_wheels import AddonPacker, AddonWheels, EncodedHost
from wheelslim.commands.split.hosts import HostPlan, build_host, kept_in_host, plan_hosts
from wheelslim.commands.split.model import HostOutput, Selection
from wheelslim.commands.split.packs import HostCode
from wheelslim.commands.split.projects import choose_projects, refuse_bad_labels
from wheelslim.commands.split.release import release_report
from wheelslim.commands.split.release_checks import (
    refuse_clashes,
    refuse_mix_with_earlier_run,
    release_of,
)
from wheelslim.errors import SizeError, in_wheel
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import Options
from wheelslim.packages.base import PackedFiles
from wheelslim.packages.wheel.addons import (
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
from wheelslim.plan.pack_labels import PackLabels, choose_pack_labels
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.publish import hold_folder
from wheelslim.reports.split import SplitReport
from wheelslim.support.pypi_zip import bomb_shortfall


class _ReleasePlan(NamedTuple):
    """The plan for all the wheels of a release."""

    projects: AddonProjects
    hosts: Sequence[HostPlan]
    labels: Sequence[PackLabels]  # for each host, the add-on that each slice goes to
    # A group of GPUs with very little code gets no add-on at first. If there are such groups, this
    # function plans again with add-ons for them, which is needed if a host is too large.
    replan_with_small_groups: Callable[[], _ReleasePlan] | None


class AddonsSplit:
    """The steps of the pipeline that plan and build a release's host wheels and add-ons."""

    def __init__(self, sources: Sequence[WheelSource], given: Sequence[Path], options: Options):
        self._sources = sources
        self._given = given
        self._options = options
        self._name, self._version = release_of(sources)
        self._deflater = Deflater()

    def plan(self, inventories: Sequence[Inventory]) -> list[_ReleasePlan]:
        """Return one plan for the whole release, so that all its wheels are written or none."""
        hosts = plan_hosts(self._sources, inventories, folder_of(self._name), self._options)
        refuse_bad_labels(self._options.split)
        return [self._plan_release(hosts, moves_small_groups=False)]

    def _plan_release(self, hosts: Sequence[HostPlan], moves_small_groups: bool) -> _ReleasePlan:
        """Decide which groups of GPUs get an add-on.

        A group with very little code gets no add-on, unless --variant names the group or
        `moves_small_groups` is true.
        """
        variants = self._options.split.variants
        labels = [choose_pack_labels(host.plan, variants) for host in hosts]
        used = {label for of_host in labels for label in of_host.of_slice.values()}
        deserving: set[str] = {canonicalize_name(label) for label, _ in variants}
        for of_host in labels:
            deserving |= of_host.worth_a_project()
        replan = None
        if used - deserving and not moves_small_groups:
            labels = [of_host.only(used & deserving) for of_host in labels]
            replan = partial(self._plan_release, hosts, moves_small_groups=True)
        hosts = list(map(_without_needless_joiners, hosts, labels))
        projects = choose_projects(self._name, self._version, hosts, labels, self._options.split)
        refuse_clashes(self._sources, map(projects.name, projects.labels), projects.extras)
        return _ReleasePlan(projects, hosts, labels, replan)

    def build(
        self, unit: _ReleasePlan, builder: Builder, earlier: Sequence[Published]
    ) -> list[Output]:
        """Build every wheel of the release, and return them in the order of upload."""
        projects, workspace = unit.projects, builder.workspace
        hosts = [
            self._encode(host, labels, builder)
            for host, labels in zip(unit.hosts, unit.labels, strict=True)
        ]
        packer = AddonPacker(hosts, projects, self._options, self._deflater, workspace)
        addons = packer.pack_to_fit()
        try:
            host_outputs = [self._build_host(host, addons, projects, builder) for host in hosts]
        except SizeError:
            if not unit.replan_with_small_groups:
                raise
            return self.build(unit.replan_with_small_groups(), builder, earlier)
        outputs: list[Output] = [*addons.outputs(host_outputs, projects), *host_outputs]
        if not self._options.output.dry_run:
            folder = self._options.output.wheel_dir
            hold_folder(folder, workspace)
            refuse_mix_with_earlier_run(folder, [output.packed for output in outputs], projects)
        return outputs

    def _encode(self, host: HostPlan, labels: PackLabels, builder: Builder) -> EncodedHost:
        """Compress the GPU code of one host wheel, and take apart the fatbins that will move."""
        source = host.source
        archive = source.archive
        left_encoded = set[str]()
        with in_wheel(source.path):
            if host.plan.detachments:
                # Editing a library can still fail, so a trial build shows which can be detached.
                metadata = {archive.metadata_name: archive.read(archive.metadata_name)}
                trial = build_host(host, metadata, self._options, builder, self._deflater)
                host = host._replace(plan=trial.plan)
                left_encoded = self._left_encoded_by_repair(host, builder)
            build = builder.encode(host.plan, source.files, left_encoded)
            return EncodedHost(host, HostCode(build, labels, archive, builder.workspace.workers))

    def _left_encoded_by_repair(self, host: HostPlan, builder: Builder) -> set[str]:
        """Return the names of the libraries whose slices `repair` would not recompress.

        The split does not recompress them either. So with all add-ons installed, the fatbins are
        the same as after a repair.
        """
        source = host.source
        plan = plan_or_refuse(host.plan.inventory, replace(host.plan.slimming, max_size=None))
        destination = WheelDestination(source, source.path, plan.slimming, self._deflater)
        return better_left_encoded(BuildRequest.for_whole(plan, destination), builder)

    def _build_host(
        self, host: EncodedHost, addons: AddonWheels, projects: AddonProjects, builder: Builder
    ) -> HostOutput:
        """Build a host wheel, with METADATA that requires the add-ons.

        The wheel also gets joiners, the small libraries that rebuild the fatbins from the add-ons
        at load time.
        """
        planned = host.planned
        archive = planned.source.archive
        metadata = projects.host_metadata(archive.read(archive.metadata_name))
        written = addons.written[planned.tags]
        planned = planned._replace(plan=with_detachments(planned.plan, written.detachments))
        added = {**written.members, archive.metadata_name: metadata}
        with in_wheel(planned.source.path):
            output = build_host(planned, added, self._options, builder, self._deflater)
        return HostOutput(
            **vars(finish(output, self._options, builder.workspace)),
            projects=projects,
            selections=list(_selections(host, addons, projects)),
            pypi_refusals=_why_pypi_refuses(archive, metadata, output.packed),
            kept=(
                *kept_in_host(planned, output),
                *host.code.kept_in_joiners(str(output.packed.path)),
            ),
        )

    def report(self, published: Sequence[Published]) -> SplitReport:
        """Return the report on the wheels that were written."""
        return release_report(published, self._given, self._options)


def _without_needless_joiners(host: HostPlan, labels: PackLabels) -> HostPlan:
    """Return the plan, changed so that a library stays whole if none of its slices would move.

    Such a library then needs no joiner, the small library that rebuilds fatbins at load time.
    """
    plan = host.plan
    reasons = dict(host.reasons)
    detachments = dict(plan.detachments)
    for library in plan.libraries:
        slices = (slice_ for kept in library.after.kept.values() for slice_ in kept)
        if library.detach and labels.of_slice.keys().isdisjoint(slices):
            del detachments[library.name]
            reasons[library.name] = "all its code is for GPUs that get no add-on"
    if detachments != plan.detachments:
        plan = plan_or_refuse(plan.inventory, plan.slimming, detachments=detachments)
    return HostPlan(host.source, plan, reasons)


def _selections(
    host: EncodedHost, addons: AddonWheels, projects: AddonProjects
) -> Iterator[Selection]:
    """Yield the add-on wheels that get installed with a host wheel, for each choice of extra.

    The install without an extra comes first.
    """
    for extra, added in [(None, ()), *projects.extras.items()]:
        labels = [label for label in projects.labels if label in added or label in projects.default]
        wheels = [wheel for label in labels for wheel in addons.wheels[host.planned.tags, label]]
        yield Selection(extra, wheels, host.code.coverage(labels))


def _why_pypi_refuses(original: Archive, metadata: bytes, host: PackedFiles) -> list[str]:
    """Return each reason why PyPI would refuse a host wheel that has this new METADATA."""
    reasons = list(pypi_refusals(original, host.path.name, metadata))
    if bomb_shortfall(host.size, host.installed_size):
        reasons.append(
            "it looks like a zip bomb, since it unpacks to over 64 MiB and over 50 times its size"
        )
    return reasons
