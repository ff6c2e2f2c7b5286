"""Everything in an ELF file that points at its device code."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from wheelslim.errors import MalformedError
from wheelslim.formats.binary import HIP_MAGIC, Wrapper, find_wrappers
from wheelslim.formats.elf.dynamic import DT_PLTGOT, Dynamic, Relocation, name_at
from wheelslim.formats.elf.sections import has_bytes
from wheelslim.formats.elf.tables import (
    EM_AARCH64,
    EM_X86_64,
    ET_EXEC,
    SHF_ALLOC,
    SHF_EXECINSTR,
    SHN_LORESERVE,
    SHT_DYNAMIC,
    SHT_NOTE,
    SHT_PROGBITS,
    Section,
    Symbol,
)
from wheelslim.formats.lief_model import RelativeRelocations
from wheelslim.formats.references import pins
from wheelslim.formats.references.model import Loaded, Machine, Program, Range, Sought

# nvcc puts the wrappers of Tile code in the second section.
WRAPPER_SECTIONS = (b".nvFatBinSegment", b".nvFatBinSegmentAlt", b".hipFatBinSegment")
_MACHINES: dict[int, Machine] = {EM_X86_64: "x86-64", EM_AARCH64: "aarch64"}
_STT_TLS = 6
# Only these tables get symbols from linkers and their scripts, so only these are searched for.
_ADDRESSABLE_TABLES = (SHT_NOTE, SHT_DYNAMIC)


class Pointers:
    """The wrappers of a library, and what else holds on to its containers and tables."""

    def __init__(
        self,
        dynamic: Dynamic,
        device: Sequence[int],
        modelled: RelativeRelocations,
    ) -> None:
        """`device` are section indices. `modelled` are LIEF's relocations, of every encoding."""
        self._dynamic, self._device = dynamic, device
        self._tables = tables = dynamic.tables
        self._is_wide = tables.word.format == "<Q"
        self._searched: dict[tuple[Range, ...], bool] = {}
        self.wrappers: list[Wrapper] = []
        self.relocations: dict[int, Relocation] = {}  # of the wrappers that have a RELA one
        symbols, strings = dynamic.symbols(), dynamic.strings()
        defined = [
            symbol
            for symbol in symbols
            if 0 < symbol.section < SHN_LORESERVE and symbol.info & 15 != _STT_TLS
        ]
        self._sections_with_symbols = {symbol.section for symbol in defined}
        self.links_elsewhere = any(
            not symbol.section and strings.startswith(b"__cudaRegisterLinkedBinary", symbol.name)
            for symbol in symbols
        )
        # By the address of each pointer that is no wrapper's, what it points at.
        others = {slot: self._stored(slot) for slot in modelled.slots_without_addends}
        others.update(zip(modelled.slots, modelled.addends, strict=True))
        wrapped = list(self._follow_wrappers(symbols, strings, others)) if self._is_wide else []
        targets = set(others.values())
        self._sections = {index: self._device_section(index, wrapped) for index in device}
        sections = list(self._sections.values())
        self._pinned = pins.pinned_addresses(self._program, sections, targets)
        # A large library has very many targets, and only these matter later.
        self._targets_in_tables = {
            target
            for row in tables.sections
            if row.type in _ADDRESSABLE_TABLES
            for target in targets
            if 0 <= target - row.address < max(row.size, 1)
        }
        self.exports: dict[str, int] = {}
        for symbol in defined:
            self._pin_symbol(symbol, strings)
        self.pinned = frozenset(
            offset for offset in map(tables.offset_of, self._pinned) if offset is not None
        )

    def _stored(self, address: int) -> int:
        offset = self._tables.offset_of(address)
        return 0 if offset is None else int.from_bytes(self._tables.data.peek(offset, 8), "little")

    def _follow_wrappers(
        self, symbols: Sequence[Symbol], strings: bytes, others: dict[int, int]
    ) -> Iterator[int]:
        """Fill in the wrappers, and yield the address of each one's container.

        `others` loses the wrappers' pointers, and gains those that are resolved through a symbol.
        """
        tables = self._tables
        found = {
            row.address + position: (version, stored)
            for index, row in enumerate(tables.sections)
            if tables.names[index] in WRAPPER_SECTIONS and has_bytes(row)
            for position, version, stored in find_wrappers(tables.content(index))
        }
        for relocation in self._dynamic.relocations():
            if relocation.symbol >= max(len(symbols), 1):
                raise MalformedError("a relocation names a symbol that does not exist")
            if relocation.slot in found:
                self.relocations[relocation.slot] = relocation
            elif relocation.symbol and relocation.addend and symbols[relocation.symbol].section:
                others[relocation.slot] = symbols[relocation.symbol].value + relocation.addend
        for slot, (version, stored) in found.items():
            pointer = others.pop(slot, stored if tables.header.type == ET_EXEC else None)
            target = tables.offset_of(pointer) if pointer else None
            if pointer and target is None:
                raise MalformedError("a wrapper points outside the file")
            number = self.relocations[slot].symbol if slot in self.relocations else 0
            is_imported = number and not symbols[number].section
            name = name_at(strings, symbols[number].name) if is_imported else ""
            is_hip = self._stored(slot - 8) & 0xFFFFFFFF == HIP_MAGIC
            self.wrappers.append(Wrapper(slot, version, target, name, is_hip))
            if pointer:
                yield pointer

    def _device_section(self, index: int, wrapped: Sequence[int]) -> pins.DeviceSection:
        row = self._tables.sections[index]
        end = row.address + row.size
        shares_end = any(
            section.address == end and name != b".eh_frame_hdr"
            for name, section in self._host_sections()
        )
        return pins.device_section(row.address, self._loaded(row).data, wrapped, shares_end)

    def _pin_symbol(self, symbol: Symbol, strings: bytes) -> None:
        for index, section in self._sections.items():
            inside = section.address <= symbol.value < section.end
            if inside or (symbol.section == index and symbol.value == section.end):
                # A symbol without a size may mark an end as well as a start.
                first = symbol.value if symbol.size else max(symbol.value - 1, section.address)
                last = symbol.value + max(symbol.size, 1)
                self._pinned |= {first, *(s for s in section.starts if first <= s < last)}
            if inside and symbol.name:
                offset = self._tables.sections[index].offset + symbol.value - section.address
                self.exports[name_at(strings, symbol.name)] = offset

    def _host_sections(self) -> list[tuple[bytes, Section]]:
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
        header, sections = self._tables.header, self._host_sections()
        plain = [
            self._loaded(row)
            for name, row in sections
            if row.type == SHT_PROGBITS and name not in WRAPPER_SECTIONS
        ]
        offset_tables = {row.address for name, row in sections if name in (b".got", b".got.plt")}
        offset_tables |= {e.value for e in self._dynamic.entries if e.tag == DT_PLTGOT}
        return Program(
            _MACHINES.get(header.machine, "other") if self._is_wide else "other",
            code=[self._loaded(row) for _, row in sections if row.flags & SHF_EXECINSTR],
            constants=plain if header.type == ET_EXEC else (),
            offset_tables=[self._loaded(row) for name, row in sections if name == b".rodata"],
            global_offset_tables=sorted(address for address in offset_tables if address < 2**62),
        )

    def pinned_containers(self) -> set[int | None]:
        """The offsets at which the containers start that hold a pinned address."""
        return {
            self._tables.offset_of(section.starts[position - 1])
            for section in self._sections.values()
            for address in self._pinned
            if address < section.end and (position := bisect_right(section.starts, address))
        }

    def addressed_size(self, index: int) -> int:
        """How much of a device section has to stay loaded."""
        return pins.addressed_size(self._sections[index], self._pinned)

    def points_at_any(self, indices: Collection[int]) -> bool:
        """Whether the program itself points at one of these tables of the loader's."""
        if self._sections_with_symbols.intersection(indices):
            return True
        windows = tuple(
            (row.address, row.address + (row.size if row.type == SHT_NOTE else 1))
            for index, row in enumerate(self._tables.sections)
            if index in indices and row.type in _ADDRESSABLE_TABLES
        )
        if windows and windows not in self._searched:
            self._searched[windows] = self._may_use(sorted(windows))
        return self._searched.get(windows, False)

    def _may_use(self, windows: Sequence[Range]) -> bool:
        if self._program.machine == "other":
            return True
        sought = Sought([start for start, _ in windows], windows, windows)
        used = {*self._targets_in_tables, *pins.find_references(self._program, sought)}
        return any(start <= address < end for start, end in windows for address in used)
