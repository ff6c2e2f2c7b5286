"""Decide which add-on projects a release has, and which add-ons each extra installs.

Each add-on has a label, such as sm90. The host wheel gets an extra for each GPU, such as sm86. That
extra installs every add-on that the GPU loads code from.
"""

from __future__ import annotations

from collections.abc import Sequence

from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelslim.commands.split.hosts import HostPlan
from wheelslim.coverage.coverage import Coverage
from wheelslim.errors import InputError
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.targets import Gpu
from wheelslim.options.model import SplitOptions
from wheelslim.packages.wheel.addons import (
    EVERY_GPU_EXTRA,
    AddonProjects,
)
from wheelslim.plan.pack_labels import PackLabels, extra_of
from wheelslim.plan.refusals import cannot_run

_LONGEST_LABEL = 30  # a label is part of each pack's file name


def refuse_bad_labels(split: SplitOptions) -> None:
    """Raise `InputError` unless each label of --variant can be used to name an add-on."""
    names = {canonicalize_name(label) for label, _ in split.variants}
    if len(names) < len(split.variants):
        raise InputError("two labels of --variant give the same project name")
    for name in names:
        if len(name) > _LONGEST_LABEL or name == EVERY_GPU_EXTRA or "-part" in name:
            raise InputError(
                f"{name} cannot be a label of --variant",
                hint=f"A label has at most {_LONGEST_LABEL} characters, does not contain -part, "
                f"and is not {EVERY_GPU_EXTRA}.",
            )


def choose_projects(
    name: str,
    version: Version,
    hosts: Sequence[HostPlan],
    labels: Sequence[PackLabels],
    split: SplitOptions,
) -> AddonProjects:
    """Return the add-ons and extras for a release. `labels` has one entry for each host wheel.

    Every host wheel gets the same add-ons and extras, because an installer may read the
    requirements of one wheel and apply them to the whole release.
    """
    used = {label for of_host in labels for label in of_host.of_slice.values()}
    if not used:
        raise InputError("wheelslim understands none of its slices, so none can move to an add-on")
    every_label = sorted(used, key=lambda label: (len(label), label))
    coverages = [host.plan.remaining.after for host in hosts if host.plan.detachments]
    served = sorted({gpu for coverage in coverages for gpu in coverage.served_gpus()})

    def labels_for(gpus: Sequence[Gpu]) -> list[str]:
        needed = {label for of_host in labels for label in of_host.for_gpus(gpus)}
        return [label for label in every_label if label in needed]

    gpus_by_extra = {extra_of(gpu): [gpu] for gpu in served if gpu.is_listed and not gpu.is_future}
    for label, arch in split.variants:
        named = _named_gpus(arch, served, coverages[0])
        gpus_by_extra[canonicalize_name(label)] = [*gpus_by_extra.get(label, ()), *named]
    default = every_label
    if split.default_gpus is not None:
        default = labels_for(_named_gpus(split.default_gpus, served, coverages[0]))

    prefix = f"{canonicalize_name(split.extra_prefix)}-" if split.extra_prefix else ""
    extras = {}
    gpu_names = {}
    for extra, gpus in gpus_by_extra.items():
        extras[prefix + extra] = labels_for(gpus)
        gpu_names[prefix + extra] = ", ".join(dict.fromkeys(map(_short_name, gpus)))
    extras[prefix + EVERY_GPU_EXTRA] = every_label
    stem = split.device_name or f"{name}-device"
    return AddonProjects(stem, name, version, default, extras, gpu_names)


def _named_gpus(specs: Sequence[ArchSpec], served: Sequence[Gpu], coverage: Coverage) -> list[Gpu]:
    """Return the GPUs that `specs` name. Raise an error if the release has no code for one.

    A spec that is marked optional raises no error.
    """
    served_chips = {(gpu.vendor, gpu.number) for gpu in served}
    for spec in specs:
        is_served = any((gpu.vendor, gpu.number) in served_chips for gpu in spec.gpus)
        if not is_served and not spec.optional:
            raise cannot_run(spec.gpu, coverage)
    return [gpu for spec in specs for gpu in spec.gpus]


def _short_name(gpu: Gpu) -> str:
    """Return a GPU's first product name, such as H100, or its id if it has no name."""
    return gpu.names.partition(",")[0] or gpu.id
