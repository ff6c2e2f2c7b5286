"""Read and write NVIDIA's fatbins, which hold one slice of code for each target."""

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
    ALIGNMENT,
    CODEC_FLAGS,
    CODEC_MASK,
    CUDA_13_CUBIN_VERSION,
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
HEADER = struct.Struct("<8sQ")  # the magic and the total size of the slices

_PTX_DEFINITION = re.compile(rb"\.(?:entry|func|global|const)\b")
_INERT_PROBE_LIMIT = 16 * 2**10  # a larger slice is assumed to have kernels
_TOOLKIT_PROBE_LIMIT = 32 * 2**20  # a larger cubin is not decoded just to find its toolkit
_SMALL_FATBIN = 512 * 2**10  # up to this size, a whole fatbin is zipped to compare encodings
_STRONGEST_ZSTD = 19


@dataclass(frozen=True, eq=False)
class Fatbin(Container):
    """A fatbin. Each slice is compressed by itself, unless nvcc --concat has joined several."""

    vendor = NVIDIA
    alignment = ALIGNMENT

    def contents(self, slices: Iterable[Slice]) -> Iterator[bytes]:
        return decode_all(slices)

    def batches(self, slices: Sequence[Slice]) -> list[tuple[Slice, ...]]:
        return stored_together(slices)


def parse(data: Span) -> Fatbin:
    """Read the fatbin that `data` starts with. Raise `MalformedError` if it is not valid."""
    magic, size = data.unpack(HEADER)
    if magic != MAGIC:
        raise MalformedError("expected a fatbin, but found no valid header", offset=data.offset)
    span = data.part(0, HEADER.size + size)
    slices = parse_slices(span.part(HEADER.size))
    slices = tile.mark_ir_beside_ptx_opaque(slices)
    toolkit = _toolkit_from_headers(slices) or _toolkit_from_cubin(slices)
    slices = tile.with_own_targets(slices)
    return Fatbin(span, tuple(slices), toolkit, _is_inert(slices))


def _toolkit_from_headers(slices: Sequence[Slice]) -> int:
    """Return the major version of CUDA that built these slices, or 0 if no header shows it."""
    versions = [0]
    for slice_ in slices:
        if slice_.opaque:
            continue
        fields = slice_fields(slice_.header)
        if slice_.concatenation or slice_.tile_release:
            versions.append(13)  # earlier toolkits have neither feature
        elif slice_.ptx_version:
            versions.append(drivers.toolkit_of_ptx(slice_.ptx_version))
        elif (fields.major, fields.minor) >= CUDA_13_CUBIN_VERSION and fields.architecture < 100:
            versions.append(13)  # from sm_100 up, the version does not tell CUDA 13 from 12
    return max(versions)


def _toolkit_from_cubin(slices: Sequence[Slice]) -> int:
    """Return the major version of CUDA that built the smallest cubin, or 0 if it is unknown."""
    smallest = min(_cubins(slices), key=lambda slice_: slice_.content_size, default=None)
    if not smallest or smallest.content_size > _TOOLKIT_PROBE_LIMIT:
        return 0
    tables = cubin.read_tables(decode(smallest))
    return cubin.toolkit(tables) if tables else 0


def _cubins(slices: Sequence[Slice]) -> list[Slice]:
    return [s for s in slices if s.target and not s.target.virtual and not s.opaque]


def _is_inert(slices: Sequence[Slice]) -> bool:
    """Return whether a fatbin with these slices is known to have no kernel or variable."""
    if not _cubins(slices) and not any(slice_.tile_release for slice_ in slices):
        return False
    if any(slice_.opaque or slice_.content_size > _INERT_PROBE_LIMIT for slice_ in slices):
        return False
    decoded = zip(slices, decode_all(slices), strict=True)
    return all(_defines_nothing(slice_, content) for slice_, content in decoded)


def _defines_nothing(slice_: Slice, content: bytes) -> bool:
    """Return whether a slice's decompressed `content` is known to have no kernel or variable."""
    if tile.is_placeholder(content):
        return True
    if slice_.is_bytecode:
        return False
    if slice_.is_ptx:
        return not _PTX_DEFINITION.search(content)
    tables = cubin.read_tables(content)
    return tables is not None and cubin.is_inert(tables)


def is_plausible(fatbin: Fatbin) -> bool:
    """Return whether every slice of a fatbin has the format number that NVIDIA's tools write.

    This rejects chance matches of the fatbin magic in a library's ordinary data.
    """
    return all(slice_fields(slice_.header).format == USUAL_FORMAT for slice_ in fatbin.slices)


class FatbinWriter(ContainerWriter):
    """Writes a fatbin that has only the kept slices, and encodes each slice separately.

    nvcc --concat compresses several slices as one group. `encode` writes the kept slices of such a
    group as ordinary slices. If `encode` is given no `encoding`, it copies the whole group instead.
    """

    def encode(self, batch: Sequence[Slice], encoding: Encoding | None) -> Encoded:
        slice_ = batch[0]
        if slice_.concatenation and encoding:
            return _taken_apart(batch, encoding, room=len(slice_.concatenation.stored))
        unchanged = (_stored_bytes(slice_),)
        if slice_.opaque:
            return Encoded(unchanged, slice_.codec)
        if encoding is None:
            decode(slice_)  # raises if the slice is corrupt
            return Encoded(unchanged, slice_.codec)
        stripped = recode.strip(slice_, decode(slice_), encoding)
        choice = recode.choose(slice_, stripped, encoding)
        if choice.payload is None:
            return Encoded(
                unchanged, slice_.codec, debug_kept=stripped.debug, zstd_saving=choice.zstd_saving
            )
        header = _header(slice_.header, choice.codec, len(choice.payload), len(stripped.content))
        return Encoded(
            (header, choice.payload, _padding(choice.payload)),
            choice.codec,
            debug_removed=stripped.debug if stripped.changed else 0,
            debug_share=stripped.share,
            debug_kept=0 if stripped.changed else stripped.debug,
            zstd_saving=choice.zstd_saving,
        )

    def origin(self, batch: Sequence[Slice]) -> Span | None:
        slice_ = batch[0]
        return None if slice_.opaque else _stored_bytes(slice_)

    def undo_unhelpful_compression(
        self, kept: Sequence[Slice], encoded: Sequence[Encoded]
    ) -> Sequence[Encoded]:
        # Small raw slices deflate well against one another, which `encode` cannot see, since it
        # takes one slice at a time. So compare with a fatbin in which they stay raw.
        left_raw = []
        for batch, new in zip(stored_together(kept), encoded, strict=True):
            slice_ = batch[0]
            if slice_.codec == "raw" and not new.debug_removed:
                left_raw.append(replace(new, pieces=(_stored_bytes(slice_),), codec="raw"))
            else:
                left_raw.append(new)
        if total_size(_body(encoded)) < total_size(_body(left_raw)) <= _SMALL_FATBIN:
            return min(left_raw, encoded, key=_zipped_size)
        return encoded

    def assemble(self, encoded: Sequence[Encoded]) -> list[Piece]:
        body = _body(encoded)
        return [HEADER.pack(MAGIC, total_size(body)), *body]


def _taken_apart(members: Sequence[Slice], encoding: Encoding, room: int) -> Encoded:
    """Compress each of `members`, the slices of an nvcc --concat group, by itself with zstd.

    `room` is the size of the original group in bytes. The result may be larger than `room`.
    """
    pieces: list[Piece] = []
    debug_removed = 0
    debug_kept = 0
    removed_share = 0.0
    for member, content in zip(members, decode_all(members), strict=True):
        stripped = recode.strip(member, content, encoding)
        payload = encode_zstd(stripped.content, encoding.zstd_level)
        if len(members) == 1 and len(member.header) + len(payload) > room:
            # One member alone can outgrow the whole concatenation, if nvcc used a higher level
            # and the other members added almost nothing to its size.
            payload = encode_zstd(stripped.content, _STRONGEST_ZSTD)
        header = _header(member.header, "zstd", len(payload), len(stripped.content))
        pieces += [header, payload, _padding(payload)]
        if stripped.changed:
            debug_removed += stripped.debug
            removed_share += stripped.share / len(members)
        else:
            debug_kept += stripped.debug
    return Encoded(tuple(pieces), "zstd", debug_removed, removed_share, debug_kept)


def _header(original: bytes, codec: Codec, payload_size: int, content_size: int) -> bytes:
    """Return a copy of the slice header `original` with a new codec and new sizes."""
    fields = slice_fields(original)
    fields = fields._replace(
        stored_size=align_up(payload_size, ALIGNMENT),
        compressed_size=0 if codec == "raw" else payload_size,
        content_size=0 if codec == "raw" else content_size,
        flags=fields.flags & ~CODEC_MASK | CODEC_FLAGS[codec],
    )
    return SLICE.pack(*fields) + original[SLICE.size :]


def _padding(payload: bytes) -> bytes:
    return bytes(-len(payload) % ALIGNMENT)


def _body(encoded: Iterable[Encoded]) -> list[Piece]:
    """Return the bytes of all the encoded batches, which follow a fatbin's header."""
    return [piece for batch in encoded for piece in batch.pieces]


def _zipped_size(encoded: Iterable[Encoded]) -> int:
    return zipped_size(b"".join(stream(_body(encoded))))


def _stored_bytes(slice_: Slice) -> Span:
    """Return a slice's original header and payload.

    If nvcc --concat compressed the slice with others, return the whole group's header and payload.
    """
    if slice_.concatenation:
        return slice_.concatenation.stored
    payload = slice_.payload
    return Span(payload.source, payload.offset - len(slice_.header), slice_.size)
