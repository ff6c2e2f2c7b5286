"""Check that a split into complete wheels leaves no supported GPU without a wheel.

Each wheel of such a split is for a group of GPUs, and is named by the group's label, such as sm90.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from wheelslim.errors import VerificationError
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.table import AMD, NVIDIA
from wheelslim.options.model import SlimmingOptions
from wheelslim.submission import GpuList
from wheelslim.verify import gpus
from wheelslim.verify.gpus import Gpu, Target
from wheelslim.verify.read.containers import Container, Slice
from wheelslim.verify.read.library import Layout
from wheelslim.verify.request import Architecture, architectures
from wheelslim.verify.same.definitions import definitions

_DEFAULT_LABEL = re.compile(r"sm(?P<nvidia>\d+)|gfx(?P<amd>[0-9a-f]{3,4})")


def gpu_of_label(label: str) -> Architecture | None:
    """Return the GPU that a label such as sm90 or gfx942 names, or None for any other label."""
    match = _DEFAULT_LABEL.fullmatch(label)
    if not match:
        return None
    if match["nvidia"]:
        return Architecture(NVIDIA, int(match["nvidia"]))
    return Architecture(AMD, int(match["amd"], 16))


class SupportedGpus:
    """The GPUs that an input wheel has kernels for, after --arch and --drop-arch are applied."""

    def __init__(self, layouts: Mapping[str, Layout], slimming: SlimmingOptions) -> None:
        self._layouts = layouts
        self._slimming = slimming

    def candidates(self, vendor: str) -> Iterator[Gpu]:
        """Yield the real GPUs of `vendor` that are worth testing with `includes`."""
        targets: set[Target] = set()
        for layout in self._layouts.values():
            for site in layout.sites:
                targets.update(slice_.target for slice_ in site.container.slices if slice_.target)
        is_arm = any(layout.is_arm for layout in self._layouts.values())
        for gpu in gpus.all_gpus(vendor, targets, is_arm):
            if gpu.is_known_product:
                yield gpu

    def includes(self, gpu: Gpu) -> bool:
        """Return whether `gpu` may load a kernel from any library of the input."""
        # Count only what is certain, so assume that Jetsons share no cubins with other GPUs.
        if gpu.jetsons_share:
            return False
        return any(self._library_supports(name, gpu) for name in self._layouts)

    def _library_supports(self, name: str, gpu: Gpu) -> bool:
        options = self._slimming.for_member(name)
        arch = [spec for spec in options.arch if spec.gpu.vendor == gpu.vendor]
        if arch and not _contains([spec for spec in arch if spec.real], gpu):
            return False
        drop_arch = architectures(options.drop_arch)
        return any(
            site.role != "object" and _may_have_kernel(site.container, gpu, drop_arch)
            for site in self._layouts[name].sites
        )


def _may_have_kernel(container: Container, gpu: Gpu, drop_arch: Sequence[Architecture]) -> bool:
    """Return whether `gpu` loads a kernel from a fatbin, or a slice whose kernels are unknown."""
    offer = tuple(_usable_target(slice_, drop_arch) for slice_ in container.slices)
    for position in gpus.picks(offer, gpu):
        kernels = definitions(container.slices[position]).kernels
        if kernels is None or kernels:
            return True
    return False


def _usable_target(slice_: Slice, drop_arch: Sequence[Architecture]) -> Target | None:
    """Return a slice's target, or None if the slice is not understood or --drop-arch matches it."""
    if not slice_.target or not slice_.understood or gpus.any_matches(drop_arch, slice_.target):
        return None
    return slice_.target


def _contains(group: Sequence[ArchSpec], gpu: Gpu) -> bool:
    return any(gpu in gpus.gpus_meant_by(item) for item in architectures(group))


def check_groups(
    groups: Mapping[str, GpuList],
    requested: Mapping[str, GpuList],
    arch: GpuList,
    supported: SupportedGpus,
) -> None:
    """Check that each wheel of a split supports the GPUs that the user asked for.

    `groups` gives the GPUs of each wheel by label, and `requested` gives those of each --variant.
    Without --variant, the wheels together must cover every GPU that is in `supported` and is kept
    by --arch.
    """
    if requested:
        _check_requested_groups(groups, requested, supported)
    else:
        _check_default_groups(groups, arch, supported)


def _check_requested_groups(
    groups: Mapping[str, GpuList], requested: Mapping[str, GpuList], supported: SupportedGpus
) -> None:
    """Check that each --variant has a wheel for its GPUs, as far as the input supports them."""
    if groups.keys() != requested.keys():
        raise VerificationError(
            f"the split should give one wheel for each --variant ({', '.join(requested)}), "
            f"but it gave wheels for: {', '.join(groups)}"
        )
    for label, group in groups.items():
        vendors = {spec.gpu.vendor for spec in requested[label]}
        candidates = [gpu for vendor in vendors for gpu in supported.candidates(vendor)]
        for gpu in candidates:
            is_left_out = _contains(requested[label], gpu) and not _contains(group, gpu)
            if is_left_out and supported.includes(gpu):
                raise VerificationError(
                    f"the wheel for --variant {label} should support {gpu}, but leaves it out"
                )


def _check_default_groups(
    groups: Mapping[str, GpuList], arch: GpuList, supported: SupportedGpus
) -> None:
    """Check that some wheel covers each GPU that the input supports, unless --arch omits it.

    If a wheel is labelled with the GPU's name, such as sm90, that wheel must cover the GPU.
    """
    named_gpus = {}
    for label in groups:
        item = gpu_of_label(label)
        if not item:
            raise VerificationError(
                f"a wheel has the label {label}, which names neither a GPU nor a --variant"
            )
        named_gpus[label] = (item.vendor, item.number)
    for vendor in {vendor for vendor, _ in named_gpus.values()}:
        wanted = [spec for spec in arch if spec.gpu.vendor == vendor]
        for gpu in supported.candidates(vendor):
            own_labels = [label for label in groups if named_gpus[label] == (vendor, gpu.number)]
            is_covered = any(_contains(groups[label], gpu) for label in own_labels or groups)
            is_wanted = not wanted or _contains(wanted, gpu)
            if is_wanted and not is_covered and supported.includes(gpu):
                wheel = f"the {own_labels[0]} wheel" if own_labels else "every wheel of the split"
                raise VerificationError(f"the input supports {gpu}, but {wheel} leaves it out")
