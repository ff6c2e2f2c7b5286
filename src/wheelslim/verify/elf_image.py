"""Read an ELF file with pyelftools."""

from __future__ import annotations

import struct
from itertools import pairwise
from pathlib import Path

from elftools.elf.elffile import ELFFile

from wheelslim.binary import elf
from wheelslim.binary.model import find_wrappers
from wheelslim.support.spans import Span
from wheelslim.verify.image import Image, Mapping, SectionView

_PAGE = 4096


def read_elf(data: Span, path: Path) -> Image:
    with path.open("rb") as file:
        binary = ELFFile(file)
        header = binary.header
        # The rows alone: pyelftools' section objects would parse tables that are not needed.
        segments = [binary._get_segment_header(n) for n in range(binary.num_segments())]
        rows = [binary._get_section_header(n) for n in range(binary.num_sections())]
        names = [binary._get_section_name(row) for row in rows]
    image = Image(data, [])
    image.facts["header"] = [header[key] for key in ("e_type", "e_machine", "e_entry", "e_flags")]
    table = header["e_phoff"], header["e_phoff"] + len(segments) * header["e_phentsize"]
    section_table = header["e_shoff"], header["e_shoff"] + len(rows) * header["e_shentsize"]
    image.headers = [(0, header["e_ehsize"]), table, section_table]
    for s in segments:
        if s["p_type"] == "PT_LOAD":
            keys = ("p_vaddr", "p_offset", "p_filesz", "p_memsz", "p_flags", "p_align")
            image.mappings.append(Mapping(*(s[key] for key in keys)))
    _check_mappings(image)
    others: list[tuple[object, ...]] = []
    for s in segments:
        kind, place = s["p_type"], (s["p_vaddr"], s["p_flags"])
        if kind in ("PT_LOAD", "PT_NULL"):
            continue
        if s["p_filesz"] and image.address_of(s["p_offset"]) != s["p_vaddr"]:
            image.faults.append(f"the offset and address of {kind} disagree")
        if kind == "PT_PHDR" and (s["p_offset"], s["p_offset"] + s["p_filesz"]) != table:
            image.faults.append("PT_PHDR does not describe the program headers")
        if kind == "PT_PHDR" and any(each["p_type"] == "PT_INTERP" for each in segments):
            others.append((kind, *place, s["p_offset"]))
        elif kind == "PT_NOTE":
            image.optional_facts.add((*place, s["p_memsz"]))
        elif kind != "PT_PHDR":
            others.append((kind, *place, s["p_filesz"], s["p_memsz"]))
    image.facts["program headers"] = others

    for index, (name, row) in enumerate(zip(names, rows, strict=True)):
        if row["sh_type"] == "SHT_NULL":
            continue
        size = 0 if row["sh_type"] == "SHT_NOBITS" else row["sh_size"]
        content = data.part(row["sh_offset"], size) if size else Span.of_zeros(0)
        link = names[row["sh_link"]] if row["sh_link"] < len(names) else None
        traits = (row["sh_type"], row["sh_flags"], row["sh_addralign"], link)
        section = SectionView(name, row["sh_addr"], content, bool(row["sh_flags"] & 2), traits)
        image.sections.append(section)
        if section.loaded and size and image.address_of(row["sh_offset"]) != section.address:
            image.faults.append(f"the offset and address of {name} disagree")
        if name in elf.DEVICE_SECTIONS:
            image.device_ranges.append((section.address, section.address + size))
        elif section.loaded:
            image.host_sections[index] = name
    if binary.elfclass == 64 and binary.little_endian and image.device_ranges:
        _follow_elf_pointers(image)
    return image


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


def _follow_elf_pointers(image: Image) -> None:
    for section in image.sections:
        if section.name in elf.WRAPPER_SECTIONS:
            for position, _, stored in find_wrappers(section.data.read()):
                image.pointers[section.address + position] = stored
    image.pointer_places = [(slot, slot + 8) for slot in image.pointers]
    for section in image.sections:
        if section.loaded and section.traits[0] == "SHT_RELA":
            rows = struct.iter_unpack("<QQq", section.data.read(0, len(section.data) // 24 * 24))
            for number, (slot, info, addend) in enumerate(rows):
                if slot in image.pointers and info >> 32:
                    # It is resolved through a symbol, so no edit may touch it.
                    del image.pointers[slot]
                    image.pointer_places.remove((slot, slot + 8))
                elif slot in image.pointers:
                    image.pointers[slot] = addend
                    place = section.address + 24 * number + 16
                    image.pointer_places.append((place, place + 8))
