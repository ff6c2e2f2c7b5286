"""Object files and static archives: what refers to their device code, and how to edit them.

Sections keep their numbers and symbols their order, so groups and extended section numbers need
no change. Offsets are those of the file on disk, which may be an archive.
"""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats import ar
from wheelslim.formats.binary import (
    Binary,
    Edit,
    EditOutcome,
    Patched,
    Region,
    Wrapper,
    find_wrappers,
)
from wheelslim.formats.cuts import Cuts
from wheelslim.formats.elf import sections as elf_sections
from wheelslim.formats.elf.pointers import WRAPPER_SECTIONS
from wheelslim.formats.elf.segments import PAGE
from wheelslim.formats.elf.tables import (
    EM_AARCH64,
    EM_X86_64,
    SHF_ALLOC,
    SHN_LORESERVE,
    SHN_XINDEX,
    SHT_PROGBITS,
    SHT_REL,
    SHT_RELA,
    SHT_SYMTAB,
    SHT_SYMTAB_SHNDX,
    Symbol,
    Tables,
)
from wheelslim.formats.references import pins
from wheelslim.support.spans import Piece, Span, gaps, stream, write_file

THIN_ARCHIVE = "it is a thin static archive, which only names its objects"
_IDENTITY = struct.Struct("<6s10xHH")
_WIDE_AND_LITTLE, _ET_REL = b"\x7fELF\2\1", 1
_ABSOLUTE_RELOCATIONS = {EM_X86_64: 1, EM_AARCH64: 257, 21: 38}  # the last is POWER's
_RELOCATION, _ADDEND = struct.Struct("<QIIq"), struct.Struct("<q")
_OTHER_RELOCATIONS = (SHT_REL, 20, 0x40000014)  # with both numbers of LLVM's CREL
_LTO_SECTIONS, _BITCODE = (b".gnu.lto_", b".llvm.lto"), b"BC\xc0\xde"
_REGISTRATIONS = (b"__cudaRegister", b"__hipRegister")
_IN_LTO_DATA = (
    "its host compiler's LTO data holds device code, which cannot be edited and which an LTO link "
    "uses; repair the linked library, or compile without -flto"
)


class Unlinked(Binary):
    """The ELF objects in a file. Its other members, and all host debug info, stay as they are."""

    is_linked = False
    links_elsewhere = True

    def __init__(self, data: Span) -> None:
        self.data = data
        self._members: list[ar.Member] = []
        self._index: list[ar.IndexEntry] = []
        self._objects: list[ElfObject] = []
        contents, head = [data], data.peek(0, len(ar.MAGIC))
        if head == ar.THIN_MAGIC:
            self.why_left_alone = THIN_ARCHIVE
            return
        if head == ar.MAGIC:
            self._members = list(ar.read_members(data))
            if ar.is_for_windows(self._members):
                self.why_left_alone = "it is a static archive for Windows"
                return
            self._index = ar.read_index(self._members)
            contents = [member.data for member in self._members]
        objects = list(map(ElfObject, filter(is_object, contents)))
        self._objects = [unit for unit in objects if unit.is_editable]
        if head != ar.MAGIC and not self._objects:
            self.why_left_alone = "it is an object file of a form that is not edited"
        bitcode = (part for part in contents if part.peek(0, len(_BITCODE)) == _BITCODE)
        if any(unit.has_code_in_lto_data for unit in objects) or any(map(_registers, bitcode)):
            self.why_left_alone = _IN_LTO_DATA
        self.device_regions = [region for unit in self._objects for region in unit.device_regions]
        self.wrappers = [wrapper for unit in self._objects for wrapper in unit.wrappers]
        self.pinned = frozenset(offset for unit in self._objects for offset in unit.pinned)
        self.is_arm = any(unit.tables.header.machine == EM_AARCH64 for unit in self._objects)

    def host_data(self) -> Iterable[tuple[int, int]]:
        return (place for unit in self._objects for place in unit.host_data)

    def write(self, edit: Edit, path: Path) -> EditOutcome:
        edited = Patched(self.data, edit.patches)
        cuts = Cuts(cut for unit in self._objects for cut in unit.cuts(edit))
        patches = [patch for unit in self._objects for patch in unit.patches(edit, edited, cuts)]
        # Cuts are multiples of eight, so the members keep their padding and alignment.
        for member in self._members:
            start, end = cuts.moved(member.start), cuts.moved(member.end)
            if end - start < member.end - member.start:
                patches.append(member.resized(start, end))
        patches += [(place, word.pack(cuts.moved(member))) for place, word, member in self._index]
        write_file(path, stream(cuts.apply(Patched(edited, patches), len(self.data))))
        freed = sum(region.size - size for region, size in edit.used.items())
        return EditOutcome(zeroed=freed - cuts.size)


class _Reference(NamedTuple):
    """A relocation whose symbol lies in a device section."""

    addend_place: int
    base: int  # the symbol's value
    addend: int


class _DeviceSection(NamedTuple):
    region: Region
    symbols: dict[int, Symbol]  # by the offset of their rows
    references: list[_Reference]
    wrapped: set[int]  # positions in the section


def is_object(data: Span) -> bool:
    """Whether this is an object for a machine that drives GPUs."""
    ident, kind, machine = _IDENTITY.unpack(data.peek(0, _IDENTITY.size).ljust(_IDENTITY.size))
    return (ident, kind) == (_WIDE_AND_LITTLE, _ET_REL) and machine in _ABSOLUTE_RELOCATIONS


def _registers(symbols: Span) -> bool:
    """Whether these names include the runtime's functions that take device code."""
    return any(next(symbols.find_all(name), None) is not None for name in _REGISTRATIONS)


class ElfObject:
    """An object, of which only the device code is ever edited."""

    def __init__(self, data: Span) -> None:
        self.data = data
        self.tables = tables = Tables(data)
        self.wrappers: list[Wrapper] = []
        self._pinned: set[int] = set()  # the sections in which nothing moves or shrinks
        self._device = {
            index: _DeviceSection(self._region(index), {}, [], set())
            for index in elf_sections.device_sections(tables)
        }
        self.is_editable = self._is_understood()
        if self._device and self.is_editable:
            self._read_references()

    @property
    def device_regions(self) -> list[Region]:
        return [section.region for section in self._device.values()]

    @property
    def has_code_in_lto_data(self) -> bool:
        """A fat LTO object has a second copy of its containers there, and a slim one the only."""
        rows = zip(self.tables.names, self.tables.sections, strict=True)
        lto = [(name, row) for name, row in rows if name.startswith(_LTO_SECTIONS)]
        symbols = (self.data.part(row.offset, row.size) for name, row in lto if b".symtab" in name)
        return bool(lto and self._device) or any(map(_registers, symbols))

    @property
    def pinned(self) -> Iterator[int]:
        """The offset of each container that cannot move."""
        for section in (self._device[index] for index in self._pinned):
            yield from (section.region.offset + start for start in self._starts(section))

    @property
    def host_data(self) -> Iterator[tuple[int, int]]:
        """The ranges of the other sections that a program will load."""
        for index, row in enumerate(self.tables.sections):
            if row.type == SHT_PROGBITS and row.flags & SHF_ALLOC and index not in self._device:
                yield self.data.offset + row.offset, self.data.offset + row.end

    def _region(self, index: int) -> Region:
        row = self.tables.sections[index]
        place = self.data.part(row.offset, row.size)
        return Region(self.tables.names[index].decode(), place.offset, row.size)

    def _is_understood(self) -> bool:
        """Bytes that nothing owns may be a signature, as in a kernel module."""
        tables = self.tables
        owned = [(row.offset, row.end) for row in tables.sections if elf_sections.has_bytes(row)]
        owned = sorted(owned + [(start, end) for start, end in tables.header_ranges if start < end])
        if any(start < end for (_, end), (start, _) in pairwise([*owned, (len(self.data), 0)])):
            raise MalformedError("an object's sections overlap or reach past its end")
        unowned = (self.data.part(low, high - low) for low, high in gaps(owned, 0, len(self.data)))
        return not (
            tables.segments
            or any(chunk.strip(b"\0\n") for chunk in stream(unowned))
            or sum(row.type == SHT_SYMTAB for row in tables.sections) > 1
            or any(row.type == SHT_RELA and row.info in self._device for row in tables.sections)
            # Other forms of relocation keep their addends where they are not looked for.
            or any(row.type in _OTHER_RELOCATIONS for row in tables.sections)
        )

    def _read_symbols(self) -> dict[int, Symbol]:
        """The symbols in device sections, by number."""
        tables, found = self.tables, {}
        kinds = {row.type: index for index, row in enumerate(tables.sections)}
        if SHT_SYMTAB not in kinds:
            return {}
        extended = tables.content(kinds[SHT_SYMTAB_SHNDX]) if SHT_SYMTAB_SHNDX in kinds else b""
        start = self.data.offset + tables.sections[kinds[SHT_SYMTAB]].offset
        for number, symbol in enumerate(tables.symbols(kinds[SHT_SYMTAB])):
            index = symbol.section if symbol.section < SHN_LORESERVE else 0
            if symbol.section == SHN_XINDEX:
                index = int.from_bytes(extended[4 * number : 4 * number + 4], "little")
            if index in self._device:
                self._device[index].symbols[start + number * tables.symbol_row.size] = symbol
                found[number] = symbol._replace(section=index)
        return found

    def _read_references(self) -> None:
        tables, symbols = self.tables, self._read_symbols()
        absolute = _ABSOLUTE_RELOCATIONS[tables.header.machine]
        for index, row in enumerate(tables.sections):
            if row.type != SHT_RELA:
                continue
            if row.size % _RELOCATION.size or row.info >= len(tables.sections):
                raise MalformedError("an object's relocations are not valid")
            user, versions = tables.sections[row.info], {}
            if tables.names[row.info] in WRAPPER_SECTIONS:
                versions = {at: v for at, v, _ in find_wrappers(tables.content(row.info))}
            place = self.data.offset + row.offset - _ADDEND.size
            for slot, kind, number, addend in _RELOCATION.iter_unpack(tables.content(index)):
                place += _RELOCATION.size
                if not (symbol := symbols.get(number)):
                    continue
                section = self._device[symbol.section]
                section.references.append(_Reference(place, symbol.value, addend))
                if slot in versions and kind == absolute:
                    section.wrapped.add(symbol.value + addend)
                    target = section.region.offset + symbol.value + addend
                    pointer = self.data.offset + user.offset + slot
                    self.wrappers.append(Wrapper(pointer, versions[slot], target))
                elif user.flags & SHF_ALLOC:
                    # Code may have sizes built in, and reach one container from another.
                    self._pinned.add(symbol.section)
        self._pinned.update(i for i, section in self._device.items() if self._is_exported(section))

    def _is_exported(self, section: _DeviceSection) -> bool:
        """Whether other objects can name more of a section than the runtime is given."""
        bounds = {*section.wrapped, section.region.size} if section.wrapped else set()
        return any(s.info >> 4 and s.value not in bounds for s in section.symbols.values())

    def _starts(self, section: _DeviceSection) -> list[int]:
        data = Span(self.data.source, section.region.offset, section.region.size)
        return list(pins.device_section(0, data, section.wrapped, False).starts)

    def _new_sizes(self, edit: Edit) -> dict[int, int]:
        """The sizes of the device sections that the edit lays out anew, by index."""
        return {
            index: edit.used[section.region]
            for index, section in self._device.items()
            if section.region in edit.used and index not in self._pinned
        }

    def cuts(self, edit: Edit) -> Iterator[tuple[int, int]]:
        """The freed ranges, in units that leave the sections behind them aligned."""
        rows = self.tables.sections
        for index, size in self._new_sizes(edit).items():
            region = self._device[index].region
            behind = (row.alignment for row in rows if row.offset >= rows[index].end)
            unit = 1 << (min(PAGE, max(8, max(behind, default=0))) - 1).bit_length()
            yield region.end - (region.size - size) // unit * unit, region.end

    def patches(self, edit: Edit, edited: Patched, cuts: Cuts) -> Iterator[tuple[int, Piece]]:
        """The new headers, symbols and addends. `edited` shows the new containers."""
        tables, start, sizes = self.tables, self.data.offset, self._new_sizes(edit)
        if not sizes:
            return

        def moved(offset: int) -> int:
            return cuts.moved(start + min(offset, len(self.data))) - cuts.moved(start)

        rows = (
            row._replace(offset=moved(row.offset), size=sizes.get(index, row.size))
            for index, row in enumerate(tables.sections)
        )
        yield start + tables.header.shoff, tables.pack_sections(rows)
        header = tables.header._replace(shoff=moved(tables.header.shoff))
        yield start, tables.header_row.pack(*header)
        for section in (self._device[index] for index in sizes):
            places = _Places(section.region, self._starts(section), edit, edited)
            bases = {}
            for row, symbol in section.symbols.items():
                value = bases[symbol.value] = places.of(symbol.value)
                size = symbol.size and places.of_end(symbol.value + symbol.size) - value
                yield row, tables.pack_symbols([symbol._replace(value=value, size=max(size, 0))])
            for place, base, addend in section.references:
                yield place, _ADDEND.pack(places.of(base + addend) - bases[base])


class _Places:
    """Where the positions in a device section come to lie."""

    def __init__(self, region: Region, starts: list[int], edit: Edit, edited: Patched) -> None:
        self._old, self._new, self._ends = [0], [0], [0]
        offset = region.offset
        moved = [edit.moves.get(offset + start, offset + start) - offset for start in starts]
        for old, (new, limit) in zip(starts, pairwise([*moved, edit.used[region]]), strict=True):
            header = b"".join(stream(edited.between(offset + new, offset + new + 16)))
            self._old.append(old)
            self._new.append(new)
            self._ends.append(new + (pins.fatbin_size(header) or limit - new))

    def of(self, position: int) -> int:
        """For a position that starts something."""
        return self._within(bisect_right(self._old, position) - 1, position)

    def of_end(self, position: int) -> int:
        """For a position that ends something, where the next container may start too."""
        return self._within(bisect_left(self._old, position) - 1, position)

    def _within(self, index: int, position: int) -> int:
        index = max(index, 0)
        return min(self._new[index] + position - self._old[index], self._ends[index])
