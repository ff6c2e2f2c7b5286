"""Share the GPUs that a wheel serves among groups, and give each group its options."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.default_groups import default_lists
from wheelslim.errors import RequirementError
from wheelslim.gpu.archlist import ArchSpec, without_unserved
from wheelslim.gpu.targets import Gpu
from wheelslim.options.model import LibraryOptions, Slimming, SplitOptions


class Group(NamedTuple):
    """The GPUs that get one wheel."""

    label: str
    arch: tuple[ArchSpec, ...]
    gpus: tuple[Gpu, ...]

    def slimming(self, whole: Slimming) -> Slimming:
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


def make_groups(coverage: Coverage, split: SplitOptions, options: LibraryOptions) -> list[Group]:
    """The groups of --variant, or the default ones. Each GPU of --require has to be in one."""
    served = coverage.served_gpus()
    lists = {label: without_unserved(arch, served) for label, arch in split.variants}
    lists = lists or default_lists(
        coverage.targets(), served, without_unserved(options.arch, served)
    )
    groups = [group_of(label, arch, served) for label, arch in lists.items()]
    grouped = {gpu for group in groups for gpu in group.gpus}
    for spec in without_unserved(options.require, served):
        if spec.gpu not in grouped and spec.gpu.vendor in {gpu.vendor for gpu in grouped}:
            raise RequirementError(f"{spec.gpu} is required, but no variant lists it")
    return groups


def group_of(label: str, arch: Sequence[ArchSpec], served: Sequence[Gpu]) -> Group:
    """The group that a list names, in a wheel that serves these GPUs."""
    arch = without_unserved(arch, served)
    named = [gpu for spec in arch for gpu in spec.gpus]
    included = {gpu for gpu in served if any(listed.includes(gpu) for listed in named)}
    return Group(label, arch, tuple(sorted({spec.gpu for spec in arch} | included)))
