"""Read a PE file with pefile."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

import pefile

from wheelslim.support.spans import Span
from wheelslim.verify.image import EXECUTABLE, Image, Mapping, SectionView, payloads, wrapper_slots

_DEVICE_SECTIONS = (".nv_fatb", "__nv_rel", ".hip_fat")
_WRAPPER_SECTIONS = (".nvFatBi", ".hipFatB")
_MACHINES = {0x8664: "x86-64", 0xAA64: "aarch64"}
_EXPORTS, _CERTIFICATES, _RELOCATIONS = 0, 4, 5
_DIR64 = 10


def read_pe(data: Span, path: Path) -> Image:
    """Read a 64-bit PE file. Its addresses count from the image's base."""
    with pefile.PE(str(path), fast_load=True) as binary:
        binary.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_DEBUG"]])
        optional = binary.OPTIONAL_HEADER
        machine = _MACHINES.get(binary.FILE_HEADER.Machine, "other")
        image = Image(data, [], machine=machine, has_plain_addresses=True)
        image.machine_number = binary.FILE_HEADER.Machine
        owned = [(0, optional.SizeOfHeaders)]
        for row in binary.sections:
            name = row.Name.rstrip(b"\0").decode("latin-1")
            size = min(row.SizeOfRawData, row.Misc_VirtualSize)
            address, offset = row.VirtualAddress, row.PointerToRawData
            image.mappings.append(
                Mapping(address, offset, size, row.Misc_VirtualSize, row.Characteristics)
            )
            content = data.part(offset, row.SizeOfRawData).part(0, size)
            owned.append((offset, offset + row.SizeOfRawData))
            permissions = EXECUTABLE if row.IMAGE_SCN_MEM_EXECUTE else 0
            section = SectionView(name, address, content, loaded=True, permissions=permissions)
            image.sections.append(section)
            if size and offset % max(optional.FileAlignment, 1):
                image.faults.append(f"{name} is not aligned in the file")
            if name in _DEVICE_SECTIONS:
                image.device_ranges.append((address, address + size))
            if name in _WRAPPER_SECTIONS:
                for slot, stored in wrapper_slots(section):
                    image.pointers[slot] = stored - optional.ImageBase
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
        owned += [(d.PointerToRawData, d.PointerToRawData + d.SizeOfData) for d in debug]
        owned += [(start, start + size) for start, size in directories[_CERTIFICATES:][:1]]
        if symbols := binary.FILE_HEADER.PointerToSymbolTable:
            names = symbols + 18 * binary.FILE_HEADER.NumberOfSymbols
            owned.append((symbols, names + int.from_bytes(data.peek(names, 4), "little")))
        image.unowned = list(payloads(data, owned))
        if image.device_ranges:
            pointers = _pointers(image, directories, optional.ImageBase)
            image.other_pointers = [
                p for p in pointers if any(low <= p < high for low, high in image.device_ranges)
            ]
        field_at, claimed = optional.get_field_absolute_offset("CheckSum"), optional.CheckSum
    if claimed and claimed != _pe_checksum(data, field_at):
        image.faults.append("its PE checksum is wrong")
    return image


def _pointers(image: Image, directories: list[tuple[int, int]], base: int) -> Iterator[int]:
    """What the exports point at, and the relocated pointers other than the wrappers'."""
    address, size = directories[_EXPORTS]
    if size:
        count, table = struct.unpack("<20xI4xI", image.bytes_from(address).read(0, 32))
        yield from struct.unpack(f"<{count}I", image.bytes_from(table).read(0, 4 * count))
    address, size = directories[_RELOCATIONS]
    blocks, position = image.bytes_from(address).peek(0, size), 0
    while position + 8 <= len(blocks):
        page, length = struct.unpack_from("<II", blocks, position)
        rows = blocks[position + 8 : position + length]
        memory = image.bytes_from(page).peek(0, 4096 + 8)
        for (row,) in struct.iter_unpack("<H", rows[: len(rows) // 2 * 2]):
            kind, place = divmod(row, 4096)
            if kind == _DIR64 and page + place not in image.pointers:
                yield int.from_bytes(memory[place : place + 8], "little") - base
        position += max(length, 8)


def _pe_checksum(data: Span, field_at: int) -> int:
    """Word by word, where the writer takes a short cut. pefile's own takes minutes."""
    total = -sum(struct.unpack("<HH", data.read(field_at, 4)))
    for chunk in data.chunks():
        total += sum(memoryview(chunk + bytes(len(chunk) % 2)).cast("H"))
    while total > 0xFFFF:
        total = (total & 0xFFFF) + (total >> 16)
    return (total + len(data)) & 0xFFFFFFFF
