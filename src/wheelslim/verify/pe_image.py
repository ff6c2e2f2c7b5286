"""Read a PE file with pefile."""

from __future__ import annotations

import struct
from pathlib import Path

import pefile

from wheelslim.binary import pe
from wheelslim.binary.model import find_wrappers
from wheelslim.support.spans import Span
from wheelslim.verify.image import Image, Mapping, SectionView


def read_pe(data: Span, path: Path) -> Image:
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
