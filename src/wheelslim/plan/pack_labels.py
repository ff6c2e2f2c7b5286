"""Assign each slice that a split moves out to exactly one add-on. Each add-on has a short label.

If only one group of GPUs loads a slice, the slice gets that group's label, such as "sm80". If
several groups load it, it gets a shared label, such as "ptx90". No slice is stored twice, so
add-ons can be installed in any combination.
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
from wheelslim.plan.model import LibraryPlan, Plan

Variants = Sequence[tuple[str, Sequence[ArchSpec]]]  # the label and GPU list of each --variant

_UNGROUPED = "other"
_SPIRV = "spirv"
# PyPI limits new projects, so a smaller fraction of the code than this gets no add-on of its own.
_SMALLEST_FRACTION = 0.01


class PackLabels(NamedTuple):
    """The add-on that each slice of one host wheel goes to, and the add-ons that each GPU needs.

    Add-ons are named by labels such as "sm80". A slice without a label stays in the host wheel.
    """

    of_slice: Mapping[Slice, str]
    of_gpu: Mapping[Gpu, frozenset[str]]

    def for_gpus(self, gpus: Iterable[Gpu]) -> set[str]:
        """Return the labels of the add-ons that these GPUs need, ignoring AMD's xnack mode."""
        chips = {_chip(gpu) for gpu in gpus}
        needed: set[str] = set()
        for gpu, labels in self.of_gpu.items():
            if _chip(gpu) in chips:
                needed |= labels
        return needed

    def only(self, kept: Collection[str]) -> PackLabels:
        """Return a copy with only the labels in `kept`. All other slices stay in the host wheel."""
        return PackLabels(
            {slice_: label for slice_, label in self.of_slice.items() if label in kept},
            {gpu: labels.intersection(kept) for gpu, labels in self.of_gpu.items()},
        )

    def worth_a_project(self) -> set[str]:
        """Return the labels of the add-ons that are large enough to be projects of their own.

        Such an add-on holds at least 1% of all the code that can move to add-ons.
        """
        sizes: Counter[str] = Counter()
        for slice_, label in self.of_slice.items():
            sizes[label] += slice_.size
        smallest = _SMALLEST_FRACTION * sizes.total()
        return {label for label, size in sizes.items() if size >= smallest}


def choose_pack_labels(plan: Plan, variants: Variants) -> PackLabels:
    """Choose an add-on for each slice that the plan moves out of the host wheel.

    Each --variant gets an add-on. Without --variant, each major GPU version gets one. Slices that
    several of these groups load go to shared add-ons.
    """
    loaders: dict[Slice, list[Gpu]] = {}
    for library in plan.libraries:
        for slice_, gpus in _loaders_of_detached_slices(library, plan.inventory.gpus).items():
            loaders.setdefault(slice_, []).extend(gpus)
    native_majors = {
        _major_label(slice_.target) for slice_ in loaders if slice_.target and not slice_.is_ptx
    }
    of_slice = {}
    of_gpu = defaultdict(set)
    for slice_, gpus in loaders.items():
        assert slice_.target
        if variants:
            label = _label_by_variant(slice_.target, gpus, variants)
        else:
            label = _label_by_major(slice_.target, gpus, native_majors)
        of_slice[slice_] = label
        for gpu in gpus:
            of_gpu[gpu].add(label)
    return PackLabels(of_slice, {gpu: frozenset(labels) for gpu, labels in of_gpu.items()})


def _loaders_of_detached_slices(
    library: LibraryPlan, gpus: Sequence[Gpu]
) -> dict[Slice, list[Gpu]]:
    """Map slices of a library to the GPUs that load them. Skip slices that cannot go to add-ons."""
    loaders: dict[Slice, list[Gpu]] = {}
    for located, kept in library.after.kept.items():
        if library.detaches(located) and not why_inseparable(located.container):
            loaders |= {slice_: [] for slice_ in kept if slice_.target and not slice_.opaque}
    if not loaders:
        return {}
    for gpu in gpus:
        for slice_ in library.after.loaded_by([gpu]) & loaders.keys():
            loaders[slice_].append(gpu)
    return loaders


def extra_of(gpu: Gpu) -> str:
    """Return the name of the extra that installs the code for one GPU, such as "sm86"."""
    return f"gfx{gpu.number:x}" if gpu.vendor == AMD else f"sm{gpu.number}"


def _chip(gpu: Gpu) -> tuple[str, int]:
    """Return a GPU's vendor and number, without AMD's mode settings such as xnack."""
    return gpu.vendor, gpu.number


def _major_label(chip: Gpu | Target) -> str:
    """Return the label of a GPU's or a target's major version, such as "sm80" or "gfx94x".

    A future NVIDIA GPU gets the label of the newest known major version, so that it needs no add-on
    of its own.
    """
    if chip.vendor == AMD:
        return f"gfx{chip.number // 16:x}x"
    return f"sm{min(chip.number, NEWEST) // 10}0"


def _label_by_major(target: Target, loaders: Sequence[Gpu], native_majors: Collection[str]) -> str:
    """Return the label of a slice's add-on when --variant is not given.

    If all the GPUs that load the slice have the same major version, the label names that version,
    as in "sm80". A PTX slice gets such a label only if the version is in `native_majors`, so that
    its add-on exists anyway. Any other slice gets a shared label, such as "ptx90".
    """
    gpus = [gpu for gpu in loaders if gpu.is_listed] or loaders
    majors = {_major_label(gpu) for gpu in gpus} or {_major_label(target)}
    if len(majors) == 1:
        (major,) = majors
        if not target.virtual or major in native_majors:
            return major
    return _shared_label(target, gpus)


def _label_by_variant(target: Target, loaders: Sequence[Gpu], variants: Variants) -> str:
    """Return the label of the --variant whose GPUs load a slice.

    If several variants load the slice, return a shared label, such as "ptx90". If no variant loads
    it, return "other".
    """
    chips = {_chip(gpu) for gpu in loaders}
    labels = []
    for label, arch in variants:
        if any(_chip(gpu) in chips for spec in arch for gpu in spec.gpus):
            labels.append(label)
    if not labels:
        return _UNGROUPED
    if len(labels) > 1:
        return _shared_label(target, loaders)
    return canonicalize_name(labels[0])


def _shared_label(target: Target, loaders: Sequence[Gpu]) -> str:
    """Return the label for a slice that several GPU groups load, such as "ptx90" or "sm80-shared".

    The label names the oldest major version that loads the slice, so that older GPUs need not
    download the slice.
    """
    if target.vendor == AMD and target.virtual:
        return _SPIRV
    major = _major_label(min(loaders, default=target))
    return major.replace("sm", "ptx") if target.virtual else f"{major}-shared"
