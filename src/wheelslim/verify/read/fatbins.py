"""The verifier's reader of CUDA fatbins."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from wheelslim.errors import MalformedError
from wheelslim.gpus.table import CAPABILITIES, NVIDIA
from wheelslim.support.spans import Span
from wheelslim.verify.gpus import Target
from wheelslim.verify.read.containers import Codec, Container, Slice

_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # magic, version, header size
_HEADER_SIZE = 16
_SLICE = struct.Struct("<H2xIQI4xHHI8xQQQ")
_USUAL_FORMAT = b"\x01\x01"  # at offset 2 of every slice that NVIDIA's tools write

_PTX, _CUBIN, _LTO_IR = 1, 2, 8
_CODEC_BITS, _SUFFIX_BITS = 0x2000 | 0x8000, 0x100000 | 0x200000
_CODECS: dict[int, Codec] = {0: "raw", 0x2000: "lz4", 0x8000: "zstd"}
_SUFFIXES = {0: "", 0x100000: "a", 0x200000: "f"}
_PLAIN_BITS = 0x1000053  # Blackwell's mark, Windows, Linux, debug, 64-bit
_EMPTIED_ZEROS = 256  # that follow the bare header of a fatbin which was emptied in place


def read_fatbin(data: Span) -> Container:
    """Read the fatbin that `data` starts with."""
    header = data.read(0, _HEADER_SIZE)
    if not header.startswith(_START):
        raise MalformedError("no fatbin starts here", offset=data.offset)
    span = data.part(0, _HEADER_SIZE + int.from_bytes(header[8:], "little"))
    slices, position = [], _HEADER_SIZE
    while position < len(span):
        slice_, length = _read_slice(span.part(position))
        slices.append(slice_)
        position += length
    return Container(NVIDIA, span, tuple(slices), alignment=8)


def _read_slice(data: Span) -> tuple[Slice, int]:
    """The slice that `data` starts with, and how many bytes it takes."""
    header = data.peek(0, 512)
    if len(header) < _SLICE.size:
        raise MalformedError("a slice is cut short", offset=data.offset)
    kind, header_size, room, packed, minor, major, number, flags, key, size = _SLICE.unpack_from(
        header
    )
    if header_size < _SLICE.size:
        raise MalformedError("a slice's header is cut short", offset=data.offset)
    payload, length = data.part(header_size, room), header_size + room
    header = header[:header_size] if header_size <= len(header) else data.read(0, header_size)
    codec, suffix = _CODECS.get(flags & _CODEC_BITS), _SUFFIXES.get(flags & _SUFFIX_BITS)
    is_code = kind in (_PTX, _CUBIN) and number > 0
    target = Target(NVIDIA, number, kind == _PTX, suffix or "") if is_code else None
    odd = key or flags & ~(_PLAIN_BITS | _CODEC_BITS | _SUFFIX_BITS) or header_size % 8 or room % 8
    if odd or not codec or suffix is None or not is_code or number not in CAPABILITIES:
        unknown = Slice(target, False, header, payload, room, holds_no_gpu_code=kind == _LTO_IR)
        return unknown, length
    if codec == "raw":
        size = room
    elif packed:
        payload = payload.part(0, packed)
    else:
        raise MalformedError("a compressed slice gives no size", offset=data.offset)
    # All but the three sizes and the codec's flag.
    other_flags = struct.pack("<Q", flags & ~_CODEC_BITS)
    identity = header[:8] + header[20:40] + other_flags + header[48:56] + header[64:]
    return Slice(target, True, identity, payload, size, codec, (major, minor)), length


def search_fatbins(data: Span) -> Iterator[Container]:
    """Find the fatbins among other bytes."""
    free_from = 0
    for position in data.find_all(_START):
        if position < free_from:
            continue
        try:
            fatbin = read_fatbin(data.part(position))
        except MalformedError:
            continue
        free_from = position + len(fatbin.span)
        if fatbin.slices:
            believable = all(slice_.identity[2:4] == _USUAL_FORMAT for slice_ in fatbin.slices)
        else:
            believable = data.peek(free_from, _EMPTIED_ZEROS).count(0) == _EMPTIED_ZEROS
        if believable:
            yield fatbin
