"""Read and write Clang's offload bundles, which hold ROCm's code: plain, or CCOB 1 to 3."""

from __future__ import annotations

import hashlib
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import zstandard

from wheelslim.errors import MalformedError
from wheelslim.formats import codecs
from wheelslim.formats.containers import (
    HOST_ENTRY,
    Container,
    ContainerWriter,
    Encoded,
    Encoding,
    Slice,
)
from wheelslim.gpus.table import AMD
from wheelslim.gpus.targets import Target, amd_target
from wheelslim.support.spans import Piece, Span, align_up, stream, total_size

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
_STRONGEST_ZLIB = 12
# An entry's id is its kind, its triple and its target, as in hipv4-amdgcn-amd-amdhsa--gfx908.
# Newer versions of LLVM spell that triple amdgpu9.08-amd-amdhsa.
_DEVICE_ENTRY = re.compile(
    r"(?:hip|hipv4)-(?P<machine>amdgcn|amdgpu[0-9a-f.]*|spirv64)-amd-amdhsa"
    r"(?:-unknown)?-+(?P<target>.+)"
)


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
    size = len(payload)
    if target := _entry_target(text):
        return Slice(target, "", "raw", size, size, entry_id, payload, is_bytecode=target.virtual)
    opaque = HOST_ENTRY if text.startswith("host-") else f"entry {text[:80]}"
    return Slice(None, opaque, "raw", size, size, entry_id, payload)


def _entry_target(entry_id: str) -> Target | None:
    """Return the target that an entry's id names, or None if the id is not understood."""
    match = _DEVICE_ENTRY.fullmatch(entry_id)
    if not match:
        return None
    target = amd_target(match["target"])
    is_spirv = match["machine"] == "spirv64"
    return target if target and target.virtual == is_spirv else None


def digest_of(plain: bytes) -> bytes:
    """The hash in a compressed bundle's header."""
    return hashlib.md5(plain, usedforsecurity=False).digest()[:8]


def _decompress(data: Span) -> tuple[int, bytes]:
    """The compressed bundle's size, and the plain bundle inside it."""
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


class BundleWriter(ContainerWriter):
    """Lays out the kept entries as one batch, in the form that the bundle came in."""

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
