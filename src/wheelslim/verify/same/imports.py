"""Check the dynamic tables of a library whose fatbins were moved to add-ons.

Such a library imports each fatbin as a symbol from its joiner, the small library that loads the
add-ons. So the edited library gains one DT_NEEDED entry, a longer search path, and a symbol and
relocations for each fatbin. Nothing else in its tables may change.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.verify.read.dynamic import DynamicTables, Relocation, Tag
from wheelslim.verify.read.image import Image

REWRITTEN_TAGS = (Tag.NEEDED, Tag.RPATH, Tag.RUNPATH, Tag.RELACOUNT)
_SYMBOL_SIZE = 24
_GLOBAL_OBJECT = 0x11  # as a symbol's st_info
_UNVERSIONED = b"\1\0"  # as an entry of .gnu.version
_HASH_WORD = 4  # the size of each number in a DT_HASH table
_DT_PREINIT_ARRAYSZ = 33
_DT_FLAGS_1 = 0x6FFFFFFB
_DF_1_INITFIRST = 0x20


class TableBytes(NamedTuple):
    """The content of an ELF table before and after an edit."""

    old: bytes = b""
    new: bytes = b""


def check_imports(
    old: Image,
    new: Image,
    joiner: str,
    joiner_folders: Collection[str],
    contents: Mapping[Tag, TableBytes],
) -> None:
    """Check that a library's dynamic tables changed only to import its fatbins from `joiner`.

    `joiner` is the soname of the library that loads the add-ons. The search path may gain
    `joiner_folders`, which are relative to $ORIGIN. `contents` holds the rewritten tables.
    """
    before = DynamicTables(old)
    after = DynamicTables(new)
    is_initialized_first = after.values.get(_DT_FLAGS_1, 0) & _DF_1_INITFIRST
    if after.values.get(_DT_PREINIT_ARRAYSZ) or is_initialized_first:
        raise VerificationError(
            "the library has DT_PREINIT_ARRAY or DF_1_INITFIRST, "
            "so its code could run before its fatbins are loaded from the add-ons"
        )
    added = _check_symbols(after, contents)
    _compare_relocations(before, after, added)
    needed = before.texts(Tag.NEEDED)
    if joiner not in needed:
        needed.append(joiner)
    if after.texts(Tag.NEEDED) != needed:
        raise VerificationError(
            f"DT_NEEDED should list the same libraries as in the input, followed by {joiner}"
        )
    _compare_search_paths(before, after, {f"$ORIGIN/{folder}" for folder in joiner_folders})


def _compare_search_paths(before: DynamicTables, after: DynamicTables, allowed: set[str]) -> None:
    """Check that the library's search path only gained entries from `allowed`, at its end.

    The library must not switch between DT_RPATH and DT_RUNPATH, since its dependencies inherit only
    DT_RPATH.
    """
    if Tag.RUNPATH in before.values:
        used, unused = Tag.RUNPATH, Tag.RPATH
    else:
        used, unused = Tag.RPATH, Tag.RUNPATH
    old = before.search_path()
    new = after.search_path()
    if (
        after.texts(unused) != before.texts(unused)
        or (used in before.values and used not in after.values)
        or new[: len(old)] != old
        or not allowed.issuperset(new[len(old) :])
    ):
        entries = " or ".join(sorted(allowed))
        raise VerificationError(
            f"the library's search path should be the input's DT_{used.name}, followed by {entries}"
        )


def _check_symbols(after: DynamicTables, contents: Mapping[Tag, TableBytes]) -> range:
    """Check that the dynamic symbol table only gained undefined objects. Return their indexes."""
    for tag in (Tag.STRTAB, Tag.SYMTAB):
        if tag not in contents or not contents[tag].new.startswith(contents[tag].old):
            raise VerificationError("the library's existing dynamic symbols or their names changed")
    symbols = contents[Tag.SYMTAB]
    added = range(len(symbols.old) // _SYMBOL_SIZE, len(symbols.new) // _SYMBOL_SIZE)
    for index in added:
        symbol = after.symbol(index)
        is_named_object = symbol.info == _GLOBAL_OBJECT and after.text(symbol.name_offset)
        if not is_named_object or any((symbol.other, symbol.section, symbol.value, symbol.size)):
            raise VerificationError("an added dynamic symbol is not a global, undefined object")
    if Tag.VERSYM in after.values:
        versions = contents.get(Tag.VERSYM, TableBytes())
        old_versions = versions.old[: len(_UNVERSIONED) * added.start]
        if versions.new != old_versions + _UNVERSIONED * len(added):
            raise VerificationError("the library's symbol versions (.gnu.version) changed")
    if Tag.HASH in after.values:
        _check_hash_table(contents.get(Tag.HASH, TableBytes()), symbol_count=added.stop)
    return added


def _check_hash_table(table: TableBytes, symbol_count: int) -> None:
    """Check that a DT_HASH table only gained an empty chain for each added symbol."""
    old, new = table
    header_size = 2 * _HASH_WORD
    bucket_count = int.from_bytes(new[:_HASH_WORD], "little")
    chain_count = int.from_bytes(new[_HASH_WORD:header_size], "little")
    if (
        old[:_HASH_WORD] != new[:_HASH_WORD]
        or old[header_size:].rstrip(b"\0") != new[header_size:].rstrip(b"\0")
        or chain_count != symbol_count
        or len(new) != header_size + _HASH_WORD * (bucket_count + chain_count)
    ):
        raise VerificationError("the symbol hash table (.hash) does not match the dynamic symbols")


def _compare_relocations(before: DynamicTables, after: DynamicTables, added: range) -> None:
    """Check that only the moved fatbins' relocations changed, and now use the `added` symbols."""
    imported = before.image.pointers.keys() - after.image.pointers.keys()

    def other_relocations(tables: DynamicTables) -> list[Relocation]:
        # A fatbin that stays in the library may have moved, so its pointer's addend is ignored.
        return [
            row._replace(addend=0) if row.slot in after.image.pointers else row
            for row in tables.relocations()
            if row.slot not in imported
        ]

    old_slots = sorted(slot for slot in before.slots_without_addends() if slot not in imported)
    new_slots = sorted(after.slots_without_addends())
    if other_relocations(before) != other_relocations(after) or old_slots != new_slots:
        raise VerificationError(
            "only the relocations of fatbin wrappers may change, but other relocations changed"
        )
    rows = [row for row in after.relocations() if row.slot in imported]
    if (
        sorted(row.slot for row in rows) != sorted(imported)
        or {row.symbol for row in rows} != set(added)
        or any(row.kind != after.absolute_kind or row.addend for row in rows)
    ):
        raise VerificationError(
            "the fatbin wrappers are not relocated to the addresses of the imported fatbins"
        )
    leading_relative = takewhile(lambda row: row.kind == after.relative_kind, after.relocations())
    if after.values.get(Tag.RELACOUNT, 0) > sum(1 for _ in leading_relative):
        raise VerificationError("DT_RELACOUNT counts more relative relocations than there are")
