"""Edit the device code in one ELF object file, and correct the symbols and relocations for it.

No section or symbol changes its index, so section groups and extended section numbers need no
update. The object may be a member of an archive. An offset counts from the start of the file on
disk, and a position counts from the start of a section.
"""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.binary import (
    Edit,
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
    EM_PPC64,
    EM_X86_64,
    ET_REL,
    SHF_ALLOC,
    SHN_LORESERVE,
    SHN_UNDEF,
    SHN_XINDEX,
    SHT_REL,
    SHT_RELA,
    SHT_SYMTAB,
    SHT_SYMTAB_SHNDX,
    STB_LOCAL,
    Symbol,
    Tables,
)
from wheelslim.formats.references import pins
from wheelslim.support.spans import Piece, Span, gaps, stream

_IDENTITY = struct.Struct("<6s10xHH")  # the start of e_ident, then e_type and e_machine
_ELF64_LITTLE_ENDIAN = b"\x7fELF\2\1"
# The type of a 64-bit absolute relocation, for each supported machine.
_ABSOLUTE_RELOCATIONS = {EM_X86_64: 1, EM_AARCH64: 257, EM_PPC64: 38}
_RELOCATION = struct.Struct("<QIIq")  # the position to patch, the type, the symbol, the addend
_ADDEND = struct.Struct("<q")
_OTHER_RELOCATIONS = (SHT_REL, 20, 0x40000014)  # LLVM's SHT_CREL has had both of these numbers
_LTO_SECTIONS = (b".gnu.lto_", b".llvm.lto")
_REGISTRATIONS = (b"__cudaRegister", b"__hipRegister")
_SMALLEST_CUT = 8


class _Reference(NamedTuple):
    """A relocation whose symbol lies in a device section."""

    addend_offset: int  # where the file stores the addend
    symbol_value: int
    addend: int


class _DeviceSection(NamedTuple):
    """A section of fatbins or bundles in an object, with everything that refers to it."""

    region: Region
    symbols: dict[int, Symbol]  # by the file offset of the symbol's row
    references: list[_Reference]
    wrapped: set[int]  # the positions that wrappers point at


def is_object(data: Span) -> bool:
    """Return whether `data` is a little-endian ELF object for x86-64, aarch64 or 64-bit POWER."""
    head = data.peek(0, _IDENTITY.size).ljust(_IDENTITY.size)
    ident, file_type, machine = _IDENTITY.unpack(head)
    return (
        ident == _ELF64_LITTLE_ENDIAN and file_type == ET_REL and machine in _ABSOLUTE_RELOCATIONS
    )


def registers_device_code(data: Span) -> bool:
    """Return whether `data` names one of the `__cudaRegister*` or `__hipRegister*` functions."""
    return any(next(data.find_all(name), None) is not None for name in _REGISTRATIONS)


class ElfObject:
    """An ELF object file. Only its device code is ever edited."""

    def __init__(self, data: Span) -> None:
        self.data = data
        self.tables = tables = Tables(data)
        self.wrappers: list[Wrapper] = []
        self._pinned: set[int] = set()  # the indices of the sections that must keep their layout
        self._device = {
            index: _DeviceSection(self._region(index), {}, [], set())
            for index in elf_sections.device_sections(tables)
        }
        self.is_editable = self._is_understood()
        if self._device and self.is_editable:
            self._read_references()

    @property
    def device_regions(self) -> list[Region]:
        """The sections that hold fatbins or HIP bundles."""
        return [section.region for section in self._device.values()]

    @property
    def has_code_in_lto_data(self) -> bool:
        """Whether the host compiler's LTO data (from -flto) holds device code.

        With -ffat-lto-objects, the LTO data is a second copy of the code. Otherwise it is the only
        one.
        """
        for name, row in zip(self.tables.names, self.tables.sections, strict=True):
            if not name.startswith(_LTO_SECTIONS):
                continue
            if self._device:
                return True
            if b".symtab" in name and registers_device_code(self.data.part(row.offset, row.size)):
                return True
        return False

    @property
    def pinned(self) -> Iterator[int]:
        """The file offset of each fatbin or bundle that cannot move."""
        for index in self._pinned:
            section = self._device[index]
            for start in self._starts(section):
                yield section.region.offset + start

    @property
    def host_data(self) -> Iterator[tuple[int, int]]:
        """The (start, end) file ranges of the sections with host code and host data."""
        for index, row in enumerate(self.tables.sections):
            if elf_sections.is_loaded_content(row) and index not in self._device:
                yield self.data.offset + row.offset, self.data.offset + row.end

    def _region(self, index: int) -> Region:
        row = self.tables.sections[index]
        content = self.data.part(row.offset, row.size)
        return Region(self.tables.names[index].decode(), content.offset, row.size)

    def _is_understood(self) -> bool:
        """Return whether the object has only the usual structures, and so is safe to edit."""
        rows = self.tables.sections
        owned = self._owned_ranges()
        if self.tables.segments:
            return False
        # Bytes outside all sections may be a signature, as in a kernel module.
        for start, end in gaps(owned, 0, len(self.data)):
            if any(chunk.strip(b"\0\n") for chunk in self.data.part(start, end - start).chunks()):
                return False
        if len([row for row in rows if row.type == SHT_SYMTAB]) > 1:
            return False
        if any(row.type == SHT_RELA and row.info in self._device for row in rows):
            return False  # the linker would patch the device code itself
        # Only RELA addends are corrected, and the other formats store theirs elsewhere.
        return not any(row.type in _OTHER_RELOCATIONS for row in rows)

    def _owned_ranges(self) -> list[tuple[int, int]]:
        """Return the ranges of the headers and sections. Raise MalformedError if they overlap."""
        tables = self.tables
        owned = [(row.offset, row.end) for row in tables.sections if elf_sections.has_bytes(row)]
        owned += [(start, end) for start, end in tables.header_ranges if start < end]
        owned.sort()
        end_of_object = (len(self.data), len(self.data))
        for (_, end), (next_start, _) in pairwise([*owned, end_of_object]):
            if next_start < end:
                raise MalformedError("an object file's sections overlap or reach past its end")
        return owned

    def _read_symbols(self) -> dict[int, Symbol]:
        """Record the symbols of each device section, and return them all by symbol index."""
        tables = self.tables
        index_of_type = {row.type: index for index, row in enumerate(tables.sections)}
        if SHT_SYMTAB not in index_of_type:
            return {}
        extended_indices = b""
        if SHT_SYMTAB_SHNDX in index_of_type:
            extended_indices = tables.content(index_of_type[SHT_SYMTAB_SHNDX])
        table_index = index_of_type[SHT_SYMTAB]
        table_offset = self.data.offset + tables.sections[table_index].offset
        found = {}
        for number, symbol in enumerate(tables.symbols(table_index)):
            index = symbol.section if symbol.section < SHN_LORESERVE else SHN_UNDEF
            if symbol.section == SHN_XINDEX:
                index = int.from_bytes(extended_indices[4 * number : 4 * number + 4], "little")
            if index in self._device:
                self._device[index].symbols[table_offset + number * tables.symbol_row.size] = symbol
                found[number] = symbol._replace(section=index)
        return found

    def _read_references(self) -> None:
        """Record every symbol and relocation that refers to device code.

        Also record the sections whose fatbins cannot move because of such a reference.
        """
        symbols = self._read_symbols()
        for index, row in enumerate(self.tables.sections):
            if row.type == SHT_RELA:
                self._read_relocations(index, symbols)
        for index, section in self._device.items():
            if self._is_exported(section):
                self._pinned.add(index)

    def _read_relocations(self, index: int, symbols: dict[int, Symbol]) -> None:
        """Record the relocations of the RELA section `index` that use one of `symbols`."""
        tables = self.tables
        row = tables.sections[index]
        if row.size % _RELOCATION.size or row.info >= len(tables.sections):
            raise MalformedError("a relocation section of an object file is not valid")
        relocated = tables.sections[row.info]
        wrapper_versions = {}
        if tables.names[row.info] in WRAPPER_SECTIONS:
            wrappers = find_wrappers(tables.content(row.info))
            wrapper_versions = {position: version for position, version, _ in wrappers}
        absolute = _ABSOLUTE_RELOCATIONS[tables.header.machine]
        row_end = self.data.offset + row.offset
        for position, kind, number, addend in _RELOCATION.iter_unpack(tables.content(index)):
            row_end += _RELOCATION.size
            if number not in symbols:
                continue
            symbol = symbols[number]
            section = self._device[symbol.section]
            section.references.append(_Reference(row_end - _ADDEND.size, symbol.value, addend))
            if position in wrapper_versions and kind == absolute:
                section.wrapped.add(symbol.value + addend)
                target = section.region.offset + symbol.value + addend
                slot = self.data.offset + relocated.offset + position
                self.wrappers.append(Wrapper(slot, wrapper_versions[position], target))
            elif relocated.flags & SHF_ALLOC:
                # Host code may have sizes built in, and step from one fatbin to the next.
                self._pinned.add(symbol.section)

    def _is_exported(self, section: _DeviceSection) -> bool:
        """Return whether a global symbol lets other objects depend on the section's layout.

        One kind of section is judged less strictly: one whose fatbins are registered with the GPU
        runtime. There, a symbol is ignored if it lies at the start of a registered fatbin, or at
        the end of the section.
        """
        harmless = {*section.wrapped, section.region.size} if section.wrapped else set()
        return any(
            symbol.binding != STB_LOCAL and symbol.value not in harmless
            for symbol in section.symbols.values()
        )

    def _starts(self, section: _DeviceSection) -> list[int]:
        """Return the positions in a section at which its fatbins or bundles start."""
        data = Span(self.data.source, section.region.offset, section.region.size)
        return list(pins.device_section(0, data, section.wrapped, shares_end=False).starts)

    def _new_sizes(self, edit: Edit) -> dict[int, int]:
        """Return the new size of each device section that the edit may shrink, by section index."""
        return {
            index: edit.used[section.region]
            for index, section in self._device.items()
            if section.region in edit.used and index not in self._pinned
        }

    def cuts(self, edit: Edit) -> Iterator[tuple[int, int]]:
        """Yield the (start, end) file ranges that an edit frees, to be cut out.

        The size of each range is rounded down, so that later sections stay aligned.
        """
        rows = self.tables.sections
        for index, size in self._new_sizes(edit).items():
            region = self._device[index].region
            alignments = [row.alignment for row in rows if row.offset >= rows[index].end]
            alignment = min(PAGE, max([_SMALLEST_CUT, *alignments]))
            step = 1 << (alignment - 1).bit_length()  # rounded up to a power of two
            cut_size = (region.size - size) // step * step
            yield region.end - cut_size, region.end

    def patches(self, edit: Edit, edited: Patched, cuts: Cuts) -> Iterator[tuple[int, Piece]]:
        """Yield the patches that correct the object's headers, symbols and addends for an edit.

        `edited` is the file with the new device code in it, before `cuts` are applied.
        """
        sizes = self._new_sizes(edit)
        if not sizes:
            return
        yield from self._header_patches(sizes, cuts)
        for index in sizes:
            section = self._device[index]
            positions = _NewPositions(section.region, self._starts(section), edit, edited)
            for row_offset, symbol in section.symbols.items():
                value = positions.of(symbol.value)
                end = positions.of_end(symbol.value + symbol.size) if symbol.size else value
                new_symbol = symbol._replace(value=value, size=max(end - value, 0))
                yield row_offset, self.tables.pack_symbols([new_symbol])
            for addend_offset, symbol_value, addend in section.references:
                new_addend = positions.of(symbol_value + addend) - positions.of(symbol_value)
                yield addend_offset, _ADDEND.pack(new_addend)

    def _header_patches(self, sizes: dict[int, int], cuts: Cuts) -> Iterator[tuple[int, Piece]]:
        """Yield the new section headers and ELF header, given the device sections' new `sizes`."""
        tables = self.tables
        start = self.data.offset

        def moved(offset_in_object: int) -> int:
            return cuts.moved(start + min(offset_in_object, len(self.data))) - cuts.moved(start)

        rows = [
            row._replace(offset=moved(row.offset), size=sizes.get(index, row.size))
            for index, row in enumerate(tables.sections)
        ]
        yield start + tables.header.shoff, tables.pack_sections(rows)
        header = tables.header._replace(shoff=moved(tables.header.shoff))
        yield start, tables.header_row.pack(*header)


class _NewPositions:
    """Maps old positions in a device section to new ones, after its fatbins moved and shrank."""

    def __init__(self, region: Region, starts: list[int], edit: Edit, edited: Patched) -> None:
        self._old_starts = [0]
        self._new_starts = [0]
        self._new_ends = [0]
        offset = region.offset
        moved = [edit.moves.get(offset + start, offset + start) - offset for start in starts]
        bounds = pairwise([*moved, edit.used[region]])
        for old, (new, next_start) in zip(starts, bounds, strict=True):
            header = edited.between(offset + new, offset + new + pins.FATBIN_HEADER.size)
            size = pins.fatbin_size(b"".join(stream(header)))
            self._old_starts.append(old)
            self._new_starts.append(new)
            self._new_ends.append(new + size if size else next_start)

    def of(self, position: int) -> int:
        """Return where an old position in the section lies after the edit.

        A position exactly between two fatbins moves with the start of the second fatbin.
        """
        return self._within(bisect_right(self._old_starts, position) - 1, position)

    def of_end(self, position: int) -> int:
        """Return where the end of an old range in the section lies after the edit.

        A position exactly between two fatbins moves with the end of the first fatbin.
        """
        return self._within(bisect_left(self._old_starts, position) - 1, position)

    def _within(self, index: int, position: int) -> int:
        """Return the new value of a `position` inside fatbin number `index`.

        The position moves as far as the fatbin did, but never lies past the fatbin's new end.
        """
        index = max(index, 0)
        moved = self._new_starts[index] + position - self._old_starts[index]
        return min(moved, self._new_ends[index])
