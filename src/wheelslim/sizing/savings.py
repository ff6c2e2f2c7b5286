"""Share what an output saved among the steps. The total is exact, and the shares are estimates."""

from __future__ import annotations

from functools import partial

from wheelslim.formats.containers import Slice
from wheelslim.packages.base import Source
from wheelslim.packing.model import BuiltLibrary, Output
from wheelslim.plan.model import Fate
from wheelslim.support.sizes import MIB, apportion
from wheelslim.support.spans import total_size
from wheelslim.support.workers import Workers

STEPS = (
    "host_debug",
    "symbols",
    "unreachable",
    "twins",
    "architectures",
    "device_debug",
    "reencoding",
    "repacking",
    "detached",
    "removed",
)
_DROPS = {
    Fate.UNREACHABLE: "unreachable",
    Fate.TWIN: "twins",
    Fate.UNWANTED: "architectures",
    Fate.DETACHED: "detached",
}


def library_savings(output: Output, workers: Workers) -> dict[str, int]:
    """The bytes that each step saved in the output's libraries."""
    source, stored = output.source, output.packed.stored_sizes
    changed = [built for built in output.build.libraries if built.rewritten]
    savings = dict.fromkeys(STEPS, 0)
    results = workers.map("report", partial(_estimate, source=source), changed, lambda built: MIB)
    for built, estimates in zip(changed, results, strict=True):
        for name in filter(stored.__contains__, built.plan.names):
            saved = source.files[name].stored_size - stored[name]
            rest = max(0, saved - sum(estimates.values())) if _was_reencoded(built) else 0
            for step, share in apportion(saved, {**estimates, "reencoding": rest}).items():
                savings[step] += share
    return savings


def _estimate(built: BuiltLibrary, source: Source) -> dict[str, int]:
    def cost(slices: list[Slice]) -> int:
        """zstd and zlib leave deflate nothing to gain."""
        others = [s.payload for s in slices if s.codec in ("raw", "lz4")]
        dense = sum(s.size for s in slices if s.codec not in ("raw", "lz4"))
        return dense + source.stored_size(others)

    library, estimates = built.plan.library, {}
    debug = set(library.strippable("debug"))
    stripped = built.rewritten.outcome.stripped if built.rewritten else ()
    for step, is_debug in (("host_debug", True), ("symbols", False)):
        regions = [region for region in stripped if (region in debug) == is_debug]
        estimates[step] = source.stored_size([library.data.part(r.offset, r.size) for r in regions])
    for fate, step in _DROPS.items():
        estimates[step] = cost([s for s, plan in built.plan.slices.items() if plan.fate is fate])
    shares = {batch[0]: new.debug_share for batch, new in built.encoded.items() if new.debug_share}
    if shares:
        mean = sum(s.size * share for s, share in shares.items()) / sum(s.size for s in shares)
        estimates["device_debug"] = int(cost(list(shares)) * mean)
    return estimates


def _was_reencoded(built: BuiltLibrary) -> bool:
    return any(
        total_size(new.pieces) < sum(slice_.size for slice_ in batch)
        for batch, new in built.encoded.items()
    )
