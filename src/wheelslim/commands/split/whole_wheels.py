"""Split a wheel into one whole wheel for each group of GPUs: --naming local, name or variant.

--naming variant writes wheel variants (PEP 825). It also writes a *fallback* wheel with the code
for every GPU, and an *index*, the JSON file that tells installers which variant suits which GPU.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from wheelslim.commands.outputs import finish
from wheelslim.commands.repair_report import repair_report
from wheelslim.commands.split.renaming import renaming_warnings
from wheelslim.errors import InputError
from wheelslim.gpus.table import AMD, CAPABILITIES, NVIDIA
from wheelslim.gpus.targets import INTEGRATED, listed_ids
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import Options, SplitOptions
from wheelslim.packages.base import NewFile
from wheelslim.packages.kinds import refuse_overwrite
from wheelslim.packages.wheel import identity, variants
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.destination import WheelDestination
from wheelslim.packages.wheel.identity import Identity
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

_NOTES = {
    "local": "PyPI refuses local versions such as 1.0+sm90; to publish there, use --naming addons. "
    "Installers pick the highest version, whatever the GPU. So put each wheel on its own index, or "
    "have users pin the full version.",
    "name": "These projects install the same files, so users can have only one of them at a time.",
    "variant": "Wheel variants (PEP 825) are still experimental. uv selects one with "
    "--preview-features wheel-variants. pip installs the fallback wheel, which has the code for "
    "every GPU. PyPI accepts only the fallback wheel. "
    "The variants' metadata has a providers table because uv needs one, although PEP 825's "
    "schema 0.1.1 forbids it.",
}
# The plan for each group's wheel. The key None stands for the fallback wheel.
Plans = Mapping[GpuGroup | None, Plan]


class WholeWheelSplit:
    """The steps of the pipeline that plan and build a whole wheel for each group of GPUs."""

    def __init__(self, source: WheelSource, options: Options) -> None:
        self._source = source
        self._options = options
        self._deflater = Deflater()
        self._folder = options.output.wheel_dir
        self._writes_variants = options.split.naming == "variant"
        self._index = self._folder / variants.index_name(source.location.name)
        self._warnings = renaming_warnings(source.archive) if options.split.naming == "name" else []

    def plan(self, inventories: Sequence[Inventory]) -> list[Plans]:
        """Return one plan for all the wheels, so that either all of them are written or none."""
        (inventory,) = inventories
        slimming = self._options.slimming
        # --max-size does not apply to the fallback, which has to serve every GPU.
        unsplit = plan_or_refuse(inventory, replace(slimming, max_size=None))
        groups = make_groups(unsplit.remaining.after, self._options.split, slimming.defaults)
        self._refuse_bad_names(groups)
        plans: dict[GpuGroup | None, Plan] = {
            group: plan_or_refuse(inventory, group.slimming(slimming)) for group in groups
        }
        if self._writes_variants:
            plans[None] = unsplit
        return [plans]

    def _refuse_bad_names(self, groups: Sequence[GpuGroup]) -> None:
        """Raise `InputError` unless each group's wheel gets a usable file name of its own."""
        vendors = {spec.gpu.vendor for group in groups for spec in group.arch}
        if self._writes_variants and AMD in vendors:
            raise InputError(
                "--naming variant cannot name AMD GPUs, because uv is not known to choose a "
                "variant by AMD GPU",
                hint="Use --naming local or --naming name.",
            )
        names = [self._identity(group).file_name for group in groups]
        if len(set(names)) < len(names):
            raise InputError("two labels of --variant give the same file name")
        if self._options.output.dry_run:
            return
        if self._writes_variants:
            names.append(self._source.location.name)
        for name in names:
            refuse_overwrite(self._source.path, self._folder / name, "Choose another -w folder.")

    def build(self, unit: Plans, builder: Builder, earlier: Sequence[Published]) -> list[Output]:
        """Build each group's wheel. --naming variant adds a wheel for all GPUs and a JSON index."""
        wheels = [self._build_wheel(group, plan, builder) for group, plan in unit.items()]
        if self._writes_variants:
            *others, fallback = wheels
            files = (*fallback.packed.files, self._new_index(others, builder.workspace))
            wheels[-1] = replace(fallback, packed=fallback.packed._replace(files=files))
        return wheels

    def _build_wheel(self, group: GpuGroup | None, plan: Plan, builder: Builder) -> Output:
        """Build the wheel for one group of GPUs, or for all GPUs if `group` is None."""
        output = fit(self._request(group, plan), builder, is_variant=True)
        if group:
            # If the wheel has lost some of the group's GPUs, its metadata must not list them.
            lost = lost_gpus(output.plan.remaining)
            smaller = group._replace(gpus=tuple(gpu for gpu in group.gpus if gpu not in lost))
            if smaller != group and _capabilities(smaller, self._options.split):
                group = smaller
                output = fit(self._request(group, output.plan), builder, is_variant=True)
        return finish(replace(output, group=group), self._options, builder.workspace)

    def _request(self, group: GpuGroup | None, plan: Plan) -> BuildRequest:
        """Return the request to carry out `plan`, and write the wheel under the group's name."""
        named = self._identity(group)
        path = self._folder / named.file_name
        destination = WheelDestination(self._source, path, plan.slimming, self._deflater, named)
        return BuildRequest.for_whole(plan, destination)

    def _identity(self, group: GpuGroup | None) -> Identity:
        """Return the file name and metadata for a group's wheel. For no group, keep the input's."""
        archive, split = self._source.archive, self._options.split
        if not group:
            return Identity(archive.path.name)
        if split.naming == "variant":
            return variants.as_variant(archive, group.label, _capabilities(group, split))
        if split.naming == "local":
            return identity.with_local_version(archive, group.label)
        return identity.with_name_suffix(archive, group.label)

    def _new_index(self, wheels: Sequence[Output], workspace: Workspace) -> NewFile:
        """Return the JSON index of variants: any earlier entries, plus these wheels."""
        if not self._options.output.dry_run:
            # Other runs add to the index too, so they have to wait until this one has written it.
            hold_folder(self._folder, workspace)
        content = variants.merged_index(self._index, self._capabilities_by_label(wheels))
        return NewFile(self._index, FileKind.VARIANT_INDEX, [content])

    def _capabilities_by_label(self, wheels: Sequence[Output]) -> dict[str, list[int]]:
        groups = (wheel.group for wheel in wheels if wheel.group)
        return {group.label: _capabilities(group, self._options.split) for group in groups}

    def report(self, published: Sequence[Published]) -> SplitReport:
        """Return the report on the wheels that were written, with the GPUs that each is for."""
        naming = self._options.split.naming
        wheels = [output for output, _ in published if output.group]
        lost_in_all = set.intersection(*(lost_gpus(wheel.plan.remaining) for wheel in wheels))
        warnings = list(self._warnings)
        if self._writes_variants:
            warnings += _wrong_variant_warnings(self._capabilities_by_label(wheels), wheels)
        return SplitReport(
            wheel=str(self._source.path),
            naming=naming,
            dry_run=self._options.output.dry_run,
            variants=tuple(map(self._wheel_report, published)),
            index=str(self._index) if self._writes_variants else None,
            left_out=listed_ids(gpu for gpu in wheels[0].plan.inventory.gpus if gpu in lost_in_all),
            note=_NOTES[naming],
            warnings=tuple(warnings),
            release=None,
        )

    def _wheel_report(self, wheel: Published) -> Variant:
        report = repair_report([wheel], self._options)
        if group := wheel.output.group:
            return Variant(group.label, listed_ids(group.gpus), report)
        return Variant(None, listed_ids(wheel.output.plan.remaining.after.served_gpus()), report)


def _capabilities(group: GpuGroup, split: SplitOptions) -> list[int]:
    """Return the compute capabilities that a group's variant declares, such as [80, 86, 89].

    Unless --variant chose the groups, Jetsons are left out of a group that also has other GPUs.
    This is because all platforms share one index, so a label must list the same GPUs on x86-64 and
    on Arm.
    """
    numbers = [gpu.number for gpu in group.gpus if not gpu.is_future]
    if split.variants:
        return numbers
    return [number for number in numbers if number not in INTEGRATED] or numbers


def _wrong_variant_warnings(
    capabilities: Mapping[str, Sequence[int]], wheels: Sequence[Output]
) -> Iterator[str]:
    """Yield a warning for each GPU whose variant, as uv chooses it, lacks some of the GPU's code.

    If no variant lists a GPU, uv does not install the fallback wheel, which has all the code. It
    installs the variant for the nearest older capability of the same major version.
    """
    declared = {number for numbers in capabilities.values() for number in numbers}
    for (label, numbers), wheel in zip(capabilities.items(), wheels, strict=True):
        plan = wheel.plan.remaining
        for gpu in plan.before.listed_gpus():
            if gpu.vendor != NVIDIA or gpu.number not in CAPABILITIES:
                continue
            nearest = max((n for n in declared if gpu.family * 10 <= n <= gpu.number), default=None)
            if nearest not in numbers:
                continue
            lacks_fatbins = plan.after.tally(gpu).missing > plan.before.tally(gpu).missing
            if lacks_fatbins or plan.after.lost_kernels(gpu):
                yield (
                    f"uv gives {label} to {gpu}, but that variant lacks some of this GPU's code; "
                    "to keep the code, add the GPU to the list of a --variant"
                )
