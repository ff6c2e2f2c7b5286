"""The verifier's reader of CUDA fatbins, and of HIP bundles, plain or compressed (CCOB).

Both are "containers": lists of "slices", each with the code for one target such as sm_90 or gfx942.
A "concatenated" slice holds several slices, its members, which are compressed together.
"""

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
_SLICE = struct.Struct("<H2xIQI4xHHI8xQQQ")  # the layout of `_SliceHeader`
_USUAL_HEADER_LIMIT = 512  # bytes; a longer slice header takes a second read
_USUAL_FORMAT = b"\x01\x01"  # at offset 2 of every slice that NVIDIA's tools write

_PTX, _CUBIN, _LTO_IR, _TILE_IR, _CONCATENATED = 1, 2, 8, 0x80, 0x100
_FIRST_MEMBER = 72  # where the members' headers start in a concatenated slice's header
_CUBIN_OF_CUDA_13 = (1, 8)
_BUILT_FOR_A = b"\x02\x09\x01\x00"  # the record of .nv.compat that marks a target such as sm_90a
_RECORD_WITH_PAYLOAD = 4  # the first byte of a .nv.compat record that more bytes follow
_HUGE_CUBIN = 32 * 2**20
_CODEC_BITS, _SUFFIX_BITS = 0x2000 | 0x8000, 0x100000 | 0x200000
_CODECS: dict[int, Codec] = {0: "raw", 0x2000: "lz4", 0x8000: "zstd"}
_SUFFIXES = {0: "", 0x100000: "a", 0x200000: "f"}
_HARMLESS_BITS = (
    0x1000053  # flags that do not affect storage: Blackwell, Windows, Linux, debug, 64-bit
)
_EMPTIED_ZEROS = 256  # at least so many zeros follow the header of a fatbin emptied in place

_BUNDLE, _CCOB = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_COUNT = struct.Struct("<24xQ")  # a bundle's number of entries, after the magic
_ENTRY = struct.Struct("<3Q")  # the code's offset and size, and the length of the entry's id
_FORM = struct.Struct("<4xHH")  # version, method
# A compressed bundle's header, by version: its total size (not in version 1), the uncompressed
# size, and the first 8 bytes of the MD5 of the uncompressed bundle.
_CCOB_HEADERS = {
    1: struct.Struct("<8xI8s"),
    2: struct.Struct("<8x2I8s"),
    3: struct.Struct("<8x2Q8s"),
}
_ZLIB, _ZSTD = 0, 1
_PAGE = 4096
_STEP = 2**15  # bytes decompressed at a time, so that a wrong size cannot exhaust memory
_MACHINE_CODE_ENTRY = re.compile(
    rb"hip(?:v4)?-amd(?:gcn|gpu[.0-9a-f]*)-amd-amdhsa-(?:unknown-)?-*(gfx[!-~]+)"
)
_SPIRV_ENTRY = re.compile(rb"hip(?:v4)?-spirv64-amd-amdhsa-(?:unknown-)?-*(amdgcnspirv)")


class _SliceHeader(NamedTuple):
    """The fields that the verifier reads from the header of a fatbin's slice."""

    kind: int
    header_size: int
    padded_size: int  # of the payload that follows the header
    compressed_size: int
    minor_version: int
    major_version: int
    capability: int  # as in 90 for sm_90
    flags: int
    key: int  # non-zero if the payload is obfuscated
    decoded_size: int

    @classmethod
    def parse(cls, data: bytes, offset: int = 0) -> _SliceHeader:
        return cls._make(_SLICE.unpack_from(data, offset))

    @property
    def has_known_storage(self) -> bool:
        """Whether the slice has only known flags, is not obfuscated, and is padded to 8 bytes."""
        unknown_flags = self.flags & ~(_HARMLESS_BITS | _CODEC_BITS | _SUFFIX_BITS)
        if self.key or unknown_flags or self.header_size % 8 or self.padded_size % 8:
            return False
        return self.flags & _CODEC_BITS in _CODECS and self.flags & _SUFFIX_BITS in _SUFFIXES


class Member(NamedTuple):
    """The position of a slice inside a concatenated slice, which compresses several as one."""

    whole: Span  # the concatenated slice, with its header
    start: int  # in the decoded payload
    total: int  # the size of the decoded payload


@dataclass(frozen=True, eq=False, slots=True)
class Slice:
    """One entry of a fatbin or HIP bundle, usually the code for one target."""

    target: Target | None
    understood: bool  # if False, the slice must be kept byte for byte
    identity: bytes  # its header without the sizes and the codec, which re-encoding may change
    stored: Span  # the payload, which may be compressed
    size: int  # of the decoded content
    codec: Codec = "raw"
    version: tuple[int, int] = (0, 0)  # of the PTX ISA, or of the cubin format
    packed_digest: bytes = b""  # the content's BLAKE3 hash, if it lies in a compressed bundle
    holds_no_gpu_code: bool = False  # a bundle's host entry, or LTO-IR
    is_tile_ir: bool = False
    compat: bytes = b""  # the copy of .nv.compat that a cubin's header has, from sm_100 up
    member: Member | None = None  # if set, `stored` and `codec` describe all members together

    @property
    def label(self) -> str:
        """The name of the slice's target for messages, such as "sm_90" or "unknown"."""
        return str(self.target or "unknown")

    @property
    def is_bytecode(self) -> bool:
        """Whether the slice is Tile IR or SPIR-V, which wheelslim cannot parse or strip."""
        is_spirv = self.target is not None and self.target.vendor == AMD and self.target.ptx
        return self.is_tile_ir or is_spirv

    @property
    def is_compressed(self) -> bool:
        """Whether the slice is understood, and is compressed by itself or with its bundle."""
        return self.understood and (self.codec != "raw" or bool(self.packed_digest and self.size))

    @property
    def memory(self) -> int:
        """Roughly how many bytes of memory it takes to decode the slice."""
        return self.size + len(self.stored) + (self.member.total if self.member else 0)

    def content(self) -> bytes:
        """Return the decompressed cubin, PTX or code object, or raise MalformedError."""
        if self.member:
            start = self.member.start
            return self._decoded(self.member.total)[start : start + self.size]
        return self._decoded(self.size)

    def _decoded(self, size: int) -> bytes:
        """Decompress the stored bytes, which must give exactly `size` bytes."""
        stored = self.stored.read()
        if self.codec == "raw":
            return stored
        fault = MalformedError(f"a {self.label} slice does not decompress to its stated size")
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
    """A CUDA fatbin or a HIP bundle: a list of slices, of which the driver loads one."""

    vendor: str
    span: Span
    slices: tuple[Slice, ...]
    alignment: int  # if the container moves, its new address must be a multiple of this
    form: tuple[int, ...] = ()  # a compressed bundle's version and method; no edit may change them
    entry_alignment: int = 1  # the alignment that all code objects in a bundle share


def read_container(data: Span) -> Container:
    """Read the fatbin or the bundle that `data` starts with."""
    return read_bundle(data) if starts_bundle(data) else read_fatbin(data)


def read_fatbin(data: Span) -> Container:
    """Read the fatbin that `data` starts with."""
    header = data.read(0, _FATBIN_HEADER_SIZE)
    if not header.startswith(_FATBIN_START):
        raise MalformedError("the expected fatbin header is missing", offset=data.offset)
    span = data.part(0, _FATBIN_HEADER_SIZE + int.from_bytes(header[8:], "little"))
    slices: list[Slice] = []
    position = _FATBIN_HEADER_SIZE
    while position < len(span):
        header, payload = _header_and_payload(span.part(position))
        whole = span.part(position, len(header) + len(payload))
        slices += _read_members(header, payload, whole) or [_read_slice(header, payload)]
        position += len(whole)
    has_ptx = any(s.target and s.target.ptx and not s.is_tile_ir for s in slices)
    if has_ptx:
        # We do not know whether a driver prefers PTX or Tile IR, so the Tile IR must be kept.
        slices = [
            replace(s, understood=False) if s.is_tile_ir and not s.member else s for s in slices
        ]
    return Container(NVIDIA, span, tuple(map(_with_own_target, slices)), alignment=8)


def _header_and_payload(data: Span) -> tuple[bytes, Span]:
    """Return the header and the padded payload of the slice that `data` starts with."""
    start = data.peek(0, _USUAL_HEADER_LIMIT)
    if len(start) < _SLICE.size:
        raise MalformedError("a fatbin's last slice is cut short", offset=data.offset)
    fields = _SliceHeader.parse(start)
    size = fields.header_size
    if size < _SLICE.size:
        raise MalformedError("the header of a fatbin slice is cut short", offset=data.offset)
    payload = data.part(size, fields.padded_size)
    header = start[:size] if size <= len(start) else data.read(0, size)
    return header, payload


def _read_slice(header: bytes, payload: Span) -> Slice:
    """Read a single slice. Its `understood` is False if its kind, GPU or storage is unknown."""
    fields = _SliceHeader.parse(header)
    target = None
    if fields.kind in (_PTX, _CUBIN, _TILE_IR) and fields.capability > 0:
        suffix = _SUFFIXES.get(fields.flags & _SUFFIX_BITS, "")
        target = Target(NVIDIA, fields.capability, fields.kind != _CUBIN, suffix)
    if not target or fields.capability not in CAPABILITIES or not fields.has_known_storage:
        is_lto_ir = fields.kind == _LTO_IR
        return Slice(
            target, False, header, payload, fields.padded_size, holds_no_gpu_code=is_lto_ir
        )
    codec = _CODECS[fields.flags & _CODEC_BITS]
    if codec == "raw":
        size = fields.padded_size
    elif fields.compressed_size:
        size = fields.decoded_size
        payload = payload.part(0, fields.compressed_size)
    else:
        raise MalformedError("a compressed fatbin slice has a size of 0", offset=payload.offset)
    # The identity leaves out the padded, compressed and decoded sizes, and the codec's flag.
    other_flags = struct.pack("<Q", fields.flags & ~_CODEC_BITS)
    identity = header[:8] + header[20:40] + other_flags + header[48:56] + header[64:]
    return Slice(
        target,
        True,
        identity,
        payload,
        size,
        codec,
        (fields.major_version, fields.minor_version),
        is_tile_ir=fields.kind == _TILE_IR,
        compat=_compat_copy(header) if fields.kind == _CUBIN else b"",
    )


def _compat_copy(header: bytes) -> bytes:
    """Return the copy of .nv.compat in a cubin slice's header, or b"" if there is none."""
    descriptor = int.from_bytes(header[20:24], "little")
    if not 0 < descriptor <= len(header) - 8:
        return b""
    start, length = struct.unpack_from("<II", header, descriptor)
    return header[start + 1 : start + 1 + length]  # an empty string comes first


def _read_members(header: bytes, payload: Span, whole: Span) -> list[Slice]:
    """Return the slices inside a concatenated slice, which compresses several as one.

    Return an empty list if this is not a concatenated slice, or if any slice inside it has an
    unknown format.
    """
    fields = _SliceHeader.parse(header)
    codec_bits = fields.flags & _CODEC_BITS
    if fields.kind != _CONCATENATED or not fields.has_known_storage or not codec_bits:
        return []
    members = []
    for start, own_header in _member_headers(header, fields.decoded_size):
        if _SliceHeader.parse(own_header).flags & _CODEC_BITS:
            return []
        alone = _read_slice(own_header, payload)
        if not alone.understood:
            return []
        members.append(
            replace(
                alone,
                stored=payload.part(0, fields.compressed_size),
                codec=_CODECS[codec_bits],
                member=Member(whole, start, fields.decoded_size),
            )
        )
    return members


def _member_headers(header: bytes, total: int) -> list[tuple[int, bytes]]:
    """Return the offset and the header of each slice in a group that was compressed as one.

    The offsets are in the decompressed data, and the headers are converted to the ordinary layout.
    The list is empty unless the slices exactly fill the `total` bytes of that data.
    """
    found: list[tuple[int, bytes]] = []
    position = _FIRST_MEMBER
    offset = 0
    while position + _SLICE.size <= len(header):
        fields = _SliceHeader.parse(header, position)
        # A member's header holds its offset where an ordinary header holds its own size.
        stated_offset = fields.header_size
        next_offset = offset + fields.padded_size
        if stated_offset != offset or next_offset >= 2**32 or len(found) == MAX_CONCATENATED:
            return []
        # So this header ends where the next one starts, which is recognised by its offset.
        next_start = _USUAL_FORMAT + struct.pack("<I", next_offset)
        candidates = range(position + _SLICE.size, len(header), 8)
        end = next((at for at in candidates if header.startswith(next_start, at + 2)), len(header))
        own = header[position:end]
        found.append((offset, own[:4] + struct.pack("<I", len(own)) + own[8:]))
        position = end
        offset = next_offset
    counts = struct.pack("<II", len(found), len(header) - _SLICE.size)
    is_exact = offset == total and header[_SLICE.size : _FIRST_MEMBER] == counts
    return found if is_exact else []


def _with_own_target(slice_: Slice) -> Slice:
    """Return the slice with its target corrected, if its header omits an `a` as in sm_120a.

    CUDA Tile writes such headers. The `a` is then recorded only in the cubin's .nv.compat section.
    """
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
        position += 4
        if record[0] == _RECORD_WITH_PAYLOAD:
            position += int.from_bytes(record[2:], "little")
    return slice_


def _compat_section(cubin: Slice) -> bytes:
    """Return a cubin's .nv.compat section, which says whether its target is like sm_120a.

    Return b"" if the cubin is unreadable, or if a quick search of its bytes rules out the `a`.
    """
    try:
        content = cubin.content()
    except MalformedError:
        return b""  # the fault is reported later, when the content is compared
    elf = read_device_elf(content) if _BUILT_FOR_A in content else None
    if not elf:
        return b""
    return b"".join(elf.bytes_of(row) for row in elf.sections if row.name == b".nv.compat")


def search_fatbins(data: Span) -> Iterator[Container]:
    """Search arbitrary bytes for fatbins, and yield each one that is well-formed and plausible."""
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
    """Return whether `data` starts with the magic of a plain or a compressed HIP bundle."""
    return data.peek(0, len(_BUNDLE)).startswith((_BUNDLE, _CCOB))


def read_bundle(data: Span) -> Container:
    """Read the plain or compressed HIP bundle that `data` starts with."""
    if data.peek(0, len(_CCOB)) != _CCOB:
        return _read_plain_bundle(data)
    plain, length = _unpack(data)
    inner = _read_plain_bundle(Span.of_bytes(plain))
    span = data.part(0, length)
    source = _Unpacking(span)
    slices = []
    for entry in inner.slices:
        offset = entry.stored.offset
        digest = blake3(memoryview(plain)[offset : offset + entry.size]).digest()
        slices.append(replace(entry, stored=Span(source, offset, entry.size), packed_digest=digest))
    return replace(inner, span=span, slices=tuple(slices), form=data.unpack(_FORM))


@dataclass(frozen=True)
class _Unpacking:
    """The content of a compressed bundle. Each read decompresses it again, to save memory."""

    bundle: Span

    def read(self, offset: int, size: int) -> bytes:
        plain, _ = _unpack(self.bundle)
        return plain[offset : offset + size]


def _read_plain_bundle(data: Span) -> Container:
    """Read the uncompressed HIP bundle that `data` starts with."""
    if data.peek(0, len(_BUNDLE)) != _BUNDLE:
        raise MalformedError("the expected HIP bundle header is missing", offset=data.offset)
    (count,) = data.unpack(_COUNT)
    slices = []
    position = _COUNT.size
    end = 0
    alignment = _PAGE
    for _ in range(count):
        offset, size, id_size = data.unpack(_ENTRY, position)
        entry_id = data.read(position + _ENTRY.size, id_size)
        position += _ENTRY.size + id_size
        end = max(end, offset + size)
        alignment = math.gcd(alignment, offset)
        match = _MACHINE_CODE_ENTRY.fullmatch(entry_id) or _SPIRV_ENTRY.fullmatch(entry_id)
        target = amd_target(match[1].decode()) if match else None
        stored = data.part(offset, size)
        is_host = entry_id.startswith(b"host-")
        slices.append(
            Slice(target, bool(target), entry_id, stored, size, holds_no_gpu_code=is_host)
        )
    span = data.part(0, max(end, position))
    return Container(AMD, span, tuple(slices), _PAGE, entry_alignment=alignment)


def _unpack(data: Span) -> tuple[bytes, int]:
    """Decompress the bundle that `data` starts with. Returns its content and its stored size."""
    version, method = data.unpack(_FORM)
    if version not in _CCOB_HEADERS or method not in (_ZLIB, _ZSTD):
        message = "a compressed HIP bundle has an unknown version or compression method"
        raise MalformedError(message, offset=data.offset)
    header = _CCOB_HEADERS[version]
    *total_size, size, digest = data.unpack(header)
    if total_size:
        data = data.part(0, *total_size)
    zstd = zstandard.ZstdDecompressor(max_window_size=2**31)
    decoder = zstd.decompressobj() if method == _ZSTD else zlib.decompressobj()
    message = "a HIP bundle does not decompress to the size and hash in its header"
    fault = MalformedError(message, offset=data.offset)
    parts = []
    produced = 0
    position = header.size
    try:
        while not decoder.eof:
            chunk = data.peek(position, _STEP)
            if not chunk or produced > min(size, MAX_SLICE_BYTES):
                raise fault
            parts.append(decoder.decompress(chunk))
            produced += len(parts[-1])
            position += len(chunk)
    except (zlib.error, zstandard.ZstdError) as error:
        raise fault from error
    plain = b"".join(parts)
    if len(plain) != size or hashlib.md5(plain, usedforsecurity=False).digest()[:8] != digest:
        raise fault
    stored_size = len(data) if total_size else position - len(decoder.unused_data)
    return plain, stored_size
