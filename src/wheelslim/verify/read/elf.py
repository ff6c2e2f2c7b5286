"""Read a linked ELF file into an `Image`, with pyelftools."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

from wheelslim.support.spans import Span
from wheelslim.verify.read.image import (
    EXECUTABLE,
    WRITABLE,
    Image,
    Mapping,
    SectionView,
    payloads,
    wrapper_slots,
)

WRAPPER_SECTIONS = (".nvFatBinSegment", ".nvFatBinSegmentAlt", ".hipFatBinSegment")
DEVICE_SECTIONS = (".nv_fatbin", "__nv_relfatbin", ".hip_fatbin")
_MACHINES = {"EM_X86_64": "x86-64", "EM_AARCH64": "aarch64"}
# An edit may move these segments along with their sections, so they are compared by content.
_MOVABLE_SEGMENTS = ("PT_NOTE", "PT_GNU_PROPERTY", "PT_INTERP")
_FIXED_IN_HEADER = (
    "e_type",
    "e_machine",
    "e_version",
    "e_entry",
    "e_flags",
    "e_ehsize",
    "e_phentsize",
    "e_shentsize",
)
_MAPPING_FIELDS = ("p_vaddr", "p_offset", "p_filesz", "p_memsz", "p_flags", "p_align")
_IDENT_SIZE, _E_MACHINE_OFFSET = 16, 18
_RELA = struct.Struct("<QQq")
_ADDEND_OFFSET = 16  # in a row of `_RELA`
_SHF_WRITE, _SHF_ALLOC, _SHF_EXECINSTR = 1, 2, 4
_PAGE = 4096
_LONGEST_PADDING = 256  # bytes that a linker may put after a section of code


def read_elf(data: Span, path: Path) -> Image:
    """Read an ELF library or program of any class and byte order. `data` is the file at `path`."""
    with path.open("rb") as file:
        binary = ELFFile(file)
        header = binary.header
        # Only the rows are parsed. pyelftools' section objects would parse their contents too.
        segments = _rows(data, binary.structs.Elf_Phdr, header["e_phoff"], binary.num_segments())
        rows = _rows(data, binary.structs.Elf_Shdr, header["e_shoff"], binary.num_sections())
        names = _section_names(data, rows, binary.get_shstrndx())
    is_64_bit_little = binary.elfclass == 64 and binary.little_endian
    machine = _MACHINES.get(header["e_machine"], "other") if is_64_bit_little else "other"
    image = Image(data, [], machine=machine, has_plain_addresses=header["e_type"] == "ET_EXEC")
    image.machine_number = int.from_bytes(data.read(_E_MACHINE_OFFSET, 2), "little")
    image.facts["header"] = [data.read(0, _IDENT_SIZE), *(header[key] for key in _FIXED_IN_HEADER)]
    segment_table = header["e_phoff"], header["e_phoff"] + len(segments) * header["e_phentsize"]
    section_table = header["e_shoff"], header["e_shoff"] + len(rows) * header["e_shentsize"]
    image.headers = [(0, header["e_ehsize"]), segment_table, section_table]
    for segment in segments:
        if segment["p_type"] == "PT_LOAD":
            image.mappings.append(Mapping(*(segment[key] for key in _MAPPING_FIELDS)))
    _check_mappings(image)
    _read_sections(image, names, rows)
    _check_overlaps(image)
    byte_order = "<" if binary.little_endian else ">"
    dynamic_entry = struct.Struct(byte_order + ("QQ" if binary.elfclass == 64 else "II"))
    _read_segments(image, segments, segment_table, dynamic_entry)
    _find_payloads(image, segments, rows)
    if is_64_bit_little:
        _read_wrappers(image)
    return image


def _rows(data: Span, layout: Any, offset: int, count: int) -> list[Any]:
    """Parse a table of `count` rows at `offset`, each with a pyelftools `layout`."""
    size = layout.sizeof()
    table = data.read(offset, count * size) if count else b""
    return [layout.parse(table[start : start + size]) for start in range(0, len(table), size)]


def _section_names(data: Span, rows: Sequence[Any], names_index: int) -> list[str]:
    """Return the name of each section. The names are empty if the name table does not exist."""
    strings = b""
    if names_index < len(rows):
        strings = data.read(rows[names_index]["sh_offset"], rows[names_index]["sh_size"])
    starts = [row["sh_name"] for row in rows]
    return [strings[at : strings.find(b"\0", at)].decode("utf-8", "replace") for at in starts]


def _read_sections(image: Image, names: Sequence[str], rows: Sequence[Any]) -> None:
    """Add each section to `image`. Record the loaded ones as either GPU code or host content."""
    for index, (name, row) in enumerate(zip(names, rows, strict=True)):
        kind = str(row["sh_type"])
        flags = row["sh_flags"]
        if kind == "SHT_NULL":
            continue
        size = 0 if kind == "SHT_NOBITS" else row["sh_size"]
        content = image.data.part(row["sh_offset"], size) if size else Span.of_zeros(0)
        link = names[row["sh_link"]] if row["sh_link"] < len(names) else None
        traits = (kind, flags, row["sh_addralign"], link)
        permissions = 0
        if flags & _SHF_WRITE:
            permissions |= WRITABLE
        if flags & _SHF_EXECINSTR:
            permissions |= EXECUTABLE
        loaded = bool(flags & _SHF_ALLOC)
        section = SectionView(name, row["sh_addr"], content, loaded, traits, kind, permissions)
        image.sections.append(section)
        if loaded and size and image.address_of(row["sh_offset"]) != section.address:
            image.faults.append(f"the file offset and the address of section {name} disagree")
        if name in DEVICE_SECTIONS:
            image.device_ranges.append((section.address, section.end))
        elif loaded:
            image.host_sections[index] = section


def _check_overlaps(image: Image) -> None:
    """Record a fault wherever sections or header tables overlap in the file."""
    ranges = [(s.data.offset, s.data.offset + len(s.data), s.name) for s in image.sections]
    ranges += [(start, end, "a header table") for start, end in image.headers]
    filled = sorted((start, end, name) for start, end, name in ranges if start < end)
    for (_, end, first), (start, _, second) in pairwise(filled):
        if start < end:
            image.faults.append(f"{first} and {second} overlap in the file")


def _read_segments(
    image: Image, segments: Sequence[Any], table: tuple[int, int], dynamic_entry: struct.Struct
) -> None:
    """Check the segments other than PT_LOAD, and record the properties that an edit must keep.

    `table` is the file range of the program headers.
    """
    notes = []
    others = []
    section_starts = {section.data.offset for section in image.sections if len(section.data)}
    is_program = any(segment["p_type"] == "PT_INTERP" for segment in segments)
    for segment in segments:
        kind, offset, size = segment["p_type"], segment["p_offset"], segment["p_filesz"]
        if kind in ("PT_LOAD", "PT_NULL"):
            continue
        if size and image.address_of(offset) != segment["p_vaddr"]:
            image.faults.append(f"the file offset and the address of segment {kind} disagree")
        if kind == "PT_GNU_STACK":
            image.has_executable_stack = bool(segment["p_flags"] & EXECUTABLE)
        elif kind == "PT_PHDR" and (offset, offset + size) != table:
            image.faults.append("PT_PHDR has the wrong offset or size for the program headers")
        elif kind == "PT_DYNAMIC":
            rows = image.data.read(offset, size - size % dynamic_entry.size)
            image.dynamic = list(takewhile(any, dynamic_entry.iter_unpack(rows)))
            lacks_terminator = len(image.dynamic) == size // dynamic_entry.size
            if lacks_terminator or offset not in section_starts:
                image.faults.append("PT_DYNAMIC does not cover a whole dynamic section")
        is_movable = kind in _MOVABLE_SEGMENTS and offset in section_starts
        facts = _segment_facts(image, segment, is_movable, is_program)
        if kind == "PT_NOTE" or (kind == "PT_GNU_PROPERTY" and is_movable):
            notes.append(facts)
        else:
            others.append(facts)
    image.facts["notes"] = notes
    image.facts["program headers"] = others


def _segment_facts(
    image: Image, segment: Any, is_movable: bool, is_program: bool
) -> tuple[object, ...]:
    """Return the properties of a segment that must be the same before and after an edit."""
    kind, address, flags = segment["p_type"], segment["p_vaddr"], segment["p_flags"]
    if kind == "PT_PHDR":
        return kind, address, flags, segment["p_offset"] if is_program else 0
    if kind == "PT_DYNAMIC":
        return kind, flags
    if is_movable:
        content = image.bytes_from(address).peek(0, segment["p_memsz"])
        alignment = segment["p_align"], address % max(segment["p_align"], 1)
        return kind, content, segment["p_filesz"], alignment
    return kind, address, flags, segment["p_filesz"], segment["p_memsz"]


def _find_payloads(image: Image, segments: Sequence[Any], rows: Sequence[Any]) -> None:
    """Record in `image.unowned` the data that belongs to no section, segment or header."""
    owned = [(s.data.offset, s.data.offset + len(s.data)) for s in image.sections]
    owned += [
        (s["p_offset"], s["p_offset"] + s["p_filesz"])
        for s in segments
        if s["p_type"] in (*_MOVABLE_SEGMENTS, "PT_DYNAMIC")
    ]
    owned += [
        (row["sh_offset"], row["sh_offset"] + row["sh_size"])
        for row in rows
        if row["sh_type"] == "SHT_NOBITS" and image.address_of(row["sh_offset"]) == row["sh_addr"]
    ]
    # The linker pads code with no-ops and traps, which look like data but are not.
    code_ends = {s.data.offset + len(s.data) for s in image.sections if s.permissions & EXECUTABLE}
    found = payloads(image.data, owned + image.headers)
    image.unowned = [
        (start, end)
        for start, end in found
        if not any(0 <= start - code_end < _LONGEST_PADDING for code_end in code_ends)
    ]


def _check_mappings(image: Image) -> None:
    """Record a fault for each PT_LOAD segment that the loader could not map correctly."""
    for mapping in image.mappings:
        if (mapping.address - mapping.offset) % max(mapping.alignment, 1):
            image.faults.append("a segment's file offset and address disagree modulo its alignment")
        is_past_end = mapping.file_size and mapping.offset + mapping.file_size > len(image.data)
        if is_past_end or mapping.file_size > mapping.memory_size:
            image.faults.append(
                "a segment reaches past the end of the file, "
                "or is larger in the file than in memory"
            )
    for low, high in pairwise(image.mappings):
        low_end = low.address + low.memory_size
        shares_page = (low_end - 1) // _PAGE >= high.address // _PAGE
        if high.address < low_end:
            image.faults.append("its segments overlap or are out of order")
        elif shares_page and low.address - low.offset != high.address - high.offset:
            image.faults.append("two segments map different bytes to the same page of memory")


def _read_wrappers(image: Image) -> None:
    """Record where each fatbin wrapper points once its relocation has been applied."""
    for section in image.sections:
        if section.name in WRAPPER_SECTIONS:
            image.pointers.update(wrapper_slots(section))
    if not image.pointers:
        return
    addend_addresses = []
    for section in image.sections:
        if section.loaded and section.kind == "SHT_RELA":
            addend_addresses += _relocate_wrappers(image, section)
    image.pointer_ranges = [(at, at + 8) for at in (*image.pointers, *addend_addresses)]


def _relocate_wrappers(image: Image, relocations: SectionView) -> list[int]:
    """Apply a RELA section to `image.pointers`, and return the address of each addend used."""
    addend_addresses = []
    rows = relocations.data.read(0, len(relocations.data) // _RELA.size * _RELA.size)
    for number, (slot, info, addend) in enumerate(_RELA.iter_unpack(rows)):
        if slot not in image.pointers:
            continue
        if info >> 32:  # the pointer is resolved through a symbol, so no edit may touch it
            del image.pointers[slot]
            image.imports.add(slot)
        else:
            image.pointers[slot] = addend
            addend_addresses.append(relocations.address + number * _RELA.size + _ADDEND_OFFSET)
    return addend_addresses
