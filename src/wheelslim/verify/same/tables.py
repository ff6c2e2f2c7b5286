"""Prove that the loader's tables say what they said, wherever they lie."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.support.spans import gaps
from wheelslim.verify.read.dynamic import Tag
from wheelslim.verify.read.image import WRITABLE, Image, SectionView
from wheelslim.verify.same.imports import REWRITTEN_TAGS, verify_imports

# The tag of each table's address, and that of its size if it has one.
_TABLES = {
    Tag.HASH: None,
    Tag.GNU_HASH: None,
    Tag.SYMTAB: None,
    Tag.VERSYM: None,
    Tag.VERDEF: None,
    Tag.VERNEED: None,
    Tag.STRTAB: Tag.STRSZ,
    Tag.RELA: Tag.RELASZ,
    Tag.REL: Tag.RELSZ,
    Tag.RELR: Tag.RELRSZ,
    Tag.JMPREL: Tag.PLTRELSZ,
}
_CHANGED_BY_IMPORTS = (Tag.HASH, Tag.SYMTAB, Tag.VERSYM, Tag.STRTAB, Tag.RELA, Tag.RELR)
_READABLE = 0x4


class Table(NamedTuple):
    """One of the loader's tables that has moved or changed."""

    before: SectionView
    after: SectionView


def verify_tables(
    old: Image, new: Image, device_library: str | None, device_folders: Collection[str]
) -> list[Table]:
    """Returns the tables that it has judged. Any other has to be the same, at the same address."""
    values = dict(old.dynamic)
    addresses = {values[tag] for tag in _TABLES if tag in values}
    rewritten = _rewritten(old) if device_library else set()
    addresses |= rewritten
    pairs = [
        Table(before, after)
        for before, after in zip(
            old.host_sections.values(), new.host_sections.values(), strict=False
        )
        if before.name == after.name and len(before.data)
        if before.address in addresses
        or before.kind in ("SHT_NOTE", "SHT_DYNAMIC")
        or before.name == ".interp"
    ]
    tables = [
        t for t in pairs if t.before.address != t.after.address or t.before.address in rewritten
    ]
    tables += [t for t in pairs if t.before.kind == "SHT_DYNAMIC" and tables and t not in tables]
    for table in tables:
        _check_place(old, new, table)
        if table.before.kind != "SHT_DYNAMIC" and table.before.address not in rewritten:
            _compare_content(old, table)
    skipped = REWRITTEN_TAGS if device_library else ()
    expected = [entry for entry in _following(old, tables) if entry[0] not in skipped]
    if expected != [(tag, value) for tag, value in new.dynamic if tag not in skipped]:
        raise VerificationError("its dynamic section does not follow its tables")
    if device_library:
        by_tag = {tag: t for t in tables for tag in _TABLES if values.get(tag) == t.before.address}
        contents = {tag: (t.before.data.read(), t.after.data.read()) for tag, t in by_tag.items()}
        verify_imports(old, new, device_library, device_folders, contents)
    return tables


def _rewritten(old: Image) -> set[int]:
    """The addresses of the sections that importing changes. DT_RELA may span several."""
    values = dict(old.dynamic)
    start = values.get(Tag.RELA, 0)
    end = start + values.get(Tag.RELASZ, 0)
    found = {s.address for s in old.host_sections.values() if start <= s.address < s.end <= end}
    return found | {values[tag] for tag in _CHANGED_BY_IMPORTS if tag in values}


def _check_place(old: Image, new: Image, table: Table) -> None:
    before, after = table
    mapping = new.mapping_at(after.address)
    needs = _READABLE
    if before.kind == "SHT_DYNAMIC" and (was := old.mapping_at(before.address)):
        needs |= was.flags & WRITABLE
        top = max(m.address + m.memory_size for m in old.mappings)
        free = [(before.address, before.end), (top, after.end)]
    else:
        free = [(before.address, before.end), *old.device_ranges]
    loaded = new.bytes_from(after.address)
    if not mapping or needs & ~mapping.flags or len(loaded) < len(after.data):
        raise VerificationError(f"its table {after.name} is not loaded as it has to be")
    alignment = after.traits[2]
    assert isinstance(alignment, int)
    misaligned = (after.address - before.address) % max(alignment, 1)
    if misaligned or any(gaps(free, after.address, after.end)):
        raise VerificationError(f"its table {after.name} moved to a place that was not free")


def _compare_content(old: Image, table: Table) -> None:
    """The pointers to containers are left out, since containers may move."""
    before, after = table
    same = len(before.data) == len(after.data) and all(
        before.data.part(start - before.address, end - start).equals(
            after.data.part(start - before.address, end - start)
        )
        for start, end in gaps(old.pointer_places, before.address, before.end)
    )
    if not same:
        raise VerificationError(f"loaded bytes changed in {before.name}, which moved")


def _following(old: Image, tables: Sequence[Table]) -> Iterator[tuple[int, int]]:
    """The old dynamic entries, with the new addresses and sizes of their tables."""
    values = dict(old.dynamic)
    replaced: dict[int | None, int] = {}
    changed = [
        t for t in tables if (t.before.address, t.before.end) != (t.after.address, t.after.end)
    ]
    for tag, size_tag in _TABLES.items():
        for before, after in changed if tag in values else ():
            start, size = values[tag], values.get(size_tag) if size_tag else None
            if start == before.address and size in (None, len(before.data)):
                replaced |= {tag: after.address, size_tag: len(after.data)}
            elif start < before.end and before.address < start + (1 if size is None else size):
                raise VerificationError(f"{before.name} moved out of the range of DT_{tag.name}")
    return ((tag, replaced.get(tag, value)) for tag, value in old.dynamic)
