"""Write a shared library that holds containers of device code, and no code of its own."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from wheelslim.formats.elf import dynamic as tags
from wheelslim.formats.elf import tables as elf
from wheelslim.formats.elf.detach import add_string
from wheelslim.formats.elf.dynamic import ORIGIN
from wheelslim.formats.elf.library import Elf
from wheelslim.formats.elf.tables import Header, Section, Segment, Symbol
from wheelslim.formats.host import Host
from wheelslim.support.spans import Piece, align_up, total_size

_SHT_GNU_HASH = 0x6FFFFFF6
_SEGMENTS = 6
_ENTRY = struct.Struct("<QQ")
_BLOOM_SHIFT = 26
# Having no code, the library is fit for every control-flow protection: IBT and shadow stacks on
# x86-64, and BTI, PAC and GCS on aarch64. A loader may switch them off unless it says so.
_PROPERTIES = {elf.EM_X86_64: (0xC0000002, 0b11), elf.EM_AARCH64: (0xC0000000, 0b111)}
_NOTE, _HASH, _SYMBOLS, _STRINGS = range(1, 5)  # section indices; the containers' sections follow


class Exported(NamedTuple):
    """A container, with the symbol by which a host library finds it."""

    symbol: str
    section_name: str
    alignment: int
    pieces: Sequence[Piece]


class _Builder:
    """Appends sections. A loaded one has its offset for an address."""

    def __init__(self, start: int) -> None:
        self.size = start
        self.rows = [Section(*[0] * 10)]
        self.contents: dict[int, Sequence[Piece]] = {}
        self.names = bytearray(1)

    def add(self, name: str, kind: int, pieces: Sequence[Piece], **fields: int) -> Section:
        offset, size = align_up(self.size, fields.setdefault("alignment", 8)), total_size(pieces)
        label = add_string(self.names, name.encode())
        row = Section(label, kind, elf.SHF_ALLOC, offset, offset, size, 0, 0, 0, 0)._replace(
            **fields
        )
        self.contents[len(self.rows)] = pieces
        self.rows.append(row)
        self.size = row.end
        return row

    def pieces(self, start: int) -> list[Piece]:
        result: list[Piece] = []
        for index, pieces in self.contents.items():
            result += [bytes(self.rows[index].offset - start), *pieces]
            start = self.rows[index].end
        return result


def device_library(
    host: Host, soname: str, containers: Sequence[Exported], needed: Sequence[str]
) -> list[Piece]:
    """The bytes of a library for the machine of `host`, which must be detachable.

    `needed` are the sonames of further parts, which lie in the same folder. Of containers with
    the same symbol, the first is written.
    """
    assert isinstance(host, Elf)
    tables, page = host.tables, host.page_size
    unique: dict[str, Exported] = {}
    for container in containers:
        unique.setdefault(container.symbol, container)
    order, hash_table = _gnu_hash(list(unique))
    strings = bytearray(1)
    names = {name: add_string(strings, name.encode()) for name in order}
    entries = [(tags.DT_NEEDED, add_string(strings, name.encode())) for name in needed]
    entries += [(tags.DT_RUNPATH, add_string(strings, ORIGIN))] if needed else []
    entries.append((tags.DT_SONAME, add_string(strings, soname.encode())))

    headers_size = tables.header_row.size + _SEGMENTS * tables.segment_row.size
    builder, symbol_size = _Builder(headers_size), tables.symbol_row.size
    properties = _PROPERTIES[tables.header.machine]
    note = struct.pack("<3I4s3I4x", 4, 16, 5, b"GNU", properties[0], 4, properties[1])
    builder.add(".note.gnu.property", elf.SHT_NOTE, [note])
    builder.add(".gnu.hash", _SHT_GNU_HASH, [hash_table], link=_SYMBOLS)
    room = [bytes(symbol_size * (len(order) + 1))]
    builder.add(".dynsym", elf.SHT_DYNSYM, room, link=_STRINGS, info=1, entry_size=symbol_size)
    builder.add(".dynstr", elf.SHT_STRTAB, [bytes(strings)], alignment=1)
    symbols = _add_containers(builder, list(unique.values()))
    listed = [symbols[name]._replace(name=names[name]) for name in order]
    builder.contents[_SYMBOLS] = [bytes(symbol_size), tables.pack_symbols(listed)]

    read_only_size, rows = builder.size, builder.rows
    entries += [(tags.DT_GNU_HASH, rows[_HASH].address), (tags.DT_STRTAB, rows[_STRINGS].address)]
    entries += [(tags.DT_SYMTAB, rows[_SYMBOLS].address), (tags.DT_STRSZ, len(strings))]
    entries += [(tags.DT_SYMENT, symbol_size), (0, 0)]
    # Older loaders write to this. One page further in memory, it needs no padding in the file.
    dynamic = builder.add(
        ".dynamic",
        elf.SHT_DYNAMIC,
        [_ENTRY.pack(*entry) for entry in entries],
        flags=elf.SHF_ALLOC | elf.SHF_WRITE,
        address=align_up(builder.size, 8) + page,
        link=_STRINGS,
        entry_size=_ENTRY.size,
    )
    labels = bytes(builder.names) + b".shstrtab\0"
    builder.add(".shstrtab", elf.SHT_STRTAB, [labels], flags=0, address=0, alignment=1)

    writable = elf.PF_R | elf.PF_W
    segments = [
        Segment(elf.PT_LOAD, elf.PF_R, 0, 0, 0, read_only_size, read_only_size, page),
        _segment(elf.PT_LOAD, writable, dynamic, page),
        _segment(elf.PT_DYNAMIC, writable, dynamic, 8),
        _segment(elf.PT_NOTE, elf.PF_R, rows[_NOTE], 8),
        _segment(elf.PT_GNU_PROPERTY, elf.PF_R, rows[_NOTE], 8),
        Segment(elf.PT_GNU_STACK, writable, 0, 0, 0, 0, 0, 16),
    ]
    header = _header(tables, align_up(builder.size, 8), len(rows))
    head = [tables.header_row.pack(*header), tables.pack_segments(segments)]
    tail = [bytes(header.shoff - builder.size), tables.pack_sections(rows)]
    return [*head, *builder.pieces(headers_size), *tail]


def _add_containers(builder: _Builder, containers: Sequence[Exported]) -> dict[str, Symbol]:
    symbols = {}
    for name in dict.fromkeys(container.section_name for container in containers):
        held = [container for container in containers if container.section_name == name]
        alignment = max(container.alignment for container in held)
        start = cursor = align_up(builder.size, alignment)
        pieces: list[Piece] = []
        for container in held:
            address, size = align_up(cursor, container.alignment), total_size(container.pieces)
            pieces += [bytes(address - cursor), *container.pieces]
            symbol = Symbol(0, elf.GLOBAL_OBJECT, 0, len(builder.rows), address, size)
            symbols[container.symbol], cursor = symbol, address + size
        row = builder.add(name, elf.SHT_PROGBITS, pieces, alignment=alignment)
        assert row.address == start
    return symbols


def _segment(kind: int, flags: int, row: Section, alignment: int) -> Segment:
    return Segment(kind, flags, row.offset, row.address, row.address, row.size, row.size, alignment)


def _header(tables: elf.Tables, section_table: int, sections: int) -> Header:
    return Header(
        ident=(elf.MAGIC + b"\2\1\1").ljust(16, b"\0"),
        type=elf.ET_DYN,
        machine=tables.header.machine,
        version=1,
        entry=0,
        phoff=tables.header_row.size,
        shoff=section_table,
        flags=0,
        ehsize=tables.header_row.size,
        phentsize=tables.segment_row.size,
        phnum=_SEGMENTS,
        shentsize=tables.section_row.size,
        shnum=sections,
        shstrndx=sections - 1,
    )


def _gnu_hash(names: Sequence[str]) -> tuple[list[str], bytes]:
    """The order that the symbols have to be in, and their hash table."""
    codes = {}
    for name in names:
        code = 5381
        for byte in name.encode():
            code = (code * 33 + byte) & 0xFFFFFFFF
        codes[name] = code
    bucket_count = len(names) // 2 + 1
    # Every lookup of the host passes through this library, and the filter turns nearly all away.
    bloom = [0] * 2 ** (len(names) // 4).bit_length()
    order = sorted(names, key=lambda name: codes[name] % bucket_count)
    buckets = [0] * bucket_count
    chain: list[int] = []
    for number, code in enumerate((codes[name] for name in order), 1):
        bloom[code // 64 % len(bloom)] |= 1 << code % 64 | 1 << (code >> _BLOOM_SHIFT) % 64
        if buckets[code % bucket_count]:
            chain[-1] &= ~1  # the lowest bit marks the last symbol of a bucket
        else:
            buckets[code % bucket_count] = number
        chain.append(code | 1)
    layout = f"<4I{len(bloom)}Q{bucket_count + len(chain)}I"
    sizes = bucket_count, 1, len(bloom), _BLOOM_SHIFT
    return order, struct.pack(layout, *sizes, *bloom, *buckets, *chain)
