"""Read and write HIP bundles, the Clang offload bundles that hold AMD's device code.

A plain bundle is a table of entries, followed by the code of each. An entry becomes one `Slice`. A
compressed bundle ("CCOB", versions 1 to 3) is a header, followed by a plain bundle in one zlib or
zstd stream.
"""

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

HEADER = struct.Struct("<24sQ")  # the magic and the number of entries
ENTRY = struct.Struct("<QQQ")  # the offset and size of an entry's code, and the length of its id
_MAX_ENTRIES = 4096
_MAX_QUOTED = 80  # characters of an unknown id that a report repeats
_PAGE = 4096

PREFIX = struct.Struct("<4sHH")  # a compressed bundle's magic, version and method
# What follows the prefix in each version: the total size (from version 2 on), the decompressed
# size, and 8 bytes of MD5.
SIZES = {1: struct.Struct("<I8s"), 2: struct.Struct("<II8s"), 3: struct.Struct("<QQ8s")}
METHODS: tuple[codecs.Codec, ...] = ("zlib", "zstd")  # indexed by the method in the prefix
_ZLIB_STEP = 2**14  # inflates to 17 MB at most
_STRONGEST_ZLIB = 12
_DEFAULT_LEVEL = 9
_STRONGEST_LEVEL = 19

# The layout of a zstd frame, from RFC 8878.
_ZSTD_MAX_FRAME_HEADER = 18
_ZSTD_BLOCK_HEADER = 3
_ZSTD_RLE_BLOCK = 1  # a type of block that stores one byte, however long it is
_ZSTD_CHECKSUM = 4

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

    version: int = 0  # the version of the compressed format; 0 for a plain bundle

    def offset_of(self, entry: Slice) -> int:
        """Return the offset of an entry's code from the start of the uncompressed bundle."""
        if self.version:
            return entry.payload.offset
        return entry.payload.offset - self.span.offset

    def payloads(self, slices: Iterable[Slice]) -> Iterator[Span]:
        """Return the code of each of these entries, decompressing the bundle if necessary."""
        plain = self.span
        if self.version:
            _, content = _decompress(self.span)
            plain = Span.of_bytes(content)
        return (plain.part(self.offset_of(entry), len(entry.payload)) for entry in slices)

    def contents(self, slices: Iterable[Slice]) -> Iterator[bytes]:
        return (payload.read() for payload in self.payloads(slices))

    def batches(self, slices: Sequence[Slice]) -> list[tuple[Slice, ...]]:
        return [tuple(slices)]


def parse(data: Span) -> Bundle:
    """Read the bundle that `data` starts with. Raise `MalformedError` if it is not valid."""
    if data.peek(0, len(COMPRESSED_MAGIC)) != COMPRESSED_MAGIC:
        size, slices = _parse_plain(data)
        return Bundle(data.part(0, size), slices)
    size, plain = _decompress(data)
    _, slices = _parse_plain(Span.of_bytes(plain))
    _, version, method = data.unpack(PREFIX)
    codec = METHODS[method]
    plain_size = max(len(plain), sum(slice_.size for slice_ in slices))  # entries may overlap
    # The decompressed bytes are not kept, so each payload records only an offset and a length.
    placeholder = Span.of_zeros(len(plain))
    entries = tuple(
        replace(
            slice_,
            codec=codec if slice_.content_size else "raw",
            size=slice_.content_size * size // plain_size,  # its part of the compressed stream
            payload=placeholder.part(slice_.payload.offset, len(slice_.payload)),
        )
        for slice_ in slices
    )
    return Bundle(data.part(0, size), entries, version=version, codec=codec)


def _parse_plain(data: Span) -> tuple[int, tuple[Slice, ...]]:
    """Return the size in bytes and the entries of the plain bundle that `data` starts with."""
    magic, count = data.unpack(HEADER)
    if magic != MAGIC or count > _MAX_ENTRIES:
        raise MalformedError("expected a HIP bundle, but found no valid header", offset=data.offset)
    slices = []
    position = HEADER.size
    end = 0
    for _ in range(count):
        offset, size, id_size = data.unpack(ENTRY, position)
        entry_id = data.read(position + ENTRY.size, id_size)
        position += ENTRY.size + id_size
        end = max(end, offset + size)
        slices.append(_entry(entry_id, data.part(offset, size)))
    return max(end, position), tuple(slices)


def _entry(entry_id: bytes, payload: Span) -> Slice:
    """Return the slice for one entry of a plain bundle."""
    text = entry_id.decode("ascii", "replace")
    target = _entry_target(text)
    if target:
        opaque = ""
    elif text.startswith("host-"):
        opaque = HOST_ENTRY
    else:
        opaque = f"entry {text[:_MAX_QUOTED]}"
    return Slice(
        target,
        opaque,
        codec="raw",
        size=len(payload),
        content_size=len(payload),
        header=entry_id,
        payload=payload,
        is_bytecode=bool(target and target.virtual),
    )


def _entry_target(entry_id: str) -> Target | None:
    """Return the target that an entry's id names, or None if the id is not understood."""
    match = _DEVICE_ENTRY.fullmatch(entry_id)
    if not match:
        return None
    target = amd_target(match["target"])
    is_spirv = match["machine"] == "spirv64"
    return target if target and target.virtual == is_spirv else None


def _checksum(plain: bytes) -> bytes:
    """Return the hash that a compressed bundle's header holds: the first 8 bytes of the MD5."""
    return hashlib.md5(plain, usedforsecurity=False).digest()[:8]


def _decompress(data: Span) -> tuple[int, bytes]:
    """Return the stored size and the content of the compressed bundle that `data` starts with."""
    _, version, method = data.unpack(PREFIX)
    if version not in SIZES or method >= len(METHODS):
        raise MalformedError(
            f"a compressed HIP bundle has format version {version} and compression method "
            f"{method}, which wheelslim cannot read",
            offset=data.offset,
        )
    *recorded_size, plain_size, checksum = data.unpack(SIZES[version], PREFIX.size)
    start = PREFIX.size + SIZES[version].size
    codec = METHODS[method]
    codecs.check_claimed_size(plain_size)
    if recorded_size:
        (size,) = recorded_size
    elif codec == "zlib":
        size = start + _zlib_size(data.part(start), plain_size)
    else:
        size = start + _frame_size(data.part(start))
    plain = codecs.decode(codec, data.read(start, size - start), plain_size)
    if _checksum(plain) != checksum:
        raise MalformedError(
            "the content of a compressed HIP bundle does not match the hash in its header",
            offset=data.offset,
        )
    return size, plain


def _zlib_size(data: Span, plain_size: int) -> int:
    """Return the length of the zlib stream that `data` starts with, by inflating it.

    A compressed bundle of version 1 does not record this length.
    """
    inflater = zlib.decompressobj()
    read = 0
    inflated = 0
    with suppress(zlib.error):
        for chunk in data.chunks(_ZLIB_STEP):
            read += len(chunk)
            inflated += len(inflater.decompress(chunk))
            if inflater.eof:
                return read - len(inflater.unused_data)
            if inflated > plain_size:
                break
    raise MalformedError("a compressed HIP bundle's zlib data is corrupt", offset=data.offset)


def _frame_size(data: Span) -> int:
    """Return the length of the zstd frame that `data` starts with, by walking its blocks.

    A compressed bundle of version 1 does not record this length.
    """
    head = data.peek(0, _ZSTD_MAX_FRAME_HEADER)
    try:
        has_checksum = zstandard.get_frame_parameters(head).has_checksum
        position = zstandard.frame_header_size(head)
    except zstandard.ZstdError as error:
        raise MalformedError(
            "a compressed HIP bundle's zstd data is corrupt", offset=data.offset
        ) from error
    is_last = False
    while not is_last:
        block_header = int.from_bytes(data.read(position, _ZSTD_BLOCK_HEADER), "little")
        is_last = bool(block_header & 1)
        block_type = block_header >> 1 & 3
        block_size = 1 if block_type == _ZSTD_RLE_BLOCK else block_header >> 3
        position += _ZSTD_BLOCK_HEADER + block_size
    if has_checksum:
        position += _ZSTD_CHECKSUM
    return position


class BundleWriter(ContainerWriter):
    """A writer of a HIP bundle with only the kept entries, which all form one batch.

    A plain bundle stays plain. A compressed bundle keeps its version and its compression method,
    since a runtime may have been built to read no other.
    """

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def encode(self, batch: Sequence[Slice], encoding: Encoding | None) -> Encoded:
        bundle = self._bundle
        unchanged = Encoded((bundle.span,), bundle.codec)
        keeps_all = len(batch) == len(bundle.slices)
        may_recompress = bundle.version and encoding and not encoding.only_changed
        if keeps_all and not may_recompress:
            return unchanged
        pieces = self._lay_out(batch)
        if not bundle.version:
            return Encoded(tuple(pieces), bundle.codec)
        plain = b"".join(stream(pieces))
        usual_level = encoding.zstd_level if encoding else _DEFAULT_LEVEL
        # The strongest level is the last resort when fewer entries still do not fit.
        for level in (usual_level, _STRONGEST_LEVEL):
            compressed = _compress(plain, bundle.version, bundle.codec, level)
            if len(compressed) < len(bundle.span):
                return Encoded((compressed,), bundle.codec)
            if keeps_all:
                return unchanged
        raise MalformedError(
            "after dropping GPU code from a compressed HIP bundle, wheelslim cannot compress "
            "the rest to less than the original size, so it cannot rewrite the bundle",
            offset=bundle.span.offset,
        )

    def origin(self, batch: Sequence[Slice]) -> Span | None:
        return self._bundle.span if self._bundle.version else None

    def _lay_out(self, kept: Sequence[Slice]) -> list[Piece]:
        """Return the bytes of a plain bundle that holds the `kept` entries."""
        table = [HEADER.pack(MAGIC, len(kept))]
        body: list[Piece] = []
        position = HEADER.size + sum(ENTRY.size + len(slice_.header) for slice_ in kept)
        alignment = self._entry_alignment()
        for slice_, payload in zip(kept, self._bundle.payloads(kept), strict=True):
            start = align_up(position, alignment)
            table.append(ENTRY.pack(start, len(payload), len(slice_.header)) + slice_.header)
            body += [bytes(start - position), payload]
            position = start + len(payload)
        return [*table, *body]

    def _entry_alignment(self) -> int:
        """Return the largest power of two, up to a page, that divides every entry's offset."""
        alignment = Bundle.alignment
        for entry in self._bundle.slices:
            if offset := self._bundle.offset_of(entry):
                lowest_set_bit = offset & -offset
                alignment = min(alignment, lowest_set_bit)
        return alignment

    def assemble(self, encoded: Sequence[Encoded]) -> list[Piece]:
        pieces = list(encoded[0].pieces)
        if total_size(pieces) > len(self._bundle.span):
            raise MalformedError(
                "the entries of a HIP bundle overlap", offset=self._bundle.span.offset
            )
        return pieces


def _compress(plain: bytes, version: int, codec: codecs.Codec, level: int) -> bytes:
    """Return a compressed bundle of this version and codec that holds the bundle `plain`."""
    if codec == "zlib":
        frame = codecs.encode_zlib(plain, min(level, _STRONGEST_ZLIB))
    else:
        frame = codecs.encode_zstd(plain, level, whole_window=True)
    layout = SIZES[version]
    if version == 1:
        sizes = layout.pack(len(plain), _checksum(plain))
    else:
        total = PREFIX.size + layout.size + len(frame)
        sizes = layout.pack(total, len(plain), _checksum(plain))
    return PREFIX.pack(COMPRESSED_MAGIC, version, METHODS.index(codec)) + sizes + frame
