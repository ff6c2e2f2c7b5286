"""Clang's offload bundles, which hold the code of ROCm wheels: plain, or CCOB 1 to 3."""

from __future__ import annotations

import hashlib
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import zstandard

from wheelslim.errors import MalformedError
from wheelslim.formats import codecs
from wheelslim.formats.containers import HOST_ENTRY, Container, Slice
from wheelslim.gpus.table import AMD
from wheelslim.gpus.targets import amd_target
from wheelslim.support.spans import Span

MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
COMPRESSED_MAGIC = b"CCOB"

HEADER = struct.Struct("<24sQ")
ENTRY = struct.Struct("<QQQ")
PREFIX = struct.Struct("<4sHH")
# After the prefix: the total size (from version 2), the plain size, and 8 bytes of MD5.
SIZES = {1: struct.Struct("<I8s"), 2: struct.Struct("<II8s"), 3: struct.Struct("<QQ8s")}
METHODS: tuple[codecs.Codec, ...] = ("zlib", "zstd")  # by their numbers
_ZLIB_STEP = 2**14  # inflates to 17 MB at most
_PAGE = 4096


@dataclass(frozen=True, eq=False)
class Bundle(Container):
    """A HIP bundle. If it is compressed, all its entries share one stream."""

    vendor = AMD
    alignment = _PAGE

    version: int = 0  # of the compressed form; 0 for a plain bundle

    def _plain(self) -> Span:
        return Span.of_bytes(_decompress(self.span)[1]) if self.version else self.span

    def payloads(self, slices: Iterable[Slice]) -> Iterator[Span]:
        """The bytes of these entries."""
        plain = self._plain()
        base = 0 if self.version else self.span.offset
        return (plain.part(s.payload.offset - base, len(s.payload)) for s in slices)

    def contents(self, slices: Iterable[Slice]) -> Iterator[bytes]:
        return (payload.read() for payload in self.payloads(slices))

    def batches(self, slices: Sequence[Slice]) -> list[tuple[Slice, ...]]:
        return [tuple(slices)]


def parse(data: Span) -> Bundle:
    """Read the bundle that `data` starts with."""
    if data.peek(0, 4) != COMPRESSED_MAGIC:
        size, slices = _parse_plain(data)
        return Bundle(data.part(0, size), slices)
    size, plain = _decompress(data)
    _, slices = _parse_plain(Span.of_bytes(plain))
    _, version, method = data.unpack(PREFIX)
    # Entries share one compressed stream. Each is charged its share, and keeps only its place.
    shares = tuple(
        replace(
            slice_,
            codec=METHODS[method] if slice_.content_size else "raw",
            size=slice_.content_size * size // max(len(plain), sum(s.size for s in slices)),
            payload=Span.of_zeros(len(plain)).part(slice_.payload.offset, len(slice_.payload)),
        )
        for slice_ in slices
    )
    return Bundle(data.part(0, size), shares, version=version, codec=METHODS[method])


def _parse_plain(data: Span) -> tuple[int, tuple[Slice, ...]]:
    magic, count = data.unpack(HEADER)
    if magic != MAGIC or count > 4096:
        raise MalformedError("no HIP bundle of a known form starts here", offset=data.offset)
    slices, position, end = [], HEADER.size, 0
    for _ in range(count):
        offset, size, id_size = data.unpack(ENTRY, position)
        entry_id = data.read(position + ENTRY.size, id_size)
        position += ENTRY.size + id_size
        end = max(end, offset + size)
        slices.append(_entry(entry_id, data.part(offset, size)))
    return max(end, position), tuple(slices)


def _entry(entry_id: bytes, payload: Span) -> Slice:
    text = entry_id.decode("ascii", "replace")
    kind, _, target_id = text.partition("-amdgcn-amd-amdhsa-")
    target = amd_target(target_id.lstrip("-")) if kind in ("hip", "hipv4") else None
    opaque = "" if target else HOST_ENTRY if text.startswith("host-") else f"entry {text[:80]}"
    return Slice(target, opaque, "raw", len(payload), len(payload), entry_id, payload)


def digest_of(plain: bytes) -> bytes:
    """The hash in a compressed bundle's header."""
    return hashlib.md5(plain, usedforsecurity=False).digest()[:8]


def _decompress(data: Span) -> tuple[int, bytes]:
    """The compressed bundle's own size, and the plain bundle inside it."""
    _, version, method = data.unpack(PREFIX)
    if version not in SIZES or method >= len(METHODS):
        raise MalformedError(
            f"compressed bundles of version {version}, method {method} are not understood",
            offset=data.offset,
        )
    *total, plain_size, digest = data.unpack(SIZES[version], PREFIX.size)
    start = PREFIX.size + SIZES[version].size
    codec = METHODS[method]
    codecs.check_claim(plain_size)
    if total:
        size = total[0]
    elif codec == "zlib":
        size = start + _zlib_size(data.part(start), plain_size)
    else:
        size = start + _frame_size(data.part(start))
    plain = codecs.decode(codec, data.read(start, size - start), plain_size)
    if digest_of(plain) != digest:
        raise MalformedError("a compressed bundle does not match its hash", offset=data.offset)
    return size, plain


def _zlib_size(data: Span, plain_size: int) -> int:
    """Inflate a zlib stream to find its end, which version 1 does not record."""
    inflater, read, inflated = zlib.decompressobj(), 0, 0
    with suppress(zlib.error):
        for chunk in data.chunks(_ZLIB_STEP):
            read, inflated = read + len(chunk), inflated + len(inflater.decompress(chunk))
            if inflater.eof:
                return read - len(inflater.unused_data)
            if inflated > plain_size:
                break
    raise MalformedError("a compressed bundle's zlib data is corrupt", offset=data.offset)


def _frame_size(data: Span) -> int:
    """Walk a zstd frame's blocks, since version 1 does not record where it ends."""
    head = data.peek(0, 18)
    try:
        checksum = zstandard.get_frame_parameters(head).has_checksum
        position = zstandard.frame_header_size(head)
    except zstandard.ZstdError as error:
        raise MalformedError("a compressed bundle is not zstd", offset=data.offset) from error
    while True:
        block = int.from_bytes(data.read(position, 3), "little")
        is_run = block >> 1 & 3 == 1
        position += 3 + (1 if is_run else block >> 3)
        if block & 1:
            return position + 4 * checksum
