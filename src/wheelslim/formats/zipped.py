"""Measure or estimate how large data will be inside a wheel, that is, after deflate."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import deflate

from wheelslim.support.spans import Span, total_size

_SAMPLE_SIZE = 256 * 2**10
_SHORT_SAMPLE_SIZE = 64 * 2**10
_LZ4_SAMPLE_SIZE = 32 * 2**10
_MIN_SAMPLES = 3  # with fewer, a cubin's mix of code and tables puts an estimate off by 10%
_MAX_ROUGH_SAMPLES = 48
_USUAL_LEVEL = 6
_FASTEST_LEVEL = 1

_Measure = Callable[[bytes], int]  # gives the size of some bytes after a compression


def zipped_size(data: bytes) -> int:
    """Return the size of `data` after deflate at zip's usual level."""
    return len(deflate.deflate_compress(data, _USUAL_LEVEL))


def _quickly_zipped(data: bytes) -> int:
    return len(deflate.deflate_compress(data, _FASTEST_LEVEL))


def samples(data: Span, one_in: int, size: int = _SAMPLE_SIZE) -> list[bytes]:
    """Return evenly spaced pieces of `size` bytes that cover about 1/`one_in` of `data`.

    There is always at least one piece. Data of at most `size` bytes is returned whole.
    """
    if len(data) <= size:
        return [data.read()]
    count = max(1, len(data) // (size * one_in))
    stride = len(data) // count
    margin = (stride - size) // 2
    return [data.read(index * stride + margin, size) for index in range(count)]


def extrapolate(rough_total: int, parts: Sequence[bytes], rough: _Measure, exact: _Measure) -> int:
    """Estimate what the slow function `exact` would return for some data, from samples of it.

    `rough` is a fast approximation of `exact`, and `rough_total` is its result for all the data.
    Both functions run on the samples `parts`. The estimate is `rough_total` times the ratio of
    `exact` to `rough` on those samples.
    """
    exact_of_parts = sum(exact(part) for part in parts)
    rough_of_parts = sum(rough(part) for part in parts)
    return rough_total * exact_of_parts // max(1, rough_of_parts)


def estimate_by_samples(
    data: bytes, rough: _Measure = _quickly_zipped, exact: _Measure = zipped_size
) -> int:
    """Estimate `exact(data)` by running the fast `rough` on all data and `exact` on samples.

    By default, this estimates the zipped size. The estimate is close only for codecs whose window
    is at most 64 KiB, such as deflate and LZ4.
    """
    one_in = min(16, len(data) // (_MIN_SAMPLES * _SAMPLE_SIZE))
    if one_in < 2:
        return exact(data)
    return extrapolate(rough(data), samples(Span.of_bytes(data), one_in), rough, exact)


def estimate_zipped(data: Span) -> int:
    """Estimate the zipped size of `data` from a quarter of it. Up to 1 MiB is measured exactly.

    This is faster and less accurate than `estimate_by_samples`.
    """
    if len(data) <= 4 * _SAMPLE_SIZE:
        return zipped_size(data.read()) if len(data) else 0
    parts = samples(data, one_in=4, size=_SHORT_SAMPLE_SIZE)
    at_fastest_level = extrapolate(len(data), parts, len, _quickly_zipped)
    return extrapolate(at_fastest_level, parts[::4], _quickly_zipped, zipped_size)


def zipped_lz4(block: Span) -> int:
    """Estimate the zipped size of an LZ4 block."""
    # LZ4 leaves little that repeats, so short samples are enough.
    parts = samples(block, one_in=16, size=_LZ4_SAMPLE_SIZE)
    return extrapolate(len(block), parts, len, zipped_size)


def roughly_zipped(spans: Sequence[Span], one_in: int = 1) -> int:
    """Roughly estimate the total zipped size of many spans.

    The estimate rests on at most about 48 samples, and on at most about 1/`one_in` of the bytes.
    """
    total = total_size(spans)
    stride = max(total // _MAX_ROUGH_SAMPLES, one_in * _SHORT_SAMPLE_SIZE)
    parts = []
    first_start = 0
    for span in spans:
        for start in range(first_start, len(span), stride):
            parts.append(span.peek(start, _SHORT_SAMPLE_SIZE))
        first_start = (first_start - len(span)) % stride  # the spacing carries into the next span
    sample = b"".join(parts)
    return total * zipped_size(sample) // len(sample) if sample else 0
