"""Make a library import its fatbins and bundles from another library, as undefined symbols.

That other library is called the device library. Host code reaches each fatbin or bundle through a
record called a wrapper, whose pointer has a relative relocation. This module replaces that
relocation with a relocation to a new symbol. It also adds the device library to DT_NEEDED, and the
device library's folder to the search path.
"""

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

ABSOLUTE_RELOCATIONS = {EM_X86_64: 1, EM_AARCH64: 257}  # R_X86_64_64 and R_AARCH64_ABS64
_DF_1_INITFIRST = 0x20
_DF_1_PIE = 0x08000000
_DT_PREINIT_ARRAYSZ = 33
_ANY_VERSION = b"\1\0"  # the .gnu.version entry of a symbol without a version
_WORD = struct.Struct("<Q")
_HASH_WORD_SIZE = 4
_BITMAP_SLOTS = 63  # the number of pointers that one RELR bitmap covers
_BITMAP_REACH = _BITMAP_SLOTS * _WORD.size
_PATH_SYNTAX = re.compile(r"[:$\n]")
_OTHER_VARIABLE = re.compile(rb"\$(?!ORIGIN|\{ORIGIN\})")


class NotDetachableError(Exception):
    """A library's device code cannot be moved to another library. The message says why."""


class Imports(NamedTuple):
    """The changes to a library's dynamic tables that make it import its device code."""

    entries: list[Entry]  # the new entries of .dynamic
    contents: dict[int, bytes]  # the new content of each changed table, by section index
    patches: list[tuple[int, Piece]]  # changes to single relocations and wrappers


def import_containers(
    dynamic: Dynamic,
    detach: Detach,
    names: Mapping[int, str],
    relocations: Mapping[int, Relocation],
) -> Imports:
    """Return the changes that make a library import its fatbins or bundles as symbols.

    A wrapper is the record that points the GPU runtime at a fatbin or bundle. `names` gives the
    symbol that each wrapper is to point at. `relocations` gives each wrapper's RELA relocation, if
    it has one. Both are keyed by the address of the wrapper's pointer.

    Raise NotDetachableError if the library cannot be changed in this way.
    """
    _check_kind(dynamic)
    tables = dynamic.tables
    strings = bytearray(_table(dynamic, DT_STRTAB))
    numbers, contents = _add_symbols(dynamic, names.values(), strings)

    absolute = ABSOLUTE_RELOCATIONS[tables.header.machine]
    patches: list[tuple[int, Piece]] = []
    from_relr: dict[int, bytes] = {}
    for slot, name in names.items():
        row = RELA.pack(slot, numbers[name] << 32 | absolute, 0)
        if slot in relocations:
            patches.append((relocations[slot].offset, row))
        else:
            from_relr[slot] = row
        offset = tables.offset_of(slot)
        if offset is not None:
            patches.append((offset, bytes(_WORD.size)))
    if from_relr:
        contents |= _move_from_relr(dynamic, from_relr)

    entries = _entries(dynamic, detach, strings)
    contents[DT_STRTAB] = bytes(strings)
    by_section = {dynamic.sections[tag]: content for tag, content in contents.items()}
    return Imports(entries, by_section, patches)


def _check_kind(dynamic: Dynamic) -> None:
    """Raise NotDetachableError if this kind of ELF file cannot import its device code.

    For example, a statically linked program cannot import anything from another library.
    """
    tables = dynamic.tables
    flags = dynamic.values.get(DT_FLAGS_1, 0)
    if tables.header.machine not in ABSOLUTE_RELOCATIONS or not tables.is_64_bit_little_endian:
        raise NotDetachableError("it is built for neither x86-64 nor aarch64")
    if tables.header.type == ET_EXEC:
        raise NotDetachableError("it is a program that is not position-independent")
    is_static_pie = flags & _DF_1_PIE and not is_program(tables)
    if is_static_pie or dynamic.index is None:
        raise NotDetachableError("it is linked statically, so it cannot load code from add-ons")
    # The device library assembles the containers in its constructor, which has to run first.
    if flags & _DF_1_INITFIRST:
        raise NotDetachableError(
            "it is linked with -z initfirst, so its constructors would run before add-ons load"
        )
    if dynamic.values.get(_DT_PREINIT_ARRAYSZ):
        raise NotDetachableError(
            "it has a .preinit_array, whose code would run before add-ons are loaded"
        )


def _table(dynamic: Dynamic, tag: int) -> bytes:
    """Return the content of the table that a dynamic `tag`, such as DT_SYMTAB, points at."""
    if tag not in dynamic.sections:
        raise NotDetachableError(
            "one of its dynamic linking tables is missing, or is not exactly one section"
        )
    return dynamic.tables.content(dynamic.sections[tag])


def add_string(strings: bytearray, text: bytes) -> int:
    """Append `text` to a string table, and return its offset in that table."""
    offset = len(strings)
    strings += text + b"\0"
    return offset


def _add_symbols(
    dynamic: Dynamic, names: Iterable[str], strings: bytearray
) -> tuple[dict[str, int], dict[int, bytes]]:
    """Add an undefined dynamic symbol for each name, and append the names to `strings`.

    Return two mappings: from each name to its symbol index, and from the dynamic tag of each
    changed table to that table's new content.
    """
    tables = dynamic.tables
    symbols = _table(dynamic, DT_SYMTAB)
    old_count = len(symbols) // tables.symbol_row.size
    # New symbols go last, so that no symbol index changes and the GNU hash table stays valid.
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names), old_count)}
    added = [
        Symbol(add_string(strings, name.encode()), GLOBAL_OBJECT, 0, 0, 0, 0) for name in numbers
    ]
    contents = {DT_SYMTAB: symbols + tables.pack_symbols(added)}
    if DT_VERSYM in dynamic.values:
        size = old_count * len(_ANY_VERSION)
        versions = _table(dynamic, DT_VERSYM)[:size].ljust(size, b"\0")
        contents[DT_VERSYM] = versions + _ANY_VERSION * len(added)
    if DT_HASH in dynamic.values:
        contents[DT_HASH] = _with_longer_chains(_table(dynamic, DT_HASH), old_count + len(added))
    return numbers, contents


def _with_longer_chains(table: bytes, symbol_count: int) -> bytes:
    """Return a System V hash table whose chain array is extended to `symbol_count` entries.

    Tools read the number of symbols from the length of that array.
    """
    # The table holds the number of buckets, the number of chains, the buckets and the chains.
    word = _HASH_WORD_SIZE
    bucket_count = int.from_bytes(table[:word], "little")
    chains_start = word * (2 + bucket_count)
    if len(table) < chains_start:
        raise NotDetachableError("its symbol hash table is shorter than its header says")
    size = chains_start + word * symbol_count
    header = table[:word] + symbol_count.to_bytes(word, "little")
    return (header + table[len(header) : size]).ljust(size, b"\0")


def _move_from_relr(dynamic: Dynamic, rows: Mapping[int, bytes]) -> dict[int, bytes]:
    """Replace RELR relocations with the RELA `rows`, which are keyed by the address they patch.

    Return the new content of both tables, by dynamic tag.
    """
    # musl applies RELR last, so a slot that stayed in that table would be corrupted.
    slots = set(_unpack_relr(_table(dynamic, DT_RELR)))
    if not rows.keys() <= slots:
        raise NotDetachableError("the relocations of its fatbin wrappers are neither RELA nor RELR")
    relr = b"".join(_WORD.pack(word) for word in _pack_relr(slots - rows.keys()))
    return {DT_RELR: relr, DT_RELA: _table(dynamic, DT_RELA) + b"".join(rows.values())}


def _entries(dynamic: Dynamic, detach: Detach, strings: bytearray) -> list[Entry]:
    """Return the entries of .dynamic, changed to load the library that gets the device code.

    That library is added to DT_NEEDED, and its folders to the search path. The new text for both is
    appended to `strings`.
    """
    # glibc treats the first DT_RELACOUNT relocations as relative without checking their type.
    entries = [entry for entry in dynamic.entries if entry.tag != DT_RELACOUNT]
    if detach.soname not in dynamic.needed():
        needed = [position for position, entry in enumerate(entries) if entry.tag == DT_NEEDED]
        after_needed = needed[-1] + 1 if needed else 0
        entries.insert(after_needed, Entry(DT_NEEDED, add_string(strings, detach.soname.encode())))
    added = _missing_folders(dynamic, detach)
    if not added:
        return entries
    # DT_RUNPATH is used only if the library has it already. A new one would switch off the
    # DT_RPATH of this library and of those that load it.
    tag = dynamic.search_path_tag
    path = b":".join([*dynamic.search_path(), *added])
    new_entry = Entry(tag, add_string(strings, path))
    if tag not in dynamic.values:
        return [*entries, new_entry]
    return [new_entry if entry.tag == tag else entry for entry in entries]


def _missing_folders(dynamic: Dynamic, detach: Detach) -> list[bytes]:
    """Return the folders of `detach` that the library's search path does not list yet."""
    if any(_PATH_SYNTAX.search(folder) for folder in detach.folders):
        raise NotDetachableError(
            "its RPATH cannot name the add-ons' folder, "
            "because that path has a colon, dollar sign or newline"
        )
    is_glibc = "libc.so.6" in dynamic.needed()
    if not is_glibc and any(_OTHER_VARIABLE.search(folder) for folder in dynamic.search_path()):
        raise NotDetachableError(
            "its RPATH has a variable other than $ORIGIN, "
            "so musl ignores that path and would not find the add-ons"
        )
    wanted = [ORIGIN + b"/" + folder.encode() for folder in dict.fromkeys(detach.folders)]
    return [folder for folder in wanted if not dynamic.searches(folder)]


def _unpack_relr(table: bytes) -> Iterator[int]:
    """Yield the addresses that a RELR table relocates.

    An even word is an address. An odd word is a bitmap of the 63 pointers that come next.
    """
    base = 0
    whole_words = table[: len(table) - len(table) % _WORD.size]
    for (word,) in _WORD.iter_unpack(whole_words):
        if word & 1:
            bitmap = word >> 1
            yield from (
                base + bit * _WORD.size for bit in range(_BITMAP_SLOTS) if bitmap >> bit & 1
            )
            base += _BITMAP_REACH
        else:
            yield word
            base = word + _WORD.size


def _pack_relr(slots: Iterable[int]) -> Iterator[int]:
    """Yield the words of a RELR table that relocates the addresses `slots`."""
    waiting = sorted(slots, reverse=True)
    while waiting:
        address = waiting.pop()
        yield address
        base = address + _WORD.size
        while bitmap := _take_bitmap(waiting, base):
            yield bitmap << 1 | 1
            base += _BITMAP_REACH


def _take_bitmap(waiting: list[int], base: int) -> int:
    """Return one RELR bitmap, for the addresses in `waiting` that it can cover from `base` on.

    Those addresses are removed from `waiting`, which must be in descending order.
    """
    bitmap = 0
    while waiting and waiting[-1] - base in range(0, _BITMAP_REACH, _WORD.size):
        bit = (waiting.pop() - base) // _WORD.size
        bitmap |= 1 << bit
    return bitmap
