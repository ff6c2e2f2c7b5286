"""The namings local, name and variant, in which each group of GPUs gets a whole wheel."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from packaging.utils import canonicalize_name

from wheelslim.commands.outputs import finish
from wheelslim.commands.repair_report import repair_report
from wheelslim.errors import InputError
from wheelslim.gpus.table import AMD, CAPABILITIES, NVIDIA
from wheelslim.gpus.targets import INTEGRATED, listed_ids
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import Options, SplitOptions
from wheelslim.packages.base import NewFile
from wheelslim.packages.kinds import refuse_overwrite
from wheelslim.packages.wheel import identity, variants
from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.destination import WheelDestination
from wheelslim.packages.wheel.identity import Identity
from wheelslim.packages.wheel.metadata import metadata_field, read_metadata
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.packing.builder import Builder
from wheelslim.packing.model import BuildRequest, Output
from wheelslim.pipeline import Published
from wheelslim.plan.groups import GpuGroup, make_groups
from wheelslim.plan.model import Plan
from wheelslim.plan.planner import plan_or_refuse
from wheelslim.plan.regressions import lost_gpus
from wheelslim.publish import hold_folder
from wheelslim.reports.split import SplitReport, Variant
from wheelslim.sizing.fit import fit
from wheelslim.submission import FileKind
from wheelslim.support.workspace import Workspace

_LOOKUP = rb"\b(?:version|metadata|distribution|get_distribution|require|metadata\.files)\(\s*"
_LARGEST_SOURCE = 2**24
_NOTES = {
    "local": "PyPI refuses local versions; --naming addons is for PyPI. Installers take the "
    "highest label, not the right one, so give each label its own index, or have users pin it.",
    "name": "These projects own the same files, so only one of them can be installed at a time.",
    "variant": "Wheel variants are experimental while PEP 825 is. uv selects one with "
    "--preview-features wheel-variants, pip takes the fallback, and PyPI accepts only that. "
    "The metadata follows uv, which needs a providers table that PEP 825's schema 0.1.1 forbids.",
}
# The plan for each group's wheel. The group None is the fallback of --naming variant.
Plans = Mapping[GpuGroup | None, Plan]


class WholeWheelSplit:
    """A wheel for each group, and with --naming variant, the fallback and the index."""

    def __init__(self, source: WheelSource, options: Options) -> None:
        self._source, self._options, self._deflater = source, options, Deflater()
        self._folder, self._has_index = options.output.wheel_dir, options.split.naming == "variant"
        self._index = self._folder / variants.index_name(source.location.name)
        self._uses_of_name: list[str] = []
        if options.split.naming == "name":
            self._uses_of_name += _lookups_by_name(source.archive)
            self._uses_of_name += _requirements_on_itself(source.archive)

    def plan(self, inventories: Sequence[Inventory]) -> list[Plans]:
        (inventory,), slimming = inventories, self._options.slimming
        # The limit is for the variants. The fallback has to serve every GPU.
        whole = plan_or_refuse(inventory, replace(slimming, max_size=None))
        groups = make_groups(whole.remaining.after, self._options.split, slimming.defaults)
        self._refuse_unnameable(groups)
        plans: dict[GpuGroup | None, Plan] = {
            group: plan_or_refuse(inventory, group.slimming(slimming)) for group in groups
        }
        return [plans | {None: whole} if self._has_index else plans]

    def build(self, unit: Plans, builder: Builder, earlier: Sequence[Published]) -> list[Output]:
        wheels = [self._build(group, plan, builder) for group, plan in unit.items()]
        if self._has_index:
            *others, fallback = wheels
            files = (*fallback.packed.files, self._new_index(others, builder.workspace))
            wheels[-1] = replace(fallback, packed=fallback.packed._replace(files=files))
        return wheels

    def _build(self, group: GpuGroup | None, plan: Plan, builder: Builder) -> Output:
        output = fit(self._order(group, plan), builder, is_variant=True)
        if group:
            lost = lost_gpus(output.plan.remaining)
            left = group._replace(gpus=tuple(gpu for gpu in group.gpus if gpu not in lost))
            if left != group and _capabilities(left, self._options.split):
                group, output = left, fit(self._order(left, output.plan), builder, is_variant=True)
        return finish(replace(output, group=group), self._options, builder.workspace)

    def _order(self, group: GpuGroup | None, plan: Plan) -> BuildRequest:
        named = self._identity(group)
        path = self._folder / named.file_name
        destination = WheelDestination(self._source, path, plan.slimming, self._deflater, named)
        return BuildRequest.for_whole(plan, destination)

    def _identity(self, group: GpuGroup | None) -> Identity:
        archive, split = self._source.archive, self._options.split
        if not group:
            return Identity(archive.path.name)
        if split.naming == "variant":
            return variants.as_variant(archive, group.label, _capabilities(group, split))
        rename = (
            identity.with_local_version if split.naming == "local" else identity.with_name_suffix
        )
        return rename(archive, group.label)

    def _new_index(self, wheels: Sequence[Output], workspace: Workspace) -> NewFile:
        """Other runs add to the index too, so none may read it until this one has published."""
        if not self._options.output.dry_run:
            hold_folder(self._folder, workspace)
        content = variants.merged_index(self._index, self._capabilities(wheels))
        return NewFile(self._index, FileKind.VARIANT_INDEX, [content])

    def _capabilities(self, wheels: Sequence[Output]) -> dict[str, list[int]]:
        groups = (wheel.group for wheel in wheels if wheel.group)
        return {group.label: _capabilities(group, self._options.split) for group in groups}

    def _refuse_unnameable(self, groups: Sequence[GpuGroup]) -> None:
        if self._has_index and any(s.gpu.vendor == AMD for group in groups for s in group.arch):
            raise InputError(
                "--naming variant cannot name AMD GPUs: uv is not known to select by them",
                hint="Use --naming local or --naming name.",
            )
        names = [self._identity(group).file_name for group in groups]
        if len(set(names)) < len(names):
            raise InputError("two labels give the same file name")
        names += [self._source.location.name] * self._has_index
        for name in () if self._options.output.dry_run else names:
            refuse_overwrite(self._source.path, self._folder / name, "Choose another -w folder.")

    def report(self, published: Sequence[Published]) -> SplitReport:
        """What was written, and which GPUs each wheel is for."""
        naming, found = self._options.split.naming, []
        for wheel in published:
            group = wheel.output.group
            gpus = listed_ids(
                group.gpus if group else wheel.output.plan.remaining.after.served_gpus()
            )
            label = group.label if group else None
            found.append(Variant(label, gpus, repair_report([wheel], self._options)))
        wheels = [output for output, _ in published if output.group]
        lost = set.intersection(*(lost_gpus(wheel.plan.remaining) for wheel in wheels))
        warnings = _misdirected(self._capabilities(wheels), wheels) if self._has_index else ()
        return SplitReport(
            wheel=str(self._source.path),
            naming=naming,
            dry_run=self._options.output.dry_run,
            variants=tuple(found),
            index=str(self._index) if self._has_index else None,
            left_out=listed_ids(gpu for gpu in wheels[0].plan.inventory.gpus if gpu in lost),
            note=_NOTES[naming],
            warnings=(*self._uses_of_name, *warnings),
            release=None,
        )


def _capabilities(group: GpuGroup, split: SplitOptions) -> list[int]:
    """One index serves all platforms, so a default label has to mean the same on Arm."""
    numbers = [gpu.number for gpu in group.gpus if not gpu.is_future]
    return numbers if split.variants else [n for n in numbers if n not in INTEGRATED] or numbers


def _misdirected(
    capabilities: Mapping[str, Sequence[int]], outputs: Sequence[Output]
) -> Iterator[str]:
    """A GPU that no variant lists gets the nearest older one of its major, not the fallback."""
    listed = {number for numbers in capabilities.values() for number in numbers}
    for (label, numbers), output in zip(capabilities.items(), outputs, strict=True):
        plan = output.plan.remaining
        before, after = plan.before, plan.after
        for gpu in before.listed_gpus():
            nearest = max((n for n in listed if gpu.family * 10 <= n <= gpu.number), default=None)
            is_given = gpu.vendor == NVIDIA and gpu.number in CAPABILITIES and nearest in numbers
            has_less = after.tally(gpu).missing > before.tally(gpu).missing
            if is_given and (has_less or after.lost_kernels(gpu)):
                yield f"uv gives {label} to {gpu}, which lacks code in it: add it to a variant"


def _lookups_by_name(archive: Archive) -> Iterator[str]:
    name = metadata_field(archive, "Name")
    spelt = b"[-_.]+".join(re.escape(part.encode()) for part in re.split(r"[-_.]+", name))
    by_name = re.compile(_LOOKUP + rb"(?:\w+=)?(?:['\"]%b['\"]|__name__|__package__)" % spelt, re.I)
    for member in archive.members.values():
        if member.name.endswith(".py") and member.size < _LARGEST_SOURCE:
            source = archive.read(member.name)
            if re.search(rb"importlib|pkg_resources", source) and by_name.search(source):
                yield f"{member.name} looks up {name} by name, which fails once it is renamed"


def _requirements_on_itself(archive: Archive) -> Iterator[str]:
    name = metadata_field(archive, "Name")
    for line in read_metadata(archive).get("requires_dist", []):
        required = re.split(r"[^\w.-]", line.strip(), maxsplit=1)[0]
        if canonicalize_name(required) == canonicalize_name(name):
            yield (
                f"Requires-Dist: {line} still names {name}, which would be installed beside the "
                "renamed project, and owns the same files"
            )
