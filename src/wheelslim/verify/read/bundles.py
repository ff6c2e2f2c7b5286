"""The verifier's reader of HIP bundles, plain and compressed (CCOB)."""

from __future__ import annotations

import hashlib
import math
import re
import struct
import zlib
from dataclasses import dataclass, replace

import zstandard

from wheelslim.errors import MalformedError
from wheelslim.gpus.table import AMD
from wheelslim.support.limits import MAX_SLICE_BYTES
from wheelslim.support.spans import Span
from wheelslim.verify.gpus import amd_target
from wheelslim.verify.read.containers import Container, Slice

_PLAIN, _COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_COUNT, _ENTRY = struct.Struct("<24xQ"), struct.Struct("<3Q")
_FORM = struct.Struct("<4xHH")  # version, method
# By version: the size of the whole (not in version 1), the plain size, and the start of its MD5.
_HEADERS = {1: struct.Struct("<8xI8s"), 2: struct.Struct("<8x2I8s"), 3: struct.Struct("<8x2Q8s")}
_ZLIB, _ZSTD = 0, 1
_PAGE = 4096
_STEP = 2**15  # of compressed bytes, so that a wrong size is noticed before memory runs out
_DEVICE_ENTRY = re.compile(rb"hip(?:v4)?-amdgcn-amd-amdhsa-+([!-~]+)")


def starts_bundle(data: Span) -> bool:
    """Whether `data` starts like a bundle."""
    return data.peek(0, len(_PLAIN)).startswith((_PLAIN, _COMPRESSED))


def read_bundle(data: Span) -> Container:
    """Read the bundle that `data` starts with."""
    if data.peek(0, len(_COMPRESSED)) != _COMPRESSED:
        return _read_plain(data)
    plain, length = _unpack(data)
    inner, span = _read_plain(Span.of_bytes(plain)), data.part(0, length)
    view, source = memoryview(plain), _Unpacking(span)
    slices = tuple(
        replace(
            entry,
            stored=Span(source, entry.stored.offset, entry.size),
            packed_digest=hashlib.sha256(view[entry.stored.offset :][: entry.size]).digest(),
        )
        for entry in inner.slices
    )
    return replace(inner, span=span, slices=slices, form=data.unpack(_FORM))


@dataclass(frozen=True)
class _Unpacking:
    """A compressed bundle's plain bytes, made again for each read so that none are held."""

    bundle: Span

    def read(self, offset: int, size: int) -> bytes:
        plain, _ = _unpack(self.bundle)
        return plain[offset : offset + size]


def _read_plain(data: Span) -> Container:
    if data.peek(0, len(_PLAIN)) != _PLAIN:
        raise MalformedError("no bundle starts here", offset=data.offset)
    (count,) = data.unpack(_COUNT)
    slices, position, end, alignment = [], _COUNT.size, 0, _PAGE
    for _ in range(count):
        offset, size, id_size = data.unpack(_ENTRY, position)
        entry_id = data.read(position + _ENTRY.size, id_size)
        position += _ENTRY.size + id_size
        end, alignment = max(end, offset + size), math.gcd(alignment, offset)
        match = _DEVICE_ENTRY.fullmatch(entry_id)
        target = amd_target(match[1].decode()) if match else None
        stored, is_host = data.part(offset, size), entry_id.startswith(b"host-")
        slices.append(
            Slice(target, bool(target), entry_id, stored, size, holds_no_gpu_code=is_host)
        )
    span = data.part(0, max(end, position))
    return Container(AMD, span, tuple(slices), _PAGE, entry_alignment=alignment)


def _unpack(data: Span) -> tuple[bytes, int]:
    """The plain bundle inside a compressed one, and how many bytes the compressed one takes."""
    version, method = data.unpack(_FORM)
    if version not in _HEADERS or method not in (_ZLIB, _ZSTD):
        raise MalformedError("a compressed bundle has an unknown form", offset=data.offset)
    header = _HEADERS[version]
    *total, size, digest = data.unpack(header)
    data = data.part(0, *total)
    zstd = zstandard.ZstdDecompressor(max_window_size=2**31)
    decoder = zstd.decompressobj() if method == _ZSTD else zlib.decompressobj()
    fault = MalformedError("a bundle does not decompress to what it claims", offset=data.offset)
    parts, produced, position = [], 0, header.size
    try:
        while not decoder.eof:
            chunk = data.peek(position, _STEP)
            if not chunk or produced > min(size, MAX_SLICE_BYTES):
                raise fault
            parts.append(decoder.decompress(chunk))
            produced, position = produced + len(parts[-1]), position + len(chunk)
    except (zlib.error, zstandard.ZstdError) as error:
        raise fault from error
    plain = b"".join(parts)
    if len(plain) != size or not hashlib.md5(plain, usedforsecurity=False).digest().startswith(
        digest
    ):
        raise fault
    return plain, len(data) if total else position - len(decoder.unused_data)
