"""Read a PE file with pefile."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path

import pefile

from wheelslim.errors import MalformedError
from wheelslim.support.spans import Span, align_up
from wheelslim.verify.read.image import (
    EXECUTABLE,
    Image,
    Mapping,
    SectionView,
    payloads,
    wrapper_slots,
)

_DEVICE_SECTIONS = (".nv_fatb", "__nv_rel", ".hip_fat")
_WRAPPER_SECTIONS = (".nvFatBi", ".hipFatB")
_MACHINES = {0x8664: "x86-64", 0xAA64: "aarch64"}
_EXPORTS, _CERTIFICATES, _RELOCATIONS = 0, 4, 5
_DIR64, _SYMBOL_SIZE, _PAGE = 10, 18, 4096
_DISCARDABLE, _USES = 0x02, 0xA2  # in the top byte of a section's flags; also writing and running


def read_pe(data: Span, path: Path) -> Image:
    """Read a 64-bit PE file. Its addresses count from the image's base."""
    try:
        return _read(data, path)
    except pefile.PEFormatError as error:
        raise MalformedError(str(error)) from error


def _read(data: Span, path: Path) -> Image:
    with pefile.PE(str(path), fast_load=True) as binary:
        binary.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_DEBUG"]])
        optional = binary.OPTIONAL_HEADER
        machine = _MACHINES.get(binary.FILE_HEADER.Machine, "other")
        image = Image(data, [], machine=machine, has_plain_addresses=True)
        image.machine_number = binary.FILE_HEADER.Machine
        owned = [(0, optional.SizeOfHeaders)]
        owned += [
            (r.PointerToRawData, r.PointerToRawData + r.SizeOfRawData) for r in binary.sections
        ]
        directories = [(d.VirtualAddress, d.Size) for d in optional.DATA_DIRECTORY]
        symbols, count = binary.FILE_HEADER.PointerToSymbolTable, binary.FILE_HEADER.NumberOfSymbols
        strings = b""
        if symbols:
            names = symbols + _SYMBOL_SIZE * count
            strings = data.peek(names, int.from_bytes(data.peek(names, 4), "little"))
            owned.append((symbols, names + len(strings)))
        unused = _read_sections(image, binary, strings, directories)
        _check_addresses(image, binary)
        image.pointer_places = [(slot, slot + 8) for slot in image.pointers]
        changing: tuple[str, ...] = ("CheckSum", "SizeOfInitializedData", "PointerToSymbolTable")
        changing += ("NumberOfSections", "SizeOfImage")
        image.facts["header"] = [
            getattr(structure, key)
            for structure in (binary.FILE_HEADER, optional)
            for key, *_ in structure.__keys__
            if key not in changing
        ]
        image.facts["DOS header"] = data.peek(0, binary.DOS_HEADER.e_lfanew + 4)
        image.facts["data directories"] = (
            directories[:_CERTIFICATES] + directories[_CERTIFICATES + 1 :]
        )
        rows = data.peek(symbols, _SYMBOL_SIZE * count) if symbols else b""
        image.facts["COFF symbols"] = _symbols(image, rows, unused, len(binary.sections)), strings
        debug = [entry.struct for entry in getattr(binary, "DIRECTORY_ENTRY_DEBUG", [])]
        image.facts["debug records"] = [data.peek(d.PointerToRawData, d.SizeOfData) for d in debug]
        places = (d.get_field_absolute_offset("PointerToRawData") for d in debug)
        image.headers = [(place, place + 4) for place in places]
        owned += [(d.PointerToRawData, d.PointerToRawData + d.SizeOfData) for d in debug]
        owned += [(start, start + size) for start, size in directories[_CERTIFICATES:][:1]]
        image.is_signed = any(size for _, size in directories[_CERTIFICATES:][:1])
        image.unowned = list(payloads(data, owned))
        if image.device_ranges:
            pointers = _pointers(image, directories, optional.ImageBase)
            image.other_pointers = [
                p for p in pointers if any(low <= p < high for low, high in image.device_ranges)
            ]
        field_at, claimed = optional.get_field_absolute_offset("CheckSum"), optional.CheckSum
    image.has_checksum = bool(claimed)
    if claimed and claimed != _pe_checksum(data, field_at):
        image.faults.append("its PE checksum is wrong")
    return image


def _read_sections(
    image: Image, binary: pefile.PE, strings: bytes, directories: list[tuple[int, int]]
) -> set[int]:
    """Add the sections to `image`. Returns the numbers of the unused: DWARF, and its blanks."""
    optional, unused = binary.OPTIONAL_HEADER, set()
    address, size = directories[_RELOCATIONS]
    needed = {page for page, _ in _blocks(binary.get_data(address, size) if size else b"")}
    needed |= {at for n, (at, size) in enumerate(directories) if size and n != _CERTIFICATES}
    for number, row in enumerate(binary.sections, 1):
        name = row.Name.rstrip(b"\0").decode("latin-1")
        if strings and re.fullmatch(r"/\d+", name):
            name = strings[int(name[1:]) :][:256].partition(b"\0")[0].decode("latin-1")
        size = min(row.SizeOfRawData, row.Misc_VirtualSize)
        address, offset, flags = row.VirtualAddress, row.PointerToRawData, row.Characteristics
        content = image.data.part(offset, row.SizeOfRawData).part(0, size)
        if size and offset % max(optional.FileAlignment, 1):
            image.faults.append(f"{name} is not aligned in the file")
        is_idle = flags >> 24 & _USES == _DISCARDABLE and optional.SectionAlignment >= _PAGE
        is_idle &= name.startswith((".debug_", ".zdebug_")) or (name == ".blank" and not size)
        if is_idle and not any(0 <= at - address < row.Misc_VirtualSize for at in needed):
            unused.add(number)
            if size:
                image.sections.append(SectionView(name, address, content, False, (flags,)))
            continue
        image.mappings.append(Mapping(address, offset, size, row.Misc_VirtualSize, flags))
        permissions = EXECUTABLE if row.IMAGE_SCN_MEM_EXECUTE else 0
        section = SectionView(name, address, content, loaded=True, permissions=permissions)
        image.sections.append(section)
        if name in _DEVICE_SECTIONS:
            image.device_ranges.append((address, address + size))
        if name in _WRAPPER_SECTIONS:
            for slot, stored in wrapper_slots(section):
                image.pointers[slot] = stored - optional.ImageBase
    return unused


def _check_addresses(image: Image, binary: pefile.PE) -> None:
    """Windows wants each section to start where the last ends, and the image to end with them."""
    unit, rows = binary.OPTIONAL_HEADER.SectionAlignment, binary.sections
    ends = [align_up(row.VirtualAddress + row.Misc_VirtualSize, unit) for row in rows]
    if ends[:-1] != [row.VirtualAddress for row in rows[1:]]:
        image.faults.append("there are gaps between its sections' addresses")
    if ends and align_up(binary.OPTIONAL_HEADER.SizeOfImage, unit) != ends[-1]:
        image.faults.append("its image does not end with its last section")


def _symbols(image: Image, table: bytes, unused: set[int], section_count: int) -> bytes:
    """The symbols, with those of unused sections counted as lying in none."""
    rows, further = [], 0
    for start in range(0, len(table) - _SYMBOL_SIZE + 1, _SYMBOL_SIZE):
        row = table[start : start + _SYMBOL_SIZE]
        number = 0 if further else int.from_bytes(row[12:14], "little", signed=True)
        if number > section_count:
            image.faults.append("a symbol lies in a section that does not exist")
        rows.append(row[:12] + b"\xfe\xff" + row[14:] if number in unused else row)
        further = further - 1 if further else row[17]
    return b"".join(rows)


def _blocks(table: bytes) -> Iterator[tuple[int, bytes]]:
    """Each page that is relocated, with its rows."""
    position = 0
    while position + 8 <= len(table):
        page, length = struct.unpack_from("<II", table, position)
        yield page, table[position + 8 : position + length]
        position += max(length, 8)


def _pointers(image: Image, directories: list[tuple[int, int]], base: int) -> Iterator[int]:
    """What the exports point at, and the relocated pointers other than the wrappers'."""
    address, size = directories[_EXPORTS]
    if size:
        count, table = struct.unpack("<20xI4xI", image.bytes_from(address).read(0, 32))
        yield from struct.unpack(f"<{count}I", image.bytes_from(table).read(0, 4 * count))
    address, size = directories[_RELOCATIONS]
    for page, rows in _blocks(image.bytes_from(address).peek(0, size)):
        memory = image.bytes_from(page).peek(0, 4096 + 8)
        for (row,) in struct.iter_unpack("<H", rows[: len(rows) // 2 * 2]):
            kind, place = divmod(row, 4096)
            if kind == _DIR64 and page + place not in image.pointers:
                yield int.from_bytes(memory[place : place + 8], "little") - base


def _pe_checksum(data: Span, field_at: int) -> int:
    """Word by word, where the writer takes a short cut. pefile's own takes minutes."""
    total = -sum(struct.unpack("<HH", data.read(field_at, 4)))
    for chunk in data.chunks():
        total += sum(memoryview(chunk + bytes(len(chunk) % 2)).cast("H"))
    while total > 0xFFFF:
        total = (total & 0xFFFF) + (total >> 16)
    return (total + len(data)) & 0xFFFFFFFF
