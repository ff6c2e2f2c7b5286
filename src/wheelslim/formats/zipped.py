"""What bytes cost once the wheel's deflate has run over them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import deflate

from wheelslim.support.spans import Span, total_size

_SAMPLE = 256 * 2**10


def zipped_size(data: bytes) -> int:
    return len(deflate.deflate_compress(data, 6))


def _quickly_zipped(data: bytes) -> int:
    return len(deflate.deflate_compress(data, 1))


def samples(data: Span, share: int, size: int = _SAMPLE) -> list[bytes]:
    """Evenly spread pieces that make up about one part in `share`, or all of a short input."""
    if len(data) <= size:
        return [data.read()]
    count = max(1, len(data) // (size * share))
    stride = len(data) // count
    return [data.read(index * stride + (stride - size) // 2, size) for index in range(count)]


def extrapolate(
    whole: int, parts: Sequence[bytes], cheap: Callable[[bytes], int], dear: Callable[[bytes], int]
) -> int:
    """Scale a cheap measure of the whole by how a dear one compares with it on samples."""
    return whole * sum(map(dear, parts)) // max(1, sum(map(cheap, parts)))


def estimate_by_samples(
    data: bytes,
    cheap: Callable[[bytes], int] = _quickly_zipped,
    dear: Callable[[bytes], int] = zipped_size,
) -> int:
    """A close estimate of `dear`, for codecs that look back no more than 64 KiB."""
    # With fewer or shorter samples, a cubin's mix of code and tables puts it off by 10%.
    share = min(16, len(data) // (3 * _SAMPLE))
    if share < 2:
        return dear(data)
    return extrapolate(cheap(data), samples(Span.of_bytes(data), share), cheap, dear)


def estimate_zipped(data: Span) -> int:
    """Quicker and coarser, since it reads only a quarter."""
    if len(data) <= 4 * _SAMPLE:
        return zipped_size(data.read()) if len(data) else 0
    survey = samples(data, 4, _SAMPLE // 4)
    whole = extrapolate(len(data), survey, len, _quickly_zipped)
    return extrapolate(whole, survey[::4], _quickly_zipped, zipped_size)


def zipped_lz4(block: Span) -> int:
    """LZ4 leaves little that repeats, so short samples tell."""
    return extrapolate(len(block), samples(block, 16, 2**15), len, zipped_size)


def roughly_zipped(spans: Sequence[Span], share: int = 1) -> int:
    """The coarsest estimate, for many spans: up to 48 samples, and one part in `share`."""
    total = total_size(spans)
    stride = max(total // 48, share * _SAMPLE // 4)
    picked, position = [], 0
    for span in spans:
        picked += [span.peek(at, _SAMPLE // 4) for at in range(position, len(span), stride)]
        position = (position - len(span)) % stride
    sample = b"".join(picked)
    return total * zipped_size(sample) // len(sample) if sample else 0
