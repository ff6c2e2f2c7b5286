"""Build a small 64-bit shared library from scratch, one section at a time."""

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
# The GNU property that declares support for control-flow protection: IBT and shadow stacks on
# x86-64, and BTI, PAC and GCS on aarch64. A loader may switch them off if a library lacks it.
_PROPERTIES = {elf.EM_X86_64: (0xC0000002, 0b11), elf.EM_AARCH64: (0xC0000000, 0b111)}
_NT_GNU_PROPERTY_TYPE_0 = 5
_EV_CURRENT = 1
# The indices of the first sections. Callers add the symbol tables before any section of their own.
_NOTE = 1
_SYMBOLS = 3
_STRINGS = 4


class LibraryBuilder:
    """Builds a shared library by appending sections, for the same processor as the file `tables`.

    The new library starts with space for `segment_count` program headers, and then a GNU property
    note. Call `add_symbol_tables` before adding any other section, and call `finish` last.
    """

    symbols_index = _SYMBOLS

    def __init__(self, tables: elf.Tables, segment_count: int) -> None:
        self.size = tables.header_row.size + segment_count * tables.segment_row.size
        self.shift = 0  # the next section's address minus its file offset
        self.symbol_numbers: dict[str, int] = {}
        self._tables = tables
        self._rows = [elf.NULL_SECTION]
        self._contents: dict[Section, Sequence[Piece]] = {}
        self._symbols: dict[str, Symbol] = {}
        self._strings = bytearray(1)  # the content of .dynstr
        self._names = bytearray(1)  # the content of .shstrtab
        self._name_offsets: dict[str, int] = {}
        self._names_index = 0
        self.add(".note.gnu.property", elf.SHT_NOTE, [_property_note(tables.header.machine)])

    def string(self, text: str) -> int:
        """Add `text` to .dynstr and return its offset. Call this before `add_symbol_tables`."""
        return add_string(self._strings, text.encode())

    def add(self, name: str, kind: int, pieces: Sequence[Piece], **fields: int) -> Section:
        """Append a loaded section of the type `kind`, and return its header.

        `fields` override fields of that header, such as `flags` or `alignment`.
        """
        offset = align_up(self.size, fields.setdefault("alignment", 8))
        size = total_size(pieces)
        row = elf.NULL_SECTION._replace(
            name=self._name_offset(name),
            type=kind,
            flags=elf.SHF_ALLOC,
            address=offset + self.shift,
            offset=offset,
            size=size,
        )
        row = row._replace(**fields)
        self._rows.append(row)
        self.fill(row, pieces)
        self.size = offset + size
        return row

    def fill(self, row: Section, pieces: Sequence[Piece]) -> None:
        """Replace the content of a section that was added. Its size must stay the same."""
        self._contents[row] = pieces

    def add_symbol_tables(
        self, defined: Sequence[str], undefined: Mapping[str, int] = MappingProxyType({})
    ) -> list[tuple[int, int]]:
        """Append .gnu.hash, .dynsym and .dynstr, and return their entries for .dynamic.

        `undefined` maps each imported name to its `st_info`. Call `define` later for each name in
        `defined`.
        """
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
        """Set the `st_info`, section, address and size of a symbol that the library defines."""
        index = self._rows.index(section)
        self._symbols[name] = Symbol(self._symbols[name].name, info, 0, index, address, size)

    def add_dynamic(self, entries: Sequence[tuple[int, int]]) -> Section:
        """Append .dynamic with these (tag, value) entries, and return its header."""
        rows = [_ENTRY.pack(*entry) for entry in (*entries, (0, 0))]
        # Older loaders write to this section.
        fields = {"flags": elf.SHF_ALLOC | elf.SHF_WRITE, "entry_size": _ENTRY.size}
        return self.add(".dynamic", elf.SHT_DYNAMIC, rows, link=_STRINGS, **fields)

    def move_note(self) -> None:
        """Move the GNU property note from the start of the file to after the last section."""
        old = self._rows[_NOTE]
        offset = align_up(self.size, old.alignment)
        new = old._replace(offset=offset, address=offset + self.shift)
        self._rows[_NOTE] = new
        self._contents[new] = self._contents.pop(old)
        self.size = offset + old.size

    def add_names(self, *later: str) -> None:
        """Append .shstrtab. `later` must name every section that will be added after it."""
        for name in (".shstrtab", *later):
            self._name_offset(name)
        self._names_index = len(self._rows)
        self.add(".shstrtab", elf.SHT_STRTAB, [bytes(self._names)], flags=0, address=0, alignment=1)

    def usual_segments(self, dynamic: Section) -> list[Segment]:
        """Return the PT_DYNAMIC, PT_NOTE, PT_GNU_PROPERTY and PT_GNU_STACK program headers."""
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
        """Return the bytes of the finished library.

        `segment_table` is the file offset of the program headers, which by default follow the ELF
        header. `section_table` is the file offset of the section headers, which by default follow
        the last section. `abi` is the value of EI_OSABI.
        """
        tables = self._tables
        ident = elf.MAGIC + bytes([elf.ELFCLASS64, elf.ELFDATA2LSB, _EV_CURRENT, abi])
        header = Header(
            ident=ident.ljust(elf.EI_NIDENT, b"\0"),
            type=elf.ET_DYN,
            machine=tables.header.machine,
            version=_EV_CURRENT,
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
        symbols = [Symbol(0, 0, 0, 0, 0, 0), *self._symbols.values()]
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

    def _name_offset(self, name: str) -> int:
        """Return the offset of a section's name in .shstrtab, adding the name if it is new."""
        if name not in self._name_offsets:
            self._name_offsets[name] = add_string(self._names, name.encode())
        return self._name_offsets[name]


def _property_note(machine: int) -> bytes:
    """Return the note that declares support for the machine's control-flow protections."""
    property_type, features = _PROPERTIES[machine]
    name = b"GNU\0"
    content = struct.pack("<3I4x", property_type, 4, features)  # the features take 4 bytes
    return struct.pack("<3I", len(name), len(content), _NT_GNU_PROPERTY_TYPE_0) + name + content


def segment_of(kind: int, flags: int, row: Section, alignment: int) -> Segment:
    """Return a program header of the type `kind` that covers exactly the section `row`."""
    return Segment(kind, flags, row.offset, row.address, row.address, row.size, row.size, alignment)


def _gnu_hash(names: Sequence[str], first: int) -> tuple[list[str], bytes]:
    """Return `names` in the order that .dynsym must list them, and the content of .gnu.hash.

    `first` is the symbol index that the first of the returned names will have.
    """
    codes = {name: _hash_code(name) for name in names}
    bucket_count = len(names) // 2 + 1
    # Every symbol lookup of the host library passes through this one, so the Bloom filter is made
    # large enough to reject nearly all of them.
    bloom = [0] * 2 ** (len(names) // 4).bit_length()
    order = sorted(names, key=lambda name: codes[name] % bucket_count)
    buckets = [0] * bucket_count
    chain: list[int] = []
    for number, name in enumerate(order, first):
        code = codes[name]
        first_bit = code % 64
        second_bit = (code >> _BLOOM_SHIFT) % 64
        bloom[code // 64 % len(bloom)] |= (1 << first_bit) | (1 << second_bit)
        bucket = code % bucket_count
        if buckets[bucket]:
            chain[-1] &= ~1  # the lowest bit marks the last symbol of a bucket
        else:
            buckets[bucket] = number
        chain.append(code | 1)
    layout = f"<4I{len(bloom)}Q{bucket_count + len(chain)}I"
    header = (bucket_count, first, len(bloom), _BLOOM_SHIFT)
    return order, struct.pack(layout, *header, *bloom, *buckets, *chain)


def _hash_code(name: str) -> int:
    """Return the hash of a symbol's name, as .gnu.hash defines it."""
    code = 5381
    for byte in name.encode():
        code = (code * 33 + byte) & 0xFFFFFFFF
    return code
