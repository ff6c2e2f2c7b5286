"""Read a Windows PE file into an `Image`, with pefile."""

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
_EXPORTS, _CERTIFICATES, _RELOCATIONS = 0, 4, 5  # indices of data directories
_DIR64 = 10  # the type of the base relocation of a 64-bit pointer
_PAGE = 4096
_DISCARDABLE, _EXECUTE, _WRITE = 0x02000000, 0x20000000, 0x80000000  # flags of a section
_SYMBOL_SIZE = 18
_SECTION_NUMBER, _AUX_COUNT = slice(12, 14), 17  # where these fields lie in a COFF symbol
_IMAGE_SYM_DEBUG = b"\xfe\xff"  # the section number of a symbol that lies in no section
_EDITABLE_FIELDS = (
    "CheckSum",
    "SizeOfInitializedData",
    "PointerToSymbolTable",
    "NumberOfSections",
    "SizeOfImage",
)


def read_pe(data: Span, path: Path) -> Image:
    """Read a 64-bit PE file. `data` is the file at `path`. Addresses in the result are RVAs."""
    try:
        return _read(data, path)
    except pefile.PEFormatError as error:
        raise MalformedError(str(error)) from error


def _read(data: Span, path: Path) -> Image:
    """Do the work of `read_pe`, but let pefile's own exceptions through."""
    with pefile.PE(str(path), fast_load=True) as binary:
        binary.parse_data_directories([pefile.DIRECTORY_ENTRY["IMAGE_DIRECTORY_ENTRY_DEBUG"]])
        optional = binary.OPTIONAL_HEADER
        machine = _MACHINES.get(binary.FILE_HEADER.Machine, "other")
        image = Image(data, [], machine=machine, has_plain_addresses=True)
        image.machine_number = binary.FILE_HEADER.Machine
        directories = [(entry.VirtualAddress, entry.Size) for entry in optional.DATA_DIRECTORY]
        symbols, strings = _symbol_tables(data, binary)
        unused = _read_sections(image, binary, strings, directories)
        _check_addresses(image, binary)
        image.pointer_ranges = [(slot, slot + 8) for slot in image.pointers]
        _record_headers(image, binary, directories)
        comparable_symbols = _comparable_symbols(image, symbols, unused, len(binary.sections))
        image.facts["COFF symbols"] = comparable_symbols, strings

        owned = _owned_ranges(binary, strings) + _read_debug_records(image, binary)
        if len(directories) > _CERTIFICATES:
            offset, size = directories[_CERTIFICATES]  # a file offset, unlike the others
            owned.append((offset, offset + size))
            image.is_signed = size > 0
        image.unowned = list(payloads(data, owned))

        if image.device_ranges:
            for target in _pointers(image, directories, optional.ImageBase):
                if any(low <= target < high for low, high in image.device_ranges):
                    image.other_pointers.append(target)
        checksum_offset = optional.get_field_absolute_offset("CheckSum")
        stated_checksum = optional.CheckSum
    image.has_checksum = bool(stated_checksum)
    if stated_checksum and stated_checksum != _pe_checksum(data, checksum_offset):
        image.faults.append("its PE checksum is wrong")
    return image


def _symbol_tables(data: Span, binary: pefile.PE) -> tuple[bytes, bytes]:
    """Return the COFF symbol table and the string table that follows it. Both may be empty."""
    start = binary.FILE_HEADER.PointerToSymbolTable
    if not start:
        return b"", b""
    size = _SYMBOL_SIZE * binary.FILE_HEADER.NumberOfSymbols
    strings_size = int.from_bytes(data.peek(start + size, 4), "little")
    return data.peek(start, size), data.peek(start + size, strings_size)


def _record_headers(image: Image, binary: pefile.PE, directories: list[tuple[int, int]]) -> None:
    """Add the header fields that no edit may change to `image.facts`."""
    fields = []
    for header in (binary.FILE_HEADER, binary.OPTIONAL_HEADER):
        names = [name for name, *_ in header.__keys__ if name not in _EDITABLE_FIELDS]
        fields += [getattr(header, name) for name in names]
    image.facts["header"] = fields
    image.facts["DOS header"] = image.data.peek(0, binary.DOS_HEADER.e_lfanew + 4)
    image.facts["data directories"] = directories[:_CERTIFICATES] + directories[_CERTIFICATES + 1 :]


def _owned_ranges(binary: pefile.PE, strings: bytes) -> list[tuple[int, int]]:
    """Return the file ranges of the headers, the sections and the COFF symbols with their names."""
    owned = [(0, binary.OPTIONAL_HEADER.SizeOfHeaders)]
    for row in binary.sections:
        owned.append((row.PointerToRawData, row.PointerToRawData + row.SizeOfRawData))
    if start := binary.FILE_HEADER.PointerToSymbolTable:
        size = _SYMBOL_SIZE * binary.FILE_HEADER.NumberOfSymbols + len(strings)
        owned.append((start, start + size))
    return owned


def _read_debug_records(image: Image, binary: pefile.PE) -> list[tuple[int, int]]:
    """Add the debug directory's records to `image.facts`, and return their file ranges."""
    records = []
    ranges = []
    for entry in getattr(binary, "DIRECTORY_ENTRY_DEBUG", []):
        row = entry.struct
        records.append(image.data.peek(row.PointerToRawData, row.SizeOfData))
        ranges.append((row.PointerToRawData, row.PointerToRawData + row.SizeOfData))
        # An edit may move the record, and then rewrites this field.
        field = row.get_field_absolute_offset("PointerToRawData")
        image.headers.append((field, field + 4))
    image.facts["debug records"] = records
    return ranges


def _read_sections(
    image: Image, binary: pefile.PE, strings: bytes, directories: list[tuple[int, int]]
) -> set[int]:
    """Add the sections to `image`, and return the numbers of those that the loader does not use."""
    optional = binary.OPTIONAL_HEADER
    needed = _needed_addresses(binary, directories)
    unused = set()
    for number, row in enumerate(binary.sections, 1):
        name = _section_name(row, strings)
        size = min(row.SizeOfRawData, row.Misc_VirtualSize)
        address, offset, flags = row.VirtualAddress, row.PointerToRawData, row.Characteristics
        content = image.data.part(offset, row.SizeOfRawData).part(0, size)
        if size and offset % max(optional.FileAlignment, 1):
            image.faults.append(f"section {name} is not aligned in the file")
        if optional.SectionAlignment >= _PAGE and _is_unused(row, name, size, needed):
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


def _needed_addresses(binary: pefile.PE, directories: list[tuple[int, int]]) -> set[int]:
    """Return the addresses of the data directories, and of the pages that the loader relocates."""
    address, size = directories[_RELOCATIONS]
    relocations = binary.get_data(address, size) if size else b""
    needed = {page for page, _ in _blocks(relocations)}
    for number, (address, size) in enumerate(directories):
        if size and number != _CERTIFICATES:
            needed.add(address)
    return needed


def _section_name(row: pefile.SectionStructure, strings: bytes) -> str:
    """Return a section's name. A name such as "/4" stands for an offset in the string table."""
    name: str = row.Name.rstrip(b"\0").decode("latin-1")
    if strings and re.fullmatch(r"/\d+", name):
        start = int(name[1:])
        long_name, _, _ = strings[start : start + 256].partition(b"\0")
        return long_name.decode("latin-1")
    return name


def _is_unused(row: pefile.SectionStructure, name: str, size: int, needed: set[int]) -> bool:
    """Return whether a section holds DWARF that the loader does not need, or is a placeholder.

    Stripping replaces DWARF with an empty placeholder, named .blank, so that the section addresses
    have no gap.
    """
    is_only_discardable = row.Characteristics & (_DISCARDABLE | _EXECUTE | _WRITE) == _DISCARDABLE
    is_debug = name.startswith((".debug_", ".zdebug_")) or (name == ".blank" and not size)
    if not is_only_discardable or not is_debug:
        return False
    return not any(0 <= address - row.VirtualAddress < row.Misc_VirtualSize for address in needed)


def _check_addresses(image: Image, binary: pefile.PE) -> None:
    """Record a fault unless the sections' addresses run without a gap to the image's end.

    Windows refuses to load a file otherwise.
    """
    alignment = binary.OPTIONAL_HEADER.SectionAlignment
    rows = binary.sections
    ends = [align_up(row.VirtualAddress + row.Misc_VirtualSize, alignment) for row in rows]
    if ends[:-1] != [row.VirtualAddress for row in rows[1:]]:
        image.faults.append("there are gaps between its sections' addresses")
    if ends and align_up(binary.OPTIONAL_HEADER.SizeOfImage, alignment) != ends[-1]:
        image.faults.append("SizeOfImage is wrong: the DLL does not end with its last section")


def _comparable_symbols(image: Image, table: bytes, unused: set[int], section_count: int) -> bytes:
    """Return the COFF symbol table as it would be if the `unused` sections were stripped.

    Also records a fault for a symbol whose section does not exist.
    """
    rows = []
    auxiliary_rows = 0  # that still follow the last symbol
    for start in range(0, len(table) - _SYMBOL_SIZE + 1, _SYMBOL_SIZE):
        row = bytearray(table[start : start + _SYMBOL_SIZE])
        if auxiliary_rows:
            auxiliary_rows -= 1
        else:
            auxiliary_rows = row[_AUX_COUNT]
            section = int.from_bytes(row[_SECTION_NUMBER], "little", signed=True)
            if section > section_count:
                image.faults.append("a symbol lies in a section that does not exist")
            if section in unused:
                row[_SECTION_NUMBER] = _IMAGE_SYM_DEBUG
        rows.append(row)
    return b"".join(rows)


def _blocks(table: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each block of a base relocation table: the address of a page, and its entries."""
    position = 0
    while position + 8 <= len(table):
        page, length = struct.unpack_from("<II", table, position)
        yield page, table[position + 8 : position + length]
        position += max(length, 8)


def _pointers(image: Image, directories: list[tuple[int, int]], base: int) -> Iterator[int]:
    """Yield the target of each export, and of each relocated pointer outside a fatbin wrapper."""
    address, size = directories[_EXPORTS]
    if size:
        count, table = struct.unpack("<20xI4xI", image.bytes_from(address).read(0, 32))
        yield from struct.unpack(f"<{count}I", image.bytes_from(table).read(0, 4 * count))
    address, size = directories[_RELOCATIONS]
    for page, rows in _blocks(image.bytes_from(address).peek(0, size)):
        memory = image.bytes_from(page).peek(0, _PAGE + 8)
        for (row,) in struct.iter_unpack("<H", rows[: len(rows) // 2 * 2]):
            kind, offset = divmod(row, _PAGE)
            if kind == _DIR64 and page + offset not in image.pointers:
                yield int.from_bytes(memory[offset : offset + 8], "little") - base


def _pe_checksum(data: Span, checksum_offset: int) -> int:
    """Return the checksum that a PE file's header should hold.

    The writer uses a short cut, so this adds word by word to stay independent of it. pefile's own
    checksum function would take minutes.
    """
    total = -sum(struct.unpack("<HH", data.read(checksum_offset, 4)))
    for chunk in data.chunks():
        total += sum(memoryview(chunk + bytes(len(chunk) % 2)).cast("H"))
    while total > 0xFFFF:
        total = (total & 0xFFFF) + (total >> 16)
    return (total + len(data)) & 0xFFFFFFFF
