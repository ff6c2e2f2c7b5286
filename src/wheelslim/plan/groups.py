"""Share the GPUs that a wheel serves among groups, and give each group its options."""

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
    """The GPUs that get one wheel."""

    label: str
    arch: tuple[ArchSpec, ...]
    gpus: tuple[Gpu, ...]

    def slimming(self, whole: SlimmingOptions) -> SlimmingOptions:
        """Its list replaces any arch option, and --require counts only for its own GPUs."""
        vendors, options = {spec.gpu.vendor for spec in self.arch}, whole.defaults
        others = tuple(spec for spec in options.arch if spec.gpu.vendor not in vendors)
        required = (s for s in options.require if s.gpu in self.gpus or s.gpu.vendor not in vendors)
        overrides = tuple(
            override._replace(values=tuple((k, v) for k, v in override.values if k != "arch"))
            for override in whole.overrides
        )
        narrowed = whole.with_defaults(arch=self.arch + others, require=tuple(required))
        return replace(narrowed, overrides=overrides)


def make_groups(coverage: Coverage, split: SplitOptions, options: LibraryOptions) -> list[GpuGroup]:
    """The groups of --variant, or the default ones. Each GPU of --require has to be in one."""
    served = coverage.served_gpus()
    lists = {label: without_unserved(arch, served) for label, arch in split.variants}
    lists = lists or default_lists(
        coverage.targets(), served, without_unserved(options.arch, served)
    )
    groups = [_group(label, arch, served) for label, arch in lists.items()]
    grouped = {gpu for group in groups for gpu in group.gpus}
    for spec in without_unserved(options.require, served):
        if spec.gpu not in grouped and spec.gpu.vendor in {gpu.vendor for gpu in grouped}:
            raise RequirementError(f"{spec.gpu} is required, but no variant lists it")
    return groups


def _group(label: str, arch: tuple[ArchSpec, ...], served: Sequence[Gpu]) -> GpuGroup:
    """The group that a list names, in a wheel that serves these GPUs."""
    named = [gpu for spec in arch for gpu in spec.gpus]
    included = {gpu for gpu in served if any(listed.includes(gpu) for listed in named)}
    return GpuGroup(label, arch, tuple(sorted({spec.gpu for spec in arch} | included)))


def default_lists(
    targets: Sequence[Target], served: Sequence[Gpu], arch: Sequence[ArchSpec]
) -> dict[str, tuple[ArchSpec, ...]]:
    """One group for each major with cubins. A GPU that runs by JIT joins the nearest older one."""
    real = [target for target in targets if not target.virtual]
    vendor = NVIDIA if any(target.vendor == NVIDIA for target in real) else AMD
    gpus = [gpu for gpu in served if gpu.vendor == vendor]
    present = {gpu.family for gpu in gpus if not gpu.is_future}
    lowest: dict[int, Target] = {}
    for target in real:
        if target.vendor == vendor and (family := Gpu(vendor, target.number).family) in present:
            lowest.setdefault(family, target)
    if not lowest:
        raise InputError(
            "it holds no cubins or AMD code objects to split by",
            hint="Name the groups with --variant LABEL=LIST." if targets else None,
        )
    lists: dict[str, tuple[ArchSpec, ...]] = {}
    listed = [spec for spec in arch if spec.gpu.vendor == vendor]
    for spec in listed or [ArchSpec(gpu.id, gpu) for gpu in gpus]:
        older = (family for family in lowest if family <= spec.gpu.family)
        number = lowest[max(older, default=min(lowest))].number
        label = f"gfx{number:x}" if vendor == AMD else f"sm{number}"
        lists[label] = (*lists.get(label, ()), spec)
    return lists
