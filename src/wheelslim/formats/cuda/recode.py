"""Strip a fatbin slice's debug info, and choose the encoding that is smallest once zipped."""

from __future__ import annotations

import re
from typing import NamedTuple

from wheelslim.formats.codecs import Codec, encode_lz4, encode_zstd
from wheelslim.formats.containers import Encoding, Slice
from wheelslim.formats.cuda import cubin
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

_SMALLEST_SAMPLE, _LARGEST_SAMPLE = 2**16, 2**22
# Line information in PTX, which only debuggers and profilers read.
# Each pattern takes whole lines, from the line break before them. A path with a `*` is not
# matched, since its line could open or close a comment.
_PLACE = rb"\d+[ \t]+\d+[ \t]+\d+"
_LOC = rb"loc[ \t]+%b(?:, ?function_name [\w$]+(?:\+\d+)?, ?inlined_at %b)?" % (_PLACE, _PLACE)
_FILE = rb'file[ \t]+\d+(?:[ \t]+"[^"*\n]*"){1,2}(?:, ?\d+, ?\d+)?'
_DIRECTIVE_LINE = re.compile(rb"\n[ \t]*\.(?:%b|%b)[ \t]*\r?(?=\n)" % (_LOC, _FILE))
_FUNCTION_NAMES = re.compile(
    rb"\.section[ \t]+\.debug_str\s*\{"
    rb"(?:\s|[\w$]*info_string\d+:|\.b8[ \t][\d, ]+(?=\r?\n))*"
    rb"\}[ \t]*\r?\n"
)
_STRING = re.compile(rb'"[^"\n]*("?)')  # gives its closing quote, if that is on the same line
_REMAINS = re.compile(rb"\.(?:loc\b|file\b|section\b|debug_|target\b[^.]*\bdebug\b)")
_NAME_OF_STRING = re.compile(rb"info_string\d")


class Stripped(NamedTuple):
    """A slice's content without its debug info."""

    content: bytes
    debug: int = 0  # bytes of debug sections or line information that it came with
    changed: bool = False
    share: float = 0.0  # about how much of the stored slice was removed


class Choice(NamedTuple):
    """The encoding that was chosen for a slice."""

    codec: Codec
    payload: bytes | None  # None keeps the original
    zstd_saving: int = 0


def strip(slice_: Slice, content: bytes, encoding: Encoding) -> Stripped:
    """Remove a slice's debug info, if the encoding asks for that and it is safe."""
    target = slice_.target
    if not encoding.strip_debug or not target or slice_.is_bytecode:
        return Stripped(content)
    if target.virtual:
        return _strip_ptx(content)
    if not (tables := cubin.read_tables(content)):
        return Stripped(content)
    debug = sum(row.size for row in cubin.debug_sections(tables).values())
    if not debug or target.number >= cubin.FIRST_UNTESTED:
        return Stripped(content, debug)
    stripped = cubin.strip_debug(content, tables)
    if stripped is content:
        return Stripped(content, debug)
    return Stripped(stripped, debug, True, debug / len(content))


def _strip_ptx(content: bytes) -> Stripped:
    stripped = strip_line_info(content)
    if not (removed := len(content) - len(stripped)):
        return Stripped(content)
    # Line information repeats itself, so its share of the text says little.
    share = 1 - _roughly_packed(stripped) / _roughly_packed(content)
    return Stripped(stripped, removed, True, max(0.0, share))


def _roughly_packed(text: bytes) -> int:
    parts = samples(Span.of_bytes(text), 4, _SMALLEST_SAMPLE)
    return extrapolate(len(text), parts, len, lambda part: len(encode_lz4(part, 0)))


def choose(slice_: Slice, stripped: Stripped, encoding: Encoding) -> Choice:
    """The slice's new payload, if that is smaller.

    A slice never grows: it has to fit where it lay, and the installed file counts too.
    """
    content = stripped.content
    if not content or (encoding.only_changed and not stripped.changed):
        return Choice(slice_.codec, None)
    zstd = encoding.codec == "zstd"
    payload = (
        encode_zstd(content, encoding.zstd_level)
        if zstd
        else encode_lz4(content, encoding.lz4_level)
    )
    saving = 0 if zstd or encoding.only_changed else _zstd_saving(content, payload, encoding)
    if slice_.codec == "raw" and not _zips_smaller(payload, content):
        return Choice("raw", content if stripped.changed else None, saving)
    room = slice_.size - len(slice_.header)
    needed = align_up(len(payload), 8)
    if needed > room or (needed == room and not stripped.changed):
        return Choice(slice_.codec, None, saving)
    changes_codec = slice_.codec == "lz4" and zstd and not stripped.changed
    if changes_codec and not _zips_smaller(payload, slice_.payload.read()):
        return Choice(slice_.codec, None)
    return Choice(encoding.codec, payload, saving)


def _zips_smaller(new: bytes, old: bytes) -> bool:
    return len(new) < len(old) and (
        estimate_zipped(Span.of_bytes(new)) < estimate_zipped(Span.of_bytes(old))
    )


def _zstd_saving(content: bytes, lz4: bytes, encoding: Encoding) -> int:
    return max(0, zipped_lz4(Span.of_bytes(lz4)) - estimate_zstd(content, encoding, share=24))


def estimate_lz4(content: bytes, encoding: Encoding) -> int:
    """About how many zipped bytes this content would take as LZ4."""
    return estimate_by_samples(
        content,
        cheap=lambda data: len(encode_lz4(data, 0)),
        dear=lambda data: zipped_size(encode_lz4(data, encoding.lz4_level)),
    )


def estimate_zstd(content: bytes, encoding: Encoding, share: int) -> int:
    """About its size as zstd: a quick level over all, and the real one over a part in `share`."""

    def cheap(data: bytes) -> int:
        return len(encode_zstd(data, 2))

    def dear(data: bytes) -> int:
        return len(encode_zstd(data, encoding.zstd_level))

    if len(content) < _SMALLEST_SAMPLE:
        return dear(content)
    # zstd finds matches far apart, so it needs long samples.
    size = min(max(len(content) // share, _SMALLEST_SAMPLE), _LARGEST_SAMPLE)
    return extrapolate(cheap(content), samples(Span.of_bytes(content), share, size), cheap, dear)


def debug_share(slice_: Slice, content: bytes) -> float:
    """About how much of a slice, as it is stored, is debug info."""
    if slice_.opaque or slice_.is_bytecode or not slice_.target or slice_.target.vendor != NVIDIA:
        return 0.0
    if slice_.is_ptx:
        return _strip_ptx(content).share
    tables = cubin.read_tables(content)
    rows = cubin.debug_sections(tables).values() if tables else ()
    if not rows:
        return 0.0
    debug = sum(len(encode_lz4(content[row.offset : row.end], 0)) for row in rows)
    return min(1.0, debug / len(encode_lz4(content, 0)))


def strip_line_info(content: bytes) -> bytes:
    """PTX without .loc and .file, and the names of inlined functions that only .loc uses.

    They refer to one another, so all go or none does: `content` itself is returned if it was
    built with -G, or if anything that stays could refer to them. The options in a slice's header
    need no change, since ptxas takes --generate-line-info for PTX that has none.
    """
    if content.rfind(b".file") < 0 or b"@@DWARF" in content:  # nvcc lists the files last
        return content
    if not all(_STRING.findall(content)):
        return content  # a string might run over several lines
    stripped = _DIRECTIVE_LINE.sub(b"", content)
    if names := _FUNCTION_NAMES.search(stripped):
        line_start = stripped.rfind(b"\n", 0, names.start()) + 1
        if not stripped[line_start : names.start()].strip(b" \t"):
            stripped = stripped[:line_start] + stripped[names.end() :]
    return content if _REMAINS.search(stripped) or _NAME_OF_STRING.search(stripped) else stripped
