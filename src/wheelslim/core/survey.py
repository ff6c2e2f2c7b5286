"""Open every slice once, and measure what it costs now and would cost after repair."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from wheelslim.core.inventory import Inventory
from wheelslim.core.kernel_index import KernelSet
from wheelslim.core.library import Library, Placed
from wheelslim.core.plan import Plan
from wheelslim.core.sampling import stand_ins
from wheelslim.core.savings import apportion
from wheelslim.errors import MalformedError
from wheelslim.gpu import recode
from wheelslim.gpu.kernels import kernels_in
from wheelslim.gpu.model import Encoding, Slice
from wheelslim.gpu.zipped import estimate_zipped, roughly_zipped, zipped_lz4
from wheelslim.support.spans import Span, gaps
from wheelslim.support.workers import Workers


@dataclass
class SliceCost:
    zipped: int
    repaired: int = 0  # zipped, once it is stripped and re-encoded
    with_zstd: int = 0  # the same, if zstd is allowed everywhere
    debug_share: float = 0.0
    kernels: dict[str, int] = field(default_factory=dict)

    @property
    def stripped(self) -> float:
        return max(1.0, self.zipped * (1 - self.debug_share))

    def follow(self, others: Sequence[SliceCost]) -> None:
        """Assume that it shrinks as `others` do."""
        self.repaired = int(self.stripped * fmean(o.repaired / o.stripped for o in others))
        self.with_zstd = int(self.stripped * fmean(o.with_zstd / o.stripped for o in others))


class HostCost(NamedTuple):
    installed: dict[str, int]  # by kind: host_code, host_debug, symbols
    zipped: dict[str, int]


@dataclass(frozen=True)
class Survey:
    slices: dict[Slice, SliceCost]
    hosts: dict[Library, HostCost]
    faults: dict[Library, str]

    def zipped(self, library: Library) -> int:
        own = (self.slices[s].zipped for each in library.placed for s in each.container.slices)
        return sum(own) + sum(self.hosts[library].zipped.values())

    def predict(self, plan: Plan) -> int:
        """About how large the wheel would be."""
        size = plan.inventory.size if plan.inventory.archive else 0
        for each in plan.libraries:
            host = self.hosts[each.library].zipped
            now = after = self.zipped(each.library)
            if not each.frozen:
                costs = (self.slices[s] for kept in each.after.kept.values() for s in kept)
                zstd = each.options.allows_zstd
                after = sum(cost.with_zstd if zstd else cost.repaired for cost in costs)
                after += host["host_code"]
                after += host["host_debug"] if each.options.strip == "none" else 0
                after += host["symbols"] if each.options.strip != "all" else 0
            size += (after - now) * len(each.names) if plan.inventory.archive else after
        return size


def survey(
    inventory: Inventory, workers: Workers, encoding: Encoding | None, kernels: bool = False
) -> Survey:
    """Without an `encoding`, what repair would leave is not estimated."""
    jobs = inventory.batches()
    spared = stand_ins(inventory.libraries) if encoding else {}
    results = workers.map(
        "measure",
        lambda job: _measure(*job, encoding, spared, kernels),
        jobs,
        lambda job: job[1].container.working_memory(job[2]),
    )
    slices = {}
    faults: dict[Library, str] = {}
    for (library, _, _), (costs, fault) in zip(jobs, results, strict=True):
        slices.update(costs)
        if fault:
            faults.setdefault(library, fault)
    for slice_, others in spared.items():
        slices[slice_].follow([slices[other] for other in others])
    libraries = inventory.libraries
    hosts = workers.map("measure", _measure_host, libraries, lambda library: len(library.data) // 4)
    result = Survey(slices, dict(zip(libraries, hosts, strict=True)), faults)
    if inventory.archive:
        for library in libraries:
            _scale(result, library, len(inventory.archive.members[library.name].data))
    return result


def _measure(
    library: Library,
    placed: Placed,
    batch: Sequence[Slice],
    encoding: Encoding | None,
    spared: Collection[Slice],
    kernels: bool,
) -> tuple[dict[Slice, SliceCost], str]:
    costs = {}
    for slice_ in batch:
        zipped = _zipped(slice_)
        costs[slice_] = SliceCost(zipped, zipped, zipped)
    try:
        for slice_, content in zip(batch, placed.container.contents(batch), strict=True):
            cost = costs[slice_]
            cost.debug_share = recode.debug_share(slice_, content)
            found = kernels_in(slice_, content)
            library.kernels[slice_] = KernelSet.of(found)
            if kernels:
                cost.kernels = {name: code.size for name, code in found.items()}
            if encoding and not (placed.stray or slice_.opaque or slice_ in spared):
                estimates = placed.container.estimate(slice_, content, encoding)
                cost.repaired, cost.with_zstd = (min(cost.zipped, each) for each in estimates)
    except MalformedError as error:
        return costs, str(error)
    return costs, ""


def _zipped(slice_: Slice) -> int:
    if slice_.codec in ("zstd", "zlib"):
        return slice_.size
    return (zipped_lz4 if slice_.codec == "lz4" else estimate_zipped)(slice_.payload)


def _measure_host(library: Library) -> HostCost:
    host, data = library.host, library.data
    debug = host.strippable("debug") if host else []
    symbols = [region for region in (host.strippable("all") if host else []) if region not in debug]
    taken = [(region.offset, region.end) for region in (*debug, *symbols)]
    taken += [(each.offset, each.offset + len(each.container.span)) for each in library.placed]
    parts: dict[str, list[Span]] = {
        "host_debug": [data.part(region.offset, region.size) for region in debug],
        "symbols": [data.part(region.offset, region.size) for region in symbols],
        "host_code": [data.part(start, end - start) for start, end in gaps(taken, 0, len(data))],
    }
    installed = {kind: sum(map(len, spans)) for kind, spans in parts.items()}
    # The containers' own headers and padding count as host code.
    device = sum(s.size for each in library.placed for s in each.container.slices)
    installed["host_code"] = len(data) - device - installed["host_debug"] - installed["symbols"]
    return HostCost(installed, {kind: roughly_zipped(spans) for kind, spans in parts.items()})


def _scale(result: Survey, library: Library, actual: int) -> None:
    """Make a library's estimates add up to its real size in the zip."""
    host = result.hosts[library].zipped
    own = [s for each in library.placed for s in each.container.slices]
    weights: dict[Slice | str, float] = {**{kind: size + 1e-9 for kind, size in host.items()}}
    weights.update((s, result.slices[s].zipped) for s in own)
    for key, share in apportion(actual, weights).items():
        if isinstance(key, str):
            host[key] = share
        else:
            result.slices[key].zipped = share
