"""Prove that the host code of a library is what it was."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from wheelslim.binary import elf, pe
from wheelslim.binary.elf_sections import is_debug_name
from wheelslim.binary.model import Strip
from wheelslim.errors import VerificationError
from wheelslim.support.spans import gaps
from wheelslim.verify.image import Image, SectionView

_DEVICE_SECTIONS = (*elf.DEVICE_SECTIONS, *pe.DEVICE_SECTIONS)


def verify_host(old: Image, new: Image, strays: Iterable[tuple[int, int]], strip: Strip) -> None:
    """`strays` are the file ranges of edited fatbins outside the usual sections."""
    for fault in new.faults:
        if fault not in old.faults or "checksum" in fault:
            raise VerificationError(fault)
    for name, value in old.facts.items():
        if new.facts.get(name) != value:
            raise VerificationError(f"its {name} changed")
    if not new.optional_facts <= old.optional_facts:
        raise VerificationError("its notes changed")
    if old.pointers.keys() != new.pointers.keys():
        raise VerificationError("its wrappers changed")
    strays = list(strays)
    exempt = [*old.device_ranges, *old.pointer_places]
    for image, ranges in ((old, old.headers + strays), (new, new.headers)):
        for start, end in ranges:
            if (address := image.address_of(start)) is not None:
                exempt.append((address, address + end - start))
    _compare_memory(old, new, exempt)
    _compare_sections(old, new, strays, strip)


def _compare_memory(old: Image, new: Image, exempt: list[tuple[int, int]]) -> None:
    mapped = [(m.address, m.address + m.memory_size) for m in old.mappings]
    for m in new.mappings:
        for start, _ in gaps(mapped, m.address, m.address + m.memory_size):
            raise VerificationError(f"address {start:#x} is newly loaded")
    for mapping in old.mappings:
        for start, end in gaps(exempt, mapping.address, mapping.address + mapping.memory_size):
            now = new.mapping_at(start)
            if not now or end > now.address + now.memory_size:
                raise VerificationError(f"address {start:#x} is no longer loaded")
            if (now.flags, now.alignment) != (mapping.flags, mapping.alignment):
                raise VerificationError(f"the permissions or alignment at {start:#x} changed")
            before, after = (
                span.part(0, min(len(span), end - start))
                for span in (old.bytes_from(start), new.bytes_from(start))
            )
            if not before.equals(after):
                raise VerificationError(f"loaded bytes changed between {start:#x} and {end:#x}")


def _may_go(section: SectionView, strip: Strip) -> bool:
    name = section.name.removeprefix(".rela").removeprefix(".rel")
    if section.loaded or strip == "none":
        return False
    symbolic = section.name in (".symtab", ".strtab") or section.traits[3:] == (".symtab",)
    return is_debug_name(name.encode("utf-8", "replace")) or (strip == "all" and symbolic)


def _compare_sections(old: Image, new: Image, strays: list[tuple[int, int]], strip: Strip) -> None:
    remaining = list(new.sections)
    for before in old.sections:
        if not remaining or remaining[0].name != before.name:
            if _may_go(before, strip):
                continue
            raise VerificationError(f"its section {before.name} is gone")
        after = remaining.pop(0)
        same = (before.address, before.traits[:3]) == (after.address, after.traits[:3])
        same &= before.traits == after.traits or strip == "all"
        holds_stray = any(0 <= start - before.data.offset < len(before.data) for start, _ in strays)
        if before.traits[:1] == ("SHT_SYMTAB",):
            same &= _symbols(old, before) == _symbols(new, after)
        elif before.loaded or holds_stray:
            same &= len(before.data) == len(after.data) or before.name in _DEVICE_SECTIONS
        else:
            same &= before.data.equals(after.data)
        if not same:
            raise VerificationError(f"its section {before.name} changed")
    if remaining:
        raise VerificationError(f"its section {remaining[0].name} is new")


def _symbols(image: Image, table: SectionView) -> list[tuple[object, ...]]:
    """Each symbol that a backtrace could name: those in loaded host sections."""
    ident = image.data.read(4, 2)
    order, wide = "<" if ident[1] == 1 else ">", ident[0] == 2
    rows = struct.iter_unpack(order + ("IBBHQQ" if wide else "IIIBBH"), table.data.read())
    fields = rows if wide else ((r[0], r[3], r[4], r[5], r[1], r[2]) for r in rows)
    return [
        (name, info, image.host_sections[section], value, size)
        for name, info, _, section, value, size in fields
        if section in image.host_sections
    ]
