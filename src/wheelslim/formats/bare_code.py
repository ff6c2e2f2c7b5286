"""Find cubins, PTX and AMD code objects that lie in no fatbin or bundle."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.cuda import cubin
from wheelslim.formats.elf.tables import SHT_NOTE, Tables
from wheelslim.gpus.table import AMD, NVIDIA
from wheelslim.gpus.targets import Target, amd_target
from wheelslim.support.spans import Span

_ELF = b"\x7fELF\x02\x01\x01"
_VENDORS = {b"\xbe\x00": NVIDIA, b"\xe0\x00": AMD}  # by e_machine
_LONGEST_NOTE = 2**24
_AMD_TARGET = re.compile(rb"-amd-amdhsa--(gfx[0-9a-f-]+(?:generic)?(?::[a-z]+[+-])*)")
_BUILT_FOR = re.compile(rb"-arch sm_(\d+)([af]?)\b")
# A cubin's flags hold its architecture and the `a` suffix, in places that ABI version 8 moved.
_NEW_ABI, _OLD_SUFFIX_A, _NEW_SUFFIX_A = 8, 0x800, 0x8
_PTX_HEAD = re.compile(rb"\.version\s+\d+\.\d+\s+(?://[^\n]*\s+)*\.target\s+sm_(\d+)([af]?)\b")
_PTX_HEAD_SIZE = 256


class CodeObject(NamedTuple):
    """The code for one target. The program picks among these itself, by rules of its own."""

    vendor: str
    target: Target | None  # None if it does not say
    size: int


def search(data: Span) -> Iterator[CodeObject]:
    """The code objects among other bytes."""
    end = 0
    for start in data.find_all(_ELF):
        if start >= end and (found := _read_elf(data.part(start))):
            end = start + found.size
            yield found
    # A cubin with debug info holds its PTX as well, but in lines that end with NUL.
    for start in data.find_all(b".version "):
        if found := _read_ptx(data.part(start)):
            yield found


def looks_like_ptx(head: bytes) -> bool:
    """Whether a file that starts with these bytes is PTX text."""
    return head.lstrip().startswith((b"//", b"/*", b".version")) and bool(_PTX_HEAD.search(head))


def _read_elf(data: Span) -> CodeObject | None:
    vendor = _VENDORS.get(data.peek(18, 2))
    if not vendor:
        return None
    try:
        tables = Tables(data)
        ends = [end for _, end in tables.header_ranges]
        ends += [row.end for row in tables.sections if row.type not in cubin.BYTELESS_TYPES]
        notes = b"".join(
            data.peek(row.offset, min(row.size, _LONGEST_NOTE))
            for row in tables.sections
            if row.type == SHT_NOTE
        )
    except MalformedError:
        return None
    if not tables.sections or max(ends) > len(data):
        return None
    target = _amd_target(notes) if vendor == AMD else _cubin_target(tables, notes)
    return CodeObject(vendor, target, max(ends))


def _amd_target(notes: bytes) -> Target | None:
    match = _AMD_TARGET.search(notes)
    return amd_target(match[1].decode()) if match else None


def _cubin_target(tables: Tables, notes: bytes) -> Target | None:
    flags = tables.header.flags
    if tables.header.ident[8] >= _NEW_ABI:
        number, specific = flags >> 8 & 0xFF, flags & _NEW_SUFFIX_A
    else:
        number, specific = flags & 0xFF, flags & _OLD_SUFFIX_A
    match = _BUILT_FOR.search(notes)
    suffix = match[2].decode() if match and int(match[1]) == number else "a" * bool(specific)
    return Target(NVIDIA, number, False, suffix) if number else None


def _read_ptx(data: Span) -> CodeObject | None:
    match = _PTX_HEAD.match(data.peek(0, _PTX_HEAD_SIZE))
    if not match:
        return None
    text = data.part(0, next(data.find_all(b"\0"), len(data)))
    # Compilers hold a header like this as a template, with no kernel behind it.
    if next(text.find_all(b".entry"), None) is None:
        return None
    return CodeObject(NVIDIA, Target(NVIDIA, int(match[1]), True, match[2].decode()), len(text))


def is_code_file_name(name: str) -> bool:
    """Whether a member's name says that it is device code, and not a source that quotes some."""
    return name.lower().endswith((".cubin", ".ptx", ".hsaco", ".co"))
