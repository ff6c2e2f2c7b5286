"""Read and edit a 64-bit Windows library or program. `binary.py` defines the terms."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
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
    why_appended,
    why_unowned,
)
from wheelslim.formats.cuts import Cuts
from wheelslim.formats.lief_model import HEADERS_DIFFER, Model, ModelReader
from wheelslim.formats.pe.tables import (
    CERTIFICATES,
    DEBUG_OFFSET,
    DEBUG_SIZE,
    EXECUTABLE,
    U64,
    PeTables,
    Section,
    dwarf_sections,
)
from wheelslim.formats.pe.writer import write_pe
from wheelslim.formats.references import pins
from wheelslim.formats.references.model import Loaded, Machine, Program
from wheelslim.support.spans import Span, align_up, gaps

RELOCATABLE_SECTION = "__nv_rel"
DEVICE_SECTIONS = (".nv_fatb", RELOCATABLE_SECTION, ".hip_fat")
WRAPPER_SECTIONS = (".nvFatBi", ".hipFatB")

_AMD64 = 0x8664
_ARM64 = 0xAA64
_MACHINES: dict[int, Machine] = {_AMD64: "x86-64", _ARM64: "aarch64"}
_LONGEST_DEBUG_LINK = 4096


class Pe(Binary):
    """A 64-bit Windows library or program (a PE file).

    `lief` reads the file's relocations. It is called only if the file has device code.
    """

    def __init__(self, path: Path, lief: ModelReader) -> None:
        self.data = Span.of_file(path)
        self.tables = tables = PeTables(self.data)
        self.is_arm = tables.machine == _ARM64
        self.loaded_span = max(section.address + section.memory_size for section in tables.sections)
        signature_offset, signature_size = tables.directories[CERTIFICATES]
        self.signed = signature_size > 0
        self._unsigned_size = signature_offset if self.signed else len(self.data)
        self.device_regions = [
            Region(section.name, section.offset, min(section.size, section.memory_size))
            for section in tables.sections
            if section.name in DEVICE_SECTIONS and section.size
        ]
        self.why_left_alone = self._why_not_editable()
        self._dwarf = {index: tables.sections[index] for index in dwarf_sections(tables)}
        for section in tables.sections:
            if tables.full_name(section) == ".gnu_debuglink":
                link = self._loaded(section).data.peek(0, _LONGEST_DEBUG_LINK)
                self.debug_link = link.partition(b"\0")[0].decode(errors="replace")
        if self.device_regions:
            self._follow_pointers(lief("pe", path))

    def _why_not_editable(self) -> str:
        """Return why the file must be left alone, or "" if it may be edited.

        One reason is bytes outside every PE structure, since the program may read them by offset.
        """
        for section in self.tables.sections:
            if section.name == ".text" and section.flags & EXECUTABLE and not section.size:
                return "it is a separate debug file"
        sections_end = max(section.end for section in self.tables.sections)
        if self.signed and not sections_end <= self._unsigned_size <= len(self.data):
            raise MalformedError("its Authenticode signature does not lie after its sections")
        for start, end in gaps(self._owned_ranges(), 0, len(self.data)):
            if self.data.part(start, end - start).is_zero():
                continue
            if end == len(self.data):
                return why_appended(end - start, "PE")
            return why_unowned(start, end, "PE")
        return ""

    def _owned_ranges(self) -> Iterator[tuple[int, int]]:
        """Yield the file ranges of the headers, sections, signature, symbols and debug records."""
        tables = self.tables
        yield 0, tables.headers_size
        for region in self.device_regions:
            yield region.offset, region.end
        for section in tables.sections:
            if section.name not in DEVICE_SECTIONS:
                yield section.offset, section.end
        if self.signed:
            offset, size = tables.directories[CERTIFICATES]
            yield offset, offset + size
        if tables.symbols_offset:
            strings_size = tables.read_u32(tables.strings_offset)
            yield tables.symbols_offset, tables.strings_offset + strings_size
        for row in tables.debug_rows():
            offset = tables.read_u32(row + DEBUG_OFFSET)
            yield offset, offset + tables.read_u32(row + DEBUG_SIZE)

    def _loaded(self, section: Section) -> Loaded:
        size = min(section.size, section.memory_size)
        return Loaded(section.address, self.data.part(section.offset, size))

    def _follow_pointers(self, model: Model) -> None:
        """Set `wrappers` and `pinned`, by finding what points at the file's fatbins and bundles.

        `wrappers` are the records that point the GPU runtime at a fatbin or bundle. `pinned` are
        offsets in the fatbins and bundles that cannot move.
        """
        tables = self.tables
        rows = [[row.address, row.memory_size, row.offset, row.size] for row in tables.sections]
        if rows != model["sections"]:
            raise MalformedError(HEADERS_DIFFER)
        wrapped = self._read_wrappers()
        pointers = self._pointer_targets(model["relocations"])
        host_sections = [section for section in tables.sections if self._is_host_section(section)]
        program = Program(
            _MACHINES.get(tables.machine, "other"),
            code=[self._loaded(row) for row in host_sections if row.flags & EXECUTABLE],
            # An RVA needs no relocation, so any data section may hold one as a plain number.
            constants=[self._loaded(row) for row in host_sections if not row.flags & EXECUTABLE],
        )
        host_starts = {section.address for section in host_sections}
        device_sections = []
        for section in tables.sections:
            if section.name in DEVICE_SECTIONS:
                address, data = self._loaded(section)
                shares_end = address + len(data) in host_starts
                device_sections.append(pins.device_section(address, data, wrapped, shares_end))
        pinned = pins.pinned_addresses(program, device_sections, pointers)
        offsets = [tables.offset_of(address) for address in pinned]
        self.pinned = frozenset(offset for offset in offsets if offset is not None)

    def _read_wrappers(self) -> list[int]:
        """Set `wrappers`, the records that point the GPU runtime at a fatbin or bundle.

        Return the addresses of those fatbins and bundles.
        """
        tables = self.tables
        wrappers = []
        addresses = []
        for section in tables.sections:
            if section.name not in WRAPPER_SECTIONS:
                continue
            for position, version, pointer in find_wrappers(self._loaded(section).data.read()):
                address = pointer - tables.image_base
                target = tables.offset_of(address)
                if target is None:
                    raise MalformedError("a fatbin wrapper points outside the file")
                wrappers.append(Wrapper(section.address + position, version, target))
                addresses.append(address)
        self.wrappers = wrappers
        return addresses

    def _pointer_targets(self, slots: Iterable[int]) -> set[int]:
        """Return the addresses that the pointers at `slots` hold.

        The pointers in `self.wrappers` are skipped, since an edit can update those.
        """
        targets = set()
        for slot in set(slots) - {wrapper.slot for wrapper in self.wrappers}:
            offset = self.tables.offset_of(slot)
            if offset is not None:
                pointer = int.from_bytes(self.data.peek(offset, U64.size), "little")
                targets.add(pointer - self.tables.image_base)
        return targets

    def _is_host_section(self, section: Section) -> bool:
        is_for_device = section.name in (*DEVICE_SECTIONS, *WRAPPER_SECTIONS)
        return not is_for_device and section not in self._dwarf.values()

    def strippable(self, strip: Strip) -> list[Region]:
        if strip == "none" or self.why_left_alone:
            return []
        return [
            Region(self.tables.full_name(section), section.offset, section.size)
            for section in self._dwarf.values()
        ]

    def write(self, edit: Edit, path: Path) -> EditOutcome:
        patches = list(edit.patches)
        for wrapper, distance in moved_wrappers(self.wrappers, edit.moves):
            offset = self.tables.offset_of(wrapper.slot)
            assert offset is not None
            (pointer,) = self.data.unpack(U64, offset)
            patches.append((offset, U64.pack(pointer + distance)))
        stripped = self.strippable(edit.strip)
        stripped_indices = list(self._dwarf) if stripped else []
        tails = self._freed_tails(edit)
        cuts = Cuts(tails.ranges + [(region.offset, region.end) for region in stripped])
        source = Patched(self.data, patches)
        write_pe(self.tables, source, self._unsigned_size, cuts, stripped_indices, path)
        notes = ("its Authenticode signature was removed",) if self.signed else ()
        return EditOutcome(tuple(stripped), max(0, edit.freed - tails.size), notes)

    def _freed_tails(self, edit: Edit) -> Cuts:
        """Return the unused ends of the device sections, which can be cut from the file.

        No address changes, because the loader pads a section with zeros to its size in memory.
        """
        if self.tables.has_fixed_offsets:
            return Cuts([])
        new_sizes = {region.offset: size for region, size in edit.used.items()}
        tails = []
        for section in self.tables.sections:
            if section.size and section.offset in new_sizes:
                kept = align_up(new_sizes[section.offset], self.tables.file_alignment)
                tails.append((section.offset + kept, section.end))
        return Cuts(tails)
