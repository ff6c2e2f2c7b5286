"""Give each slice that leaves a host one place, so that add-ons can be installed in any mix.

A place is named after a group of GPUs if only that group loads its slices. What several groups
load has a place of its own.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from packaging.utils import canonicalize_name

from wheelslim.formats.containers import Slice
from wheelslim.formats.joiner.parts import why_inseparable
from wheelslim.gpus.archlist import ArchSpec
from wheelslim.gpus.table import AMD
from wheelslim.gpus.targets import NEWEST, Gpu, Target
from wheelslim.plan.model import Plan

_UNGROUPED = "other"
_LEAST_SHARE = 0.01  # PyPI limits new projects, so less code than this is not given one
_SPIRV = "spirv"


class PackLabels(NamedTuple):
    """Where the slices of one host wheel go. Those without a place stay in its joiners."""

    of_slice: Mapping[Slice, str]
    of_gpu: Mapping[Gpu, frozenset[str]]  # the places from which each GPU loads

    def for_gpus(self, gpus: Iterable[Gpu]) -> set[str]:
        """The places that these GPUs need, in whichever mode they are."""
        chips = {(gpu.vendor, gpu.number) for gpu in gpus}
        return {p for gpu, places in self.of_gpu.items() if gpu[:2] in chips for p in places}

    def only(self, kept: Collection[str]) -> PackLabels:
        """Return these places without the others, whose slices then stay in the host."""
        return PackLabels(
            {slice_: place for slice_, place in self.of_slice.items() if place in kept},
            {gpu: places.intersection(kept) for gpu, places in self.of_gpu.items()},
        )

    def worth_a_project(self) -> set[str]:
        """The places that hold at least 1% of the code that can leave this host."""
        sizes: Counter[str] = Counter()
        for slice_, place in self.of_slice.items():
            sizes[place] += slice_.size
        return {place for place, size in sizes.items() if size >= _LEAST_SHARE * sizes.total()}


def choose_pack_labels(
    plan: Plan, variants: Sequence[tuple[str, Sequence[ArchSpec]]]
) -> PackLabels:
    """Share out the kept slices of the containers that the plan detaches."""
    loaders: dict[Slice, list[Gpu]] = {}
    for library in plan.libraries:
        symbols = library.detach.symbols if library.detach else {}
        for located, kept in library.after.kept.items():
            if located.offset in symbols and not why_inseparable(located.container):
                loaders |= {s: loaders.get(s, []) for s in kept if s.target and not s.opaque}
        for gpu in plan.inventory.gpus if symbols else ():
            for slice_ in library.after.loaded_by([gpu]) & loaders.keys():
                loaders[slice_].append(gpu)
    majors = {_major(s.target) for s in loaders if s.target and not s.is_ptx}
    of_slice = {
        slice_: _named(slice_.target, gpus, variants)
        if variants
        else _by_major(slice_.target, gpus, majors)
        for slice_, gpus in loaders.items()
        if slice_.target
    }
    of_gpu = defaultdict(set)
    for slice_, gpus in loaders.items():
        for gpu in gpus:
            of_gpu[gpu].add(of_slice[slice_])
    return PackLabels(of_slice, {gpu: frozenset(places) for gpu, places in of_gpu.items()})


def extra_of(gpu: Gpu) -> str:
    """The name of one GPU's extra."""
    return f"gfx{gpu.number:x}" if gpu.vendor == AMD else f"sm{gpu.number}"


def _major(chip: Gpu | Target) -> str:
    """GPUs that are not made yet count as the newest, so that they need no project of their own."""
    if chip.vendor == AMD:
        return f"gfx{chip.number // 16:x}x"
    return f"sm{min(chip.number, NEWEST) // 10}0"


def _by_major(target: Target, gpus: Sequence[Gpu], with_cubins: Collection[str]) -> str:
    known = [gpu for gpu in gpus if gpu.is_listed] or gpus
    majors = {_major(gpu) for gpu in known} or {_major(target)}
    if len(majors) == 1 and (not target.virtual or majors <= set(with_cubins)):
        return majors.pop()
    return _shared(target, known)


def _named(
    target: Target, gpus: Sequence[Gpu], variants: Sequence[tuple[str, Sequence[ArchSpec]]]
) -> str:
    chips = {gpu[:2] for gpu in gpus}
    labels = [
        label
        for label, arch in variants
        if any(gpu[:2] in chips for spec in arch for gpu in spec.gpus)
    ]
    if len(labels) > 1:
        return _shared(target, gpus)
    return canonicalize_name(labels[0]) if labels else _UNGROUPED


def _shared(target: Target, gpus: Sequence[Gpu]) -> str:
    """It is named after the oldest major that loads it, which spares older GPUs the download."""
    if target.vendor == AMD and target.virtual:
        return _SPIRV
    major = _major(min(gpus, default=target))
    return major.replace("sm", "ptx") if target.virtual else f"{major}-shared"
