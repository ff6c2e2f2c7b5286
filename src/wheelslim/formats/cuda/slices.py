"""Parse the headers of a fatbin's slices, and decompress the slices.

A slice is a header, followed by a payload with the code for one target. nvcc --concat compresses
several slices into one "concatenated" slice. The slices inside it are called members. If wheelslim
does not understand a slice, it marks the slice as opaque and keeps it unchanged.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats import codecs
from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import LTO_IR, Concatenation, Slice
from wheelslim.gpus.table import CAPABILITIES, NVIDIA
from wheelslim.gpus.targets import Target
from wheelslim.support.limits import MAX_CONCATENATED
from wheelslim.support.sizes import apportion
from wheelslim.support.spans import Span, align_up

SLICE = struct.Struct("<HHIQIIHHIIIQQQ")
ALIGNMENT = 8  # headers and payloads are padded to a multiple of this
USUAL_FORMAT = 0x101  # the field `format` in every slice that NVIDIA's tools are known to write
CUDA_13_CUBIN_VERSION = (1, 8)  # CUDA 13 gives each cubin at least this `major` and `minor`
_USUAL_HEADER_LIMIT = 512  # one read of this size gets nearly any header

# The values of the field `kind`.
PTX = 1
CUBIN = 2
_TILE_IR = 0x80
_CONCATENATED = 0x100
_CODE_KINDS = (PTX, CUBIN, _TILE_IR)
# Kinds that are linked before they run, by rules that are not known. They are always kept.
LINKED_LATER = {8: LTO_IR, 0x40: "relocatable PTX"}

# The bits of the field `flags`.
CODEC_FLAGS: dict[Codec, int] = {"raw": 0, "lz4": 0x2000, "zstd": 0x8000}
CODEC_MASK = CODEC_FLAGS["lz4"] | CODEC_FLAGS["zstd"]
_OBFUSCATED = 0x10000
_SUFFIX_A = 0x100000
_SUFFIX_F = 0x200000
_SUFFIX_MASK = _SUFFIX_A | _SUFFIX_F
# The numbers mean 64-bit, debug, Linux, Windows, and a cubin for sm_100 or later.
_KNOWN_FLAGS = 0x1 | 0x2 | 0x10 | 0x40 | 0x1000000 | CODEC_MASK | _SUFFIX_MASK

_OPTIONS = struct.Struct("<II")  # where a slice's options lie in its header, and their length
_MEMBER_TABLE = struct.Struct("<II")  # the number of members, and the size of the header's tail


class SliceFields(NamedTuple):
    """The fields in the first 64 bytes of a fatbin slice's header."""

    kind: int
    format: int
    header_size: int  # for a member of a concatenated slice, its offset in the decoded payload
    stored_size: int  # of the payload, with its padding
    compressed_size: int  # of the payload, without its padding; 0 if it is raw
    options_offset: int
    minor: int
    major: int
    architecture: int
    name_offset: int
    name_size: int
    flags: int
    key: int  # for obfuscation, or 0
    content_size: int  # of the payload once decompressed; 0 if it is raw


def slice_fields(header: bytes) -> SliceFields:
    """Parse the first 64 bytes of a fatbin slice's header."""
    return SliceFields._make(SLICE.unpack_from(header))


def compat_records_in(header: bytes) -> bytes:
    """Return the copy of a cubin's .nv.compat section in its slice header, or b"" if none.

    In a PTX slice, the same part of the header holds the compiler options. In a cubin slice, that
    part holds one zero byte and then the copy.
    """
    descriptor = slice_fields(header).options_offset
    if not descriptor or descriptor + _OPTIONS.size > len(header):
        return b""
    start, size = _OPTIONS.unpack_from(header, descriptor)
    return header[start + 1 : start + 1 + size]


def parse_slices(data: Span) -> list[Slice]:
    """Return the slices in `data`, which is a fatbin without its 16-byte header.

    Slices that nvcc --concat compressed together are listed one by one if all are understood.
    Otherwise their group is listed as a single slice.
    """
    slices = []
    position = 0
    while position < len(data):
        stored = data.part(position)
        slice_ = _parse_slice(stored)
        slices += _members(slice_, stored.part(0, slice_.size)) or [slice_]
        position += slice_.size
    return slices


def _parse_slice(data: Span) -> Slice:
    """Return the slice that `data` starts with."""
    head = data.peek(0, _USUAL_HEADER_LIMIT)
    if len(head) < SLICE.size or (fields := slice_fields(head)).header_size < SLICE.size:
        raise MalformedError("the header of a fatbin slice is too short", offset=data.offset)
    stored = data.part(fields.header_size, fields.stored_size)
    if fields.header_size <= len(head):
        header = head[: fields.header_size]
    else:
        header = data.read(0, fields.header_size)
    slice_ = _described_by(fields, header, stored)
    if slice_.opaque or slice_.codec == "raw":
        return slice_
    return replace(slice_, content_size=fields.content_size, payload=_compressed(fields, stored))


def _compressed(fields: SliceFields, stored: Span) -> Span:
    """Return a slice's compressed payload without its padding, after checking its sizes."""
    if not 0 < fields.compressed_size <= fields.stored_size:
        offset = stored.offset - fields.header_size
        raise MalformedError(
            f"a fatbin slice claims {fields.compressed_size:,} bytes of compressed data, "
            f"but has {fields.stored_size:,} bytes of payload",
            offset=offset,
        )
    codecs.check_claimed_size(fields.content_size)
    return stored.part(0, fields.compressed_size)


def _described_by(fields: SliceFields, header: bytes, stored: Span) -> Slice:
    """Build a `Slice` from its parsed header, with the `stored` bytes as its payload.

    For a compressed slice, the caller still has to set `content_size`.
    """
    target = None
    if fields.kind in _CODE_KINDS and fields.architecture:
        is_virtual = fields.kind != CUBIN
        target = Target(NVIDIA, fields.architecture, is_virtual, _suffix_in(fields.flags))
    is_tile_ir = fields.kind == _TILE_IR
    return Slice(
        target,
        opaque=_why_opaque(fields),
        codec=_codec_in(fields.flags),
        size=fields.header_size + fields.stored_size,
        content_size=fields.stored_size,
        header=header,
        payload=stored,
        ptx_version=(fields.major, fields.minor) if fields.kind == PTX else None,
        tile_release=divmod(fields.major, 0x100) if is_tile_ir else None,  # 0x0D05 is CUDA 13.5
        is_bytecode=is_tile_ir,
    )


def _suffix_in(flags: int) -> str:
    if flags & _SUFFIX_A:
        return "a"
    if flags & _SUFFIX_F:
        return "f"
    return ""


def _codec_in(flags: int) -> Codec:
    if flags & CODEC_FLAGS["zstd"]:
        return "zstd"
    if flags & CODEC_FLAGS["lz4"]:
        return "lz4"
    return "raw"


def _why_opaque(fields: SliceFields) -> str:
    """Return why a slice with this header is not understood, or "" if it is understood."""
    if fields.kind not in _CODE_KINDS:
        return LINKED_LATER.get(fields.kind, f"unknown kind {fields.kind:#x}")
    if reason := _why_unreadable(fields):
        return reason
    if fields.architecture not in CAPABILITIES:
        return f"unknown architecture {fields.architecture}"
    return ""


def _why_unreadable(fields: SliceFields) -> str:
    """Return why a slice's payload cannot be decoded safely, or "" if it can."""
    if fields.flags & _OBFUSCATED or fields.key:
        return "obfuscated"
    has_both_codecs = fields.flags & CODEC_MASK == CODEC_MASK
    has_both_suffixes = fields.flags & _SUFFIX_MASK == _SUFFIX_MASK
    if fields.flags & ~_KNOWN_FLAGS or has_both_codecs or has_both_suffixes:
        return f"unknown flags {fields.flags:#x}"
    if fields.header_size % ALIGNMENT or fields.stored_size % ALIGNMENT:
        return "unaligned size"
    return ""


def _members(whole: Slice, stored: Span) -> list[Slice]:
    """Return the slices that nvcc --concat compressed together into `whole`.

    Each returned slice gets the header that it would have outside a group. The list is empty if
    `whole` is an ordinary slice, or if any slice in `whole` is not understood.
    """
    fields = slice_fields(whole.header)
    if fields.kind != _CONCATENATED or whole.codec == "raw" or _why_unreadable(fields):
        return []
    headers = _member_headers(whole.header)
    payload = _compressed(fields, whole.payload)
    concatenation = Concatenation(stored, whole.codec, fields.content_size)
    members = []
    start = 0
    for header in headers:
        listed = slice_fields(header)
        alone = listed._replace(header_size=len(header))
        member = _described_by(alone, SLICE.pack(*alone) + header[SLICE.size :], payload)
        if member.opaque or member.codec != "raw" or listed.header_size != start:
            return []
        members.append(replace(member, codec="concat", concatenation=concatenation, start=start))
        start += member.content_size
    if start != concatenation.content_size:
        return []
    # Divide the stored size among the members, in the multiples of 8 bytes that all slices have.
    weights = {member: member.content_size for member in members}
    shares = apportion(whole.size // ALIGNMENT, weights)
    return [replace(member, size=ALIGNMENT * shares[member]) for member in members]


def _member_headers(header: bytes) -> list[bytes]:
    """Return the slice headers that are listed inside the `header` of an nvcc --concat group.

    The list is empty if their number or total size differs from what `header` declares.
    """
    tail = header[SLICE.size :]
    if len(tail) < _MEMBER_TABLE.size:
        return []
    count, tail_size = _MEMBER_TABLE.unpack_from(tail)
    if count > MAX_CONCATENATED:
        return []
    headers = []
    rest = memoryview(tail)[_MEMBER_TABLE.size :]
    while len(rest) >= SLICE.size:
        size = _member_header_size(rest)
        if size > len(rest):
            return []
        headers.append(bytes(rest[:size]))
        rest = rest[size:]
    is_exact = not rest and len(headers) == count and tail_size == len(tail)
    return headers if is_exact else []


def _member_header_size(data: memoryview) -> int:
    """Return the size of the slice header at the start of `data`, in an nvcc --concat group.

    No field holds this size, so it is worked out. The header ends after the slice's name or
    options, whichever comes last, plus a NUL and padding.
    """
    fields = SliceFields._make(SLICE.unpack_from(data))
    end = SLICE.size
    if fields.name_offset:
        end = max(end, fields.name_offset + fields.name_size + 1)
    if fields.options_offset:
        end = max(end, fields.options_offset + _OPTIONS.size)
        if end <= len(data):
            start, size = _OPTIONS.unpack_from(data, fields.options_offset)
            end = max(end, start + size + 1)
    return align_up(end, ALIGNMENT)


def stored_together(slices: Iterable[Slice]) -> list[tuple[Slice, ...]]:
    """Group the slices that nvcc --concat compressed together. Any other slice stands alone."""
    groups = groupby(slices, key=lambda slice_: slice_.concatenation or slice_)
    return [tuple(group) for _, group in groups]


def decode_all(slices: Iterable[Slice]) -> Iterator[bytes]:
    """Yield the decompressed code of each slice.

    Adjacent slices that nvcc --concat compressed together are decompressed only once.
    """
    for group in stored_together(slices):
        if concatenation := group[0].concatenation:
            whole = _decompress(group[0], concatenation.codec, concatenation.content_size)
            for member in group:
                yield whole[member.start : member.start + member.content_size]
        else:
            yield from (decode(slice_) for slice_ in group)


def decode(slice_: Slice) -> bytes:
    """Return a slice's decompressed code, or its stored payload if it is not understood."""
    if slice_.concatenation:
        return next(decode_all([slice_]))
    if slice_.opaque:
        return slice_.payload.read()
    return _decompress(slice_, slice_.codec, slice_.content_size)


def _decompress(slice_: Slice, codec: Codec, size: int) -> bytes:
    """Decompress a slice's payload, adding the slice's target and offset to any error."""
    try:
        return codecs.decode(codec, slice_.payload.read(), size)
    except MalformedError as error:
        error.message += f" ({slice_.label})"
        error.offset = slice_.payload.offset
        raise
