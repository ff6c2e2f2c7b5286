"""Find everything in a linked ELF file that points at its device code.

That means relocations, dynamic symbols, addresses in host code, and wrappers. A wrapper is the
record that points the GPU runtime at a fatbin or HIP bundle, and an edit can update it. If anything
else points at a fatbin or bundle, that one is "pinned" and cannot move.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property

from wheelslim.errors import MalformedError
from wheelslim.formats.binary import HIP_MAGIC, WRAPPER_POINTER_OFFSET, Wrapper, find_wrappers
from wheelslim.formats.elf.dynamic import DT_PLTGOT, Dynamic, Relocation, name_at
from wheelslim.formats.elf.sections import has_bytes
from wheelslim.formats.elf.tables import (
    EM_AARCH64,
    EM_X86_64,
    ET_EXEC,
    SHF_ALLOC,
    SHF_EXECINSTR,
    SHN_LORESERVE,
    SHN_UNDEF,
    SHT_DYNAMIC,
    SHT_NOTE,
    SHT_PROGBITS,
    STT_TLS,
    Section,
    Symbol,
)
from wheelslim.formats.lief_model import RelativeRelocations
from wheelslim.formats.references import pins
from wheelslim.formats.references.model import Loaded, Machine, Program, Range, Sought

HIP_WRAPPER_SECTION = b".hipFatBinSegment"
# nvcc puts the wrappers of Tile code in .nvFatBinSegmentAlt.
WRAPPER_SECTIONS = (b".nvFatBinSegment", b".nvFatBinSegmentAlt", HIP_WRAPPER_SECTION)
ADDRESS_LIMIT = 2**62  # larger addresses could overflow the 64-bit arithmetic of the search
_MACHINES: dict[int, Machine] = {EM_X86_64: "x86-64", EM_AARCH64: "aarch64"}
# Of the tables that may move, linkers and linker scripts define symbols only for these. So a
# program has no way to refer to the others.
_ADDRESSABLE_TABLES = (SHT_NOTE, SHT_DYNAMIC)


class Pointers:
    """The references in an ELF file to its device code, and to tables that an edit may move.

    The references include wrappers, the records that point the GPU runtime at a fatbin or bundle.
    `device` are the indices of the sections with device code. `relative` are the file's relative
    relocations, as LIEF read them.
    """

    def __init__(
        self, dynamic: Dynamic, device: Sequence[int], relative: RelativeRelocations
    ) -> None:
        self._dynamic = dynamic
        self._device = device
        self._tables = tables = dynamic.tables
        self._search_results: dict[tuple[Range, ...], bool] = {}
        self.wrappers: list[Wrapper] = []
        self.relocations: dict[int, Relocation] = {}  # the wrappers' RELA relocations, by slot
        self.exports: dict[str, int] = {}  # the file offset of each symbol in a device section

        symbols = dynamic.symbols()
        strings = dynamic.strings()
        defined = [symbol for symbol in symbols if _has_address(symbol)]
        self._sections_with_symbols = {symbol.section for symbol in defined}
        self.links_elsewhere = any(
            strings.startswith(b"__cudaRegisterLinkedBinary", symbol.name)
            for symbol in symbols
            if symbol.section == SHN_UNDEF
        )

        # This maps the address of each relocated pointer to the address that it points at.
        pointers = {slot: self._stored(slot) for slot in relative.slots_without_addends}
        pointers.update(zip(relative.slots, relative.addends, strict=True))
        wrapped = []
        if tables.is_64_bit_little_endian:
            wrapped = self._read_wrappers(symbols, strings, pointers)
        targets = set(pointers.values())
        # A large library has very many targets, so only those that are needed later are kept.
        self._targets_in_tables = self._in_addressable_tables(targets)

        self._sections = {index: self._device_section(index, wrapped) for index in device}
        self._pinned = pins.pinned_addresses(self._program, list(self._sections.values()), targets)
        for symbol in defined:
            self._pin_symbol(symbol, strings)
        offsets = [tables.offset_of(address) for address in self._pinned]
        self.pinned = frozenset(offset for offset in offsets if offset is not None)

    def _stored(self, address: int) -> int:
        """Return the 64-bit number that the file holds at an address, or 0 if it holds none."""
        offset = self._tables.offset_of(address)
        return 0 if offset is None else int.from_bytes(self._tables.data.peek(offset, 8), "little")

    def _read_wrappers(
        self, symbols: Sequence[Symbol], strings: bytes, pointers: dict[int, int]
    ) -> list[int]:
        """Fill in `self.wrappers`, the records that point the GPU runtime at a fatbin or bundle.

        Return the addresses of those fatbins and bundles. `pointers` maps the address of each
        relocated pointer to its target, and the wrappers' own pointers are removed from it.
        """
        tables = self._tables
        records = self._wrapper_records()
        self._read_relocations(symbols, records, pointers)
        addresses = []
        for slot, (version, stored) in records.items():
            # Only in a program with fixed addresses is a pointer valid without a relocation.
            unrelocated = stored if tables.header.type == ET_EXEC else None
            address = pointers.pop(slot, unrelocated)
            target = None
            if address:
                target = tables.offset_of(address)
                if target is None:
                    raise MalformedError("a fatbin wrapper points outside the file")
                addresses.append(address)
            name = self._imported_name(slot, symbols, strings)
            magic = self._stored(slot - WRAPPER_POINTER_OFFSET) & 0xFFFFFFFF
            self.wrappers.append(Wrapper(slot, version, target, name, is_hip=magic == HIP_MAGIC))
        return addresses

    def _wrapper_records(self) -> dict[int, tuple[int, int]]:
        """Return each wrapper's version and stored pointer, by the address of its pointer field."""
        tables = self._tables
        records = {}
        for index, row in enumerate(tables.sections):
            if tables.names[index] in WRAPPER_SECTIONS and has_bytes(row):
                for position, version, stored in find_wrappers(tables.content(index)):
                    records[row.address + position] = (version, stored)
        return records

    def _read_relocations(
        self, symbols: Sequence[Symbol], wrapper_slots: Collection[int], pointers: dict[int, int]
    ) -> None:
        """Store the wrappers' RELA relocations in `self.relocations`.

        Another relocation is added to `pointers` if it names a defined symbol and has an addend.
        """
        for relocation in self._dynamic.relocations():
            if relocation.symbol >= max(len(symbols), 1):
                raise MalformedError("a relocation names a symbol that does not exist")
            if relocation.slot in wrapper_slots:
                self.relocations[relocation.slot] = relocation
            elif relocation.symbol and relocation.addend:
                symbol = symbols[relocation.symbol]
                if symbol.section != SHN_UNDEF:
                    pointers[relocation.slot] = symbol.value + relocation.addend

    def _imported_name(self, slot: int, symbols: Sequence[Symbol], strings: bytes) -> str:
        """Return the undefined symbol that a wrapper's pointer is relocated to, or "" if none."""
        relocation = self.relocations.get(slot)
        if relocation is None or not relocation.symbol:
            return ""
        symbol = symbols[relocation.symbol]
        return name_at(strings, symbol.name) if symbol.section == SHN_UNDEF else ""

    def _in_addressable_tables(self, targets: Collection[int]) -> set[int]:
        """Return the addresses among `targets` that lie in a note or in .dynamic."""
        found: set[int] = set()
        for row in self._tables.sections:
            if row.type in _ADDRESSABLE_TABLES:
                end = row.address + max(row.size, 1)
                found.update(target for target in targets if row.address <= target < end)
        return found

    def _device_section(self, index: int, wrapped: Sequence[int]) -> pins.DeviceSection:
        row = self._tables.sections[index]
        end = row.address + row.size
        shares_end = any(
            section.address == end and name != b".eh_frame_hdr"
            for name, section in self._host_sections()
        )
        return pins.device_section(row.address, self._loaded(row).data, wrapped, shares_end)

    def _pin_symbol(self, symbol: Symbol, strings: bytes) -> None:
        """Record that the fatbins or bundles which a dynamic symbol covers must not move.

        If the symbol has a name and lies inside a section of device code, also add it to `exports`.
        """
        for index, section in self._sections.items():
            is_inside = section.address <= symbol.value < section.end
            marks_end = symbol.section == index and symbol.value == section.end
            if is_inside or marks_end:
                # A symbol without a size may mark the end of the container before it.
                first = symbol.value if symbol.size else max(symbol.value - 1, section.address)
                end = symbol.value + max(symbol.size, 1)
                self._pinned.add(first)
                self._pinned.update(start for start in section.starts if first <= start < end)
            if is_inside and symbol.name:
                offset = self._tables.sections[index].offset + symbol.value - section.address
                self.exports[name_at(strings, symbol.name)] = offset

    def _host_sections(self) -> list[tuple[bytes, Section]]:
        """Return the name and header of each loaded section that is not a device section."""
        tables = self._tables
        return [
            (tables.names[index], row)
            for index, row in enumerate(tables.sections)
            if row.flags & SHF_ALLOC and has_bytes(row) and index not in self._device
        ]

    def _loaded(self, row: Section) -> Loaded:
        return Loaded(row.address, self._tables.data.part(row.offset, row.size))

    @cached_property
    def _program(self) -> Program:
        """The host code and host data, in the form that the search for references takes."""
        header = self._tables.header
        sections = self._host_sections()
        machine: Machine = "other"
        if self._tables.is_64_bit_little_endian:
            machine = _MACHINES.get(header.machine, "other")
        contents = [
            self._loaded(row)
            for name, row in sections
            if row.type == SHT_PROGBITS and name not in WRAPPER_SECTIONS
        ]
        got_bases = {row.address for name, row in sections if name in (b".got", b".got.plt")}
        got_bases |= {entry.value for entry in self._dynamic.entries if entry.tag == DT_PLTGOT}
        return Program(
            machine,
            code=[self._loaded(row) for _, row in sections if row.flags & SHF_EXECINSTR],
            constants=contents if header.type == ET_EXEC else (),
            offset_tables=[self._loaded(row) for name, row in sections if name == b".rodata"],
            global_offset_tables=sorted(base for base in got_bases if base < ADDRESS_LIMIT),
        )

    def pinned_containers(self) -> set[int | None]:
        """Return the file offset of each fatbin or bundle that cannot move."""
        offsets = set()
        for section in self._sections.values():
            for address in self._pinned:
                starts_before = bisect_right(section.starts, address)
                if starts_before and address < section.end:
                    offsets.add(self._tables.offset_of(section.starts[starts_before - 1]))
        return offsets

    def addressed_size(self, index: int) -> int:
        """Return how many bytes at the start of the device section `index` must stay loaded.

        The count runs up to the original end of the last fatbin or bundle that cannot move.
        """
        return pins.addressed_size(self._sections[index], self._pinned)

    def points_at_any(self, indices: Collection[int]) -> bool:
        """Return whether the program's own code or data may point at any of these sections.

        `indices` are the section indices of the notes and dynamic tables that a layout would move.
        """
        if self._sections_with_symbols.intersection(indices):
            return True
        ranges = tuple(
            _addressable_range(row)
            for index, row in enumerate(self._tables.sections)
            if index in indices and row.type in _ADDRESSABLE_TABLES
        )
        if not ranges:
            return False
        if ranges not in self._search_results:
            self._search_results[ranges] = self._may_use(sorted(ranges))
        return self._search_results[ranges]

    def _may_use(self, ranges: Sequence[Range]) -> bool:
        """Return whether a relocation or host code may refer to an address in one of `ranges`."""
        if self._program.machine == "other":
            return True
        sought = Sought(starts=[start for start, _ in ranges], near=ranges, within=ranges)
        used = self._targets_in_tables | pins.find_references(self._program, sought)
        return any(start <= address < end for start, end in ranges for address in used)


def _has_address(symbol: Symbol) -> bool:
    """Return whether a symbol's value is an address in one of the file's sections."""
    return SHN_UNDEF < symbol.section < SHN_LORESERVE and symbol.type != STT_TLS


def _addressable_range(row: Section) -> Range:
    """Return the range of addresses by which code may refer to a section.

    For a note, that is the whole section. For .dynamic, it is only the first byte.
    """
    size = row.size if row.type == SHT_NOTE else 1
    return row.address, row.address + size
