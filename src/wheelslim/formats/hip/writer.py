"""Write HIP bundles, in the form that they came in."""

from __future__ import annotations

from collections.abc import Sequence

from wheelslim.errors import MalformedError
from wheelslim.formats import codecs
from wheelslim.formats.containers import ContainerWriter, Encoded, Encoding, Slice
from wheelslim.formats.hip.bundle import (
    COMPRESSED_MAGIC,
    ENTRY,
    HEADER,
    MAGIC,
    METHODS,
    PREFIX,
    SIZES,
    Bundle,
    digest_of,
)
from wheelslim.support.spans import Piece, Span, align_up, stream, total_size

_STRONGEST_ZLIB = 12


class BundleWriter(ContainerWriter):
    """Lays out the kept entries as one batch, and compresses them if the bundle was."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def encode(self, batch: Sequence[Slice], encoding: Encoding | None) -> Encoded:
        codec = self._bundle.codec
        unchanged = Encoded((self._bundle.span,), codec)
        whole = len(batch) == len(self._bundle.slices)
        if whole and (not self._bundle.version or not encoding or encoding.only_changed):
            return unchanged
        pieces = self._lay_out(batch)
        if not self._bundle.version:
            return Encoded(tuple(pieces), codec)
        plain = b"".join(stream(pieces))
        # The strongest level is the last resort when fewer entries still do not fit.
        for level in (encoding.zstd_level if encoding else 9, 19):
            packed = _compress(plain, self._bundle.version, codec, level)
            if len(packed) < len(self._bundle.span):
                return Encoded((packed,), codec)
            if whole:
                return unchanged
        raise MalformedError(
            "a bundle does not fit its place once edited", offset=self._bundle.span.offset
        )

    def origin(self, batch: Sequence[Slice]) -> Span | None:
        return self._bundle.span if self._bundle.version else None

    def _lay_out(self, kept: Sequence[Slice]) -> list[Piece]:
        table = [HEADER.pack(MAGIC, len(kept))]
        body: list[Piece] = []
        position = HEADER.size + sum(ENTRY.size + len(slice_.header) for slice_ in kept)
        base = 0 if self._bundle.version else self._bundle.span.offset
        offsets = [slice_.payload.offset - base for slice_ in self._bundle.slices]
        alignment = min([Bundle.alignment] + [offset & -offset for offset in offsets if offset])
        for slice_, payload in zip(kept, self._bundle.payloads(kept), strict=True):
            start = align_up(position, alignment)
            table.append(ENTRY.pack(start, len(payload), len(slice_.header)) + slice_.header)
            body += [bytes(start - position), payload]
            position = start + len(payload)
        return [*table, *body]

    def assemble(self, encoded: Sequence[Encoded]) -> list[Piece]:
        pieces = list(encoded[0].pieces)
        if total_size(pieces) > len(self._bundle.span):
            raise MalformedError("a bundle's entries overlap", offset=self._bundle.span.offset)
        return pieces


def _compress(plain: bytes, version: int, codec: codecs.Codec, level: int) -> bytes:
    """The method is kept, since a runtime may have been built with only that one."""
    if codec == "zlib":
        frame = codecs.encode_zlib(plain, min(level, _STRONGEST_ZLIB))
    else:
        frame = codecs.encode_zstd(plain, level, whole_window=True)
    total = [PREFIX.size + SIZES[version].size + len(frame)] if version > 1 else []
    sizes = SIZES[version].pack(*total, len(plain), digest_of(plain))
    return PREFIX.pack(COMPRESSED_MAGIC, version, METHODS.index(codec)) + sizes + frame
