"""Make wrappers find their containers in another library, through undefined symbols."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from wheelslim.formats.binary import Detach
from wheelslim.formats.elf.dynamic import (
    DT_FLAGS_1,
    DT_HASH,
    DT_NEEDED,
    DT_RELA,
    DT_RELACOUNT,
    DT_RELR,
    DT_STRTAB,
    DT_SYMTAB,
    DT_VERSYM,
    ORIGIN,
    RELA,
    Dynamic,
    Entry,
    Relocation,
)
from wheelslim.formats.elf.segments import is_program
from wheelslim.formats.elf.tables import EM_AARCH64, EM_X86_64, ET_EXEC, GLOBAL_OBJECT, Symbol
from wheelslim.support.spans import Piece

ABSOLUTE_RELOCATIONS = {EM_X86_64: 1, EM_AARCH64: 257}
_DF_1_INITFIRST, _DF_1_PIE = 0x20, 0x08000000
_DT_PREINIT_ARRAYSZ = 33
_ANY_VERSION = b"\1\0"
_WORD = struct.Struct("<Q")
_BITMAP_SLOTS = 63
_PATH_SYNTAX = re.compile(r"[:$\n]")
_OTHER_VARIABLE = re.compile(rb"\$(?!ORIGIN|\{ORIGIN\})")


class NotDetachableError(Exception):
    """The library cannot be made to import its containers. The message says why."""


class Imports(NamedTuple):
    """The changes to what the dynamic linker reads."""

    entries: list[Entry]
    contents: dict[int, bytes]  # of whole tables, by section index
    patches: list[tuple[int, Piece]]


def import_containers(
    dynamic: Dynamic,
    detach: Detach,
    names: Mapping[int, str],
    relocations: Mapping[int, Relocation],
) -> Imports:
    """`names` gives the symbol for each wrapper's slot, and `relocations` its RELA row if any."""
    _check_kind(dynamic)
    tables = dynamic.tables
    strings = bytearray(_table(dynamic, DT_STRTAB))
    symbols = _table(dynamic, DT_SYMTAB)
    count = len(symbols) // tables.symbol_row.size
    # They go last, where no relocation is renumbered and the GNU hash table does not look.
    numbers = {name: count + n for n, name in enumerate(dict.fromkeys(names.values()))}
    added = [
        Symbol(add_string(strings, name.encode()), GLOBAL_OBJECT, 0, 0, 0, 0) for name in numbers
    ]
    contents = {DT_SYMTAB: symbols + tables.pack_symbols(added)}
    if DT_VERSYM in dynamic.values:
        versions = _table(dynamic, DT_VERSYM)[: 2 * count].ljust(2 * count, b"\0")
        contents[DT_VERSYM] = versions + _ANY_VERSION * len(added)
    if DT_HASH in dynamic.values:
        contents[DT_HASH] = _with_longer_chains(_table(dynamic, DT_HASH), count + len(added))

    patches: list[tuple[int, Piece]] = []
    packed: dict[int, bytes] = {}
    for slot, name in names.items():
        row = RELA.pack(slot, numbers[name] << 32 | ABSOLUTE_RELOCATIONS[tables.header.machine], 0)
        if slot in relocations:
            patches.append((relocations[slot].offset, row))
        else:
            packed[slot] = row
        if (offset := tables.offset_of(slot)) is not None:
            patches.append((offset, bytes(_WORD.size)))
    if packed:
        # musl applies RELR last, so a slot that stayed in that table would be spoilt.
        slots = set(_unpack_relr(_table(dynamic, DT_RELR)))
        if not packed.keys() <= slots:
            raise NotDetachableError("its relocations are in an unusual encoding")
        contents[DT_RELR] = b"".join(map(_WORD.pack, _pack_relr(slots - packed.keys())))
        contents[DT_RELA] = _table(dynamic, DT_RELA) + b"".join(packed.values())
    entries = _entries(dynamic, detach, strings)
    contents[DT_STRTAB] = bytes(strings)
    return Imports(entries, {dynamic.sections[tag]: contents[tag] for tag in contents}, patches)


def _check_kind(dynamic: Dynamic) -> None:
    tables = dynamic.tables
    if tables.header.machine not in ABSOLUTE_RELOCATIONS or tables.word.format != "<Q":
        raise NotDetachableError("it is for neither x86-64 nor aarch64")
    if tables.header.type == ET_EXEC:
        raise NotDetachableError("it is a program that is not position-independent")
    is_static = dynamic.values.get(DT_FLAGS_1, 0) & _DF_1_PIE and not is_program(tables)
    if is_static or dynamic.index is None:
        raise NotDetachableError("it is not linked dynamically")
    # The joiner lays the containers out in a constructor of its own.
    if dynamic.values.get(DT_FLAGS_1, 0) & _DF_1_INITFIRST:
        raise NotDetachableError("its constructors run before all others (-z initfirst)")
    if dynamic.values.get(_DT_PREINIT_ARRAYSZ):
        raise NotDetachableError("some of its code runs before all constructors (.preinit_array)")


def _table(dynamic: Dynamic, tag: int) -> bytes:
    if tag not in dynamic.sections:
        raise NotDetachableError("one of its dynamic tables is missing or has no section")
    return dynamic.tables.content(dynamic.sections[tag])


def add_string(strings: bytearray, text: bytes) -> int:
    """Append to a string table, and return the offset."""
    offset = len(strings)
    strings += text + b"\0"
    return offset


def _with_longer_chains(table: bytes, count: int) -> bytes:
    """Tools take the number of chains in a System V hash table for the number of symbols."""
    size = 4 * (2 + int.from_bytes(table[:4], "little") + count)
    if size - len(table) > 4 * count:
        raise NotDetachableError("its hash table is shorter than it says")
    return (table[:4] + count.to_bytes(4, "little") + table[8:size]).ljust(size, b"\0")


def _entries(dynamic: Dynamic, detach: Detach, strings: bytearray) -> list[Entry]:
    # glibc takes the first DT_RELACOUNT relocations for relative ones without looking.
    entries = [entry for entry in dynamic.entries if entry.tag != DT_RELACOUNT]
    last_needed = max((n for n, entry in enumerate(entries) if entry.tag == DT_NEEDED), default=-1)
    if detach.soname not in dynamic.needed():
        name = add_string(strings, detach.soname.encode())
        entries.insert(last_needed + 1, Entry(DT_NEEDED, name))
    if not (added := _missing_entries(dynamic, detach)):
        return entries
    # A new DT_RUNPATH would switch off the DT_RPATH of this library and of those that load it.
    tag, folders = dynamic.search_path()
    longer = Entry(tag, add_string(strings, b":".join([*folders, *added])))
    if tag not in dynamic.values:
        return [*entries, longer]
    return [longer if entry.tag == tag else entry for entry in entries]


def _missing_entries(dynamic: Dynamic, detach: Detach) -> list[bytes]:
    """What the search path has to gain."""
    if any(map(_PATH_SYNTAX.search, detach.folders)):
        raise NotDetachableError("a search path cannot name the folder of its device library")
    is_glibc = "libc.so.6" in dynamic.needed()
    if not is_glibc and any(map(_OTHER_VARIABLE.search, dynamic.search_path()[1])):
        raise NotDetachableError("musl ignores its search path, for a variable that is not $ORIGIN")
    wanted = [ORIGIN + b"/" + folder.encode() for folder in dict.fromkeys(detach.folders)]
    return [entry for entry in wanted if not dynamic.searches(entry)]


def _unpack_relr(table: bytes) -> Iterator[int]:
    """An even word is a slot's address. An odd one is a bitmap of the slots that follow."""
    base = 0
    for (word,) in _WORD.iter_unpack(table[: len(table) - len(table) % 8]):
        if word & 1:
            yield from (base + 8 * bit for bit in range(_BITMAP_SLOTS) if word >> bit + 1 & 1)
            base += 8 * _BITMAP_SLOTS
        else:
            yield word
            base = word + 8


def _pack_relr(slots: Iterable[int]) -> Iterator[int]:
    waiting = sorted(slots, reverse=True)
    while waiting:
        base = waiting[-1] + 8
        yield waiting.pop()
        while True:
            bitmap = 0
            while waiting and waiting[-1] - base in range(0, 8 * _BITMAP_SLOTS, 8):
                bitmap |= 1 << (waiting.pop() - base) // 8
            if not bitmap:
                break
            yield bitmap << 1 | 1
            base += 8 * _BITMAP_SLOTS
