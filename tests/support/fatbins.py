"""Read and build CUDA fatbins, and list the targets of HIP bundles."""

import io
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass, field

import lz4.block
import zstandard
from elftools.elf.elffile import ELFFile

SIGNATURE = struct.pack("<IHH", 0xBA55ED50, 1, 16)
SLICE_HEADER = struct.Struct("<HHIQIIHHIIIQQQ")
PTX, CUBIN, LTO, TILE_IR, CONCATENATED = 1, 2, 8, 0x80, 0x100
OBFUSCATED = 0x10000

_KINDS = {"compute": PTX, "sm": CUBIN, "lto": LTO}
_CODECS = {"lz4": 0x2000, "zstd": 0x8000, "raw": 0}
_SUFFIXES = {"a": 0x100000, "f": 0x200000, "": 0}
_LINUX_64_BIT = 0x11


@dataclass(frozen=True)
class Slice:
    target: str
    codec: str
    # Decompressed, unless obfuscated. A raw slice does not record its exact size, so its content
    # includes the zeros that pad it to a multiple of 8.
    content: bytes = field(repr=False)
    kind: int
    flags: int
    stored: bytes = field(repr=False)  # header and payload, as `make_fatbin` takes them


def slices(library: bytes, section: str | None = None) -> list[list[Slice]]:
    """The slices of each fatbin in a file of any format, in file order, or in one ELF section.

    Fatbins are found by their signature, so unwrapped ones and stale copies show up too.
    """
    if section is not None:
        found = ELFFile(io.BytesIO(library)).get_section_by_name(section)
        library = found.data() if found else b""
    fatbins = []
    end = 0
    while (start := library.find(SIGNATURE, end)) >= 0:
        position = start + 16
        end = position + struct.unpack_from("<Q", library, start + 8)[0]
        assert end <= len(library), f"the fatbin at {start:#x} is cut short"
        fatbin = []
        while position < end:
            fatbin.append(_read_slice(library, position))
            position += len(fatbin[-1].stored)
        assert position == end, f"the slices overrun the fatbin at {start:#x}"
        fatbins.append(fatbin)
    return fatbins


def targets(library: bytes, section: str | None = None) -> list[list[str]]:
    return [[each.target for each in fatbin] for fatbin in slices(library, section)]


def _read_slice(data: bytes, start: int) -> Slice:
    fields = SLICE_HEADER.unpack_from(data, start)
    kind, _, header_size, size, packed_size, _, _, _, arch, _, _, flags, _, raw_size = fields
    assert header_size >= SLICE_HEADER.size, f"no slice header at {start:#x}"
    stored = data[start : start + header_size + size]
    content = stored[header_size:]
    codec = _named_by(flags, _CODECS)
    if codec == "lz4" and not flags & OBFUSCATED:
        content = lz4.block.decompress(content[:packed_size], uncompressed_size=raw_size)
    elif codec == "zstd" and not flags & OBFUSCATED:
        content = zstandard.decompress(content[:packed_size], max_output_size=raw_size)
    if codec != "raw" and not flags & OBFUSCATED:
        assert len(content) == raw_size, f"the slice at {start:#x} misstates its size"
    prefix = next((name for name, value in _KINDS.items() if value == kind), f"kind{kind}")
    target = f"{prefix}_{arch}{_named_by(flags, _SUFFIXES)}"
    return Slice(target, codec, content, kind, flags, stored)


def _named_by(flags: int, names: dict[str, int]) -> str:
    return next(name for name, bit in names.items() if flags & bit == bit)


def make_slice(
    target: str,
    content: bytes,
    codec: str = "raw",
    kind: int | None = None,
    flags: int = 0,
    version: tuple[int, int] | None = None,
    zstd_level: int = 1,
) -> bytes:
    """One slice. `flags` adds to the usual ones; `version` defaults to what CUDA 12.6 writes."""
    match = re.fullmatch(r"(sm|compute|lto)_(\d+)([af]?)", target)
    assert match, f"not a target: {target}"
    prefix, arch, suffix = match.groups()
    kind = _KINDS[prefix] if kind is None else kind
    major, minor = version or ((8, 5) if kind == PTX else (1, 7))
    flags |= _LINUX_64_BIT | _CODECS[codec] | _SUFFIXES[suffix]
    payload = content
    if codec == "lz4":
        payload = lz4.block.compress(content, store_size=False)
    elif codec == "zstd":
        payload = zstandard.compress(content, zstd_level)
    packed_size, raw_size = (0, 0) if codec == "raw" else (len(payload), len(content))
    payload += bytes(-len(payload) % 8)
    layout = (kind, 0x101, SLICE_HEADER.size, len(payload), packed_size, 0)
    header = SLICE_HEADER.pack(*layout, minor, major, int(arch), 0, 0, flags, 0, raw_size)
    return header + payload


def make_concatenated(members: Iterable[bytes], codec: str = "zstd") -> bytes:
    """One slice as nvcc --concat writes it, from raw slices as `make_slice` gives them."""
    table, content, count = b"", b"", 0
    for member in members:
        header_size = SLICE_HEADER.unpack_from(member)[2]
        table += member[:4] + struct.pack("<I", len(content)) + member[8:header_size]
        content += member[header_size:]
        count += 1
    tail = struct.pack("<II", count, 8 + len(table)) + table
    whole = make_slice("sm_0", content, codec, CONCATENATED, version=(0, 1))
    fields = list(SLICE_HEADER.unpack_from(whole))
    fields[2], fields[5] = SLICE_HEADER.size + len(tail), SLICE_HEADER.size
    return SLICE_HEADER.pack(*fields) + tail + whole[SLICE_HEADER.size :]


def make_fatbin(slices: Iterable[bytes]) -> bytes:
    body = b"".join(slices)
    return SIGNATURE + struct.pack("<Q", len(body)) + body


def bundle_targets(bundle: bytes) -> list[str]:
    """The device targets, such as "gfx90a:xnack-", of the HIP bundle that these bytes start."""
    if bundle.startswith(b"CCOB"):
        header_size = {1: 20, 2: 24, 3: 32}[bundle[4]]
        bundle = zstandard.ZstdDecompressor().decompressobj().decompress(bundle[header_size:])
    assert bundle.startswith(b"__CLANG_OFFLOAD_BUNDLE__"), "not a HIP bundle"
    names = []
    position = 32
    for _ in range(struct.unpack_from("<Q", bundle, 24)[0]):
        offset, size, length = struct.unpack_from("<QQQ", bundle, position)
        name = bundle[position + 24 : position + 24 + length].decode()
        position += 24 + length
        if not name.startswith("host-"):
            assert bundle[offset : offset + size].startswith(b"\x7fELF"), f"{name} has no code"
            names.append(name.partition("--")[2])
    return names
