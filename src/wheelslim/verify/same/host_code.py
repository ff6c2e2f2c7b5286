"""Prove that the host code of a library is what it was."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable, Iterator, Sequence

from wheelslim.errors import MalformedError, VerificationError
from wheelslim.support.spans import gaps
from wheelslim.verify.read.image import EXECUTABLE, WRITABLE, Image, Mapping, SectionView
from wheelslim.verify.same.blanks import refill
from wheelslim.verify.same.objects import verify_unlinked
from wheelslim.verify.same.pointers import verify_pointers
from wheelslim.verify.same.tables import Table, verify_tables

DEBUG_PREFIXES = (".debug_", ".zdebug_", ".gdb_index", ".stab", ".gnu.debuglto_")


def verify_host(
    old: Image,
    new: Image,
    strays: Iterable[tuple[int, int]],
    strip: str,
    device_library: str | None = None,
    device_folders: Collection[str] = (),
) -> None:
    """Raise VerificationError unless `new` differs from `old` only as a repair may make it.

    `strays` are the file ranges of edited fatbins outside the usual sections. `device_library` is
    the soname of the library in which wrappers may have come to find their containers. The search
    path may gain `device_folders`, which start from the library's folder, or else that folder.
    """
    if old.is_linked != new.is_linked:
        raise VerificationError("it has become another kind of file")
    if not old.is_linked:
        verify_unlinked(old.data, new.data, list(strays))
        return
    new = refill(old, new)
    for fault in new.faults:
        if fault not in old.faults or "checksum" in fault:
            raise VerificationError(fault)
    if old.has_checksum and not new.has_checksum:
        raise VerificationError("its PE checksum is gone")
    if new.is_signed:
        raise VerificationError("it keeps a signature that no longer fits")
    for name, value in old.facts.items():
        if new.facts.get(name) != value:
            raise VerificationError(f"its {name} changed")
    detached = new.imports - old.imports if device_library else set()
    if old.pointers.keys() != new.pointers.keys() | detached:
        raise VerificationError("its wrappers changed")
    strays = list(strays)
    try:
        tables = verify_tables(old, new, device_library, device_folders)
        _compare_memory(old, new, strays, tables)
        _compare_sections(old, new, strays, strip, tables)
        _compare_unowned(old, new, strays)
        verify_pointers(old, new, tables)
    except MalformedError as error:
        raise VerificationError(f"its tables cannot be read: {error}") from error


def _compare_unowned(old: Image, new: Image, strays: Sequence[tuple[int, int]]) -> None:
    for low, high in old.unowned:
        for start, end in gaps(strays, low, high):
            before = old.data.part(start, end - start)
            if end > len(new.data) or not before.equals(new.data.part(start, end - start)):
                raise VerificationError(f"the bytes at offset {start:,}, which nothing owns, moved")


def _sections_in(image: Image, mapping: Mapping) -> Iterator[SectionView]:
    for section in image.sections:
        inside = 0 <= section.address - mapping.address < mapping.memory_size
        if section.loaded and inside and (len(section.data) or section.kind == "SHT_NOBITS"):
            yield section


def _exempt_addresses(
    old: Image, new: Image, strays: list[tuple[int, int]], tables: Sequence[Table]
) -> list[tuple[int, int]]:
    exempt = [*old.device_ranges, *old.pointer_places]
    exempt += [(table.before.address, table.before.end) for table in tables]
    for image, ranges in ((old, old.headers + strays), (new, new.headers)):
        for start, end in ranges:
            if (address := image.address_of(start)) is not None:
                exempt.append((address, address + end - start))
    moved = [before for before, after in tables if before.address != after.address]
    for mapping in old.mappings:
        held = list(_sections_in(old, mapping))
        if held and all(s in moved for s in held) and not new.mapping_at(mapping.address):
            exempt.append((mapping.address, mapping.address + mapping.memory_size))
    return exempt


def _compare_memory(
    old: Image, new: Image, strays: list[tuple[int, int]], tables: Sequence[Table]
) -> None:
    mapped = [(m.address, m.address + m.memory_size) for m in old.mappings]
    mapped += [(table.after.address, table.after.end) for table in tables]
    for m in new.mappings:
        for start, _ in gaps(mapped, m.address, m.address + m.memory_size):
            raise VerificationError(f"address {start:#x} is newly loaded")
        if (origin := old.mapping_at(m.address)) and not _same_rights(old, origin, new, m):
            raise VerificationError(f"the permissions or alignment at {m.address:#x} changed")
    exempt = _exempt_addresses(old, new, strays, tables)
    for mapping in old.mappings:
        for start, end in gaps(exempt, mapping.address, mapping.address + mapping.memory_size):
            now = new.mapping_at(start)
            if not now or end > now.address + now.memory_size:
                raise VerificationError(f"address {start:#x} is no longer loaded")
            if not _same_rights(old, mapping, new, now):
                raise VerificationError(f"the permissions or alignment at {start:#x} changed")
            before, after = (
                span.part(0, min(len(span), end - start))
                for span in (old.bytes_from(start), new.bytes_from(start))
            )
            if not before.equals(after):
                raise VerificationError(f"loaded bytes changed between {start:#x} and {end:#x}")


def _same_rights(old: Image, before: Mapping, new: Image, after: Mapping) -> bool:
    """A piece of a segment may lose a permission that only the other pieces' sections need."""
    lost = before.flags ^ after.flags
    for permission in (WRITABLE, EXECUTABLE) if lost else ():
        had, has = (
            any(section.permissions & permission for section in _sections_in(image, mapping))
            for image, mapping in ((old, before), (new, after))
        )
        if had and not has and before.flags & permission:
            lost &= ~permission
    return not lost and before.alignment == after.alignment


def _may_go(section: SectionView, strip: str) -> bool:
    name = section.name.removeprefix(".rela").removeprefix(".rel")
    if section.loaded or strip == "none":
        return False
    symbolic = section.name in (".symtab", ".strtab") or section.traits[3:] == (".symtab",)
    return name.startswith(DEBUG_PREFIXES) or (strip == "all" and symbolic)


def _compare_sections(
    old: Image, new: Image, strays: list[tuple[int, int]], strip: str, tables: Sequence[Table]
) -> None:
    remaining = list(new.sections)
    for before in old.sections:
        if not remaining or remaining[0].name != before.name:
            if _may_go(before, strip):
                continue
            raise VerificationError(f"its section {before.name} is gone")
        after = remaining.pop(0)
        is_judged = (before, after) in tables
        same = before.traits[:3] == after.traits[:3]
        same &= before.traits == after.traits or strip == "all"
        is_device = (before.address, before.end) in old.device_ranges
        has_shrunk = is_device and before.address <= after.address and after.end <= before.end
        same &= before.address == after.address or is_judged or has_shrunk
        holds_stray = any(0 <= start - before.data.offset < len(before.data) for start, _ in strays)
        if before.kind == "SHT_SYMTAB":
            same &= _symbols(old, before) == _symbols(new, after)
        elif before.loaded or holds_stray:
            same &= before.end == after.end or is_judged or has_shrunk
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
    found: list[tuple[object, ...]] = []
    for name, info, _, index, value, size in fields:
        if section := image.host_sections.get(index):
            # A symbol inside a table moves with it.
            start = section.address if section.address <= value <= section.end else 0
            found.append((name, info, section.name, value - start, size))
    return found
