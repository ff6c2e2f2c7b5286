"""Read and write NVIDIA's fatbin container."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from wheelslim.errors import MalformedError
from wheelslim.formats.codecs import Codec, encode_zstd
from wheelslim.formats.containers import Container, ContainerWriter, Encoded, Encoding, Slice
from wheelslim.formats.cuda import cubin, recode, tile
from wheelslim.formats.cuda.slices import (
    CODEC_FLAGS,
    CODEC_MASK,
    SLICE,
    USUAL_FORMAT,
    decode,
    decode_all,
    parse_slices,
    slice_fields,
    stored_together,
)
from wheelslim.formats.zipped import zipped_size
from wheelslim.gpus import drivers
from wheelslim.gpus.table import NVIDIA
from wheelslim.support.spans import Piece, Span, align_up, stream, total_size

__all__ = ["HEADER", "MAGIC", "Fatbin", "FatbinWriter", "decode", "is_plausible", "parse"]

MAGIC = b"\x50\xed\x55\xba\x01\x00\x10\x00"  # with version 1 and a 16-byte header
HEADER = struct.Struct("<8sQ")

_PTX_DEFINITION = re.compile(rb"\.(?:entry|func|global|const)\b")
_INERT_PROBE_LIMIT = 16 * 2**10
_TOOLKIT_PROBE_LIMIT = 32 * 2**20
_SMALL_FATBIN = 512 * 2**10
_STRONGEST_ZSTD = 19


@dataclass(frozen=True, eq=False)
class Fatbin(Container):
    """A fatbin. Each slice is compressed by itself, unless nvcc --concat has joined several."""

    vendor = NVIDIA
    alignment = 8

    def contents(self, slices: Iterable[Slice]) -> Iterator[bytes]:
        return decode_all(slices)

    def batches(self, slices: Sequence[Slice]) -> list[tuple[Slice, ...]]:
        return stored_together(slices)


def parse(data: Span) -> Fatbin:
    """Read the fatbin that `data` starts with."""
    magic, size = data.unpack(HEADER)
    if magic != MAGIC:
        raise MalformedError("no fatbin of a known version starts here", offset=data.offset)
    span = data.part(0, HEADER.size + size)
    slices = tile.with_unranked_ir_opaque(parse_slices(span.part(HEADER.size)))
    toolkit = _toolkit_from_headers(slices) or _toolkit_from_cubin(slices)
    slices = tile.with_own_targets(slices)
    return Fatbin(span, tuple(slices), toolkit, _is_inert(slices))


def _toolkit_from_headers(slices: Sequence[Slice]) -> int:
    """Return the major version of CUDA that the slices' headers reveal, or 0."""
    versions = [0]
    for slice_ in slices:
        if slice_.opaque:
            continue
        fields = slice_fields(slice_.header)
        if slice_.concatenation or slice_.tile_release:
            versions.append(13)
        elif slice_.ptx_version:
            versions.append(drivers.toolkit_of_ptx(slice_.ptx_version))
        elif (fields.major, fields.minor) >= (1, 8) and fields.architecture < 100:
            versions.append(13)
    return max(versions)


def _toolkit_from_cubin(slices: Sequence[Slice]) -> int:
    """Return the major version of CUDA that the smallest cubin names, or 0."""
    smallest = min(_cubins(slices), key=lambda slice_: slice_.content_size, default=None)
    if not smallest or smallest.content_size > _TOOLKIT_PROBE_LIMIT:
        return 0
    tables = cubin.read_tables(decode(smallest))
    return cubin.toolkit(tables) if tables else 0


def _cubins(slices: Sequence[Slice]) -> list[Slice]:
    return [s for s in slices if s.target and not s.target.virtual and not s.opaque]


def _is_inert(slices: Sequence[Slice]) -> bool:
    """Return whether a fatbin is known to have no kernel or variable. Only small ones are read."""
    if not _cubins(slices) and not any(slice_.tile_release for slice_ in slices):
        return False
    if any(slice_.opaque or slice_.content_size > _INERT_PROBE_LIMIT for slice_ in slices):
        return False
    return all(map(_defines_nothing, slices, decode_all(slices)))


def _defines_nothing(slice_: Slice, content: bytes) -> bool:
    if tile.is_placeholder(content):
        return True
    if slice_.is_bytecode:
        return False
    if slice_.is_ptx:
        return not _PTX_DEFINITION.search(content)
    tables = cubin.read_tables(content)
    return tables is not None and cubin.is_inert(tables)


def is_plausible(fatbin: Fatbin) -> bool:
    """The stricter test for a fatbin that is found outside the device sections."""
    return all(slice_fields(slice_.header).format == USUAL_FORMAT for slice_ in fatbin.slices)


class FatbinWriter(ContainerWriter):
    """Encodes each slice by itself, and strings them together.

    A concatenated slice is copied whole, or taken apart if its members are given an encoding.
    """

    def encode(self, batch: Sequence[Slice], encoding: Encoding | None) -> Encoded:
        slice_ = batch[0]
        if slice_.concatenation and encoding:
            return _taken_apart(batch, encoding, room=len(slice_.concatenation.stored))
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
        return None if batch[0].opaque else _as_it_is(batch[0])[0]

    def cheapest(self, kept: Sequence[Slice], encoded: Sequence[Encoded]) -> Sequence[Encoded]:
        # Small raw slices deflate against their siblings, which judging each alone misses.
        firsts = [batch[0] for batch in stored_together(kept)]
        spared = [
            replace(new, pieces=_as_it_is(slice_), codec="raw")
            if slice_.codec == "raw" and not new.debug_removed
            else new
            for slice_, new in zip(firsts, encoded, strict=True)
        ]
        if total_size(_body(encoded)) < total_size(_body(spared)) <= _SMALL_FATBIN:
            return min(spared, encoded, key=_zipped_size)
        return encoded

    def assemble(self, encoded: Sequence[Encoded]) -> list[Piece]:
        body = _body(encoded)
        return [HEADER.pack(MAGIC, total_size(body)), *body]


def _taken_apart(members: Sequence[Slice], encoding: Encoding, room: int) -> Encoded:
    """Encode members of a concatenated slice as ordinary slices. They may need more than `room`."""
    pieces: list[Piece] = []
    debug_removed, debug_kept, removed_share = 0, 0, 0.0
    for member, content in zip(members, decode_all(members), strict=True):
        stripped = recode.strip(member, content, encoding)
        payload = encode_zstd(stripped.content, encoding.zstd_level)
        if len(members) == 1 and len(member.header) + len(payload) > room:
            # nvcc may have worked harder, and its other members may have added next to nothing.
            payload = encode_zstd(stripped.content, _STRONGEST_ZSTD)
        header = _header(member.header, "zstd", len(payload), len(stripped.content))
        pieces += [header, payload, bytes(-len(payload) % 8)]
        if stripped.changed:
            debug_removed += stripped.debug
            removed_share += stripped.share / len(members)
        else:
            debug_kept += stripped.debug
    return Encoded(tuple(pieces), "zstd", debug_removed, removed_share, debug_kept)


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
    """Return the bytes in which a slice is stored. A member shares them with the other members."""
    if slice_.concatenation:
        return (slice_.concatenation.stored,)
    payload = slice_.payload
    return (Span(payload.source, payload.offset - len(slice_.header), slice_.size),)
