"""Prove that the groups of a split into whole wheels leave out no GPU that the input serves."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from wheelslim.errors import VerificationError
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.table import AMD, CAPABILITIES, NVIDIA
from wheelslim.options.model import SlimmingOptions
from wheelslim.submission import GpuList
from wheelslim.verify import gpus
from wheelslim.verify.gpus import Gpu
from wheelslim.verify.read.library import Layout
from wheelslim.verify.request import Architecture, architectures
from wheelslim.verify.same.content import definitions

_DEFAULT_LABEL = re.compile(r"sm(\d+)|gfx([0-9a-f]{3,4})")


def gpu_of_label(label: str) -> Architecture | None:
    """The GPU that a name such as sm90 or gfx942 stands for."""
    if not (match := _DEFAULT_LABEL.fullmatch(label)):
        return None
    return Architecture(NVIDIA, int(match[1])) if match[1] else Architecture(AMD, int(match[2], 16))


class Served:
    """Which GPUs the libraries of one input serve, of those that the options keep."""

    def __init__(self, layouts: Mapping[str, Layout], slimming: SlimmingOptions) -> None:
        self._layouts, self._slimming = layouts, slimming

    def gpus(self, vendor: str) -> Iterator[Gpu]:
        """The GPUs that are sold, and that could be asked to run these libraries."""
        layouts = self._layouts.values()
        slices = (s for layout in layouts for site in layout.sites for s in site.container.slices)
        targets = {slice_.target for slice_ in slices if slice_.target}
        for gpu in gpus.all_gpus(vendor, targets, any(layout.is_arm for layout in layouts)):
            if vendor == AMD or (gpu.number in CAPABILITIES and not gpu.is_conjectured):
                yield gpu

    def includes(self, gpu: Gpu) -> bool:
        """Whether it may load a kernel. A Jetson counts by the cautious reading."""
        for name, layout in () if gpu.jetsons_share else self._layouts.items():
            options = self._slimming.for_member(name)
            listed = [spec for spec in options.arch if spec.gpu.vendor == gpu.vendor]
            if listed and not _holds([spec for spec in listed if spec.real], gpu):
                continue
            dropped = architectures(options.drop_arch)
            for site in (site for site in layout.sites if site.role != "object"):
                slices = site.container.slices
                offer = tuple(
                    s.target
                    if s.target and s.understood and not _names(dropped, s.target)
                    else None
                    for s in slices
                )
                loaded = (definitions(slices[n]).kernels for n in gpus.picks(offer, gpu))
                if any(kernels is None or kernels for kernels in loaded):
                    return True
        return False


def _names(items: Iterable[Architecture], target: gpus.Target) -> bool:
    return any(gpus.names(item, target) for item in items)


def _holds(group: Sequence[ArchSpec], gpu: Gpu) -> bool:
    return any(gpu in gpus.gpus_meant_by(item) for item in architectures(group))


def check_groups(
    groups: Mapping[str, GpuList], asked: Mapping[str, GpuList], arch: GpuList, served: Served
) -> None:
    """Raise unless the groups, by label, are those of --variant, or else leave no GPU out."""
    if asked:
        if groups.keys() != asked.keys():
            raise VerificationError(f"its groups are not {', '.join(asked)}")
        for label, group in groups.items():
            for vendor in {spec.gpu.vendor for spec in asked[label]}:
                for gpu in served.gpus(vendor):
                    is_lacking = _holds(asked[label], gpu) and not _holds(group, gpu)
                    if is_lacking and served.includes(gpu):
                        raise VerificationError(f"the group {label} lacks {gpu}")
        return
    named = {label: gpu_of_label(label) for label in groups}
    for label, item in named.items():
        if not item:
            raise VerificationError(f"nobody asked for the group {label}")
    for vendor in {item.vendor for item in named.values() if item}:
        wanted = [spec for spec in arch if spec.gpu.vendor == vendor]
        for gpu in served.gpus(vendor):
            namesakes = [x for x, item in named.items() if item and item[:2] == gpu[:2]]
            is_grouped = any(_holds(groups[label], gpu) for label in namesakes or groups)
            if not is_grouped and (not wanted or _holds(wanted, gpu)) and served.includes(gpu):
                place = f"not in the group {namesakes[0]}" if namesakes else "in no group"
                raise VerificationError(f"{gpu} runs the input, but is {place}")
