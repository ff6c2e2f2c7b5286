"""Share what a wheel saved among the steps. The total is exact, and the shares are estimates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import cache, partial
from typing import TypeVar

from wheelslim.core.encoder import Encoder, jobs_for
from wheelslim.core.pack import Packed
from wheelslim.core.plan import LibraryPlan, reachable
from wheelslim.gpu.model import Slice
from wheelslim.gpu.zipped import roughly_zipped
from wheelslim.support.sizes import MIB
from wheelslim.support.spans import total_size
from wheelslim.support.workers import Workers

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


class Attribution:
    """Remembers its estimates, since the variants of a wheel strip and drop much the same."""

    def __init__(self, encoder: Encoder, workers: Workers) -> None:
        self._encoder, self._workers = encoder, workers
        self._zipped = cache(partial(roughly_zipped, share=4))

    def savings(self, packed: Packed) -> dict[str, int]:
        inventory, plans = packed.plan.inventory, list(packed.rewritten)
        savings = dict.fromkeys(STEPS, 0)
        results = self._workers.map(
            "report", lambda each: self._estimate(each, packed), plans, lambda each: MIB
        )
        for each, (estimates, reencoded) in zip(plans, results, strict=True):
            for name in each.names:
                saved = len(inventory.wheel.members[name].data) - len(packed.members[name].data)
                rest = saved - sum(estimates.values())
                weights = {**estimates, "reencoding": max(0, rest) if reencoded else 0}
                for step, share in apportion(saved, weights).items():
                    savings[step] += share
        savings["repacking"] = inventory.size - packed.size - sum(savings.values())
        return savings

    def _estimate(self, plan: LibraryPlan, packed: Packed) -> tuple[dict[str, int], bool]:
        host, data, encoder = plan.library.host, plan.library.data, self._encoder
        assert host
        debug = set(host.strippable("debug"))
        stripped = packed.rewritten[plan].outcome.stripped
        estimates = Counter[str]()
        for step, wanted in (("host_debug", True), ("symbols", False)):
            regions = [region for region in stripped if (region in debug) == wanted]
            estimates[step] = self._zipped(tuple(data.part(r.offset, r.size) for r in regions))

        alive = reachable(plan.before, packed.plan.inventory.gpus)
        kept = {s for slices in plan.after.kept.values() for s in slices}
        dropped = [s for slices in plan.before.kept.values() for s in slices if s not in kept]
        estimates["unreachable"] = self._cost([s for s in dropped if s not in alive])
        estimates["architectures"] = self._cost([s for s in dropped if s in alive])
        jobs = [job for placed in plan.after.kept for job in jobs_for(plan, placed)]
        shares = {job.batch[0]: share for job in jobs if (share := encoder[job].debug_share)}
        if shares:
            mean = sum(s.size * share for s, share in shares.items()) / sum(s.size for s in shares)
            estimates["device_debug"] = int(self._cost(list(shares)) * mean)
        reencoded = any(total_size(encoder[j].pieces) < sum(s.size for s in j.batch) for j in jobs)
        return dict(estimates), reencoded

    def _cost(self, slices: list[Slice]) -> int:
        """zstd and zlib leave deflate nothing to gain."""
        others = tuple(s.payload for s in slices if s.codec in ("raw", "lz4"))
        return sum(s.size for s in slices if s.codec in ("zstd", "zlib")) + self._zipped(others)
