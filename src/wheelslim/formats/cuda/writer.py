"""Write fatbins."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import ContainerWriter, Encoded, Encoding, Slice
from wheelslim.formats.cuda import recode
from wheelslim.formats.cuda.fatbin import (
    CODEC_FLAGS,
    CODEC_MASK,
    HEADER,
    MAGIC,
    SLICE,
    decode,
    slice_fields,
)
from wheelslim.formats.zipped import zipped_size
from wheelslim.support.spans import Piece, Span, align_up, stream, total_size

_SMALL_FATBIN = 512 * 2**10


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
            return min(spared, encoded, key=lambda own: zipped_size(b"".join(stream(_body(own)))))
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


def _as_it_is(slice_: Slice) -> tuple[Span]:
    payload = slice_.payload
    return (Span(payload.source, payload.offset - len(slice_.header), slice_.size),)
