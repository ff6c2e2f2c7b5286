"""An ELF library or executable, as LIEF models it."""

from __future__ import annotations

import struct
from itertools import pairwise
from pathlib import Path
from typing import Any

from wheelslim.binary import elf_sections
from wheelslim.binary.elf_segments import PT_LOAD
from wheelslim.binary.elf_writer import write_elf
from wheelslim.binary.model import (
    Edit,
    Host,
    Outcome,
    Region,
    Strip,
    Wrapper,
    find_wrappers,
    moved_wrappers,
)
from wheelslim.binary.modeller import Modeller
from wheelslim.errors import MalformedError
from wheelslim.support.elf_tables import (
    SHT_DYNSYM,
    SHT_NOBITS,
    SHT_NULL,
    SHT_RELA,
    Tables,
    string_at,
)
from wheelslim.support.spans import Piece, Span

RELOCATABLE_SECTION = "__nv_relfatbin"
DEVICE_SECTIONS = (".nv_fatbin", RELOCATABLE_SECTION, ".hip_fatbin")
WRAPPER_SECTIONS = (".nvFatBinSegment", ".hipFatBinSegment")

_EXECUTABLE, _ARM_MACHINES = 2, (40, 183)
_RELA = struct.Struct("<QQq")
_LARGEST_PADDING = 2**16


class Elf(Host):
    def __init__(self, path: Path, modeller: Modeller) -> None:
        self.data = Span.of_file(path)
        self.tables = tables = Tables(self.data)
        self.is_arm = tables.header.machine in _ARM_MACHINES
        self.loads = [segment for segment in tables.segments if segment.type == PT_LOAD]
        self.obstacle = self._check_layout()
        if not tables.sections or self._is_debug_file():
            return
        model = modeller.model("elf", path)
        self._check_agreement(model)
        self.loaded_span = max(s.address + s.memory_size for s in self.loads) - min(
            s.address for s in self.loads
        )
        self.regions = [Region(name, offset, size) for name, _, offset, size in model["sections"]]
        self.build_id = self._read_build_id()
        self.device_regions = [r for r in self.regions if r.name in DEVICE_SECTIONS and r.size]
        if self.device_regions and tables.word.format == "<Q":
            self._follow_pointers(model["relocations"])

    def _is_debug_file(self) -> bool:
        rows = zip(self.tables.names, self.tables.sections, strict=True)
        return any(name == b".text" and row.type == SHT_NOBITS for name, row in rows)

    def _check_layout(self) -> str:
        tables = self.tables
        if self._is_debug_file():
            return "it is a separate debug file"
        if not self.loads:
            raise MalformedError("it has no loadable segment")
        for segment in self.loads:
            if (segment.offset - segment.address) % max(segment.alignment, 1):
                raise MalformedError("a segment's offset and address disagree in alignment")
        if any(b.address < a.address + a.memory_size for a, b in pairwise(self.loads)):
            raise MalformedError("its segments overlap or are out of order")
        ends = [end for _, end in tables.header_ranges]
        ends += [segment.end for segment in tables.segments if segment.file_size]
        ends += [row.end for row in tables.sections if row.type not in (SHT_NULL, SHT_NOBITS)]
        if max(ends) > len(self.data):
            raise MalformedError("a section or segment reaches past the end of the file")
        if not tables.sections:
            return "it has no section headers"
        tail = self.data.part(max(ends))
        if len(tail) > _LARGEST_PADDING or not tail.is_zero():
            return f"{len(tail):,} bytes are appended after its ELF structures"
        return elf_sections.why_unsupported(tables)

    def _check_agreement(self, model: dict[str, Any]) -> None:
        """The writer copies raw rows, so they have to be the rows that LIEF saw."""
        sections = [[row.address, row.offset, row.size] for row in self.tables.sections]
        segments = [[row.address, row.offset, row.file_size] for row in self.tables.segments]
        if sections != [row[1:] for row in model["sections"]] or segments != model["segments"]:
            raise MalformedError("LIEF reads its headers differently than they are written")

    def _read_build_id(self) -> str:
        for region in self.regions:
            if region.name == ".note.gnu.build-id" and 16 < region.size <= 128:
                return self.data.peek(region.offset + 16, region.size - 16).hex()
        return ""

    def offset_of(self, address: int) -> int | None:
        for segment in self.loads:
            if 0 <= address - segment.address < segment.file_size:
                return address - segment.address + segment.offset
        return None

    def _stored_pointer(self, address: int) -> int:
        offset = self.offset_of(address)
        return 0 if offset is None else int.from_bytes(self.data.peek(offset, 8), "little")

    def _follow_pointers(self, relocations: list[tuple[int, int | None, bool]]) -> None:
        pointers = {
            address: self._stored_pointer(address) if addend is None else addend
            for address, addend, is_relative in relocations
            if is_relative
        }
        wrappers = []
        for index, region in enumerate(self.regions):
            row = self.tables.sections[index]
            if region.name in DEVICE_SECTIONS and row.size:
                last = row.address + row.size - 1
                if (self.offset_of(row.address), self.offset_of(last)) != (row.offset, row.end - 1):
                    raise MalformedError(f"{region.name} does not lie in a loaded segment")
            if region.name in WRAPPER_SECTIONS:
                for position, version, stored in find_wrappers(self.tables.content(index)):
                    slot = row.address + position
                    absolute = stored if self.tables.header.type == _EXECUTABLE else None
                    pointer = pointers.pop(slot, absolute)
                    target = self.offset_of(pointer) if pointer else None
                    if pointer and target is None:
                        raise MalformedError("a wrapper points outside the file")
                    wrappers.append(Wrapper(slot, version, target))
        self.wrappers = wrappers
        offsets = map(self.offset_of, [*pointers.values(), *self._exported_addresses()])
        self.pinned = frozenset(
            offset
            for offset in offsets
            if offset is not None and any(r.offset <= offset < r.end for r in self.device_regions)
        )

    def _exported_addresses(self) -> list[int]:
        addresses = []
        for index, row in enumerate(self.tables.sections):
            if row.type == SHT_DYNSYM:
                strings = self.tables.content(row.link)
                for symbol in self.tables.symbols(index):
                    if symbol.section:
                        addresses.append(symbol.value)
                    elif string_at(strings, symbol.name).startswith(b"__cudaRegisterLinkedBinary"):
                        self.links_elsewhere = True
        return addresses

    def strippable(self, strip: Strip) -> list[Region]:
        if self.obstacle:
            return []
        return [self.regions[index] for index in sorted(elf_sections.removable(self.tables, strip))]

    def write(self, edit: Edit, path: Path) -> Outcome:
        used = {self.regions.index(region): size for region, size in edit.used.items()}
        moves: dict[int, int] = {}
        patches = list(edit.patches)
        addends = self._addend_offsets() if edit.moves else {}
        for wrapper, distance in moved_wrappers(self.wrappers, edit.moves):
            patches += self._repoint(wrapper, distance, addends.get(wrapper.slot), moves)
        zeroed, notes = write_elf(self.tables, path, edit.strip, patches, used, moves)
        return Outcome(tuple(self.strippable(edit.strip)), zeroed, notes)

    def _addend_offsets(self) -> dict[int, int]:
        slots = {wrapper.slot for wrapper in self.wrappers}
        found = {}
        for index, row in enumerate(self.tables.sections):
            if row.type == SHT_RELA and row.flags & elf_sections.SHF_ALLOC:
                table = self.tables.content(index)
                entries = _RELA.iter_unpack(table[: len(table) // _RELA.size * _RELA.size])
                for number, (slot, _, _) in enumerate(entries):
                    if slot in slots:
                        found[slot] = row.offset + number * _RELA.size + 16
        return found

    def _repoint(
        self, wrapper: Wrapper, distance: int, addend: int | None, moves: dict[int, int]
    ) -> list[tuple[int, Piece]]:
        """Linkers keep a pointer in its relocation, in its slot, or in both."""
        word = self.tables.word
        slot = self.offset_of(wrapper.slot)
        places = [place for place in (addend, slot) if place is not None]
        if not places:
            raise MalformedError("a wrapper does not lie in a loaded segment")
        (old,) = self.data.unpack(word, places[0])
        moves[old] = old + distance
        current = [place for place in places if self.data.unpack(word, place) == (old,)]
        return [(place, word.pack(old + distance)) for place in current]
