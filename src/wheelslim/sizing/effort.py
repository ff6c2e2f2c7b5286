"""Estimate from samples how much --effort max would save, since a real build with it is slow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import deflate

from wheelslim.formats.codecs import Codec, encode_lz4, encode_zstd
from wheelslim.formats.containers import Container, Slice, working_memory
from wheelslim.formats.zipped import extrapolate, samples
from wheelslim.options.model import LEVELS, Levels
from wheelslim.packing.model import BuiltLibrary, Output
from wheelslim.sizing.measure import sample_by_size
from wheelslim.support.sizes import MIB
from wheelslim.support.spans import Span, total_size
from wheelslim.support.workers import Workers

_STRONGEST = LEVELS["max"]
_SMALL_INPUT = 4 * MIB  # below this installed size, a real build takes no longer than sampling
_PICKS = 24  # how many slices are sampled
_SAMPLE = MIB // 4  # about how many bytes of each are compressed
_MARGIN = 1.3  # samples are short, and miss some of the far matches that a strong level finds
_MOST_FROM_DEFLATE = 0.25  # the most that deflate's strongest level saves over its weakest
_TRIAL_MEMORY = 16 * MIB


class _Trial(NamedTuple):
    """A task that compresses a sample, to estimate what --effort max saves on part of a wheel."""

    gain: Callable[[], float]  # runs the task, and returns the bytes saved on that whole part
    memory: int  # the bytes of memory that the task needs


def least_at_max_effort(output: Output, workers: Workers) -> int:
    """Estimate a lower bound for the size that `output` would have with --effort max.

    Return 0 for a small input, where building with --effort max is quick enough to just try.
    """
    source = output.plan.inventory.source
    if source.installed_size < _SMALL_INPUT:
        return 0
    trials = [*_slice_trials(output), *_deflate_trials(output)]
    gains = workers.map("measure", lambda trial: trial.gain(), trials, lambda trial: trial.memory)
    gain = sum(gains)
    # The other members are not sampled, so assume the best for each.
    libraries = {name for plan in output.plan.libraries for name in plan.names}
    for name, file in source.files.items():
        if name in libraries:
            continue
        stored_size = output.packed.stored_sizes.get(name, 0)
        is_compressed = stored_size < file.size
        gain += stored_size * _MOST_FROM_DEFLATE if is_compressed else stored_size
    return max(0, output.packed.size - int(gain * _MARGIN))


def _slice_trials(output: Output) -> Iterator[_Trial]:
    """Yield trials of stronger LZ4 or zstd on a sample of the output's slices of GPU code."""
    levels = LEVELS[output.plan.slimming.effort]
    sizes: dict[Slice, int] = {}
    origins: dict[Slice, tuple[Container, Codec]] = {}
    for built in output.build.libraries:
        for container, batch in _kept_batches(built):
            largest = max(batch, key=lambda slice_: slice_.content_size)
            codec = built.plan.slices[largest].codec
            if codec and codec != "raw":
                sizes[largest] = total_size(built.encoded[batch].pieces) * len(built.plan.names)
                origins[largest] = container, codec
    stride = sum(sizes.values()) // _PICKS
    ordered = sorted(sizes, key=lambda slice_: slice_.content_size)
    picks = sample_by_size(ordered, stride, lambda slice_: sizes[slice_])
    for slice_, count in Counter(picks).items():
        container, codec = origins[slice_]
        gain = partial(_slice_gain, container, slice_, codec, levels, count * stride)
        yield _Trial(gain, working_memory(container, [slice_]) + _TRIAL_MEMORY)


def _kept_batches(built: BuiltLibrary) -> Iterator[tuple[Container, tuple[Slice, ...]]]:
    """Yield (fatbin or bundle, slices) for each batch of kept slices that are encoded together."""
    for located, kept in built.plan.after.kept.items():
        for batch in located.container.batches(kept):
            if batch:
                yield located.container, batch


def _slice_gain(
    container: Container, slice_: Slice, codec: Codec, levels: Levels, encoded_bytes: int
) -> float:
    """Estimate the bytes that the strongest level of `codec` would save on slices like `slice_`.

    A sample of `slice_` is compressed and zipped twice: at `levels`, which the output was built
    with, and at the codec's strongest level. The difference is scaled up to `encoded_bytes`, the
    compressed size of the output's slices that `slice_` represents.
    """
    (content,) = container.contents([slice_])
    one_in = max(1, len(content) // _SAMPLE)
    sample = b"".join(samples(Span.of_bytes(content), one_in, _SAMPLE // 4))
    current = _encoded(sample, codec, levels)
    strongest = _encoded(sample, codec, _STRONGEST)
    # Both are zipped at the current level, since `_deflate_gain` counts a stronger deflate.
    saved = _zipped(current, levels) - _zipped(strongest, levels)
    return encoded_bytes * max(0, saved) / len(current)


def _encoded(data: bytes, codec: Codec, levels: Levels) -> bytes:
    if codec == "lz4":
        return encode_lz4(data, levels.lz4)
    return encode_zstd(data, levels.zstd)


def _deflate_trials(output: Output) -> Iterator[_Trial]:
    """Yield a trial of the strongest deflate level for each library of the output."""
    for built in output.build.libraries:
        yield _Trial(partial(_deflate_gain, output, built), _TRIAL_MEMORY)


def _deflate_gain(output: Output, built: BuiltLibrary) -> float:
    """Estimate the bytes that the strongest deflate level saves on a library, in all its copies."""
    data = built.rewritten.content.data if built.rewritten else built.plan.library.data
    levels = LEVELS[output.plan.slimming.effort]
    if built.rewritten:
        whole = output.packed.stored_sizes[built.plan.name]
    else:  # the input's deflate level is unknown, so its stored size is no basis for scaling
        whole = sum(_zipped(chunk, levels) for chunk in data.chunks(4 * MIB))
    parts = samples(data, 32, _SAMPLE // 2)
    least = extrapolate(
        whole, parts, partial(_zipped, levels=levels), partial(_zipped, levels=_STRONGEST)
    )
    return sum(max(0, output.packed.stored_sizes.get(name, 0) - least) for name in built.plan.names)


def _zipped(data: bytes, levels: Levels) -> int:
    return len(deflate.deflate_compress(data, levels.deflate))
