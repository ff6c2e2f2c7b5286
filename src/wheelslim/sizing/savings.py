"""Attribute the bytes that a repair saved to its steps, such as stripping and re-encoding.

The total is exact, but each step's share of it is an estimate.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from wheelslim.formats.containers import Slice
from wheelslim.packages.base import Source
from wheelslim.packing.model import BuiltLibrary, Output
from wheelslim.plan.model import Fate
from wheelslim.support.sizes import MIB, apportion
from wheelslim.support.spans import Span, total_size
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
# The step that gets the credit when a slice leaves its library for each of these reasons.
_STEP_OF_FATE = {
    Fate.UNREACHABLE: "unreachable",
    Fate.TWIN: "twins",
    Fate.UNWANTED: "architectures",
    Fate.DETACHED: "detached",
}


def library_savings(output: Output, workers: Workers) -> dict[str, int]:
    """Return how many bytes each of `STEPS` saved in the libraries of an output."""
    source = output.source
    new_sizes = output.packed.stored_sizes
    changed = [built for built in output.build.libraries if built.rewritten]
    savings = dict.fromkeys(STEPS, 0)
    results = workers.map("report", partial(_estimate, source=source), changed, lambda built: MIB)
    for built, estimates in zip(changed, results, strict=True):
        for name in built.plan.names:
            if name not in new_sizes:
                continue
            saved = source.files[name].stored_size - new_sizes[name]
            # Re-encoding gets the credit for whatever the other steps do not explain.
            unexplained = max(0, saved - sum(estimates.values()))
            weights = {**estimates, "reencoding": unexplained if _was_reencoded(built) else 0}
            for step, share in apportion(saved, weights).items():
                savings[step] += share
    return savings


def _estimate(built: BuiltLibrary, source: Source) -> dict[str, int]:
    """Estimate the bytes that each step other than re-encoding saved in one library."""
    library = built.plan.library
    debug_regions = set(library.strippable("debug"))
    stripped: dict[str, list[Span]] = {"host_debug": [], "symbols": []}
    if built.rewritten:
        for region in built.rewritten.outcome.stripped:
            step = "host_debug" if region in debug_regions else "symbols"
            stripped[step].append(library.data.part(region.offset, region.size))
    estimates = {step: source.stored_size(spans) for step, spans in stripped.items()}

    for fate, step in _STEP_OF_FATE.items():
        dropped = [slice_ for slice_, plan in built.plan.slices.items() if plan.fate is fate]
        estimates[step] = _stored_size(dropped, source)

    debug_shares = {
        batch[0]: encoded.debug_share
        for batch, encoded in built.encoded.items()
        if encoded.debug_share
    }
    if debug_shares:
        debug_bytes = sum(slice_.size * share for slice_, share in debug_shares.items())
        mean_share = debug_bytes / sum(slice_.size for slice_ in debug_shares)
        estimates["device_debug"] = int(_stored_size(debug_shares, source) * mean_share)
    return estimates


def _stored_size(slices: Iterable[Slice], source: Source) -> int:
    """Estimate how much space these slices of GPU code took up in the input."""
    compressible = []
    incompressible_size = 0
    for slice_ in slices:
        if slice_.codec in ("raw", "lz4"):
            compressible.append(slice_.payload)
        else:  # a wheel's deflate cannot shrink zstd or zlib data any further
            incompressible_size += slice_.size
    return incompressible_size + source.stored_size(compressible)


def _was_reencoded(built: BuiltLibrary) -> bool:
    """Return whether encoding made any slice of the library smaller."""
    return any(
        total_size(new.pieces) < sum(slice_.size for slice_ in batch)
        for batch, new in built.encoded.items()
    )
