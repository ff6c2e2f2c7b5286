"""Read and write NVIDIA's fatbin container."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats import codecs
from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import (
    LTO_IR,
    Container,
    ContainerWriter,
    Encoded,
    Encoding,
    Slice,
)
from wheelslim.formats.cuda import cubin, recode
from wheelslim.formats.zipped import zipped_size
from wheelslim.gpus import drivers
from wheelslim.gpus.table import CAPABILITIES, NVIDIA
from wheelslim.gpus.targets import Target
from wheelslim.support.spans import Piece, Span, align_up, stream, total_size

MAGIC = b"\x50\xed\x55\xba\x01\x00\x10\x00"  # with version 1 and a 16-byte header
HEADER = struct.Struct("<8sQ")
SLICE = struct.Struct("<HHIQIIHHIIIQQQ")

_PTX, _CUBIN, _LTO = 1, 2, 8
CODEC_FLAGS: dict[Codec, int] = {"raw": 0, "lz4": 0x2000, "zstd": 0x8000}
CODEC_MASK = 0xA000
_OBFUSCATED, _SUFFIX_A, _SUFFIX_F = 0x10000, 0x100000, 0x200000
# 64-bit, debug, Linux, Windows, and the mark on every cubin from sm_100 up.
_KNOWN_FLAGS = 0x1 | 0x2 | 0x10 | 0x40 | 0x1000000 | CODEC_MASK | _SUFFIX_A | _SUFFIX_F

_PTX_DEFINITION = re.compile(rb"\.(?:entry|func|global|const)\b")
_INERT_PROBE_LIMIT = 16 * 2**10
_TOOLKIT_PROBE_LIMIT = 32 * 2**20
_SMALL_FATBIN = 512 * 2**10


class SliceFields(NamedTuple):
    """The first 64 bytes of a slice."""

    kind: int
    format: int
    header_size: int
    stored_size: int
    compressed_size: int
    options_offset: int
    minor: int
    major: int
    architecture: int
    name_offset: int
    name_size: int
    flags: int
    key: int
    content_size: int


def slice_fields(header: bytes) -> SliceFields:
    """The fixed part of a slice's header."""
    return SliceFields._make(SLICE.unpack_from(header))


@dataclass(frozen=True, eq=False)
class Fatbin(Container):
    """A fatbin. Each of its slices is compressed by itself."""

    vendor = NVIDIA
    alignment = 8

    def contents(self, slices: Iterable[Slice]) -> Iterator[bytes]:
        return map(decode, slices)

    def batches(self, slices: Sequence[Slice]) -> list[tuple[Slice, ...]]:
        return [(slice_,) for slice_ in slices]


def decode(slice_: Slice) -> bytes:
    """A slice's code, decompressed."""
    if slice_.opaque:
        return slice_.payload.read()
    try:
        return codecs.decode(slice_.codec, slice_.payload.read(), slice_.content_size)
    except MalformedError as error:
        error.message += f" ({slice_.label})"
        error.offset = slice_.payload.offset
        raise


def parse(data: Span) -> Fatbin:
    """Read the fatbin that `data` starts with."""
    magic, size = data.unpack(HEADER)
    if magic != MAGIC:
        raise MalformedError("no fatbin of a known version starts here", offset=data.offset)
    span = data.part(0, HEADER.size + size)
    slices, position = [], HEADER.size
    while position < len(span):
        slices.append(_parse_slice(span.part(position)))
        position += slices[-1].size
    return _probed(Fatbin(span, tuple(slices), _toolkit_from_headers(slices)))


def _parse_slice(data: Span) -> Slice:
    header = data.peek(0, 512)
    if len(header) < SLICE.size or (fields := slice_fields(header)).header_size < SLICE.size:
        raise MalformedError("a slice's header is too short", offset=data.offset)
    stored = data.part(fields.header_size, fields.stored_size)
    header = header[: fields.header_size] if fields.header_size <= 512 else b""
    header = header or data.read(0, fields.header_size)
    size = fields.header_size + fields.stored_size
    flags = fields.flags
    codec: Codec = "zstd" if flags & 0x8000 else "lz4" if flags & 0x2000 else "raw"
    target = None
    if fields.kind in (_PTX, _CUBIN) and fields.architecture:
        suffix = "a" if flags & _SUFFIX_A else "f" if flags & _SUFFIX_F else ""
        target = Target(NVIDIA, fields.architecture, fields.kind == _PTX, suffix)
    version = (fields.major, fields.minor) if fields.kind == _PTX else None
    if (opaque := _why_opaque(fields)) or codec == "raw":
        return Slice(target, opaque, codec, size, len(stored), header, stored, version)
    if not 0 < fields.compressed_size <= fields.stored_size:
        raise MalformedError("a slice's compressed size does not fit it", offset=data.offset)
    codecs.check_claim(fields.content_size)
    payload = stored.part(0, fields.compressed_size)
    return Slice(target, "", codec, size, fields.content_size, header, payload, version)


def _why_opaque(fields: SliceFields) -> str:
    if fields.kind not in (_PTX, _CUBIN):
        return LTO_IR if fields.kind == _LTO else f"unknown kind {fields.kind:#x}"
    if fields.flags & _OBFUSCATED or fields.key:
        return "obfuscated"
    both = _SUFFIX_A | _SUFFIX_F
    if fields.flags & ~_KNOWN_FLAGS or any(fields.flags & m == m for m in (CODEC_MASK, both)):
        return f"unknown flags {fields.flags:#x}"
    if fields.architecture not in CAPABILITIES:
        return f"unknown architecture {fields.architecture}"
    return "unaligned size" if (fields.header_size | fields.stored_size) % 8 else ""


def _toolkit_from_headers(slices: Sequence[Slice]) -> int:
    versions = [0]
    for fields in (slice_fields(slice_.header) for slice_ in slices if not slice_.opaque):
        if fields.kind == _PTX:
            versions.append(drivers.toolkit_of_ptx((fields.major, fields.minor)))
        elif (fields.major, fields.minor) >= (1, 8) and fields.architecture < 100:
            versions.append(13)
    return max(versions)


def _probed(fatbin: Fatbin) -> Fatbin:
    """Open small cubins for what the slices' headers do not say."""
    cubins = [s for s in fatbin.slices if s.target and not s.target.virtual and not s.opaque]
    if not cubins:
        return fatbin
    toolkit = fatbin.toolkit
    smallest = min(cubins, key=lambda slice_: slice_.content_size)
    if not toolkit and smallest.content_size <= _TOOLKIT_PROBE_LIMIT:
        tables = cubin.read_tables(decode(smallest))
        toolkit = cubin.toolkit(tables) if tables else 0
    small = all(not s.opaque and s.content_size <= _INERT_PROBE_LIMIT for s in fatbin.slices)
    return replace(fatbin, toolkit=toolkit, inert=small and all(map(_is_inert, fatbin.slices)))


def _is_inert(slice_: Slice) -> bool:
    content = decode(slice_)
    if slice_.is_ptx:
        return not _PTX_DEFINITION.search(content)
    tables = cubin.read_tables(content)
    return tables is not None and cubin.is_inert(tables)


def is_plausible(fatbin: Fatbin) -> bool:
    """The stricter test for a fatbin that is found outside the device sections."""
    return all(slice_fields(slice_.header).format == 0x101 for slice_ in fatbin.slices)


class FatbinWriter(ContainerWriter):
    """Encodes each slice by itself, and strings them together."""

    def encode(self, batch: Sequence[Slice], encoding: Encoding | None) -> Encoded:
        (slice_,) = batch
        unchanged = _as_it_is(slice_)
        if slice_.opaque:
            return Encoded(unchanged, slice_.codec)
        if encoding is None:
            decode(slice_)
            return Encoded(unchanged, slice_.codec)
        stripped = recode.strip(slice_, decode(slice_), encoding)
        choice = recode.choose(slice_, stripped, encoding)
        if choice.payload is None:
            return Encoded(
                unchanged, slice_.codec, debug_kept=stripped.debug, zstd_saving=choice.zstd_saving
            )
        header = _header(slice_.header, choice.codec, len(choice.payload), len(stripped.content))
        return Encoded(
            (header, choice.payload, bytes(-len(choice.payload) % 8)),
            choice.codec,
            debug_removed=stripped.debug if stripped.changed else 0,
            debug_share=stripped.share,
            debug_kept=0 if stripped.changed else stripped.debug,
            zstd_saving=choice.zstd_saving,
        )

    def origin(self, batch: Sequence[Slice]) -> Span | None:
        (slice_,) = batch
        return None if slice_.opaque else _as_it_is(slice_)[0]

    def cheapest(self, kept: Sequence[Slice], encoded: Sequence[Encoded]) -> Sequence[Encoded]:
        # Small raw slices deflate against their siblings, which judging each alone misses.
        spared = [
            replace(new, pieces=_as_it_is(slice_), codec="raw")
            if slice_.codec == "raw" and not new.debug_removed
            else new
            for slice_, new in zip(kept, encoded, strict=True)
        ]
        if total_size(_body(encoded)) < total_size(_body(spared)) <= _SMALL_FATBIN:
            return min(spared, encoded, key=_zipped_size)
        return encoded

    def assemble(self, encoded: Sequence[Encoded]) -> list[Piece]:
        body = _body(encoded)
        return [HEADER.pack(MAGIC, total_size(body)), *body]


def _header(original: bytes, codec: Codec, stored: int, content: int) -> bytes:
    fields = slice_fields(original)
    fields = fields._replace(
        stored_size=align_up(stored, 8),
        compressed_size=0 if codec == "raw" else stored,
        content_size=0 if codec == "raw" else content,
        flags=fields.flags & ~CODEC_MASK | CODEC_FLAGS[codec],
    )
    return SLICE.pack(*fields) + original[SLICE.size :]


def _body(encoded: Iterable[Encoded]) -> list[Piece]:
    return [piece for slice_ in encoded for piece in slice_.pieces]


def _zipped_size(encoded: Iterable[Encoded]) -> int:
    return zipped_size(b"".join(stream(_body(encoded))))


def _as_it_is(slice_: Slice) -> tuple[Span]:
    payload = slice_.payload
    return (Span(payload.source, payload.offset - len(slice_.header), slice_.size),)
