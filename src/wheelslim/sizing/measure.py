"""Estimate what slices and hosts cost in a wheel or a folder, and what a plan would leave."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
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
from wheelslim.inventory.kernel_index import KernelSet, possible_twins
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.options.model import LibraryOptions, SlimmingOptions
from wheelslim.packages.folder.source import FileSource, FolderSource, InstalledSource
from wheelslim.packing.encoder import encoding_for
from wheelslim.plan.model import Fate, LibraryPlan, Plan, SlicePlan, allowed_codec
from wheelslim.support.sizes import apportion
from wheelslim.support.spans import Span
from wheelslim.support.workers import Workers

_PICKS = 32


@dataclass
class SliceCost:
    """The zipped bytes of one slice. In a folder nothing is zipped, so they are bytes on disk."""

    zipped: int
    repaired: int = 0  # once it is stripped and re-encoded
    with_zstd: int = 0  # the same, if zstd is allowed everywhere
    debug_share: float = 0.0
    apart: int = 0  # for a member of a concatenated slice, as an ordinary slice
    kernels: dict[str, int] = field(default_factory=dict)  # bytes of code, before compression

    @property
    def stripped(self) -> float:
        """The zipped bytes without its debug info."""
        return max(1.0, self.zipped * (1 - self.debug_share))

    def follow(self, others: Sequence[SliceCost]) -> None:
        """Assume that it shrinks as `others` do."""
        self.repaired = int(self.stripped * fmean(o.repaired / o.stripped for o in others))
        self.with_zstd = int(self.stripped * fmean(o.with_zstd / o.stripped for o in others))


class HostCost(NamedTuple):
    """The bytes of a library outside its slices, by kind: host_code, host_debug and symbols."""

    installed: dict[str, int]
    zipped: dict[str, int]


@dataclass(frozen=True)
class Estimates:
    """The costs of everything in an inventory's libraries."""

    slices: Mapping[Slice, SliceCost]
    hosts: Mapping[Library, HostCost]
    faults: Mapping[Library, str]  # slices that did not decode

    def zipped(self, library: Library) -> int:
        """The zipped size of a library as it came."""
        device = sum(self.slices[slice_].zipped for _, slice_ in library.embedded_slices())
        return device + sum(self.hosts[library].zipped.values())

    def predict(self, plan: Plan) -> int:
        """About how large the plan's output would be."""
        source = plan.inventory.source
        size = 0 if isinstance(source, FileSource) else source.size
        for library in plan.libraries:
            before = 0 if isinstance(source, FileSource) else self.zipped(library.library)
            size += (
                self._predict_library(library, isinstance(source, FolderSource)) - before
            ) * len(library.names)
        return size

    def _after(self, slice_: Slice, options: LibraryOptions) -> int:
        cost = self.slices[slice_]
        return cost.with_zstd if options.allows_zstd else cost.repaired

    def _cost_of_taking_apart(self, plan: LibraryPlan) -> int:
        """Return how much more than their shares the kept members of concatenated slices take."""
        shares = apart = whole = 0
        for located, kept in plan.after.kept.items():
            if not plan.takes_apart(located):
                continue
            members = [slice_ for slice_ in kept if slice_.concatenation]
            shares += sum(self._after(member, plan.options) for member in members)
            apart += sum(self.slices[member].apart for member in members)
            needed = {member.concatenation for member in members}
            whole += sum(len(each.stored) for each in needed if each)
        # In a library they stay whole if they would grow. Add-ons have room for anything.
        return (apart if plan.detach else min(apart, whole)) - shares

    def _predict_library(self, plan: LibraryPlan, on_disk: bool) -> int:
        if plan.left_alone:
            return self.zipped(plan.library)
        host, options = self.hosts[plan.library].zipped, plan.options
        size = sum(self._after(slice_, options) for slice_ in plan.after.slices())
        size += self._cost_of_taking_apart(plan)
        # What a fatbin that cannot move loses is zeroed, which saves nothing on disk.
        for located, kept in plan.after.kept.items() if on_disk else ():
            if located.is_host_data:
                size += sum(s.size for s in located.container.slices)
                size -= sum(self._after(slice_, options) for slice_ in kept)
        size += host["host_code"]
        size += host["host_debug"] if options.strip == "none" else 0
        return size + (host["symbols"] if options.strip != "all" else 0)


def measure(
    inventory: Inventory, workers: Workers, slimming: SlimmingOptions | None, kernels: bool = False
) -> Estimates:
    """Estimate the costs. Without `slimming`, not what repair would leave, which takes longest."""
    batches, libraries = inventory.batches(), inventory.libraries
    source = inventory.source
    spared = predictors(inventory) if slimming else {}
    twins = possible_twins(at.container.slices for lib in libraries for at in lib.containers)
    jobs = [
        _Job(
            batch.located,
            batch.slices,
            frozenset(s for s in batch.slices if slimming and not (s.opaque or s in spared)),
            frozenset(twins.intersection(batch.slices)),
        )
        for batch in batches
    ]
    task = partial(
        _measure, slimming=slimming, kernels=kernels, on_disk=isinstance(source, FolderSource)
    )
    results = workers.map("measure", task, jobs, _Job.memory, picklable=True)
    slices = {}
    faults: dict[Library, str] = {}
    for (library, _, batch), (measured, fault) in zip(batches, results, strict=True):
        for slice_, (cost, kernel_set, size, identity) in zip(batch, measured, strict=True):
            slices[slice_] = cost
            if kernel_set is not None:
                library.kernels[slice_] = kernel_set
                library.kernels.note_code_size(slice_, size)
            if identity:
                library.kernels.twins[slice_] = identity
        if fault:
            faults.setdefault(library, fault)
    for slice_, others in spared.items():
        slices[slice_].follow([slices[other] for other in others])
    hosts = workers.map(
        "measure",
        lambda library: _measure_host(library, isinstance(source, FolderSource)),
        libraries,
        lambda library: len(library.data) // 4,
    )
    estimates = Estimates(slices, dict(zip(libraries, hosts, strict=True)), faults)
    for library in () if isinstance(source, InstalledSource) else libraries:
        _scale(estimates, library, source.files[library.name].stored_size)
    return estimates


class _Job(NamedTuple):
    located: LocatedContainer
    slices: tuple[Slice, ...]  # that are decoded together
    to_repair: frozenset[Slice]
    to_identify: frozenset[Slice]

    def memory(self) -> int:
        return working_memory(self.located.container, self.slices)


class _Measured(NamedTuple):
    cost: SliceCost
    kernels: KernelSet | None = None
    code_size: int = 0
    identity: CubinIdentity | None = None


def _measure(
    job: _Job, slimming: SlimmingOptions | None, kernels: bool, on_disk: bool
) -> tuple[list[_Measured], str]:
    """What is found of each slice, and why some of them do not decode, if so."""
    sizes = {slice_: slice_.size if on_disk else _zipped(slice_) for slice_ in job.slices}
    measured = {slice_: _Measured(SliceCost(size, size, size)) for slice_, size in sizes.items()}
    try:
        contents = job.located.container.contents(job.slices)
        for slice_, content in zip(job.slices, contents, strict=True):
            cost, found = measured[slice_].cost, kernels_in(slice_, content)
            cost.debug_share = recode.debug_share(slice_, content)
            identity = identify(content) if slice_ in job.to_identify else None
            size = code_size(slice_, content)
            measured[slice_] = _Measured(cost, KernelSet.of(found), size, identity)
            if kernels:
                cost.kernels = {name: code.size for name, code in found.items()}
            if slimming and slice_.concatenation:
                cost.apart = _size_apart(slice_, content, slimming)
            elif slimming and slice_ in job.to_repair:
                after = _after_repair(job.located, slice_, content, slimming, on_disk)
                if after:
                    cost.repaired, cost.with_zstd = (min(cost.zipped, size) for size in after)
    except MalformedError as error:
        return list(measured.values()), str(error)
    return list(measured.values()), ""


def _size_apart(member: Slice, content: bytes, slimming: SlimmingOptions) -> int:
    """Return about how large a member of a concatenated slice would be as an ordinary slice."""
    plan = SlicePlan(Fate.KEPT, slimming.defaults.strip != "none", "zstd")
    encoding = encoding_for(plan, slimming.effort)
    assert encoding
    stripped = recode.strip(member, content, encoding).content
    return len(member.header) + recode.estimate_zstd(stripped, encoding, share=6)


def _after_repair(
    located: LocatedContainer,
    slice_: Slice,
    content: bytes,
    slimming: SlimmingOptions,
    on_disk: bool,
) -> tuple[int, int] | None:
    """Its zipped size by default, and with zstd allowed. None if repair leaves its bytes."""
    codec = allowed_codec(located, slice_, LibraryOptions())
    plan = SlicePlan(Fate.KEPT, slimming.defaults.strip != "none", codec)
    if not (encoding := encoding_for(plan, slimming.effort)):
        return None
    if located.container.vendor != NVIDIA:
        size = estimate_by_samples(content) if codec == "raw" and not on_disk else slice_.size
        return size, size
    content = recode.strip(slice_, content, encoding).content
    with_zstd = recode.estimate_zstd(content, encoding, share=6 if codec == "zstd" else 16)
    if codec == "zstd":
        return with_zstd, with_zstd
    if not on_disk:
        return recode.estimate_lz4(content, encoding), with_zstd
    with_lz4 = estimate_by_samples(
        content,
        cheap=lambda data: len(encode_lz4(data, 0)),
        dear=lambda data: len(encode_lz4(data, encoding.lz4_level)),
    )
    return with_lz4, with_zstd


def _zipped(slice_: Slice) -> int:
    if slice_.codec in ("zstd", "zlib", "concat"):
        return slice_.size
    return (zipped_lz4 if slice_.codec == "lz4" else estimate_zipped)(slice_.payload)


def _measure_host(library: Library, on_disk: bool) -> HostCost:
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
    """Make a library's estimates add up to its real size in the zip."""
    host = estimates.hosts[library].zipped
    weights: dict[Slice | str, float] = {**{kind: size + 1e-9 for kind, size in host.items()}}
    weights.update(
        (slice_, estimates.slices[slice_].zipped) for _, slice_ in library.embedded_slices()
    )
    for key, share in apportion(actual, weights).items():
        if isinstance(key, str):
            host[key] = share
        else:
            estimates.slices[key].zipped = share


def predictors(inventory: Inventory) -> dict[Slice, Sequence[Slice]]:
    """Each slice that need not be measured, with the sampled slices that predict its cost."""
    kinds = defaultdict(list)
    for library, located, slice_ in inventory.slices():
        if not (located.stray or slice_.opaque or slice_.concatenation):
            codec = allowed_codec(located, slice_, LibraryOptions())
            kinds[library, slice_.target, slice_.codec, codec].append(slice_)
    found: dict[Slice, Sequence[Slice]] = {}
    for slices in kinds.values():
        stride = sum(slice_.size for slice_ in slices) // _PICKS
        small = sorted((s for s in slices if s.size < stride), key=lambda s: s.size)
        if len(small) > _PICKS:
            stride = min(stride, sum(s.size for s in small) // (_PICKS // 2))
            picks = by_size(small, stride, lambda s: s.size)
            found |= {slice_: picks for slice_ in small if slice_ not in picks}
    return found


def by_size(slices: Sequence[Slice], stride: int, size: Callable[[Slice], int]) -> list[Slice]:
    """The slice at every `stride` bytes, so that each pick represents that many bytes."""
    picks, position = [], stride // 2
    for slice_ in slices:
        count, position = divmod(position + size(slice_), max(stride, 1))
        picks += [slice_] * count
    return picks
