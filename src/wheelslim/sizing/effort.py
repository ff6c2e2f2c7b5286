"""Estimate from samples what --effort max would gain, since it is too slow to try in vain."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import deflate

from wheelslim.formats.codecs import Codec, encode_lz4, encode_zstd
from wheelslim.formats.containers import Container, Slice, working_memory
from wheelslim.formats.zipped import extrapolate, samples
from wheelslim.options.model import LEVELS, Levels
from wheelslim.packing.model import BuiltLibrary, Output
from wheelslim.sizing.measure import by_size
from wheelslim.support.sizes import MIB
from wheelslim.support.spans import Span, total_size
from wheelslim.support.workers import Workers

_STRONGEST = LEVELS["max"]
_SMALL_INPUT = 4 * MIB  # installed; trying takes no longer than sampling
_PICKS = 24
_SAMPLE = MIB // 4
_MARGIN = 1.3  # samples are short, and miss some of the far matches that a strong level finds
_MOST_FROM_DEFLATE = 0.25  # the strongest level against the weakest


class _Trial(NamedTuple):
    """A measurement on a sample, scaled to the bytes that the sample represents."""

    gain: Callable[[], float]
    memory: int


def least_at_max_effort(output: Output, workers: Workers) -> int:
    """A size that the same plan is not expected to get below with --effort max."""
    source = output.plan.inventory.source
    if source.installed_size < _SMALL_INPUT:
        return 0
    trials = [*_slice_trials(output), *_deflate_trials(output)]
    gain = sum(workers.map("measure", lambda trial: trial.gain(), trials, lambda t: t.memory))
    libraries = {name for plan in output.plan.libraries for name in plan.names}
    for name, file in source.files.items():
        if name not in libraries and (size := output.packed.stored_sizes.get(name)):
            gain += size * (_MOST_FROM_DEFLATE if size < file.size else 1)
    return max(0, output.packed.size - int(gain * _MARGIN))


def _slice_trials(output: Output) -> Iterator[_Trial]:
    """Trials of slices that are picked at even steps through the encoded bytes."""
    levels = LEVELS[output.plan.slimming.effort]
    sizes: dict[Slice, int] = {}
    origins: dict[Slice, tuple[Container, Codec]] = {}
    for built in output.build.libraries:
        for located, kept in built.plan.after.kept.items():
            for batch in filter(None, located.container.batches(kept)):
                slice_ = max(batch, key=lambda s: s.content_size)
                if (codec := built.plan.slices[slice_].codec) and codec != "raw":
                    sizes[slice_] = total_size(built.encoded[batch].pieces) * len(built.plan.names)
                    origins[slice_] = located.container, codec
    stride = sum(sizes.values()) // _PICKS
    picks = by_size(sorted(sizes, key=lambda s: s.content_size), stride, sizes.__getitem__)
    for slice_ in dict.fromkeys(picks):
        container, codec = origins[slice_]
        gain = partial(_slice_gain, container, slice_, codec, levels, picks.count(slice_) * stride)
        yield _Trial(gain, working_memory(container, [slice_]) + 16 * MIB)


def _slice_gain(
    container: Container, slice_: Slice, codec: Codec, levels: Levels, encoded_bytes: int
) -> float:
    def encoded(data: bytes, strength: Levels) -> bytes:
        return (
            encode_lz4(data, strength.lz4) if codec == "lz4" else encode_zstd(data, strength.zstd)
        )

    (content,) = container.contents([slice_])
    share = max(1, len(content) // _SAMPLE)
    sample = b"".join(samples(Span.of_bytes(content), share, _SAMPLE // 4))
    now = encoded(sample, levels)
    # What a stronger deflate gains is counted for the library as a whole.
    saved = _zipped(now, levels) - _zipped(encoded(sample, _STRONGEST), levels)
    return encoded_bytes * max(0, saved) / len(now)


def _deflate_trials(output: Output) -> Iterator[_Trial]:
    for built in output.build.libraries:
        yield _Trial(partial(_deflate_gain, output, built), 16 * MIB)


def _deflate_gain(output: Output, built: BuiltLibrary) -> float:
    data = built.rewritten.content.data if built.rewritten else built.plan.library.data
    levels = LEVELS[output.plan.slimming.effort]
    if built.rewritten:
        whole = output.packed.stored_sizes[built.plan.name]
    else:  # nothing says how well the input was zipped
        whole = sum(_zipped(chunk, levels) for chunk in data.chunks(4 * MIB))
    parts = samples(data, 32, _SAMPLE // 2)
    least = extrapolate(
        whole, parts, partial(_zipped, levels=levels), partial(_zipped, levels=_STRONGEST)
    )
    return sum(max(0, output.packed.stored_sizes.get(name, 0) - least) for name in built.plan.names)


def _zipped(data: bytes, levels: Levels) -> int:
    return len(deflate.deflate_compress(data, levels.deflate))
