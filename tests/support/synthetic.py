"""Made-up device code: fatbins, cubins and HIP bundles, and ways to damage it."""

import hashlib
import random
import struct
import zlib
from collections.abc import Mapping, Sequence

import zstandard

from support.fatbins import make_fatbin, make_slice

HOST_ENTRY = "host-x86_64-unknown-linux-gnu-"


def code(seed: object, size: int = 2048) -> bytes:
    """Incompressible bytes that differ for each seed."""
    return random.Random(str(seed)).randbytes(size)


def fatbin_of(*targets: str, seed: object = "", size: int = 2048) -> bytes:
    return make_fatbin(make_slice(each, code((seed, each), size)) for each in targets)


def patched(data: bytes, offset: int, new: bytes) -> bytes:
    assert 0 <= offset <= len(data) - len(new)
    return data[:offset] + new + data[offset + len(new) :]


def flipped(data: bytes, offset: int) -> bytes:
    return patched(data, offset, bytes([data[offset] ^ 0x55]))


def make_cubin(sections: Sequence[tuple[str, bytes]]) -> bytes:
    """A relocatable cubin, with ELF's extended numbering when it has that many sections."""
    names, body, rows = bytearray(b"\0.shstrtab\0"), bytearray(64), []
    for name, content in sections:
        rows.append((len(names), 1, len(body), len(content)))
        names += name.encode() + b"\0"
        body += content + bytes(-len(content) % 8)
    rows.append((1, 3, len(body), len(names)))
    body += names + bytes(-len(names) % 8)
    count = len(rows) + 1
    many = count >= 0xFF00
    row = struct.Struct("<IIQQQQIIQQ")
    table = row.pack(0, 0, 0, 0, 0, count * many, (count - 1) * many, 0, 0, 0)
    table += b"".join(row.pack(n, kind, 0, 0, at, size, 0, 0, 8, 0) for n, kind, at, size in rows)
    body[:64] = struct.pack(
        "<16sHHIQQQI6H",
        *(b"\x7fELF\x02\x01\x01", 1, 190, 126, 0, 0, len(body), 0, 64, 56, 0, 64),
        *((0, 0xFFFF) if many else (count, count - 1)),
    )
    return bytes(body) + table


def bundle_of(*targets: str, version: int = 0, method: int = 1) -> bytes:
    """A plain HIP bundle, or a compressed one of this version and method (0 zlib, 1 zstd)."""
    entries = {HOST_ENTRY: b""}
    entries |= {f"hipv4-amdgcn-amd-amdhsa--{t}": b"\x7fELF" + code(t, 6000) for t in targets}
    plain = plain_bundle(entries)
    if not version:
        return plain
    frame = (zstandard if method else zlib).compress(plain, 1)
    digest = hashlib.md5(plain).digest()[:8]
    sizes = {
        1: struct.pack("<I", len(plain)),
        2: struct.pack("<II", 24 + len(frame), len(plain)),
        3: struct.pack("<QQ", 32 + len(frame), len(plain)),
    }
    return b"CCOB" + struct.pack("<HH", version, method) + sizes[version] + digest + frame


def plain_bundle(entries: Mapping[str, bytes]) -> bytes:
    table, body = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(entries)), b""
    for name, content in entries.items():
        body += bytes(-len(body) % 4096)
        table += struct.pack("<QQQ", 4096 + len(body), len(content), len(name)) + name.encode()
        body += content
    return table.ljust(4096, b"\0") + body


def bundle_entries(bundle: bytes) -> dict[str, bytes]:
    """The entries of the bundle that these bytes start, with a compressed one's header checked."""
    if bundle.startswith(b"CCOB"):
        header = struct.Struct({1: "<8xI8s", 2: "<8xII8s", 3: "<8xQQ8s"}[bundle[4]])
        *total, size, digest = header.unpack_from(bundle)
        stream = (zstandard.ZstdDecompressor() if bundle[6] else zlib).decompressobj()
        plain = stream.decompress(bundle[header.size :])
        assert total in ([], [len(bundle) - len(stream.unused_data)])
        assert (size, digest) == (len(plain), hashlib.md5(plain).digest()[:8])
        bundle = plain
    entries, position = {}, 32
    for _ in range(struct.unpack_from("<Q", bundle, 24)[0]):
        offset, size, length = struct.unpack_from("<QQQ", bundle, position)
        position += 24 + length
        entries[bundle[position - length : position].decode()] = bundle[offset : offset + size]
    return entries
