"""Read the slices of a fatbin from their headers, and decode them."""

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
USUAL_FORMAT = 0x101
PTX, CUBIN, _TILE_IR, _CONCATENATED = 1, 2, 0x80, 0x100
_CODE_KINDS = (PTX, CUBIN, _TILE_IR)
# Kinds that are linked before they run, by rules that are not known. They are always kept.
LINKED_LATER = {8: LTO_IR, 0x40: "relocatable PTX"}

CODEC_FLAGS: dict[Codec, int] = {"raw": 0, "lz4": 0x2000, "zstd": 0x8000}
CODEC_MASK = 0xA000
_OBFUSCATED, _SUFFIX_A, _SUFFIX_F = 0x10000, 0x100000, 0x200000
# 64-bit, debug, Linux, Windows, and the mark on every cubin from sm_100 up.
_KNOWN_FLAGS = 0x1 | 0x2 | 0x10 | 0x40 | 0x1000000 | CODEC_MASK | _SUFFIX_A | _SUFFIX_F

_OPTIONS = struct.Struct("<II")  # where a slice's options lie in its header, and their length
_MEMBER_TABLE = struct.Struct("<II")  # the number of members, and the size of the header's tail


class SliceFields(NamedTuple):
    """The first 64 bytes of a slice."""

    kind: int
    format: int
    header_size: int  # for a member of a concatenated slice, its offset in the decoded payload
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
    """Return the fixed part of a slice's header."""
    return SliceFields._make(SLICE.unpack_from(header))


def compat_records_in(header: bytes) -> bytes:
    """Return the copy of .nv.compat in a cubin's header, or nothing if it has none.

    It lies where PTX has its options, behind one zero byte.
    """
    descriptor = slice_fields(header).options_offset
    if not descriptor or descriptor + _OPTIONS.size > len(header):
        return b""
    start, size = _OPTIONS.unpack_from(header, descriptor)
    return header[start + 1 : start + 1 + size]


def parse_slices(data: Span) -> list[Slice]:
    """Read the slices that fill `data`. A concatenated slice gives one for each of its members."""
    slices, position = [], 0
    while position < len(data):
        stored = data.part(position)
        slice_ = _parse_slice(stored)
        slices += _members(slice_, stored.part(0, slice_.size)) or [slice_]
        position += slice_.size
    return slices


def _parse_slice(data: Span) -> Slice:
    header = data.peek(0, 512)
    if len(header) < SLICE.size or (fields := slice_fields(header)).header_size < SLICE.size:
        raise MalformedError("a slice's header is too short", offset=data.offset)
    stored = data.part(fields.header_size, fields.stored_size)
    header = header[: fields.header_size] if fields.header_size <= 512 else b""
    header = header or data.read(0, fields.header_size)
    slice_ = _described_by(fields, header, stored)
    if slice_.opaque or slice_.codec == "raw":
        return slice_
    return replace(slice_, content_size=fields.content_size, payload=_compressed(fields, stored))


def _compressed(fields: SliceFields, stored: Span) -> Span:
    """Return a compressed payload without its padding."""
    if not 0 < fields.compressed_size <= fields.stored_size:
        offset = stored.offset - fields.header_size
        raise MalformedError("a slice's compressed size does not fit it", offset=offset)
    codecs.check_claim(fields.content_size)
    return stored.part(0, fields.compressed_size)


def _described_by(fields: SliceFields, header: bytes, stored: Span) -> Slice:
    """Return the slice that a header describes, with its payload taken as it is stored."""
    flags = fields.flags
    target = None
    if fields.kind in _CODE_KINDS and fields.architecture:
        suffix = "a" if flags & _SUFFIX_A else "f" if flags & _SUFFIX_F else ""
        target = Target(NVIDIA, fields.architecture, fields.kind != CUBIN, suffix)
    is_tile_ir = fields.kind == _TILE_IR
    return Slice(
        target,
        opaque=_why_opaque(fields),
        codec="zstd" if flags & 0x8000 else "lz4" if flags & 0x2000 else "raw",
        size=fields.header_size + fields.stored_size,
        content_size=fields.stored_size,
        header=header,
        payload=stored,
        ptx_version=(fields.major, fields.minor) if fields.kind == PTX else None,
        tile_release=divmod(fields.major, 256) if is_tile_ir else None,
        is_bytecode=is_tile_ir,
    )


def _why_opaque(fields: SliceFields) -> str:
    if fields.kind not in _CODE_KINDS:
        return LINKED_LATER.get(fields.kind, f"unknown kind {fields.kind:#x}")
    if reason := _why_stored_oddly(fields):
        return reason
    if fields.architecture not in CAPABILITIES:
        return f"unknown architecture {fields.architecture}"
    return ""


def _why_stored_oddly(fields: SliceFields) -> str:
    if fields.flags & _OBFUSCATED or fields.key:
        return "obfuscated"
    both = _SUFFIX_A | _SUFFIX_F
    if fields.flags & ~_KNOWN_FLAGS or any(fields.flags & m == m for m in (CODEC_MASK, both)):
        return f"unknown flags {fields.flags:#x}"
    return "unaligned size" if (fields.header_size | fields.stored_size) % 8 else ""


def _members(whole: Slice, stored: Span) -> list[Slice]:
    """Return the members of a concatenated slice, each with the header that it would have alone.

    The list is empty for any other slice, and unless every member is understood.
    """
    fields = slice_fields(whole.header)
    if fields.kind != _CONCATENATED or whole.codec == "raw" or _why_stored_oddly(fields):
        return []
    headers = _member_headers(whole.header)
    payload = _compressed(fields, whole.payload)
    concatenation = Concatenation(stored, whole.codec, fields.content_size)
    members, start = [], 0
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
    # Each member is charged its share, in the multiples of 8 that all slices have.
    shares = apportion(whole.size // 8, {member: member.content_size for member in members})
    return [replace(member, size=8 * shares[member]) for member in members]


def _member_headers(header: bytes) -> list[bytes]:
    """Return the headers that a concatenated slice's header lists, or none unless they fill it."""
    tail = header[SLICE.size :]
    if len(tail) < _MEMBER_TABLE.size:
        return []
    count, tail_size = _MEMBER_TABLE.unpack_from(tail)
    if count > MAX_CONCATENATED:
        return []
    headers, rest = [], memoryview(tail)[_MEMBER_TABLE.size :]
    while len(rest) >= SLICE.size:
        size = _member_header_size(rest)
        if size > len(rest):
            return []
        headers.append(bytes(rest[:size]))
        rest = rest[size:]
    is_exact = not rest and len(headers) == count and tail_size == len(tail)
    return headers if is_exact else []


def _member_header_size(data: memoryview) -> int:
    """No field gives a member's header size. It ends after its name or options, and a NUL."""
    fields = SliceFields._make(SLICE.unpack_from(data))
    end = SLICE.size
    if fields.name_offset:
        end = max(end, fields.name_offset + fields.name_size + 1)
    if fields.options_offset:
        end = max(end, fields.options_offset + _OPTIONS.size)
        if end <= len(data):
            start, size = _OPTIONS.unpack_from(data, fields.options_offset)
            end = max(end, start + size + 1)
    return align_up(end, 8)


def stored_together(slices: Iterable[Slice]) -> list[tuple[Slice, ...]]:
    """Group the members of each concatenated slice. Any other slice is a group by itself."""
    groups = groupby(slices, key=lambda slice_: slice_.concatenation or slice_)
    return [tuple(group) for _, group in groups]


def decode_all(slices: Iterable[Slice]) -> Iterator[bytes]:
    """Yield the code of each slice. Members that follow one another are decompressed once."""
    for group in stored_together(slices):
        if concatenation := group[0].concatenation:
            whole = _decompress(group[0], concatenation.codec, concatenation.content_size)
            for member in group:
                yield whole[member.start : member.start + member.content_size]
        else:
            yield from map(decode, group)


def decode(slice_: Slice) -> bytes:
    """Return a slice's code, decompressed."""
    if slice_.concatenation:
        return next(decode_all([slice_]))
    if slice_.opaque:
        return slice_.payload.read()
    return _decompress(slice_, slice_.codec, slice_.content_size)


def _decompress(slice_: Slice, codec: Codec, size: int) -> bytes:
    try:
        return codecs.decode(codec, slice_.payload.read(), size)
    except MalformedError as error:
        error.message += f" ({slice_.label})"
        error.offset = slice_.payload.offset
        raise
