"""A library as its loader sees it, read with pyelftools or pefile and never with LIEF."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pefile
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from wheelslim.binary import elf, pe
from wheelslim.binary.model import find_wrappers
from wheelslim.errors import MalformedError, VerificationError
from wheelslim.spans import NamedFile, Span

_PAGE = 4096


class Mapping(NamedTuple):
    address: int
    offset: int
    file_size: int
    memory_size: int
    flags: int
    alignment: int = 1


class SectionView(NamedTuple):
    name: str
    address: int
    data: Span
    loaded: bool
    traits: tuple[object, ...] = ()


@dataclass
class Image:
    data: Span
    mappings: list[Mapping]
    sections: list[SectionView] = field(default_factory=list)
    host_sections: dict[int, str] = field(default_factory=dict)  # loaded ones, by index
    facts: dict[str, object] = field(default_factory=dict)  # none of which an edit may change
    optional_facts: set[object] = field(default_factory=set)  # which may go, but never change
    headers: list[tuple[int, int]] = field(default_factory=list)  # file ranges that edits touch
    pointers: dict[int, int] = field(default_factory=dict)  # each wrapper's slot, and its target
    pointer_places: list[tuple[int, int]] = field(default_factory=list)  # as addresses
    device_ranges: list[tuple[int, int]] = field(default_factory=list)  # as addresses
    faults: list[str] = field(default_factory=list)  # what a loader would refuse

    def address_of(self, offset: int) -> int | None:
        found = (m for m in self.mappings if 0 <= offset - m.offset < m.file_size)
        return next((offset - m.offset + m.address for m in found), None)

    def mapping_at(self, address: int) -> Mapping | None:
        return next((m for m in self.mappings if 0 <= address - m.address < m.memory_size), None)

    def bytes_from(self, address: int) -> Span:
        """The file's bytes from `address` to the end of its mapping."""
        mapping = self.mapping_at(address)
        if not mapping or address - mapping.address >= mapping.file_size:
            return Span.of_zeros(0)
        return self.data.part(mapping.offset, mapping.file_size).part(address - mapping.address)


def read_image(data: Span) -> Image:
    assert isinstance(data.source, NamedFile)
    head = data.peek(0, 4)
    try:
        if head == b"\x7fELF":
            return _read_elf(data, data.source.path)
        if head[:2] == b"MZ":
            return _read_pe(data, data.source.path)
    except (ELFError, pefile.PEFormatError, MalformedError, ArithmeticError, ValueError) as error:
        raise VerificationError(f"its headers cannot be read: {error}") from error
    return Image(data, [Mapping(0, 0, len(data), len(data), 0)], device_ranges=[(0, len(data))])


def _read_elf(data: Span, path: Path) -> Image:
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


def _read_pe(data: Span, path: Path) -> Image:
    with pefile.PE(str(path), fast_load=True) as binary:
        binary.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_DEBUG"]])
        optional = binary.OPTIONAL_HEADER
        image = Image(data, [])
        for row in binary.sections:
            name = row.Name.rstrip(b"\0").decode("latin-1")
            size = min(row.SizeOfRawData, row.Misc_VirtualSize)
            address, offset = row.VirtualAddress, row.PointerToRawData
            image.mappings.append(
                Mapping(address, offset, size, row.Misc_VirtualSize, row.Characteristics)
            )
            content = data.part(offset, row.SizeOfRawData).part(0, size)
            image.sections.append(SectionView(name, address, content, loaded=True))
            if size and offset % max(optional.FileAlignment, 1):
                image.faults.append(f"{name} is not aligned in the file")
            if name in pe.DEVICE_SECTIONS:
                image.device_ranges.append((address, address + size))
            if name in pe.WRAPPER_SECTIONS:
                for position, _, stored in find_wrappers(content.read()):
                    image.pointers[address + position] = stored - optional.ImageBase
        image.pointer_places = [(slot, slot + 8) for slot in image.pointers]
        changing = ("CheckSum", "SizeOfInitializedData", "PointerToSymbolTable")
        image.facts["header"] = [
            getattr(structure, key)
            for structure in (binary.FILE_HEADER, optional)
            for key, *_ in structure.__keys__
            if key not in changing
        ]
        directories = [(d.VirtualAddress, d.Size) for d in optional.DATA_DIRECTORY]
        image.facts["data directories"] = directories[:4] + directories[5:]
        image.facts["COFF symbols"] = data.peek(
            binary.FILE_HEADER.PointerToSymbolTable, 18 * binary.FILE_HEADER.NumberOfSymbols
        )
        debug = [entry.struct for entry in getattr(binary, "DIRECTORY_ENTRY_DEBUG", [])]
        image.facts["debug records"] = [data.peek(d.PointerToRawData, d.SizeOfData) for d in debug]
        places = (d.get_field_absolute_offset("PointerToRawData") for d in debug)
        image.headers = [(place, place + 4) for place in places]
        field_at, claimed = optional.get_field_absolute_offset("CheckSum"), optional.CheckSum
    if claimed and claimed != _pe_checksum(data, field_at):
        image.faults.append("its PE checksum is wrong")
    return image


def _pe_checksum(data: Span, field_at: int) -> int:
    """Word by word, where the writer takes a short cut. pefile's own takes minutes."""
    total = -sum(struct.unpack("<HH", data.read(field_at, 4)))
    for chunk in data.chunks():
        total += sum(memoryview(chunk + bytes(len(chunk) % 2)).cast("H"))
    while total > 0xFFFF:
        total = (total & 0xFFFF) + (total >> 16)
    return (total + len(data)) & 0xFFFFFFFF
