"""A Windows library or program."""

from __future__ import annotations

from pathlib import Path

from wheelslim.errors import MalformedError
from wheelslim.formats.binary import (
    Binary,
    Edit,
    EditOutcome,
    Patched,
    Region,
    Strip,
    Wrapper,
    find_wrappers,
    moved_wrappers,
)
from wheelslim.formats.cuts import Cuts
from wheelslim.formats.lief_model import Model, ModelReader
from wheelslim.formats.pe.tables import (
    CERTIFICATES,
    DEBUG_OFFSET,
    DEBUG_SIZE,
    EXECUTABLE,
    U32,
    U64,
    PeTables,
    Section,
    dwarf_sections,
    write_pe,
)
from wheelslim.formats.references import pins
from wheelslim.formats.references.model import Loaded, Machine, Program
from wheelslim.support.spans import Span, align_up, gaps

RELOCATABLE_SECTION = "__nv_rel"
DEVICE_SECTIONS = (".nv_fatb", RELOCATABLE_SECTION, ".hip_fat")
WRAPPER_SECTIONS = (".nvFatBi", ".hipFatB")

_ARM64, _LONGEST_LINK = 0xAA64, 4096
_PE32_PLUS = b"\x0b\x02"
_MACHINES: dict[int, Machine] = {0x8664: "x86-64", _ARM64: "aarch64"}


def is_pe64(data: Span) -> bool:
    """Whether `Pe` can read this."""
    head = data.peek(int.from_bytes(data.peek(0x3C, 4), "little"), 26)
    return head[:4] == b"PE\0\0" and head[24:] == _PE32_PLUS


class Pe(Binary):
    """A 64-bit PE file. LIEF is asked about it only if it has device code."""

    def __init__(self, path: Path, lief: ModelReader) -> None:
        self.data = Span.of_file(path)
        self.tables = tables = PeTables(self.data)
        self.is_arm = tables.machine == _ARM64
        self.loaded_span = max(s.address + s.memory_size for s in tables.sections)
        signature_offset, signature_size = tables.directories[CERTIFICATES]
        self.signed = signature_size > 0
        self.size = signature_offset if self.signed else len(self.data)
        self.device_regions = [
            Region(s.name, s.offset, min(s.size, s.memory_size))
            for s in tables.sections
            if s.name in DEVICE_SECTIONS and s.size
        ]
        self.why_left_alone = self._check_ownership()
        self._dwarf = {index: tables.sections[index] for index in dwarf_sections(tables)}
        for section in tables.sections:
            if tables.full_name(section) == ".gnu_debuglink":
                link = self._loaded(section).data.peek(0, _LONGEST_LINK)
                self.debug_link = link.partition(b"\0")[0].decode(errors="replace")
        if self.device_regions:
            self._follow_pointers(lief("pe", path), _MACHINES.get(tables.machine, "other"))

    def _check_ownership(self) -> str:
        tables = self.tables
        if any(s.flags & EXECUTABLE and s.name == ".text" and not s.size for s in tables.sections):
            return "it is a separate debug file"
        last = max(s.end for s in tables.sections)
        owned = [(0, tables.headers_size), *((r.offset, r.end) for r in self.device_regions)]
        owned += [(s.offset, s.end) for s in tables.sections if s.name not in DEVICE_SECTIONS]
        if self.signed and not last <= self.size <= len(self.data):
            raise MalformedError("its signature does not lie after its sections")
        if self.signed:
            owned.append((self.size, self.size + tables.directories[CERTIFICATES][1]))
        if tables.symbols:
            (length,) = self.data.unpack(U32, tables.strings)
            owned.append((tables.symbols, tables.strings + length))
        for row in tables.debug_rows():
            (offset,) = self.data.unpack(U32, row + DEBUG_OFFSET)
            owned.append((offset, offset + self.data.unpack(U32, row + DEBUG_SIZE)[0]))
        for start, end in gaps(owned, 0, len(self.data)):
            if self.data.part(start, end - start).is_zero():
                continue
            if end == len(self.data):
                return f"{end - start:,} bytes are appended after its PE structures"
            return f"{end - start:,} bytes at offset {start:,} belong to no PE structure"
        return ""

    def _loaded(self, section: Section) -> Loaded:
        size = min(section.size, section.memory_size)
        return Loaded(section.address, self.data.part(section.offset, size))

    def _follow_pointers(self, model: Model, machine: Machine) -> None:
        tables = self.tables
        rows = [[s.address, s.memory_size, s.offset, s.size] for s in tables.sections]
        if rows != model["sections"]:
            raise MalformedError("LIEF reads its headers differently than they are written")
        wrappers, wrapped = [], []
        for section in tables.sections:
            if section.name in WRAPPER_SECTIONS:
                content = self._loaded(section).data.read()
                for position, version, pointer in find_wrappers(content):
                    target = tables.offset_of(pointer - tables.image_base)
                    if target is None:
                        raise MalformedError("a wrapper points outside the file")
                    wrappers.append(Wrapper(section.address + position, version, target))
                    wrapped.append(pointer - tables.image_base)
        self.wrappers = wrappers
        places = map(tables.offset_of, {*model["relocations"]} - {w.slot for w in wrappers})
        pointers = {
            int.from_bytes(self.data.peek(place, 8), "little") - tables.image_base
            for place in places
            if place is not None
        }
        host = [s for s in tables.sections if s.name not in (*DEVICE_SECTIONS, *WRAPPER_SECTIONS)]
        host = [s for s in host if s not in self._dwarf.values()]
        code = [self._loaded(section) for section in host if section.flags & EXECUTABLE]
        # Addresses here count from the image's base, and code and data may hold those as numbers.
        constants = [self._loaded(section) for section in host if not section.flags & EXECUTABLE]
        starts = {section.address for section in host}
        device = [
            pins.device_section(address, data, wrapped, address + len(data) in starts)
            for address, data in (
                self._loaded(s) for s in tables.sections if s.name in DEVICE_SECTIONS
            )
        ]
        pinned = pins.pinned_addresses(Program(machine, code, constants), device, pointers)
        self.pinned = frozenset(
            place for place in map(tables.offset_of, pinned) if place is not None
        )

    def strippable(self, strip: Strip) -> list[Region]:
        if strip == "none" or self.why_left_alone:
            return []
        return [Region(self.tables.full_name(s), s.offset, s.size) for s in self._dwarf.values()]

    def write(self, edit: Edit, path: Path) -> EditOutcome:
        patches = list(edit.patches)
        for wrapper, distance in moved_wrappers(self.wrappers, edit.moves):
            slot = self.tables.offset_of(wrapper.slot)
            assert slot is not None
            patches.append((slot, U64.pack(self.data.unpack(U64, slot)[0] + distance)))
        stripped, tails = self.strippable(edit.strip), self._freed_tails(edit)
        cuts = Cuts([*tails.ranges, *((region.offset, region.end) for region in stripped)])
        indices = list(self._dwarf) if stripped else []
        write_pe(self.tables, Patched(self.data, patches), self.size, cuts, indices, path)
        freed = sum(region.size - size for region, size in edit.used.items())
        notes = ("its Authenticode signature was removed",) if self.signed else ()
        return EditOutcome(tuple(stripped), max(0, freed - tails.size), notes)

    def _freed_tails(self, edit: Edit) -> Cuts:
        """The loader fills a section with zeros from its raw size up to its size in memory."""
        tables, sizes = self.tables, {region.offset: size for region, size in edit.used.items()}
        return Cuts(
            (s.offset + align_up(sizes[s.offset], tables.file_alignment), s.end)
            for s in tables.sections
            if s.size and s.offset in sizes and not tables.is_mapped_as_it_lies
        )
