"""Read and edit a linked ELF library or program. `formats/binary.py` defines the terms."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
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
    Wrapper,
    moved_wrappers,
    why_appended,
    why_unowned,
)
from wheelslim.formats.cuda.twins import names_ptx_version
from wheelslim.formats.elf import sections as elf_sections
from wheelslim.formats.elf.blanks import Blank, find_blanks
from wheelslim.formats.elf.detach import Imports, NotDetachableError, import_containers
from wheelslim.formats.elf.dynamic import RELA_ADDEND_OFFSET, Dynamic
from wheelslim.formats.elf.layout import Layout, Planner
from wheelslim.formats.elf.pointers import ADDRESS_LIMIT, HIP_WRAPPER_SECTION, Pointers
from wheelslim.formats.elf.sections import RELOCATABLE_SECTION, has_bytes
from wheelslim.formats.elf.segments import PAGE, Hole
from wheelslim.formats.elf.tables import (
    EM_AARCH64,
    EM_ARM,
    EM_X86_64,
    SHT_NOBITS,
    SHT_NULL,
    SHT_STRTAB,
    Tables,
)
from wheelslim.formats.elf.unowned import is_amid_host_data, unowned_ranges
from wheelslim.formats.elf.writer import with_tables, write_elf
from wheelslim.formats.lief_model import HEADERS_DIFFER, Model, ModelReader
from wheelslim.support.spans import Piece, Span

_LARGEST_PAGE = 2**16
# An emptied section keeps this many bytes, because strip and patchelf misplace empty sections.
_SMALLEST_SECTION = 8
_NOTE_HEADER_SIZE = 16  # including the name "GNU"
_LARGEST_BUILD_ID_NOTE = 128


class Elf(Binary):
    """A linked ELF library or program.

    `lief` reads the file's relocations. It is called only if the file has device code.
    """

    def __init__(self, path: Path, lief: ModelReader) -> None:
        self.data = Span.of_file(path)
        self.tables = tables = Tables(self.data)
        self.is_arm = tables.header.machine in (EM_ARM, EM_AARCH64)
        self.page_size = PAGE if tables.header.machine == EM_X86_64 else _LARGEST_PAGE
        self._unowned: list[tuple[int, int]] = []
        self._pointers: Pointers | None = None
        self._removable: dict[Strip, list[int]] = {}
        self.why_left_alone = self._why_not_editable()
        if not tables.sections or self._is_debug_file():
            return
        loads = tables.loads
        self.loaded_span = loads[-1].address + loads[-1].memory_size - loads[0].address
        self.regions = [
            Region(name.decode("utf-8", "replace"), row.offset, row.size)
            for name, row in zip(tables.names, tables.sections, strict=True)
        ]
        self.build_id = self._read_build_id()
        self._dynamic = Dynamic(tables)
        self.needed = self._dynamic.needed()
        if self._uses_kpack_files():
            self.external_code = (
                "its AMD code is in separate .kpack files, which wheelslim does not edit, so that "
                "code keeps its size; this does not stop the library itself from being slimmed"
            )
        if device := self._device_sections():
            self._follow_pointers(device, lief("elf", path))
            self.shares_ptx_version = names_ptx_version(self._dynamic.strings())

    def _is_debug_file(self) -> bool:
        rows = zip(self.tables.names, self.tables.sections, strict=True)
        return any(name == b".text" and row.type == SHT_NOBITS for name, row in rows)

    def _uses_kpack_files(self) -> bool:
        tables = self.tables
        for index, name in enumerate(tables.names):
            has_wrappers = name == HIP_WRAPPER_SECTION and has_bytes(tables.sections[index])
            if has_wrappers and KPACK_MAGIC in tables.content(index):
                return True
        return False

    def _why_not_editable(self) -> str:
        """Return why the file must be left alone, or "" if it may be edited.

        This also sets `_unowned`, and raises MalformedError if the headers are not valid.
        """
        tables = self.tables
        if self._is_debug_file():
            return "it is a separate debug file"
        self._check_segments()
        structures_end = self._structures_end()
        if structures_end > len(self.data):
            raise MalformedError("a section or segment reaches past the end of the file")
        if not tables.sections:
            return "it has no section headers"
        tail = self.data.part(structures_end)
        if len(tail) > _LARGEST_PAGE or not tail.is_zero():
            return why_appended(len(tail), "ELF")
        if reason := elf_sections.why_unsupported(tables):
            return reason
        self._unowned = unowned_ranges(tables)
        for start, end in self._unowned:
            if not is_amid_host_data(tables, start, end):
                return why_unowned(start, end, "ELF")
        return ""

    def _check_segments(self) -> None:
        """Raise MalformedError if the PT_LOAD segments are missing, misaligned or out of order."""
        loads = self.tables.loads
        if not loads:
            raise MalformedError("it has no loadable segment")
        for load in loads:
            if (load.offset - load.address) % max(load.alignment, 1):
                raise MalformedError("a segment's file offset and address are aligned differently")
        for first, second in pairwise(loads):
            if second.address < first.address + first.memory_size:
                raise MalformedError("its segments overlap or are out of order")

    def _structures_end(self) -> int:
        """Return the file offset at which the last header, segment or section ends."""
        tables = self.tables
        ends = [end for _, end in tables.header_ranges]
        ends += [segment.end for segment in tables.segments if segment.file_size]
        ends += [row.end for row in tables.sections if row.type not in (SHT_NULL, SHT_NOBITS)]
        return max(ends)

    def _read_build_id(self) -> str:
        for name, offset, size in self.regions:
            if name == ".note.gnu.build-id" and _NOTE_HEADER_SIZE < size <= _LARGEST_BUILD_ID_NOTE:
                return self.data.peek(offset + _NOTE_HEADER_SIZE, size - _NOTE_HEADER_SIZE).hex()
        return ""

    def _device_sections(self) -> list[int]:
        """Return the indices of the device sections. Raise MalformedError if one is not loaded."""
        tables = self.tables
        indices = elf_sections.device_sections(tables)
        for index in indices:
            row = tables.sections[index]
            is_loaded = (
                row.address < ADDRESS_LIMIT
                and tables.offset_of(row.address) == row.offset
                and tables.offset_of(row.address + row.size - 1) == row.end - 1
            )
            if not is_loaded:
                raise MalformedError(f"{self.regions[index].name} does not lie in a loaded segment")
        return indices

    def _follow_pointers(self, device: list[int], model: Model) -> None:
        """Set `wrappers` and `pinned`, by finding what points at the file's fatbins and bundles.

        `wrappers` are the records that point the GPU runtime at a fatbin or bundle. `pinned` are
        offsets in the fatbins and bundles that cannot move. `device` are the indices of the
        sections with device code.
        """
        # LIEF's relocations can be trusted only if LIEF saw the same sections and segments.
        sections = [[row.address, row.offset, row.size] for row in self.tables.sections]
        segments = [[row.address, row.offset, row.file_size] for row in self.tables.segments]
        if sections != model["sections"] or segments != model["segments"]:
            raise MalformedError(HEADERS_DIFFER)
        self.device_regions = [self.regions[index] for index in device]
        self._pointers = pointers = Pointers(self._dynamic, device, model["relocations"])
        self.wrappers = pointers.wrappers
        self.pinned = pointers.pinned
        self.links_elsewhere = pointers.links_elsewhere
        self.exports = pointers.exports
        if not self.why_left_alone and (symbol := self._section_bound_symbol()):
            self.why_left_alone = (
                f"its code reads the section {RELOCATABLE_SECTION} as a whole, through the symbol "
                f"{symbol}; an edit would leave gaps between the fatbins, and that code would "
                "stop reading at the first gap"
            )

    def _section_bound_symbol(self) -> str:
        """Return the name of a `__start_` or `__stop_` symbol for __nv_relfatbin, or "" if none.

        Linkers define those symbols only if code refers to them. Such code walks the whole section.
        """
        for index, row in enumerate(self.tables.sections):
            if row.type != SHT_STRTAB:
                continue
            strings = self.tables.content(index)
            for name in (f"__start_{RELOCATABLE_SECTION}", f"__stop_{RELOCATABLE_SECTION}"):
                if name.encode() + b"\0" in strings:
                    return name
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
        fixed_end = max((end for _, end in self._unowned), default=0)
        blanks = find_blanks(self.tables, self.needed, edit.patches, self.page_size)
        blanks = [blank for blank in blanks if blank.start >= fixed_end]
        layout = self._plan(edit.used, imports, blanks)
        wrapper_patches, moves = self._update_wrappers(edit)
        patches = edit.patches + wrapper_patches
        if imports:
            patches += imports.patches
        source = with_tables(self._dynamic, Patched(self.data, patches), layout, imports)
        write_elf(self.tables, source, layout, edit.strip, moves, fixed_end, path)
        return EditOutcome(tuple(self.strippable(edit.strip)), layout.uncut, blanked=layout.blanked)

    def _imports(self, detach: Detach) -> Imports:
        """Return the changes that make this file import its device code from another library.

        Raise NotDetachableError if that is not possible.
        """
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
            raise NotDetachableError(
                "its CPU code may read a fatbin directly, and not only through the compiler's "
                "fatbin wrappers, so its GPU code cannot move to an add-on"
            )
        return imports

    def _plan(
        self, used: Mapping[Region, int], imports: Imports | None, blanks: Sequence[Blank] = ()
    ) -> Layout:
        """Plan the file's layout, given the new size of each device section in `used`.

        Raise NotDetachableError if `imports` enlarge dynamic tables, and those tables fit nowhere.
        """
        holes = self._holes(used, is_detaching=imports is not None)
        sizes = self._new_table_sizes(imports) if imports else {}
        planner = Planner(
            self._dynamic, holes, self._unowned, self._is_addressed, self.page_size, sizes, blanks
        )
        layout = planner.plan()
        if not layout:
            raise NotDetachableError(
                "loading add-ons needs larger dynamic linking tables, and wheelslim cannot move "
                "those tables into the space that the device code would free"
            )
        freed = sum(region.size - size for region, size in used.items())
        kept_loaded = freed - sum(hole.size for hole in holes)
        return layout._replace(uncut=layout.uncut + kept_loaded)

    def _holes(self, used: Mapping[Region, int], is_detaching: bool) -> list[Hole]:
        """Return the freed end of each device section, except what host code may still read."""
        holes = []
        for region, size in used.items():
            assert self._pointers
            index = self.regions.index(region)
            in_use = max(size, self._pointers.addressed_size(index))
            kept = max(in_use, _SMALLEST_SECTION)
            if kept < region.size:
                is_emptied = is_detaching and not in_use
                holes.append(Hole(index, region.offset + kept, region.end, is_emptied))
        return holes

    def _new_table_sizes(self, imports: Imports) -> dict[int, int]:
        """Return the size of each table that `imports` change, by section index."""
        dynamic = self._dynamic
        if dynamic.index is None:
            return {}
        sizes = {index: len(content) for index, content in imports.contents.items()}
        needed = len(dynamic.pack(imports.entries, {}))
        sizes[dynamic.index] = max(needed, self.tables.sections[dynamic.index].size)
        return sizes

    def _is_addressed(self, indices: Collection[int]) -> bool:
        return self._pointers is not None and self._pointers.points_at_any(indices)

    def _update_wrappers(self, edit: Edit) -> tuple[list[tuple[int, Piece]], dict[int, int]]:
        """Return (patches, moves) for the fatbins and bundles that an edit has moved.

        The patches correct the pointers to them. `moves` maps each old address to the new address.
        """
        word = self.tables.word
        patches: list[tuple[int, Piece]] = []
        moves = {}
        for wrapper, distance in moved_wrappers(self.wrappers, edit.moves):
            offsets = self._pointer_offsets(wrapper)
            (old,) = self.data.unpack(word, offsets[0])
            moves[old] = old + distance
            for offset in offsets:
                if self.data.unpack(word, offset) == (old,):
                    patches.append((offset, word.pack(old + distance)))
        return patches, moves

    def _pointer_offsets(self, wrapper: Wrapper) -> list[int]:
        """Return the file offsets at which a wrapper's pointer may be stored.

        A wrapper is the record that points the GPU runtime at a fatbin or bundle. Linkers store the
        pointer in a relocation's addend, in the wrapper itself, or in both. The first offset
        returned always holds the pointer.
        """
        offsets = []
        if self._pointers and wrapper.slot in self._pointers.relocations:
            relocation = self._pointers.relocations[wrapper.slot]
            offsets.append(relocation.offset + RELA_ADDEND_OFFSET)
        in_wrapper = self.tables.offset_of(wrapper.slot)
        if in_wrapper is not None:
            offsets.append(in_wrapper)
        if not offsets:
            raise MalformedError("a fatbin wrapper does not lie in a loaded segment")
        return offsets
