"""Strip a fatbin slice's debug info, and choose the encoding that is smallest once zipped."""

from __future__ import annotations

from typing import NamedTuple

from wheelslim.formats.codecs import Codec, encode_lz4, encode_zstd
from wheelslim.formats.containers import Encoding, Slice
from wheelslim.formats.cuda import cubin
from wheelslim.formats.cuda.ptx import strip_line_info
from wheelslim.formats.cuda.slices import ALIGNMENT
from wheelslim.formats.zipped import (
    estimate_by_samples,
    estimate_zipped,
    extrapolate,
    samples,
    zipped_lz4,
    zipped_size,
)
from wheelslim.gpus.table import NVIDIA
from wheelslim.support.spans import Span, align_up

_SMALLEST_SAMPLE = 2**16
_LARGEST_SAMPLE = 2**22
_FAST_LZ4 = 0
_FAST_ZSTD = 2


class Stripped(NamedTuple):
    """The result of `strip`: a slice's content, and how much debug info was found or removed."""

    content: bytes
    debug: int = 0  # bytes of debug sections or line information that were found
    changed: bool = False  # whether those bytes were removed
    share: float = 0.0  # about what fraction of the stored slice was removed


class Choice(NamedTuple):
    """The result of `choose`: the codec and the payload to store for a slice."""

    codec: Codec
    payload: bytes | None  # the new payload, or None to keep the slice as it is stored
    zstd_saving: int = 0  # if zstd was not allowed, about how many zipped bytes it would save


def strip(slice_: Slice, content: bytes, encoding: Encoding) -> Stripped:
    """Remove the debug info from a slice's `content`, if `encoding` asks and it is safe."""
    target = slice_.target
    if not encoding.strip_debug or not target or slice_.is_bytecode:
        return Stripped(content)
    if target.virtual:
        return _strip_ptx(content)
    tables = cubin.read_tables(content)
    if not tables:
        return Stripped(content)
    debug = sum(row.size for row in cubin.debug_sections(tables).values())
    if not debug or target.number >= cubin.FIRST_UNTESTED:
        return Stripped(content, debug)
    stripped = cubin.strip_debug(content, tables)
    if stripped is content:
        return Stripped(content, debug)
    return Stripped(stripped, debug, changed=True, share=debug / len(content))


def _strip_ptx(content: bytes) -> Stripped:
    stripped = strip_line_info(content)
    removed = len(content) - len(stripped)
    if not removed:
        return Stripped(content)
    # Line information compresses very well, so its share is measured after compression.
    share = 1 - _roughly_compressed(stripped) / _roughly_compressed(content)
    return Stripped(stripped, removed, changed=True, share=max(0.0, share))


def _fast_lz4_size(data: bytes) -> int:
    return len(encode_lz4(data, _FAST_LZ4))


def _roughly_compressed(text: bytes) -> int:
    """Estimate the size of `text` after fast LZ4 compression, by compressing about a quarter."""
    parts = samples(Span.of_bytes(text), one_in=4, size=_SMALLEST_SAMPLE)
    return extrapolate(len(text), parts, len, _fast_lz4_size)


def choose(slice_: Slice, stripped: Stripped, encoding: Encoding) -> Choice:
    """Compress a slice's content, and decide whether the result replaces the stored payload.

    The new payload replaces the stored one only if it is smaller. If debug info was stripped, the
    same size is enough. A slice never grows, even if a larger payload would zip smaller. The slice
    has to fit in its old space, and the size of the installed file matters too.
    """
    content = stripped.content
    if not content or (encoding.only_changed and not stripped.changed):
        return Choice(slice_.codec, None)
    uses_zstd = encoding.codec == "zstd"
    saving = 0
    if uses_zstd:
        payload = encode_zstd(content, encoding.zstd_level)
    else:
        payload = encode_lz4(content, encoding.lz4_level)
        if not encoding.only_changed:
            saving = _zstd_saving(content, payload, encoding)

    if slice_.codec == "raw" and not _zips_smaller(payload, content):
        return Choice("raw", content if stripped.changed else None, saving)
    room = slice_.size - len(slice_.header)
    needed = align_up(len(payload), ALIGNMENT)
    if needed > room or (needed == room and not stripped.changed):
        return Choice(slice_.codec, None, saving)
    # Deflate shrinks LZ4 further but not zstd, so a smaller zstd payload can still zip larger.
    only_changes_codec = slice_.codec == "lz4" and uses_zstd and not stripped.changed
    if only_changes_codec and not _zips_smaller(payload, slice_.payload.read()):
        return Choice(slice_.codec, None)
    return Choice(encoding.codec, payload, saving)


def _zips_smaller(new: bytes, old: bytes) -> bool:
    """Return whether `new` is smaller than `old` both before and after zipping."""
    if len(new) >= len(old):
        return False
    return estimate_zipped(Span.of_bytes(new)) < estimate_zipped(Span.of_bytes(old))


def _zstd_saving(content: bytes, lz4: bytes, encoding: Encoding) -> int:
    """Estimate how many zipped bytes zstd would save over `lz4`, the LZ4 form of `content`."""
    as_lz4 = zipped_lz4(Span.of_bytes(lz4))
    as_zstd = estimate_zstd(content, encoding, one_in=24)
    return max(0, as_lz4 - as_zstd)


def estimate_lz4(content: bytes, encoding: Encoding) -> int:
    """Estimate the size of `content` once it is compressed with LZ4 and then zipped."""

    def exact(data: bytes) -> int:
        return zipped_size(encode_lz4(data, encoding.lz4_level))

    return estimate_by_samples(content, _fast_lz4_size, exact)


def estimate_zstd(content: bytes, encoding: Encoding, one_in: int) -> int:
    """Estimate the size of `content` once it is compressed with zstd at the encoding's level.

    To save time, only samples of about 1/`one_in` of the content are compressed at that level. A
    fast level compresses both the samples and the whole content. The ratio of the two fast results
    scales the samples' size up to the whole.
    """

    def rough(data: bytes) -> int:
        return len(encode_zstd(data, _FAST_ZSTD))

    def exact(data: bytes) -> int:
        return len(encode_zstd(data, encoding.zstd_level))

    if len(content) < _SMALLEST_SAMPLE:
        return exact(content)
    # zstd finds matches far apart, so it needs long samples.
    size = min(max(len(content) // one_in, _SMALLEST_SAMPLE), _LARGEST_SAMPLE)
    parts = samples(Span.of_bytes(content), one_in, size)
    return extrapolate(rough(content), parts, rough, exact)


def debug_share(slice_: Slice, content: bytes) -> float:
    """Estimate the fraction of a slice's compressed size that is debug info, from 0 to 1."""
    if slice_.opaque or slice_.is_bytecode or not slice_.target or slice_.target.vendor != NVIDIA:
        return 0.0
    if slice_.is_ptx:
        return _strip_ptx(content).share
    tables = cubin.read_tables(content)
    rows = cubin.debug_sections(tables).values() if tables else ()
    if not rows:
        return 0.0
    debug = sum(_fast_lz4_size(content[row.offset : row.end]) for row in rows)
    return min(1.0, debug / _fast_lz4_size(content))
