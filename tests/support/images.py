"""Read what a loader would map of an ELF file."""

import io
import platform
import struct
import sys

import pytest
from elftools.elf.elffile import ELFFile

DEVICE_SECTIONS = (".nv_fatbin", "__nv_relfatbin", ".hip_fatbin")
WRAPPER_SECTIONS = (".nvFatBinSegment", ".hipFatBinSegment")

_TABLE_TYPES = [f"SHT_{kind}" for kind in ("NOTE", "HASH", "DYNSYM", "STRTAB", "RELA", "RELR")]
_TABLE_TYPES += [f"SHT_GNU_{kind}" for kind in ("HASH", "versym", "verdef", "verneed")]
_TABLE_TAGS = [f"DT_{tag}" for tag in ("HASH", "SYMTAB", "STRTAB", "RELA", "RELR", "JMPREL")]
_TABLE_TAGS += [f"DT_{tag}" for tag in ("GNU_HASH", "VERSYM", "VERDEF", "VERNEED")]

needs_loader = pytest.mark.skipif(
    (sys.platform, platform.machine(), platform.libc_ver()[0]) != ("linux", "x86_64", "glibc"),
    reason="the fixtures are built for x86-64 Linux with glibc",
)


def read_elf(data: bytes) -> ELFFile:
    return ELFFile(io.BytesIO(data))


def sections(data: bytes) -> dict[str, bytes]:
    """Each section's bytes as they lie in the file."""
    return {
        each.name: data[each["sh_offset"] : each["sh_offset"] + each["sh_size"]]
        for each in read_elf(data).iter_sections()
        if each["sh_type"] not in ("SHT_NULL", "SHT_NOBITS")
    }


def symbols(data: bytes) -> set[str]:
    table = read_elf(data).get_section_by_name(".symtab")
    return {symbol.name for symbol in table.iter_symbols()} if table else set()


def loads(data: bytes) -> list:
    return [segment.header for segment in read_elf(data).iter_segments("PT_LOAD")]


def _mapped(data: bytes, segments: list, address: int, size: int) -> tuple[int, bytes] | None:
    for s in segments:
        if s.p_vaddr <= address and address + size <= s.p_vaddr + s.p_filesz:
            start = address - s.p_vaddr + s.p_offset
            return s.p_flags, data[start : start + size]
    return None


def host_image(data: bytes) -> dict[str, tuple]:
    """The address, permissions and mapped bytes of each loaded section, device code aside.

    Pointers to fatbins are blanked, since fatbins may move. The loader's tables may move too, so
    they have no address, and the dynamic section names them. Only code has to be executable.
    """
    loaded = [each for each in read_elf(data).iter_sections() if each["sh_flags"] & 2]
    segments = loads(data)
    assert all((s.p_offset - s.p_vaddr) % max(s.p_align, 1) == 0 for s in segments)
    slots = {
        each["sh_addr"] + position + 8
        for each in loaded
        if each.name in WRAPPER_SECTIONS
        for content in [each.data()]
        for position in range(0, len(content), 8)
        if content[position : position + 4] in (b"\xb1CbF", b"FPIH")
    }
    tables = {
        section["sh_addr"]: section.name
        for section in loaded
        if section["sh_type"] in _TABLE_TYPES or section.name == ".interp"
    }
    image = {}
    for each in loaded:
        address, size = each["sh_addr"], each["sh_size"]
        if each.name in DEVICE_SECTIONS:
            continue
        if each["sh_type"] == "SHT_NOBITS" or not size:
            image[each.name] = (address, size)
            continue
        found = _mapped(data, segments, address, size)
        assert found, f"{each.name} is not mapped"
        content = bytearray(found[1])
        if each["sh_type"] == "SHT_RELA" and slots:
            for position in range(0, size, 24):
                if struct.unpack_from("<Q", content, position)[0] in slots:
                    content[position + 16 : position + 24] = bytes(8)
        for slot in slots:
            if address <= slot < address + size:
                content[slot - address : slot - address + 8] = bytes(8)
        flags = found[0] if each["sh_flags"] & 4 else found[0] & ~1
        if each["sh_type"] == "SHT_DYNAMIC":
            entries = [tag.entry for tag in each.iter_tags()]
            image[each.name] = (address, flags, [_naming_tables(e, tables) for e in entries])
        elif address in tables:
            image[each.name] = bytes(content)
        else:
            image[each.name] = (address, flags, bytes(content))
    return image | {"notes": notes(data)}


def _naming_tables(entry, tables: dict[int, str]) -> tuple:
    return entry.d_tag, tables[entry.d_val] if entry.d_tag in _TABLE_TAGS else entry.d_val


def notes(data: bytes) -> list[tuple[str, bytes]]:
    """What a loaded program finds through each program header that leads to notes."""
    return [
        (s["p_type"], _mapped(data, loads(data), s["p_vaddr"], s["p_memsz"])[1])
        for s in read_elf(data).iter_segments()
        if s["p_type"] in ("PT_NOTE", "PT_GNU_PROPERTY")
    ]


def wrapped(data: bytes) -> list[bytes]:
    """The fatbin that each wrapper's RELA relocation leads to, read through the segments."""
    binary, segments = read_elf(data), loads(data)
    table = binary.get_section_by_name(".nvFatBinSegment")
    if table is None:
        return []
    relocations = binary.get_section_by_name(".rela.dyn").iter_relocations()
    addends = {each["r_offset"]: each["r_addend"] for each in relocations}
    fatbins = []
    for slot in range(table["sh_addr"] + 8, table["sh_addr"] + table["sh_size"], 24):
        (size,) = struct.unpack("<8xQ", _mapped(data, segments, addends[slot], 16)[1])
        fatbins.append(_mapped(data, segments, addends[slot], 16 + size)[1])
    return fatbins
