"""Share what a wheel saved among the steps. The total is exact, and the shares are estimates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TypeVar

from wheelslim.core.encoder import Encoder, jobs_for
from wheelslim.core.pack import Packed
from wheelslim.core.plan import LibraryPlan, reachable
from wheelslim.gpu.model import Slice
from wheelslim.gpu.zipped import roughly_zipped
from wheelslim.spans import Span, total_size

STEPS = (
    "host_debug",
    "symbols",
    "unreachable",
    "architectures",
    "device_debug",
    "reencoding",
    "repacking",
)
Key = TypeVar("Key")


def apportion(total: int, weights: Mapping[Key, float]) -> dict[Key, int]:
    """Whole numbers in proportion to the weights, that add up to `total` if any has weight."""
    whole = sum(weights.values())
    if not whole:
        return dict.fromkeys(weights, 0)
    shares = {key: int(total * weight / whole) for key, weight in weights.items()}
    shares[max(weights, key=lambda key: weights[key])] += total - sum(shares.values())
    return shares


def attribute(packed: Packed, encoder: Encoder) -> dict[str, int]:
    inventory = packed.plan.inventory
    savings = dict.fromkeys(STEPS, 0)
    for each in packed.rewritten:
        estimates, reencoded = _estimate(each, packed, encoder)
        for name in each.names:
            saved = len(inventory.wheel.members[name].data) - len(packed.members[name].data)
            rest = saved - sum(estimates.values())
            weights = {**estimates, "reencoding": max(0, rest) if reencoded else 0}
            for step, share in apportion(saved, weights).items():
                savings[step] += share
    savings["repacking"] = inventory.size - packed.size - sum(savings.values())
    return savings


def _estimate(plan: LibraryPlan, packed: Packed, encoder: Encoder) -> tuple[dict[str, int], bool]:
    host, data = plan.library.host, plan.library.data
    assert host
    debug = set(host.strippable("debug"))
    stripped = packed.rewritten[plan].outcome.stripped
    estimates = Counter[str]()
    for step, wanted in (("host_debug", True), ("symbols", False)):
        regions = [region for region in stripped if (region in debug) == wanted]
        estimates[step] = roughly_zipped([data.part(r.offset, r.size) for r in regions])

    alive = reachable(plan.before, packed.plan.inventory.gpus)
    kept = {s for slices in plan.after.kept.values() for s in slices}
    dropped = [s for slices in plan.before.kept.values() for s in slices if s not in kept]
    estimates["unreachable"] = _zipped([s for s in dropped if s not in alive])
    estimates["architectures"] = _zipped([s for s in dropped if s in alive])
    jobs = [job for placed in plan.after.kept for job in jobs_for(plan, placed)]
    shares = {job.batch[0]: share for job in jobs if (share := encoder[job].debug_share)}
    if shares:
        weighted = sum(s.size * share for s, share in shares.items()) / sum(s.size for s in shares)
        estimates["device_debug"] = int(_zipped(list(shares)) * weighted)
    reencoded = any(total_size(encoder[j].pieces) < sum(s.size for s in j.batch) for j in jobs)
    return dict(estimates), reencoded


def _zipped(slices: list[Slice]) -> int:
    """zstd leaves deflate nothing to gain."""
    others: list[Span] = [s.payload for s in slices if s.codec != "zstd"]
    return sum(s.size for s in slices if s.codec == "zstd") + roughly_zipped(others)
