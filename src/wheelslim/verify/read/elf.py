"""Read an ELF file with pyelftools."""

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
# These may follow their sections to another address, so it is their content that is compared.
_MOVABLE_SEGMENTS = ("PT_NOTE", "PT_GNU_PROPERTY", "PT_INTERP")
_FIXED_IN_HEADER: tuple[str, ...] = ("e_type", "e_machine", "e_version", "e_entry", "e_flags")
_FIXED_IN_HEADER += ("e_ehsize", "e_phentsize", "e_shentsize")
_SHF_WRITE, _SHF_ALLOC, _SHF_EXECINSTR = 1, 2, 4
_PAGE, _LONGEST_PADDING = 4096, 256


def read_elf(data: Span, path: Path) -> Image:
    """Read a library or program of any class and byte order."""
    with path.open("rb") as file:
        binary = ELFFile(file)
        header, structs = binary.header, binary.structs
        # The rows alone: pyelftools' section objects would parse tables that are not needed.
        segments = _rows(data, structs.Elf_Phdr, header["e_phoff"], binary.num_segments())
        rows = _rows(data, structs.Elf_Shdr, header["e_shoff"], binary.num_sections())
        names_rows = rows[binary.get_shstrndx() :][:1]
    strings = b"".join(data.read(row["sh_offset"], row["sh_size"]) for row in names_rows)
    names = [_name(strings, row["sh_name"]) for row in rows]
    is_wide = binary.elfclass == 64 and binary.little_endian
    machine = _MACHINES.get(header["e_machine"], "other") if is_wide else "other"
    image = Image(data, [], machine=machine, has_plain_addresses=header["e_type"] == "ET_EXEC")
    image.machine_number = int.from_bytes(data.read(18, 2), "little")
    image.facts["header"] = [data.read(0, 16), *(header[key] for key in _FIXED_IN_HEADER)]
    table = header["e_phoff"], header["e_phoff"] + len(segments) * header["e_phentsize"]
    section_table = header["e_shoff"], header["e_shoff"] + len(rows) * header["e_shentsize"]
    image.headers = [(0, header["e_ehsize"]), table, section_table]
    for s in segments:
        if s["p_type"] == "PT_LOAD":
            keys = ("p_vaddr", "p_offset", "p_filesz", "p_memsz", "p_flags", "p_align")
            image.mappings.append(Mapping(*(s[key] for key in keys)))
    _check_mappings(image)
    _read_sections(image, names, rows)
    _check_overlaps(image)
    entry = ("<" if binary.little_endian else ">") + ("QQ" if binary.elfclass == 64 else "II")
    _read_segments(image, segments, struct.Struct(entry))
    _find_payloads(image, segments, rows)
    if is_wide:
        _follow_wrappers(image)
    return image


def _rows(data: Span, layout: Any, offset: int, count: int) -> list[Any]:
    size = layout.sizeof()
    table = data.read(offset, count * size) if count else b""
    return [layout.parse(table[start : start + size]) for start in range(0, len(table), size)]


def _name(strings: bytes, start: int) -> str:
    return strings[start : strings.find(b"\0", start)].decode("utf-8", "replace")


def _read_sections(image: Image, names: Sequence[str], rows: Sequence[Any]) -> None:
    for index, (name, row) in enumerate(zip(names, rows, strict=True)):
        kind, flags = str(row["sh_type"]), row["sh_flags"]
        if kind == "SHT_NULL":
            continue
        size = 0 if kind == "SHT_NOBITS" else row["sh_size"]
        content = image.data.part(row["sh_offset"], size) if size else Span.of_zeros(0)
        link = names[row["sh_link"]] if row["sh_link"] < len(names) else None
        traits = (kind, flags, row["sh_addralign"], link)
        needs = WRITABLE * bool(flags & _SHF_WRITE) | EXECUTABLE * bool(flags & _SHF_EXECINSTR)
        loaded = bool(flags & _SHF_ALLOC)
        section = SectionView(name, row["sh_addr"], content, loaded, traits, kind, needs)
        image.sections.append(section)
        if loaded and size and image.address_of(row["sh_offset"]) != section.address:
            image.faults.append(f"the offset and address of {name} disagree")
        if name in DEVICE_SECTIONS:
            image.device_ranges.append((section.address, section.end))
        elif loaded:
            image.host_sections[index] = section


def _check_overlaps(image: Image) -> None:
    places = [(s.data.offset, s.data.offset + len(s.data), s.name) for s in image.sections]
    places += [(start, end, "a header table") for start, end in image.headers]
    filled = sorted((start, end, name) for start, end, name in places if start < end)
    for (_, end, first), (start, _, second) in pairwise(filled):
        if start < end:
            image.faults.append(f"{first} and {second} overlap")


def _read_segments(image: Image, segments: Sequence[Any], entry: struct.Struct) -> None:
    others: list[tuple[object, ...]] = []
    notes: list[tuple[object, ...]] = []
    starts = {section.data.offset for section in image.sections if len(section.data)}
    for s in segments:
        kind, offset, size = s["p_type"], s["p_offset"], s["p_filesz"]
        if kind in ("PT_LOAD", "PT_NULL"):
            continue
        if size and image.address_of(offset) != s["p_vaddr"]:
            image.faults.append(f"the offset and address of {kind} disagree")
        if kind == "PT_GNU_STACK":
            image.has_executable_stack = bool(s["p_flags"] & EXECUTABLE)
        if kind == "PT_PHDR":
            if (offset, offset + size) != image.headers[1]:
                image.faults.append("PT_PHDR does not describe the program headers")
            is_program = any(other["p_type"] == "PT_INTERP" for other in segments)
            others.append((kind, s["p_vaddr"], s["p_flags"], is_program and offset))
        elif kind == "PT_DYNAMIC":
            rows = entry.iter_unpack(image.data.read(offset, size - size % entry.size))
            image.dynamic = list(takewhile(any, rows))
            if len(image.dynamic) == size // entry.size or offset not in starts:
                image.faults.append("PT_DYNAMIC does not describe a whole dynamic section")
            others.append((kind, s["p_flags"]))
        elif kind in _MOVABLE_SEGMENTS and offset in starts:
            content = image.bytes_from(s["p_vaddr"]).peek(0, s["p_memsz"])
            alignment = s["p_align"], s["p_vaddr"] % max(s["p_align"], 1)
            (others if kind == "PT_INTERP" else notes).append((kind, content, size, alignment))
        else:
            place = kind, s["p_vaddr"], s["p_flags"], size, s["p_memsz"]
            (notes if kind == "PT_NOTE" else others).append(place)
    image.facts["notes"], image.facts["program headers"] = notes, others


def _find_payloads(image: Image, segments: Sequence[Any], rows: Sequence[Any]) -> None:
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
    # What follows code is the linker's padding: no-operations and traps.
    code_ends = {s.data.offset + len(s.data) for s in image.sections if s.permissions & EXECUTABLE}
    found = payloads(image.data, owned + image.headers)
    image.unowned = [
        (start, end)
        for start, end in found
        if not any(0 <= start - code_end < _LONGEST_PADDING for code_end in code_ends)
    ]


def _check_mappings(image: Image) -> None:
    for m in image.mappings:
        if (m.address - m.offset) % max(m.alignment, 1):
            image.faults.append("a segment's offset and address disagree in alignment")
        if m.file_size > m.memory_size or (
            m.file_size and m.offset + m.file_size > len(image.data)
        ):
            image.faults.append("a segment reaches past the end of the file")
    for low, high in pairwise(image.mappings):
        shares_page = (low.address + low.memory_size - 1) // _PAGE >= high.address // _PAGE
        if high.address < low.address + low.memory_size:
            image.faults.append("its segments overlap or are out of order")
        elif shares_page and low.address - low.offset != high.address - high.offset:
            image.faults.append("two segments map different bytes to one page")


def _follow_wrappers(image: Image) -> None:
    for section in image.sections:
        if section.name in WRAPPER_SECTIONS:
            image.pointers.update(wrapper_slots(section))
    addends = []
    for section in image.sections if image.pointers else ():
        if section.loaded and section.kind == "SHT_RELA":
            rows = struct.iter_unpack("<QQq", section.data.read(0, len(section.data) // 24 * 24))
            for number, (slot, info, addend) in enumerate(rows):
                if slot in image.pointers and info >> 32:
                    # It is resolved through a symbol, so no edit may touch it.
                    del image.pointers[slot]
                    image.imports.add(slot)
                elif slot in image.pointers:
                    image.pointers[slot] = addend
                    addends.append(section.address + 24 * number + 16)
    image.pointer_places = [(place, place + 8) for place in (*image.pointers, *addends)]
