"""Build a small shared library from nothing, section by section."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from operator import itemgetter
from types import MappingProxyType

from wheelslim.formats.elf import dynamic as tags
from wheelslim.formats.elf import tables as elf
from wheelslim.formats.elf.detach import add_string
from wheelslim.formats.elf.tables import Header, Section, Segment, Symbol
from wheelslim.support.spans import Piece, align_up, total_size

WRITABLE = elf.PF_R | elf.PF_W
_SHT_GNU_HASH = 0x6FFFFFF6
_ENTRY = struct.Struct("<QQ")
_BLOOM_SHIFT = 26
# These libraries are fit for every control-flow protection: IBT and shadow stacks on x86-64, and
# BTI, PAC and GCS on aarch64. A loader may switch them off unless a library says so.
_PROPERTIES = {elf.EM_X86_64: (0xC0000002, 0b11), elf.EM_AARCH64: (0xC0000000, 0b111)}
_NOTE, _SYMBOLS, _STRINGS = 1, 3, 4  # section indices


class LibraryBuilder:
    """Appends sections, behind room for the program headers. `tables` give the machine."""

    symbols_index = _SYMBOLS

    def __init__(self, tables: elf.Tables, segment_count: int) -> None:
        self.size = tables.header_row.size + segment_count * tables.segment_row.size
        self.shift = 0  # from the offset of the next section to its address
        self.symbol_numbers: dict[str, int] = {}
        self._tables = tables
        self._rows = [Section(*[0] * 10)]
        self._contents: dict[Section, Sequence[Piece]] = {}
        self._symbols: dict[str, Symbol] = {}
        self._strings, self._names = bytearray(1), bytearray(1)
        self._labels: dict[str, int] = {}
        self._names_index = 0
        kind, bits = _PROPERTIES[tables.header.machine]
        note = struct.pack("<3I4s3I4x", 4, 16, 5, b"GNU", kind, 4, bits)
        self.add(".note.gnu.property", elf.SHT_NOTE, [note])

    def string(self, text: str) -> int:
        """The offset of a new dynamic string. All come before `add_symbol_tables`."""
        return add_string(self._strings, text.encode())

    def add(self, name: str, kind: int, pieces: Sequence[Piece], **fields: int) -> Section:
        """Append a loaded section. `fields` replace those of its row."""
        offset, size = align_up(self.size, fields.setdefault("alignment", 8)), total_size(pieces)
        address, label = offset + self.shift, self._label(name)
        row = Section(label, kind, elf.SHF_ALLOC, address, offset, size, 0, 0, 0, 0)
        self._rows.append(row._replace(**fields))
        self.fill(self._rows[-1], pieces)
        self.size = offset + size
        return self._rows[-1]

    def fill(self, row: Section, pieces: Sequence[Piece]) -> None:
        """Give a section other content of the same size."""
        self._contents[row] = pieces

    def add_symbol_tables(
        self, defined: Sequence[str], undefined: Mapping[str, int] = MappingProxyType({})
    ) -> list[tuple[int, int]]:
        """Returns the dynamic entries for them. `undefined` gives each binding and type."""
        order, hashes = _gnu_hash(defined, 1 + len(undefined))
        for number, name in enumerate([*undefined, *order], 1):
            self.symbol_numbers[name] = number
            self._symbols[name] = Symbol(self.string(name), undefined.get(name, 0), 0, 0, 0, 0)
        size = self._tables.symbol_row.size
        blank = [bytes(size * (1 + len(self._symbols)))]
        table = self.add(".gnu.hash", _SHT_GNU_HASH, [hashes], link=_SYMBOLS)
        symbols = self.add(".dynsym", elf.SHT_DYNSYM, blank, link=_STRINGS, info=1, entry_size=size)
        strings = self.add(".dynstr", elf.SHT_STRTAB, [bytes(self._strings)], alignment=1)
        return [
            (tags.DT_GNU_HASH, table.address),
            (tags.DT_STRTAB, strings.address),
            (tags.DT_SYMTAB, symbols.address),
            (tags.DT_STRSZ, strings.size),
            (tags.DT_SYMENT, size),
        ]

    def define(self, name: str, info: int, section: Section, address: int, size: int) -> None:
        """Say where a defined symbol lies."""
        index = self._rows.index(section)
        self._symbols[name] = Symbol(self._symbols[name].name, info, 0, index, address, size)

    def add_dynamic(self, entries: Sequence[tuple[int, int]]) -> Section:
        """Append the dynamic section, which older loaders write to."""
        rows = [_ENTRY.pack(*entry) for entry in (*entries, (0, 0))]
        fields = {"flags": elf.SHF_ALLOC | elf.SHF_WRITE, "entry_size": _ENTRY.size}
        return self.add(".dynamic", elf.SHT_DYNAMIC, rows, link=_STRINGS, **fields)

    def move_note(self) -> None:
        """Move the note, which is otherwise the first section, to the end of the file so far."""
        old = self._rows[_NOTE]
        offset = align_up(self.size, old.alignment)
        self._rows[_NOTE] = new = old._replace(offset=offset, address=offset + self.shift)
        self._contents[new] = self._contents.pop(old)
        self.size = offset + old.size

    def add_names(self, *later: str) -> None:
        """Append the names of the sections, and of those that are added `later`."""
        for name in (".shstrtab", *later):
            self._label(name)
        self._names_index = len(self._rows)
        self.add(".shstrtab", elf.SHT_STRTAB, [bytes(self._names)], flags=0, address=0, alignment=1)

    def usual_segments(self, dynamic: Section) -> list[Segment]:
        """The four program headers that follow the loaded segments."""
        return [
            segment_of(elf.PT_DYNAMIC, WRITABLE, dynamic, 8),
            segment_of(elf.PT_NOTE, elf.PF_R, self._rows[_NOTE], 8),
            segment_of(elf.PT_GNU_PROPERTY, elf.PF_R, self._rows[_NOTE], 8),
            Segment(elf.PT_GNU_STACK, WRITABLE, 0, 0, 0, 0, 0, 16),
        ]

    def finish(
        self,
        segments: Sequence[Segment],
        segment_table: int = 0,
        section_table: int = 0,
        abi: int = 0,
    ) -> list[Piece]:
        """The file. Without offsets for them, the header tables come first and last."""
        tables = self._tables
        header = Header(
            ident=(elf.MAGIC + bytes([2, 1, 1, abi])).ljust(16, b"\0"),
            type=elf.ET_DYN,
            machine=tables.header.machine,
            version=1,
            entry=0,
            phoff=segment_table or tables.header_row.size,
            shoff=section_table or align_up(self.size, 8),
            flags=0,
            ehsize=tables.header_row.size,
            phentsize=tables.segment_row.size,
            phnum=len(segments),
            shentsize=tables.section_row.size,
            shnum=len(self._rows),
            shstrndx=self._names_index,
        )
        symbols = [Symbol(*[0] * 6), *self._symbols.values()]
        self.fill(self._rows[_SYMBOLS], [tables.pack_symbols(symbols)])
        blocks = [(row.offset, pieces) for row, pieces in self._contents.items()]
        blocks += [(0, [tables.header_row.pack(*header)])]
        blocks += [(header.phoff, [tables.pack_segments(segments)])]
        blocks += [(header.shoff, [tables.pack_sections(self._rows)])]
        file: list[Piece] = []
        end = 0
        for offset, pieces in sorted(blocks, key=itemgetter(0)):
            file += [bytes(offset - end), *pieces]
            end = offset + total_size(pieces)
        return file

    def _label(self, name: str) -> int:
        if name not in self._labels:
            self._labels[name] = add_string(self._names, name.encode())
        return self._labels[name]


def segment_of(kind: int, flags: int, row: Section, alignment: int) -> Segment:
    """The program header that covers one section."""
    return Segment(kind, flags, row.offset, row.address, row.address, row.size, row.size, alignment)


def _gnu_hash(names: Sequence[str], first: int) -> tuple[list[str], bytes]:
    """The order that the symbols have to be in, and their hash table.

    `first` is the number of the first of them.
    """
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
    for number, code in enumerate((codes[name] for name in order), first):
        bloom[code // 64 % len(bloom)] |= 1 << code % 64 | 1 << (code >> _BLOOM_SHIFT) % 64
        if buckets[code % bucket_count]:
            chain[-1] &= ~1  # the lowest bit marks the last symbol of a bucket
        else:
            buckets[code % bucket_count] = number
        chain.append(code | 1)
    layout = f"<4I{len(bloom)}Q{bucket_count + len(chain)}I"
    sizes = bucket_count, first, len(bloom), _BLOOM_SHIFT
    return order, struct.pack(layout, *sizes, *bloom, *buckets, *chain)
