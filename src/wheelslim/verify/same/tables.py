"""Check the ELF tables that an edit may move: dynamic symbols, relocations, notes and the like.

A moved table must keep its content, lie in free space, and still be found through .dynamic.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.support.spans import gaps
from wheelslim.verify.read.dynamic import Tag
from wheelslim.verify.read.image import WRITABLE, Image, SectionView
from wheelslim.verify.same.imports import REWRITTEN_TAGS, TableBytes, check_imports

# The dynamic tag of each table's address, and the tag of its size if it has one.
_SIZE_TAGS = {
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


class ChangedTable(NamedTuple):
    """A table for the dynamic loader, before and after an edit that moved or rewrote it."""

    before: SectionView
    after: SectionView


def check_tables(
    old: Image, new: Image, joiner: str | None, joiner_folders: Collection[str]
) -> list[ChangedTable]:
    """Check the dynamic loader's tables that moved or were rewritten, and return those tables.

    The caller must check that all other tables are unchanged. Tables may be rewritten only to
    import fatbins from `joiner`, the library that loads the add-ons.
    """
    rewritten = _rewritten_addresses(old) if joiner else set()
    tables = _changed_tables(old, new, rewritten)
    for table in tables:
        _check_location(old, new, table)
        if table.before.kind != "SHT_DYNAMIC" and table.before.address not in rewritten:
            _compare_content(old, table)
    skipped = REWRITTEN_TAGS if joiner else ()
    expected = [(tag, value) for tag, value in _expected_dynamic(old, tables) if tag not in skipped]
    actual = [(tag, value) for tag, value in new.dynamic if tag not in skipped]
    if actual != expected:
        raise VerificationError(
            "the dynamic section has a wrong table address or size, or another entry in it changed"
        )
    if joiner:
        check_imports(old, new, joiner, joiner_folders, _contents_by_tag(old, tables))
    return tables


def _rewritten_addresses(old: Image) -> set[int]:
    """Return the addresses of the sections that change when a library imports its fatbins."""
    values = dict(old.dynamic)
    # The range of DT_RELA may span several sections.
    start = values.get(Tag.RELA, 0)
    end = start + values.get(Tag.RELASZ, 0)
    found = {s.address for s in old.host_sections.values() if start <= s.address < s.end <= end}
    return found | {values[tag] for tag in _CHANGED_BY_IMPORTS if tag in values}


def _changed_tables(old: Image, new: Image, rewritten: set[int]) -> list[ChangedTable]:
    """Return the tables that moved or were rewritten. If any did, .dynamic is included too."""
    changed = []
    unmoved_dynamic = []
    for table in _movable_tables(old, new, rewritten):
        if table.before.address != table.after.address or table.before.address in rewritten:
            changed.append(table)
        elif table.before.kind == "SHT_DYNAMIC":
            unmoved_dynamic.append(table)
    return changed + unmoved_dynamic if changed else []


def _movable_tables(old: Image, new: Image, rewritten: set[int]) -> Iterator[ChangedTable]:
    """Yield each section that an edit is allowed to move, paired with its counterpart in `new`."""
    values = dict(old.dynamic)
    addresses = rewritten | {values[tag] for tag in _SIZE_TAGS if tag in values}
    for before, after in zip(old.host_sections.values(), new.host_sections.values(), strict=False):
        is_movable = (
            before.address in addresses
            or before.kind in ("SHT_NOTE", "SHT_DYNAMIC")
            or before.name == ".interp"
        )
        if is_movable and before.name == after.name and len(before.data):
            yield ChangedTable(before, after)


def _contents_by_tag(old: Image, tables: Sequence[ChangedTable]) -> dict[Tag, TableBytes]:
    """Return the old and new bytes of each table, keyed by its dynamic tag, such as DT_SYMTAB."""
    values = dict(old.dynamic)
    contents = {}
    for before, after in tables:
        for tag in _SIZE_TAGS:
            if values.get(tag) == before.address:
                contents[tag] = TableBytes(before.data.read(), after.data.read())
    return contents


def _check_location(old: Image, new: Image, table: ChangedTable) -> None:
    """Check that a table is fully loaded with the permissions that it needs.

    The table must also be aligned. Beyond its old addresses, it may use only the space of GPU code.
    The dynamic section may instead use addresses past the end of the input's segments.
    """
    before, after = table
    permissions = _READABLE
    free = [(before.address, before.end)]
    old_mapping = old.mapping_at(before.address)
    if before.kind == "SHT_DYNAMIC" and old_mapping:
        permissions |= old_mapping.flags & WRITABLE
        end_of_image = max(m.address + m.memory_size for m in old.mappings)
        free.append((end_of_image, after.end))
    else:
        free += old.device_ranges
    mapping = new.mapping_at(after.address)
    is_whole = len(new.bytes_from(after.address)) >= len(after.data)
    if not mapping or permissions & ~mapping.flags or not is_whole:
        raise VerificationError(
            f"the section {after.name} is not fully loaded, or lacks the permissions that it needs"
        )
    _, _, alignment, *_ = after.traits
    assert isinstance(alignment, int)
    is_misaligned = (after.address - before.address) % max(alignment, 1) != 0
    if is_misaligned or any(gaps(free, after.address, after.end)):
        raise VerificationError(
            f"the section {after.name} moved to an address that is misaligned or already in use"
        )


def _compare_content(old: Image, table: ChangedTable) -> None:
    """Check that a moved table kept its bytes, except for pointers to fatbins, which may move."""
    before, after = table
    ranges = gaps(old.pointer_ranges, before.address, before.end)
    parts = ((start - before.address, end - start) for start, end in ranges)
    is_same = len(before.data) == len(after.data) and all(
        before.data.part(offset, size).equals(after.data.part(offset, size))
        for offset, size in parts
    )
    if not is_same:
        raise VerificationError(f"loaded bytes changed in the moved section {before.name}")


def _expected_dynamic(old: Image, tables: Sequence[ChangedTable]) -> list[tuple[int, int]]:
    """Return the input's dynamic entries, updated with the new addresses and sizes of `tables`."""
    values = dict(old.dynamic)
    relocated = [
        (before, after)
        for before, after in tables
        if before.address != after.address or before.end != after.end
    ]
    updated: dict[int, int] = {}
    for tag, size_tag in _SIZE_TAGS.items():
        if tag not in values:
            continue
        start = values[tag]
        size = values.get(size_tag) if size_tag else None
        end = start + (1 if size is None else size)
        for before, after in relocated:
            if start == before.address and size in (None, len(before.data)):
                updated[tag] = after.address
                if size_tag:
                    updated[size_tag] = len(after.data)
            elif start < before.end and before.address < end:
                raise VerificationError(
                    f"the section {before.name} moved out of the range that DT_{tag.name} describes"
                )
    return [(tag, updated.get(tag, value)) for tag, value in old.dynamic]
