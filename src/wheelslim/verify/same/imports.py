"""Prove that a detached library differs only in where its wrappers find their containers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import takewhile

from wheelslim.errors import VerificationError
from wheelslim.verify.read.dynamic import DynamicTables, Relocation, Tag
from wheelslim.verify.read.image import Image

REWRITTEN_TAGS = (Tag.NEEDED, Tag.RPATH, Tag.RUNPATH, Tag.RELACOUNT)
_SYMBOL_SIZE, _GLOBAL_OBJECT = 24, 0x11
_DT_PREINIT_ARRAYSZ, _DT_FLAGS_1, _INIT_FIRST = 33, 0x6FFFFFFB, 0x20


def verify_imports(
    old: Image,
    new: Image,
    soname: str,
    folders: Collection[str],
    contents: Mapping[Tag, tuple[bytes, bytes]],
) -> None:
    """`contents` has the old and the new bytes of each table that may have changed."""
    before, after = DynamicTables(old), DynamicTables(new)
    if after.values.get(_DT_PREINIT_ARRAYSZ) or after.values.get(_DT_FLAGS_1, 0) & _INIT_FIRST:
        raise VerificationError("its code could run before its joiner has laid out its fatbins")
    added = _added_symbols(after, contents)
    _compare_relocations(before, after, added)
    needed = before.texts(Tag.NEEDED)
    if after.texts(Tag.NEEDED) != needed + [soname] * (soname not in needed):
        raise VerificationError(f"it should need the libraries that it needed, and then {soname}")
    _compare_search_paths(before, after, {f"$ORIGIN/{f}" for f in folders})


def _compare_search_paths(before: DynamicTables, after: DynamicTables, allowed: set[str]) -> None:
    """Only the kind of path that is in use may grow, since the two are inherited differently."""
    used, idle = (
        (Tag.RUNPATH, Tag.RPATH) if Tag.RUNPATH in before.values else (Tag.RPATH, Tag.RUNPATH)
    )
    old, new = before.search_path(), after.search_path()
    if (
        after.texts(idle) != before.texts(idle)
        or (used in before.values and used not in after.values)
        or new[: len(old)] != old
        or not allowed.issuperset(new[len(old) :])
    ):
        entries = " or ".join(sorted(allowed))
        raise VerificationError(f"its search path should be the old one, and then {entries}")


def _added_symbols(after: DynamicTables, contents: Mapping[Tag, tuple[bytes, bytes]]) -> range:
    for tag in (Tag.STRTAB, Tag.SYMTAB):
        if tag not in contents or not contents[tag][1].startswith(contents[tag][0]):
            raise VerificationError("its dynamic symbols or their names changed")
    added = range(*(len(table) // _SYMBOL_SIZE for table in contents[Tag.SYMTAB]))
    for symbol in map(after.symbol, added):
        is_plain = symbol.info == _GLOBAL_OBJECT and after.text(symbol.name_offset)
        if not is_plain or any((symbol.other, symbol.section, symbol.value, symbol.size)):
            raise VerificationError("a new dynamic symbol is not an undefined object")
    if Tag.VERSYM in after.values:
        versions, new_versions = contents.get(Tag.VERSYM, (b"", b""))
        if new_versions != versions[: 2 * added.start] + b"\1\0" * len(added):
            raise VerificationError("its symbol versions changed")
    if Tag.HASH in after.values:
        table, new_table = contents.get(Tag.HASH, (b"", b""))
        buckets, chains = (int.from_bytes(new_table[at : at + 4], "little") for at in (0, 4))
        same = table[:4] == new_table[:4] and table[8:].rstrip(b"\0") == new_table[8:].rstrip(b"\0")
        if not same or chains != added.stop or len(new_table) != 4 * (2 + buckets + chains):
            raise VerificationError("its hash table changed")
    return added


def _compare_relocations(before: DynamicTables, after: DynamicTables, added: range) -> None:
    detached = before.image.pointers.keys() - after.image.pointers.keys()

    def others(tables: DynamicTables) -> list[Relocation]:
        return [
            row._replace(addend=0) if row.slot in after.image.pointers else row
            for row in tables.relocations()
            if row.slot not in detached
        ]

    packed = [slot for slot in before.slots_without_addends() if slot not in detached]
    if others(before) != others(after) or sorted(packed) != sorted(after.slots_without_addends()):
        raise VerificationError("its other relocations changed")
    rows = [row for row in after.relocations() if row.slot in detached]
    if (
        sorted(row.slot for row in rows) != sorted(detached)
        or {row.symbol for row in rows} != set(added)
        or any(row.kind != after.absolute_kind or row.addend for row in rows)
    ):
        raise VerificationError("its wrappers do not take the addresses of the new symbols")
    relative = takewhile(lambda row: row.kind == after.relative_kind, after.relocations())
    if after.values.get(Tag.RELACOUNT, 0) > sum(1 for _ in relative):
        raise VerificationError("DT_RELACOUNT counts a relocation that is not relative")
