"""Estimate the size of each part of an input, and predict the size of a plan's output.

A *slice* is the code for one GPU target within a fatbin or a HIP bundle. The *host* bytes of a
library are all those outside its slices. nvcc can compress several slices together into one
*concatenated* slice, and they are then its *members*. A *zipped* size is a size within a wheel.
Nothing is zipped in a folder, so for a folder the `zipped` fields hold sizes on disk.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.codecs import encode_lz4
from wheelslim.formats.containers import Slice, working_memory
from wheelslim.formats.cuda import recode
from wheelslim.formats.cuda.twins import CubinIdentity, identify
from wheelslim.formats.kernels import code_size, kernels_in
from wheelslim.formats.zipped import (
    estimate_by_samples,
    estimate_zipped,
    roughly_zipped,
    zipped_lz4,
)
from wheelslim.gpus.table import NVIDIA
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.kernel_index import KernelSet
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.inventory.twin_index import possible_twins
from wheelslim.options.model import LibraryOptions, SlimmingOptions
from wheelslim.packages.folder.source import FileSource, FolderSource, InstalledSource
from wheelslim.packing.encoder import encoding_for
from wheelslim.plan.model import Fate, LibraryPlan, Plan, SlicePlan, allowed_codec
from wheelslim.support.sizes import apportion
from wheelslim.support.spans import Span
from wheelslim.support.workers import Workers

_PICKS = 32  # about how many of a group of similar slices are re-encoded to predict the others
# A slice's size with zstd is estimated by compressing one part in this many. The estimate has to be
# closer where repair really uses zstd than where zstd is only a suggestion.
_CLOSE_ZSTD_SAMPLING = 6
_ROUGH_ZSTD_SAMPLING = 16


@dataclass
class SliceCost:
    """The bytes that one slice of GPU code adds to a wheel or a folder, before and after repair."""

    zipped: int  # in the input
    repaired: int = 0  # after stripping and re-encoding
    with_zstd: int = 0  # like `repaired`, but if zstd is allowed everywhere
    debug_share: float = 0.0  # the fraction of the slice that is debug info
    standalone: int = 0  # for a member of a concatenated slice, its size if compressed by itself
    kernels: dict[str, int] = field(default_factory=dict)  # each kernel's uncompressed code size

    @property
    def stripped(self) -> float:
        """The slice's zipped size without its debug info. It is at least 1."""
        return max(1.0, self.zipped * (1 - self.debug_share))

    def extrapolate_from(self, sampled: Sequence[SliceCost]) -> None:
        """Set this slice's sizes after repair, assuming it shrinks like the `sampled` slices."""
        repaired_ratio = fmean(cost.repaired / cost.stripped for cost in sampled)
        zstd_ratio = fmean(cost.with_zstd / cost.stripped for cost in sampled)
        self.repaired = int(self.stripped * repaired_ratio)
        self.with_zstd = int(self.stripped * zstd_ratio)


class HostCost(NamedTuple):
    """The bytes of a library that are not GPU code, by kind: host_code, host_debug and symbols."""

    installed: dict[str, int]
    zipped: dict[str, int]


@dataclass(frozen=True)
class Estimates:
    """The estimated sizes of all the GPU code and host code in the libraries of one input."""

    slices: Mapping[Slice, SliceCost]
    hosts: Mapping[Library, HostCost]
    faults: Mapping[Library, str]  # the error for each library with a slice that does not decode

    def zipped(self, library: Library) -> int:
        """Return the estimated zipped size of a library before any edit."""
        device = sum(self.slices[slice_].zipped for _, slice_ in library.embedded_slices())
        return device + sum(self.hosts[library].zipped.values())

    def predict(self, plan: Plan) -> int:
        """Return the estimated size of the output that `plan` would give.

        For an input that is a single library, this is the size that it would have in a wheel.
        """
        source = plan.inventory.source
        on_disk = isinstance(source, FolderSource)
        before = after = 0
        for library in plan.libraries:
            copies = len(library.names)
            before += self.zipped(library.library) * copies
            after += self._predict_library(library, on_disk) * copies
        if isinstance(source, FileSource):
            return after
        return source.size - before + after

    def _after(self, slice_: Slice, options: LibraryOptions) -> int:
        """Return the estimated size of a slice after a repair with these options."""
        cost = self.slices[slice_]
        return cost.with_zstd if options.allows_zstd else cost.repaired

    def _cost_of_taking_apart(self, plan: LibraryPlan) -> int:
        """Return how many bytes a library grows when its jointly compressed slices are separated.

        nvcc can compress several slices as one stream. Such slices are often larger when each is
        compressed separately.
        """
        counted = standalone = whole = 0
        for located, kept in plan.after.kept.items():
            if not plan.takes_apart(located):
                continue
            members = [slice_ for slice_ in kept if slice_.concatenation]
            counted += sum(self._after(member, plan.options) for member in members)
            standalone += sum(self.slices[member].standalone for member in members)
            concatenations = {member.concatenation for member in members}
            whole += sum(len(each.stored) for each in concatenations if each)
        if plan.detach:  # code that moves into add-ons is taken apart even if it grows
            return standalone - counted
        return min(standalone, whole) - counted

    def _predict_library(self, plan: LibraryPlan, on_disk: bool) -> int:
        """Return the estimated size of one library after its plan is carried out."""
        if plan.left_alone:
            return self.zipped(plan.library)
        options = plan.options
        size = sum(self._after(slice_, options) for slice_ in plan.after.slices())
        size += self._cost_of_taking_apart(plan)
        if on_disk:
            # A fatbin amid host data keeps its size. What it loses is only overwritten with zeros.
            for located, kept in plan.after.kept.items():
                if located.is_host_data:
                    size += sum(slice_.size for slice_ in located.container.slices)
                    size -= sum(self._after(slice_, options) for slice_ in kept)
        host = self.hosts[plan.library].zipped
        size += host["host_code"]
        if options.strip == "none":
            size += host["host_debug"]
        if options.strip != "all":
            size += host["symbols"]
        return size


def measure(
    inventory: Inventory, workers: Workers, slimming: SlimmingOptions | None, kernels: bool = False
) -> Estimates:
    """Estimate the size of every slice of GPU code, and of the host code of every library.

    With `slimming`, also estimate each slice's size after a repair, which is the slowest part.
    With `kernels`, also record the size of each kernel.
    """
    source = inventory.source
    libraries = inventory.libraries
    on_disk = isinstance(source, FolderSource)
    slices, faults = _measure_slices(inventory, workers, slimming, kernels, on_disk)
    hosts = workers.map(
        "measure",
        partial(_measure_host, on_disk=on_disk),
        libraries,
        lambda library: len(library.data) // 4,
    )
    estimates = Estimates(slices, dict(zip(libraries, hosts, strict=True)), faults)
    if not isinstance(source, InstalledSource):
        for library in libraries:
            _scale(estimates, library, source.files[library.name].stored_size)
    return estimates


def _measure_slices(
    inventory: Inventory,
    workers: Workers,
    slimming: SlimmingOptions | None,
    kernels: bool,
    on_disk: bool,
) -> tuple[dict[Slice, SliceCost], dict[Library, str]]:
    """Decode every slice. Return each slice's cost, and each library's first decoding error.

    Each slice's kernels are also recorded in `library.kernels`, so that the planner does not have
    to decode the slices again.
    """
    batches = inventory.batches()
    predicted = _predictors(inventory) if slimming else {}
    twins = possible_twins(
        located.container.slices
        for library in inventory.libraries
        for located in library.containers
    )
    jobs = []
    for batch in batches:
        to_repair: set[Slice] = set()
        if slimming:
            to_repair = {each for each in batch.slices if not each.opaque and each not in predicted}
        jobs.append(_Job(batch.located, batch.slices, to_repair, twins.intersection(batch.slices)))
    task = partial(_measure, slimming=slimming, kernels=kernels, on_disk=on_disk)
    results = workers.map("measure", task, jobs, _Job.memory, picklable=True)

    costs = {}
    faults: dict[Library, str] = {}
    for batch, (measurements, fault) in zip(batches, results, strict=True):
        for slice_, measured in zip(batch.slices, measurements, strict=True):
            costs[slice_] = measured.cost
            _remember_kernels(batch.library, slice_, measured)
        if fault:
            faults.setdefault(batch.library, fault)
    for slice_, sampled in predicted.items():
        costs[slice_].extrapolate_from([costs[each] for each in sampled])
    return costs, faults


def _remember_kernels(library: Library, slice_: Slice, measured: _Measured) -> None:
    if measured.kernels is not None:
        library.kernels[slice_] = measured.kernels
        library.kernels.note_code_size(slice_, measured.code_size)
    if measured.identity:
        library.kernels.twins[slice_] = measured.identity


class _Job(NamedTuple):
    """Slices of one fatbin or bundle that a worker decodes together and measures."""

    located: LocatedContainer
    slices: tuple[Slice, ...]
    to_repair: Collection[Slice]  # the slices whose size after a repair is to be estimated
    to_identify: Collection[Slice]  # the cubins to hash, because they may duplicate another one

    def memory(self) -> int:
        """Return about how many bytes of memory the job needs."""
        return working_memory(self.located.container, self.slices)


class _Measured(NamedTuple):
    """What a worker found out about one slice. If the slice does not decode, only `cost` is set."""

    cost: SliceCost
    kernels: KernelSet | None = None
    code_size: int = 0
    identity: CubinIdentity | None = None


def _measure(
    job: _Job, slimming: SlimmingOptions | None, kernels: bool, on_disk: bool
) -> tuple[list[_Measured], str]:
    """Measure the slices of a job. Return the results, and the decoding error or "" for none."""
    measured = {}
    for slice_ in job.slices:
        size = slice_.size if on_disk else _zipped(slice_)
        measured[slice_] = _Measured(SliceCost(zipped=size, repaired=size, with_zstd=size))
    try:
        contents = job.located.container.contents(job.slices)
        for slice_, content in zip(job.slices, contents, strict=True):
            cost = measured[slice_].cost
            found = kernels_in(slice_, content)
            cost.debug_share = recode.debug_share(slice_, content)
            identity = identify(content) if slice_ in job.to_identify else None
            size = code_size(slice_, content)
            measured[slice_] = _Measured(cost, KernelSet.of(found), size, identity)
            if kernels:
                cost.kernels = {name: code.size for name, code in found.items()}
            if slimming and slice_.concatenation:
                cost.standalone = _standalone_size(slice_, content, slimming)
            elif slimming and slice_ in job.to_repair:
                after = _after_repair(job.located, slice_, content, slimming, on_disk)
                repaired, with_zstd = after or (cost.zipped, cost.zipped)
                # A repair keeps the original encoding if the new one is no smaller.
                cost.repaired = min(cost.zipped, repaired)
                cost.with_zstd = min(cost.zipped, with_zstd)
    except MalformedError as error:
        return list(measured.values()), str(error)
    return list(measured.values()), ""


def _standalone_size(member: Slice, content: bytes, slimming: SlimmingOptions) -> int:
    """Estimate the size of `member` if compressed alone. nvcc compressed it with other slices."""
    plan = SlicePlan(Fate.KEPT, slimming.defaults.strip != "none", "zstd")
    encoding = encoding_for(plan, slimming.effort)
    assert encoding
    stripped = recode.strip(member, content, encoding).content
    return len(member.header) + recode.estimate_zstd(stripped, encoding, _CLOSE_ZSTD_SAMPLING)


def _after_repair(
    located: LocatedContainer,
    slice_: Slice,
    content: bytes,
    slimming: SlimmingOptions,
    on_disk: bool,
) -> tuple[int, int] | None:
    """Estimate two sizes for a repaired slice: with the default codec, and with zstd allowed.

    Return None if a repair would not re-encode the slice.
    """
    codec = allowed_codec(located, slice_, LibraryOptions())
    plan = SlicePlan(Fate.KEPT, slimming.defaults.strip != "none", codec)
    encoding = encoding_for(plan, slimming.effort)
    if not encoding:
        return None
    if located.container.vendor != NVIDIA:
        size = estimate_by_samples(content) if codec == "raw" and not on_disk else slice_.size
        return size, size
    content = recode.strip(slice_, content, encoding).content
    sampling = _CLOSE_ZSTD_SAMPLING if codec == "zstd" else _ROUGH_ZSTD_SAMPLING
    with_zstd = recode.estimate_zstd(content, encoding, sampling)
    if codec == "zstd":
        return with_zstd, with_zstd
    if not on_disk:
        return recode.estimate_lz4(content, encoding), with_zstd
    with_lz4 = estimate_by_samples(
        content,
        lambda data: len(encode_lz4(data, 0)),
        lambda data: len(encode_lz4(data, encoding.lz4_level)),
    )
    return with_lz4, with_zstd


def _zipped(slice_: Slice) -> int:
    """Estimate the size of a slice after the wheel's deflate has compressed it."""
    if slice_.codec in ("zstd", "zlib", "concat"):
        return slice_.size  # deflate cannot shrink these any further
    if slice_.codec == "lz4":
        return zipped_lz4(slice_.payload)
    return estimate_zipped(slice_.payload)


def _measure_host(library: Library, on_disk: bool) -> HostCost:
    """Measure a library's host code, debug sections and symbol tables."""
    debug = library.strippable("debug")
    symbols = [region for region in library.strippable("all") if region not in debug]
    parts: dict[str, list[Span]] = {
        "host_debug": [library.data.part(region.offset, region.size) for region in debug],
        "symbols": [library.data.part(region.offset, region.size) for region in symbols],
        "host_code": library.host_parts(),
    }
    installed = {kind: sum(map(len, spans)) for kind, spans in parts.items()}
    # The containers' own headers and padding count as host code.
    installed["host_code"] += sum(located.size for located in library.embedded_containers())
    installed["host_code"] -= sum(slice_.size for _, slice_ in library.embedded_slices())
    if on_disk:
        return HostCost(installed, installed)
    return HostCost(installed, {kind: roughly_zipped(spans) for kind, spans in parts.items()})


def _scale(estimates: Estimates, library: Library, actual: int) -> None:
    """Scale the zipped estimates for a library, so that they add up to its `actual` zipped size."""
    host = estimates.hosts[library].zipped
    # The tiny addition gives the bytes to the host if every estimate is zero.
    weights: dict[Slice | str, float] = {kind: size + 1e-9 for kind, size in host.items()}
    for _, slice_ in library.embedded_slices():
        weights[slice_] = estimates.slices[slice_].zipped
    for key, share in apportion(actual, weights).items():
        if isinstance(key, str):
            host[key] = share
        else:
            estimates.slices[key].zipped = share


def _predictors(inventory: Inventory) -> dict[Slice, Sequence[Slice]]:
    """Choose the slices whose size after repair is extrapolated, and map each to its samples.

    Re-encoding every slice to measure it is slow. So if a library has many small slices of one
    target and codec, only a few samples are re-encoded. Any slice that is not a key of the result
    is measured directly.
    """
    similar = defaultdict(list)
    for library, located, slice_ in inventory.slices():
        if not (located.stray or slice_.opaque or slice_.concatenation):
            new_codec = allowed_codec(located, slice_, LibraryOptions())
            similar[library, slice_.target, slice_.codec, new_codec].append(slice_)
    found: dict[Slice, Sequence[Slice]] = {}
    for slices in similar.values():
        stride = sum(slice_.size for slice_ in slices) // _PICKS
        small = [slice_ for slice_ in slices if slice_.size < stride]
        if len(small) <= _PICKS:
            continue
        small.sort(key=lambda slice_: slice_.size)
        # Sample the small slices often enough, even if a few large ones hold most of the bytes.
        stride = min(stride, sum(slice_.size for slice_ in small) // (_PICKS // 2))
        picks = sample_by_size(small, stride, lambda slice_: slice_.size)
        found |= {slice_: picks for slice_ in small if slice_ not in picks}
    return found


def sample_by_size(
    slices: Sequence[Slice], stride: int, size: Callable[[Slice], int]
) -> list[Slice]:
    """Sample the slices by size: lay them end to end, and pick the slice at every `stride` bytes.

    Each pick thus represents `stride` bytes, and a large slice may be picked several times.
    """
    picks = []
    position = stride // 2
    for slice_ in slices:
        count, position = divmod(position + size(slice_), max(stride, 1))
        picks += [slice_] * count
    return picks
