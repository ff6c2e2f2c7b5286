"""Share what an output saved among the steps. The total is exact, and the shares are estimates."""

from __future__ import annotations

from collections import Counter
from functools import cache, partial

from wheelslim.formats.containers import Slice
from wheelslim.formats.zipped import roughly_zipped
from wheelslim.packing.model import BuiltLibrary, Package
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
)
_DROPS = {
    Fate.UNREACHABLE: "unreachable",
    Fate.TWIN: "twins",
    Fate.UNWANTED: "architectures",
    Fate.DETACHED: "detached",
}


class SavingsEstimator:
    """Estimates each step's share. It remembers them, since variants drop much the same."""

    def __init__(self, workers: Workers, is_zipped: bool = True) -> None:
        self._workers = workers
        # Where nothing is zipped, bytes cost their number, and none has to be read.
        self._stored_size = cache(partial(roughly_zipped, share=12) if is_zipped else total_size)

    def savings(self, package: Package) -> dict[str, int]:
        """The bytes that each of `STEPS` saved."""
        source = package.plan.inventory.source
        changed = [built for built in package.build.libraries if built.rewritten]
        savings = dict.fromkeys(STEPS, 0)
        results = self._workers.map("report", self._estimate, changed, lambda built: MIB)
        for built, estimates in zip(changed, results, strict=True):
            for name in built.plan.names:
                saved = source.files[name].stored_size - package.stored_sizes[name]
                rest = max(0, saved - sum(estimates.values())) if _was_reencoded(built) else 0
                for step, share in apportion(saved, {**estimates, "reencoding": rest}).items():
                    savings[step] += share
        savings["repacking"] = source.size - package.size - sum(savings.values())
        return savings

    def _estimate(self, built: BuiltLibrary) -> dict[str, int]:
        library, slices = built.plan.library, built.plan.slices
        debug = set(library.strippable("debug"))
        stripped = built.rewritten.outcome.stripped if built.rewritten else ()
        estimates = Counter[str]()
        for step, is_debug in (("host_debug", True), ("symbols", False)):
            regions = [region for region in stripped if (region in debug) == is_debug]
            estimates[step] = self._stored_size(
                tuple(library.data.part(r.offset, r.size) for r in regions)
            )
        for fate, step in _DROPS.items():
            estimates[step] = self._cost([s for s, plan in slices.items() if plan.fate is fate])
        shares = {
            batch[0]: new.debug_share for batch, new in built.encoded.items() if new.debug_share
        }
        if shares:
            mean = sum(s.size * share for s, share in shares.items()) / sum(s.size for s in shares)
            estimates["device_debug"] = int(self._cost(list(shares)) * mean)
        return dict(estimates)

    def _cost(self, slices: list[Slice]) -> int:
        """zstd and zlib leave deflate nothing to gain."""
        others = tuple(s.payload for s in slices if s.codec in ("raw", "lz4"))
        return sum(s.size for s in slices if s.codec in ("zstd", "zlib")) + self._stored_size(
            others
        )


def _was_reencoded(built: BuiltLibrary) -> bool:
    return any(
        total_size(new.pieces) < sum(slice_.size for slice_ in batch)
        for batch, new in built.encoded.items()
    )
