"""Divide the GPUs that a wheel supports into groups, for a split with one whole wheel per group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from wheelslim.coverage.coverage import Coverage
from wheelslim.errors import InputError, RequirementError
from wheelslim.gpus.archlist import ArchSpec, without_unserved
from wheelslim.gpus.table import AMD, NVIDIA
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.options.model import LibraryOptions, SlimmingOptions, SplitOptions


class GpuGroup(NamedTuple):
    """The GPUs that share one wheel of a split."""

    label: str  # such as "sm80"
    arch: tuple[ArchSpec, ...]  # the --arch list that the wheel is built with
    gpus: tuple[Gpu, ...]

    def slimming(self, whole: SlimmingOptions) -> SlimmingOptions:
        """Return the options for this group's wheel, given the options of the whole split.

        For the group's own GPU vendor, --arch becomes the group's GPUs, and --require is narrowed
        to them. Entries for other vendors stay. Every override loses its `arch`.
        """
        vendors = {spec.gpu.vendor for spec in self.arch}
        other_vendors = [spec for spec in whole.defaults.arch if spec.gpu.vendor not in vendors]
        required = [
            spec
            for spec in whole.defaults.require
            if spec.gpu in self.gpus or spec.gpu.vendor not in vendors
        ]
        overrides = []
        for override in whole.overrides:
            values = tuple((key, value) for key, value in override.values if key != "arch")
            overrides.append(override._replace(values=values))
        narrowed = whole.with_defaults(arch=(*self.arch, *other_vendors), require=tuple(required))
        return replace(narrowed, overrides=tuple(overrides))


def make_groups(coverage: Coverage, split: SplitOptions, options: LibraryOptions) -> list[GpuGroup]:
    """Return the groups that --variant names, or the default groups if it was not given.

    Raise `RequirementError` if a GPU that --require names is in no group.
    """
    served = coverage.served_gpus()
    lists = {label: without_unserved(arch, served) for label, arch in split.variants}
    if not lists:
        lists = default_lists(coverage.targets(), served, without_unserved(options.arch, served))
    groups = [_group(label, arch, served) for label, arch in lists.items()]
    grouped = {gpu for group in groups for gpu in group.gpus}
    vendors = {gpu.vendor for gpu in grouped}
    for spec in without_unserved(options.require, served):
        if spec.gpu not in grouped and spec.gpu.vendor in vendors:
            raise RequirementError(
                f"{spec.gpu} is required, but no variant lists it; add it to a --variant list, "
                "or to --arch if you pass no --variant"
            )
    return groups


def _group(label: str, arch: tuple[ArchSpec, ...], served: Sequence[Gpu]) -> GpuGroup:
    """Return the group of the GPUs that `arch` names.

    An AMD GPU has modes, such as gfx90a:xnack- for gfx90a. The modes of a named GPU join the group
    too, if they are in `served`.
    """
    named = [gpu for spec in arch for gpu in spec.gpus]
    included = {gpu for gpu in served if any(listed.includes(gpu) for listed in named)}
    return GpuGroup(label, arch, tuple(sorted({spec.gpu for spec in arch} | included)))


def default_lists(
    targets: Sequence[Target], served: Sequence[Gpu], arch: Sequence[ArchSpec]
) -> dict[str, tuple[ArchSpec, ...]]:
    """Return the default GPU list for each group's label.

    Each GPU family that has machine code gets a group. A family that has only PTX joins the nearest
    older group, or the oldest group if none is older. If `arch` lists GPUs, only those GPUs are
    grouped.
    """
    native = [target for target in targets if not target.virtual]
    vendor = NVIDIA if any(target.vendor == NVIDIA for target in native) else AMD
    gpus = [gpu for gpu in served if gpu.vendor == vendor]
    families = {gpu.family for gpu in gpus if not gpu.is_future}
    labels: dict[int, str] = {}  # each family is named after its first target
    for target in native:
        family = Gpu(vendor, target.number).family
        if target.vendor == vendor and family in families:
            label = f"gfx{target.number:x}" if vendor == AMD else f"sm{target.number}"
            labels.setdefault(family, label)
    if not labels:
        raise InputError(
            "it holds no cubins or AMD code objects, and wheelslim needs those to choose the "
            "groups of GPUs for a split",
            hint="Name the groups with --variant LABEL=LIST." if targets else None,
        )
    specs = [spec for spec in arch if spec.gpu.vendor == vendor]
    if not specs:
        specs = [ArchSpec(gpu.id, gpu) for gpu in gpus]
    lists: dict[str, tuple[ArchSpec, ...]] = {}
    for spec in specs:
        not_newer = (family for family in labels if family <= spec.gpu.family)
        label = labels[max(not_newer, default=min(labels))]
        lists[label] = (*lists.get(label, ()), spec)
    return lists
