"""The verifier's reader of CUDA fatbins, and of HIP bundles, plain or compressed (CCOB)."""

from __future__ import annotations

import hashlib
import math
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import zstandard
from blake3 import blake3

from wheelslim.errors import MalformedError
from wheelslim.gpus.table import AMD, CAPABILITIES, NVIDIA
from wheelslim.support import lz4_block
from wheelslim.support.limits import MAX_CONCATENATED, MAX_SLICE_BYTES
from wheelslim.support.spans import Span
from wheelslim.verify.gpus import Target, amd_target
from wheelslim.verify.read.device_elf import read_device_elf

Codec = Literal["raw", "lz4", "zstd"]

_FATBIN_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # magic, version, header size
_FATBIN_HEADER_SIZE = 16
_SLICE = struct.Struct("<H2xIQI4xHHI8xQQQ")
_USUAL_FORMAT = b"\x01\x01"  # at offset 2 of every slice that NVIDIA's tools write

_PTX, _CUBIN, _LTO_IR, _TILE_IR, _CONCATENATED = 1, 2, 8, 0x80, 0x100
_FIRST_MEMBER = 72  # its offset in a concatenated slice's header, after a count and a size
_CUBIN_OF_CUDA_13 = (1, 8)
_BUILT_FOR_A = b"\x02\x09\x01\x00"  # a record of .nv.compat
_HUGE_CUBIN = 32 * 2**20
_CODEC_BITS, _SUFFIX_BITS = 0x2000 | 0x8000, 0x100000 | 0x200000
_CODECS: dict[int, Codec] = {0: "raw", 0x2000: "lz4", 0x8000: "zstd"}
_SUFFIXES = {0: "", 0x100000: "a", 0x200000: "f"}
_PLAIN_BITS = 0x1000053  # Blackwell's mark, Windows, Linux, debug, 64-bit
_EMPTIED_ZEROS = 256  # that follow the bare header of a fatbin which was emptied in place

_BUNDLE, _CCOB = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_COUNT, _ENTRY = struct.Struct("<24xQ"), struct.Struct("<3Q")
_FORM = struct.Struct("<4xHH")  # version, method
# By version: the size of the whole (not in version 1), the plain size, and the start of its MD5.
_CCOB_HEADERS = {
    1: struct.Struct("<8xI8s"),
    2: struct.Struct("<8x2I8s"),
    3: struct.Struct("<8x2Q8s"),
}
_ZLIB, _ZSTD = 0, 1
_PAGE = 4096
_STEP = 2**15  # of compressed bytes, so that a wrong size is noticed before memory runs out
_MACHINE_CODE_ENTRY = re.compile(
    rb"hip(?:v4)?-amd(?:gcn|gpu[.0-9a-f]*)-amd-amdhsa-(?:unknown-)?-*(gfx[!-~]+)"
)
_SPIRV_ENTRY = re.compile(rb"hip(?:v4)?-spirv64-amd-amdhsa-(?:unknown-)?-*(amdgcnspirv)")


class Member(NamedTuple):
    """Where a slice lies in a concatenated slice, which compresses several as one."""

    whole: Span  # the concatenated slice, with its header
    start: int  # in the decoded payload
    total: int  # the size of the decoded payload


@dataclass(frozen=True, eq=False, slots=True)
class Slice:
    """The code for one target."""

    target: Target | None
    understood: bool  # if not, it must stay byte for byte
    identity: bytes  # all that its header says, but for how the content is stored
    stored: Span
    size: int  # of the content
    codec: Codec = "raw"
    version: tuple[int, int] = (0, 0)  # of the PTX ISA, or of the cubin format
    packed_digest: bytes = b""  # of the content, if a compressed bundle holds it
    holds_no_gpu_code: bool = False  # a bundle's host entry, or LTO-IR
    is_tile_ir: bool = False
    compat: bytes = b""  # the copy of .nv.compat that a cubin's header has, from sm_100 up
    member: Member | None = None  # if it is one, `stored` and `codec` are those of all members

    @property
    def label(self) -> str:
        """The target's name, for messages."""
        return str(self.target or "unknown")

    @property
    def is_bytecode(self) -> bool:
        """Whether it is Tile IR or SPIR-V. Neither is looked into, so neither may be stripped."""
        is_spirv = self.target is not None and self.target.vendor == AMD and self.target.ptx
        return self.is_tile_ir or is_spirv

    @property
    def is_compressed(self) -> bool:
        """Whether it is understood and lies compressed, by itself or with its bundle."""
        return self.understood and (self.codec != "raw" or bool(self.packed_digest and self.size))

    @property
    def memory(self) -> int:
        """About how many bytes it takes to decode it."""
        return self.size + len(self.stored) + (self.member.total if self.member else 0)

    def content(self) -> bytes:
        """The decoded cubin, PTX or code object."""
        if self.member:
            start = self.member.start
            return self._decoded(self.member.total)[start : start + self.size]
        return self._decoded(self.size)

    def _decoded(self, size: int) -> bytes:
        stored = self.stored.read()
        if self.codec == "raw":
            return stored
        fault = MalformedError(f"a {self.label} slice does not decompress to the size it claims")
        if size > MAX_SLICE_BYTES:
            raise fault
        try:
            if self.codec == "lz4":
                content = lz4_block.decompress(stored, size)
            else:
                decoder = zstandard.ZstdDecompressor(max_window_size=2**31)
                content = decoder.stream_reader(stored, read_across_frames=True).read(size + 1)
        except (lz4_block.Lz4Error, zstandard.ZstdError) as error:
            raise fault from error
        if len(content) != size:
            raise fault
        return content


@dataclass(frozen=True, eq=False, slots=True)
class Container:
    """The alternatives among which a driver picks one."""

    vendor: str
    span: Span
    slices: tuple[Slice, ...]
    alignment: int  # of the address that it may be moved to
    form: tuple[int, ...] = ()  # a compressed bundle's version and method, which must stay
    entry_alignment: int = 1  # that all of a bundle's entries have


def read_container(data: Span) -> Container:
    """Read the fatbin or the bundle that `data` starts with."""
    return read_bundle(data) if starts_bundle(data) else read_fatbin(data)


def read_fatbin(data: Span) -> Container:
    """Read the fatbin that `data` starts with."""
    header = data.read(0, _FATBIN_HEADER_SIZE)
    if not header.startswith(_FATBIN_START):
        raise MalformedError("no fatbin starts here", offset=data.offset)
    span = data.part(0, _FATBIN_HEADER_SIZE + int.from_bytes(header[8:], "little"))
    slices: list[Slice] = []
    position = _FATBIN_HEADER_SIZE
    while position < len(span):
        header, payload = _header_and_payload(span.part(position))
        whole = span.part(position, len(header) + len(payload))
        slices += _read_members(header, payload, whole) or [_read_slice(header, payload)]
        position += len(whole)
    if any(s.target and s.target.ptx and not s.is_tile_ir for s in slices):
        # Which of PTX and Tile IR a driver prefers is unknown, so the Tile IR has to stay.
        slices = [
            replace(s, understood=False) if s.is_tile_ir and not s.member else s for s in slices
        ]
    return Container(NVIDIA, span, tuple(map(_with_own_target, slices)), alignment=8)


def _header_and_payload(data: Span) -> tuple[bytes, Span]:
    """Return the header and the padded payload of the slice that `data` starts with."""
    header = data.peek(0, 512)
    if len(header) < _SLICE.size:
        raise MalformedError("a slice is cut short", offset=data.offset)
    _, header_size, room, *_ = _SLICE.unpack_from(header)
    if header_size < _SLICE.size:
        raise MalformedError("a slice's header is cut short", offset=data.offset)
    payload = data.part(header_size, room)
    header = header[:header_size] if header_size <= len(header) else data.read(0, header_size)
    return header, payload


def _is_stored_plainly(header: bytes) -> bool:
    """Return whether a slice has only known flags, no key, and sizes that keep the alignment."""
    _, header_size, room, *_, flags, key, _ = _SLICE.unpack_from(header)
    if key or flags & ~(_PLAIN_BITS | _CODEC_BITS | _SUFFIX_BITS) or header_size % 8 or room % 8:
        return False
    return flags & _CODEC_BITS in _CODECS and flags & _SUFFIX_BITS in _SUFFIXES


def _read_slice(header: bytes, payload: Span) -> Slice:
    kind, _, room, packed, minor, major, number, flags, _, size = _SLICE.unpack_from(header)
    target = None
    if kind in (_PTX, _CUBIN, _TILE_IR) and number > 0:
        target = Target(NVIDIA, number, kind != _CUBIN, _SUFFIXES.get(flags & _SUFFIX_BITS, ""))
    if not target or number not in CAPABILITIES or not _is_stored_plainly(header):
        return Slice(target, False, header, payload, room, holds_no_gpu_code=kind == _LTO_IR)
    codec = _CODECS[flags & _CODEC_BITS]
    if codec == "raw":
        size = room
    elif packed:
        payload = payload.part(0, packed)
    else:
        raise MalformedError("a compressed slice gives no size", offset=payload.offset)
    # All but the three sizes and the codec's flag.
    other_flags = struct.pack("<Q", flags & ~_CODEC_BITS)
    identity = header[:8] + header[20:40] + other_flags + header[48:56] + header[64:]
    return Slice(
        target,
        True,
        identity,
        payload,
        size,
        codec,
        (major, minor),
        is_tile_ir=kind == _TILE_IR,
        compat=_compat_copy(header) if kind == _CUBIN else b"",
    )


def _compat_copy(header: bytes) -> bytes:
    descriptor = int.from_bytes(header[20:24], "little")
    if not 0 < descriptor <= len(header) - 8:
        return b""
    start, length = struct.unpack_from("<II", header, descriptor)
    return header[start + 1 : start + 1 + length]  # an empty string comes first


def _read_members(header: bytes, payload: Span, whole: Span) -> list[Slice]:
    """Return the members of a concatenated slice. Empty unless all of them are understood."""
    kind, _, _, packed, *_, flags, _, total = _SLICE.unpack_from(header)
    if kind != _CONCATENATED or not _is_stored_plainly(header) or not flags & _CODEC_BITS:
        return []
    members = []
    for start, own_header in _member_headers(header, total):
        *_, own_flags, _, _ = _SLICE.unpack_from(own_header)
        if own_flags & _CODEC_BITS:
            return []
        alone = _read_slice(own_header, payload)
        if not alone.understood:
            return []
        members.append(
            replace(
                alone,
                stored=payload.part(0, packed),
                codec=_CODECS[flags & _CODEC_BITS],
                member=Member(whole, start, total),
            )
        )
    return members


def _member_headers(header: bytes, total: int) -> list[tuple[int, bytes]]:
    """Return each member's offset in the decoded payload, and its header as an ordinary slice.

    A member's header ends where the next starts, which is known by the offset that it gives.
    """
    found: list[tuple[int, bytes]] = []
    position, offset = _FIRST_MEMBER, 0
    while position + _SLICE.size <= len(header):
        _, own_offset, size, *_ = _SLICE.unpack_from(header, position)
        if own_offset != offset or offset + size >= 2**32 or len(found) == MAX_CONCATENATED:
            return []
        following = _USUAL_FORMAT + struct.pack("<I", offset + size)
        places = range(position + _SLICE.size, len(header), 8)
        end = next((p for p in places if header.startswith(following, p + 2)), len(header))
        own = header[position:end]
        found.append((offset, own[:4] + struct.pack("<I", len(own)) + own[8:]))
        position, offset = end, offset + size
    counts = struct.pack("<II", len(found), len(header) - _SLICE.size)
    is_exact = offset == total and header[_SLICE.size : _FIRST_MEMBER] == counts
    return found if is_exact else []


def _with_own_target(slice_: Slice) -> Slice:
    """Return the slice, with an `a` target if its cubin is built for one. Tile cubins hide that."""
    target = slice_.target
    if not slice_.understood or not target or target.ptx or target.suffix == "a":
        return slice_
    if target.number < 90:
        return slice_
    if target.number == 90 and (slice_.version < _CUBIN_OF_CUDA_13 or slice_.size > _HUGE_CUBIN):
        return slice_  # sm_90 and sm_90a serve the same GPUs, so it is not worth decoding
    records = slice_.compat or _compat_section(slice_)
    position = 0
    while record := records[position : position + 4]:
        if record == _BUILT_FOR_A:
            return replace(slice_, target=target._replace(suffix="a"))
        has_payload = record[0] == 4
        position += 4 + (int.from_bytes(record[2:], "little") if has_payload else 0)
    return slice_


def _compat_section(cubin: Slice) -> bytes:
    """Return a cubin's .nv.compat, or nothing if that cannot mark it as built for `a`."""
    try:
        content = cubin.content()
    except MalformedError:
        return b""  # it is reported when its content is compared
    elf = read_device_elf(content) if _BUILT_FOR_A in content else None
    if not elf:
        return b""
    return b"".join(elf.bytes_of(row) for row in elf.sections if row.name == b".nv.compat")


def search_fatbins(data: Span) -> Iterator[Container]:
    """Find the fatbins among other bytes."""
    free_from = 0
    for position in data.find_all(_FATBIN_START):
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


def starts_bundle(data: Span) -> bool:
    """Whether `data` starts like a bundle."""
    return data.peek(0, len(_BUNDLE)).startswith((_BUNDLE, _CCOB))


def read_bundle(data: Span) -> Container:
    """Read the bundle that `data` starts with."""
    if data.peek(0, len(_CCOB)) != _CCOB:
        return _read_plain_bundle(data)
    plain, length = _unpack(data)
    inner, span = _read_plain_bundle(Span.of_bytes(plain)), data.part(0, length)
    view, source = memoryview(plain), _Unpacking(span)
    slices = tuple(
        replace(
            entry,
            stored=Span(source, entry.stored.offset, entry.size),
            packed_digest=blake3(view[entry.stored.offset :][: entry.size]).digest(),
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


def _read_plain_bundle(data: Span) -> Container:
    if data.peek(0, len(_BUNDLE)) != _BUNDLE:
        raise MalformedError("no bundle starts here", offset=data.offset)
    (count,) = data.unpack(_COUNT)
    slices, position, end, alignment = [], _COUNT.size, 0, _PAGE
    for _ in range(count):
        offset, size, id_size = data.unpack(_ENTRY, position)
        entry_id = data.read(position + _ENTRY.size, id_size)
        position += _ENTRY.size + id_size
        end, alignment = max(end, offset + size), math.gcd(alignment, offset)
        match = _MACHINE_CODE_ENTRY.fullmatch(entry_id) or _SPIRV_ENTRY.fullmatch(entry_id)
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
    if version not in _CCOB_HEADERS or method not in (_ZLIB, _ZSTD):
        raise MalformedError("a compressed bundle has an unknown form", offset=data.offset)
    header = _CCOB_HEADERS[version]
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
    if len(plain) != size or hashlib.md5(plain, usedforsecurity=False).digest()[:8] != digest:
        raise fault
    return plain, len(data) if total else position - len(decoder.unused_data)
