"""The verifier's reader of cubins and AMD code objects, which are ELF files.

It unpacks the tables with `struct`, since pyelftools is too slow for a cubin's 70,000 sections.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

# NULL and NOBITS, then the global, local, shared and reserved memory of relocatable cubins.
_TYPES_WITHOUT_BYTES = frozenset({0, 8, 0x70000007, 0x70000009, 0x7000000A, 0x70000015})
_SYMBOL_TABLES = (2, 11)  # SHT_SYMTAB and SHT_DYNSYM
_SECTION_ROW, _SEGMENT_ROW = "IIWWWWIIWW", "IIWWWWWW"  # W is 4 or 8 bytes, by the file's class
_SHN_XINDEX = 0xFFFF  # the real index of the name table is in the first section's row
_EI_CLASS, _EI_DATA = 4, 5
_ELFCLASS64 = _ELFDATA2MSB = 2


class Header(NamedTuple):
    """The ELF header."""

    ident: bytes
    type: int
    machine: int
    version: int
    entry: int
    segments_at: int
    sections_at: int
    flags: int
    size: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    names_index: int


class Section(NamedTuple):
    """A row of the section table, with the section's name looked up."""

    name: bytes
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int

    @property
    def has_bytes(self) -> bool:
        """Whether the section's content is stored in the file."""
        return self.size > 0 and self.type not in _TYPES_WITHOUT_BYTES

    @property
    def is_debug(self) -> bool:
        """Whether only a debugger reads the section.

        This is False for .debug_frame, which is also needed to unwind the stack.
        """
        if b"debug_" not in self.name:
            return False
        name = self.name.removeprefix(b".nv.merc").removeprefix(b".rela").removeprefix(b".rel")
        is_frame = name in (b".debug_frame", b".nv_debug_frame")
        return name.startswith((b".debug_", b".nv_debug_")) and not is_frame


class Segment(NamedTuple):
    """A program header."""

    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int


class Symbol(NamedTuple):
    """A symbol, with its name looked up."""

    name: bytes
    info: int
    other: int
    section: int  # 0 if another file defines it


@dataclass(frozen=True)
class DeviceElf:
    """A parsed cubin or AMD code object."""

    content: memoryview
    header: Header
    sections: list[Section]
    segments: list[Segment]

    def bytes_of(self, section: Section) -> memoryview:
        """Return a section's bytes, without copying them."""
        size = section.size if section.has_bytes else 0
        return self.content[section.offset : section.offset + size]

    def symbols(self) -> Iterator[Symbol]:
        """Yield the symbols of every symbol table in the file."""
        for table in self.sections:
            if table.type in _SYMBOL_TABLES and table.link < len(self.sections):
                names = bytes(self.bytes_of(self.sections[table.link]))
                yield from read_symbols(self.header.ident, self.bytes_of(table), names)


def read_symbols(ident: bytes, table: bytes | memoryview, names: bytes) -> Iterator[Symbol]:
    """Yield the symbols of one ELF symbol table. `ident` is the file's first 16 bytes."""
    row = struct.Struct(_byte_order(ident) + ("IBBH16x" if _is_64_bit(ident) else "I8xBBH"))
    for name, info, other, section in row.iter_unpack(table[: len(table) // row.size * row.size]):
        yield Symbol(names[name : names.find(0, name)], info, other, section)


def read_device_elf(content: bytes) -> DeviceElf | None:
    """Parse a cubin or code object. Returns None unless it is an ELF file with sound tables."""
    if not content.startswith((b"\x7fELF\x01", b"\x7fELF\x02")):
        return None
    try:
        return _read(content)
    except (struct.error, IndexError, OverflowError):
        return None


def _byte_order(ident: bytes) -> str:
    return ">" if ident[_EI_DATA] == _ELFDATA2MSB else "<"


def _is_64_bit(ident: bytes) -> bool:
    return ident[_EI_CLASS] == _ELFCLASS64


def _read(content: bytes) -> DeviceElf | None:
    """Parse the ELF tables. Returns None if the file has no section table."""
    order = _byte_order(content)
    word = "Q" if _is_64_bit(content) else "I"
    view = memoryview(content)

    def rows(layout: str, start: int, count: int) -> list[tuple[int, ...]]:
        row = struct.Struct(order + layout.replace("W", word))
        found = list(row.iter_unpack(view[start : start + count * row.size]))
        if len(found) != count:
            raise struct.error("a table is cut short")
        return found

    header = Header._make(struct.unpack_from(f"{order}16s2HI3{word}I6H", content))
    if not header.sections_at:
        return None
    first = Section._make(*rows(_SECTION_ROW, header.sections_at, 1))
    table = rows(_SECTION_ROW, header.sections_at, header.section_count or first.size)
    names_index = first.link if header.names_index == _SHN_XINDEX else header.names_index
    strings = Section._make(table[names_index])
    names = content[strings.offset : strings.offset + strings.size]
    sections = [Section._make((names[at : names.find(0, at)], *rest)) for at, *rest in table]
    segments = rows(_SEGMENT_ROW, header.segments_at, header.segment_count)
    if not _is_64_bit(content):  # 32-bit files have the flags after the sizes
        segments = [(kind, flags, *rest, alignment) for kind, *rest, flags, alignment in segments]
    return DeviceElf(view, header, sections, [Segment._make(row) for row in segments])
