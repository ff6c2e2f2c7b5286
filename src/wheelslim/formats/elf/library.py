"""An ELF library or executable."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from wheelslim.errors import MalformedError
from wheelslim.formats.binary import (
    KPACK_MAGIC,
    Binary,
    Detach,
    Edit,
    EditOutcome,
    Patched,
    Region,
    Strip,
    moved_wrappers,
)
from wheelslim.formats.cuda.twins import names_ptx_version
from wheelslim.formats.elf import sections as elf_sections
from wheelslim.formats.elf.blanks import Blank, find_blanks
from wheelslim.formats.elf.detach import Imports, NotDetachableError, import_containers
from wheelslim.formats.elf.dynamic import Dynamic
from wheelslim.formats.elf.layout import Layout, Planner
from wheelslim.formats.elf.pointers import WRAPPER_SECTIONS, Pointers
from wheelslim.formats.elf.sections import RELOCATABLE_SECTION
from wheelslim.formats.elf.segments import PAGE, Hole
from wheelslim.formats.elf.tables import (
    EM_AARCH64,
    EM_ARM,
    EM_X86_64,
    PT_LOAD,
    SHT_NOBITS,
    SHT_NULL,
    SHT_STRTAB,
    Tables,
)
from wheelslim.formats.elf.unowned import is_amid_host_data, unowned_ranges
from wheelslim.formats.elf.writer import with_tables, write_elf
from wheelslim.formats.lief_model import Model, ModelReader
from wheelslim.support.spans import Piece, Span

_LARGEST_PAGE = 2**16
# An emptied section keeps these bytes, since strip and patchelf misplace sections without any.
_SMALLEST_SECTION = 8


class Elf(Binary):
    """An ELF file. LIEF is asked about it only if it has device code."""

    def __init__(self, path: Path, lief: ModelReader) -> None:
        self.data = Span.of_file(path)
        self.tables = tables = Tables(self.data)
        self.is_arm = tables.header.machine in (EM_ARM, EM_AARCH64)
        self.page_size = PAGE if tables.header.machine == EM_X86_64 else _LARGEST_PAGE
        self.loads = [segment for segment in tables.segments if segment.type == PT_LOAD]
        self._unowned: list[tuple[int, int]] = []
        self._pointers: Pointers | None = None
        self._removable: dict[Strip, list[int]] = {}
        self.why_left_alone = self._check_layout()
        if not tables.sections or self._is_debug_file():
            return
        self.loaded_span = self.loads[-1].address + self.loads[-1].memory_size
        self.loaded_span -= self.loads[0].address
        self.regions = [
            Region(name.decode("utf-8", "replace"), row.offset, row.size)
            for name, row in zip(tables.names, tables.sections, strict=True)
        ]
        self.build_id = self._read_build_id()
        self._dynamic = Dynamic(tables)
        self.needed = self._dynamic.needed()
        if self._is_kpack():
            self.external_code = "its AMD code is in .kpack files"
        if device := list(self._device_sections()):
            self._follow_pointers(device, lief("elf", path))
            self.shares_ptx_version = names_ptx_version(self._dynamic.strings())

    def _is_debug_file(self) -> bool:
        rows = zip(self.tables.names, self.tables.sections, strict=True)
        return any(name == b".text" and row.type == SHT_NOBITS for name, row in rows)

    def _is_kpack(self) -> bool:
        return any(
            name in WRAPPER_SECTIONS and KPACK_MAGIC in self.tables.content(index)
            for index, name in enumerate(self.tables.names)
            if name.startswith(b".hip") and elf_sections.has_bytes(self.tables.sections[index])
        )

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
        if len(tail) > _LARGEST_PAGE or not tail.is_zero():
            return f"{len(tail):,} bytes are appended after its ELF structures"
        if reason := elf_sections.why_unsupported(tables):
            return reason
        self._unowned = unowned_ranges(tables)
        for start, end in self._unowned:
            if not is_amid_host_data(tables, start, end):
                return f"{end - start:,} bytes at offset {start:,} belong to no ELF structure"
        return ""

    def _read_build_id(self) -> str:
        for region in self.regions:
            if region.name == ".note.gnu.build-id" and 16 < region.size <= 128:
                return self.data.peek(region.offset + 16, region.size - 16).hex()
        return ""

    def _device_sections(self) -> Iterator[int]:
        for index in elf_sections.device_sections(self.tables):
            row = self.tables.sections[index]
            ends = map(self.tables.offset_of, (row.address, row.address + row.size - 1))
            if list(ends) != [row.offset, row.end - 1] or row.address >= 2**62:
                raise MalformedError(f"{self.regions[index].name} does not lie in a loaded segment")
            yield index

    def _follow_pointers(self, device: list[int], model: Model) -> None:
        # The writer copies raw rows, so they have to be the rows that LIEF saw.
        sections = [[row.address, row.offset, row.size] for row in self.tables.sections]
        segments = [[row.address, row.offset, row.file_size] for row in self.tables.segments]
        if sections != model["sections"] or segments != model["segments"]:
            raise MalformedError("LIEF reads its headers differently than they are written")
        self.device_regions = [self.regions[index] for index in device]
        self._pointers = pointers = Pointers(self._dynamic, device, model["relocations"])
        self.wrappers, self.pinned = pointers.wrappers, pointers.pinned
        self.links_elsewhere, self.exports = pointers.links_elsewhere, pointers.exports
        self.why_left_alone = self.why_left_alone or self._why_walked()

    def _why_walked(self) -> str:
        """Linkers define these symbols only on request. A walk would stop at the first gap."""
        for index, row in enumerate(self.tables.sections):
            for bound in ("__start_", "__stop_") if row.type == SHT_STRTAB else ():
                name = bound + RELOCATABLE_SECTION
                if name.encode() + b"\0" in self.tables.content(index):
                    return f"its code reads {RELOCATABLE_SECTION} as a whole, through {name}"
        return ""

    def strippable(self, strip: Strip) -> list[Region]:
        if self.why_left_alone:
            return []
        if strip not in self._removable:
            self._removable[strip] = sorted(elf_sections.removable(self.tables, strip))
        return [self.regions[index] for index in self._removable[strip]]

    def why_not_detachable(self, detach: Detach, used: Mapping[Region, int]) -> str:
        if self.why_left_alone:
            return self.why_left_alone
        try:
            self._plan(used, self._imports(detach))
        except NotDetachableError as error:
            return str(error)
        return ""

    def write(self, edit: Edit, path: Path) -> EditOutcome:
        imports = self._imports(edit.detach) if edit.detach else None
        fixed = max((end for _, end in self._unowned), default=0)
        blanks = find_blanks(self.tables, self.needed, edit.patches, self.page_size)
        layout = self._plan(edit.used, imports, [b for b in blanks if b.start >= fixed])
        moves: dict[int, int] = {}
        patches = [
            *edit.patches,
            *self._repoint(edit, moves),
            *(imports.patches if imports else ()),
        ]
        source = with_tables(self._dynamic, Patched(self.data, patches), layout, imports)
        write_elf(self.tables, source, layout, edit.strip, moves, fixed, path)
        return EditOutcome(tuple(self.strippable(edit.strip)), layout.uncut, blanked=layout.blanked)

    def _imports(self, detach: Detach) -> Imports:
        names = {
            wrapper.slot: detach.symbols[wrapper.target]
            for wrapper in self.wrappers
            if wrapper.target is not None and wrapper.target in detach.symbols
        }
        relocations = self._pointers.relocations if self._pointers else {}
        imports = import_containers(self._dynamic, detach, names, relocations)
        wrapped = {wrapper.target for wrapper in self.wrappers}
        pinned = self._pointers.pinned_containers() if self._pointers else set()
        if not names or not detach.symbols.keys() <= wrapped - pinned:
            raise NotDetachableError("its device code is not reached through wrappers alone")
        return imports

    def _plan(
        self, used: Mapping[Region, int], imports: Imports | None, blanks: Sequence[Blank] = ()
    ) -> Layout:
        pointers, dynamic = self._pointers, self._dynamic
        holes = []
        for region, size in used.items():
            index = self.regions.index(region)
            assert pointers
            in_use = max(size, pointers.addressed_size(index))
            if (staying := max(in_use, _SMALLEST_SECTION)) < region.size:
                is_emptied = bool(imports) and not in_use
                holes.append(Hole(index, region.offset + staying, region.end, is_emptied))
        sizes = {}
        if imports and dynamic.index is not None:
            sizes = {index: len(content) for index, content in imports.contents.items()}
            needed = len(dynamic.pack(imports.entries, {}))
            sizes[dynamic.index] = max(needed, self.tables.sections[dynamic.index].size)

        def is_addressed(indices: Collection[int]) -> bool:
            return bool(pointers and pointers.points_at_any(indices))

        planner = Planner(
            dynamic, holes, self._unowned, is_addressed, self.page_size, sizes, blanks
        )
        layout = planner.plan()
        if not layout:
            raise NotDetachableError("its dynamic tables cannot move into the room that is freed")
        freed = sum(region.size - size for region, size in used.items())
        held_back = freed - sum(hole.end - hole.start for hole in holes)
        return layout._replace(uncut=layout.uncut + held_back)

    def _repoint(self, edit: Edit, moves: dict[int, int]) -> Iterator[tuple[int, Piece]]:
        """Linkers keep a pointer in its relocation, in its slot, or in both."""
        word = self.tables.word
        for wrapper, distance in moved_wrappers(self.wrappers, edit.moves):
            relocation = self._pointers and self._pointers.relocations.get(wrapper.slot)
            addend = relocation.offset + 2 * word.size if relocation else None
            places = [p for p in (addend, self.tables.offset_of(wrapper.slot)) if p is not None]
            if not places:
                raise MalformedError("a wrapper does not lie in a loaded segment")
            (old,) = self.data.unpack(word, places[0])
            moves[old] = old + distance
            for place in places:
                if self.data.unpack(word, place) == (old,):
                    yield place, word.pack(old + distance)
