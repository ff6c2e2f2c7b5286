"""Find cubins, PTX and AMD code objects that are not inside a fatbin or HIP bundle.

A program chooses among such code by rules of its own, so wheelslim cannot tell which GPU needs it.
"""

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

_ELF_MAGIC = b"\x7fELF\x02\x01\x01"  # 64-bit, little-endian, version 1
_MACHINE_OFFSET = 18  # of e_machine
_ABI_VERSION_OFFSET = 8  # in e_ident
_VENDORS = {b"\xbe\x00": NVIDIA, b"\xe0\x00": AMD}  # by e_machine
_LONGEST_NOTE = 2**24
_AMD_TARGET = re.compile(rb"-amd-amdhsa--(gfx[0-9a-f-]+(?:generic)?(?::[a-z]+[+-])*)")
_BUILT_FOR = re.compile(rb"-arch sm_(\d+)([af]?)\b")
# A cubin's e_flags hold its architecture and the `a` suffix. ABI version 8 moved both.
_NEW_ABI = 8
_OLD_SUFFIX_A = 0x800
_NEW_SUFFIX_A = 0x8
_PTX_HEAD = re.compile(rb"\.version\s+\d+\.\d+\s+(?://[^\n]*\s+)*\.target\s+sm_(\d+)([af]?)\b")
_PTX_HEAD_SIZE = 256


class CodeObject(NamedTuple):
    """One cubin, PTX text or AMD code object that was found."""

    vendor: str
    target: Target | None  # None if the code names no target that is understood
    size: int


def search(data: Span) -> Iterator[CodeObject]:
    """Yield each cubin, AMD code object and PTX text that is embedded anywhere in `data`."""
    end = 0
    for start in data.find_all(_ELF_MAGIC):
        if start >= end and (found := _read_elf(data.part(start))):
            end = start + found.size
            yield found
    # The PTX inside a cubin's debug info does not match here, since its lines end with NUL.
    for start in data.find_all(b".version "):
        if found := _read_ptx(data.part(start)):
            yield found


def looks_like_ptx(head: bytes) -> bool:
    """Return whether a file that starts with the bytes `head` is PTX text."""
    starts_like_ptx = head.lstrip().startswith((b"//", b"/*", b".version"))
    return starts_like_ptx and bool(_PTX_HEAD.search(head))


def _read_elf(data: Span) -> CodeObject | None:
    """Return the cubin or AMD code object that `data` starts with, or None if there is none."""
    vendor = _VENDORS.get(data.peek(_MACHINE_OFFSET, 2))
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
    """Return the target that the ELF notes of an AMD code object name, or None."""
    match = _AMD_TARGET.search(notes)
    return amd_target(match[1].decode()) if match else None


def _cubin_target(tables: Tables, notes: bytes) -> Target | None:
    """Return the target in a cubin's ELF header, or None if the header names none."""
    flags = tables.header.flags
    if tables.header.ident[_ABI_VERSION_OFFSET] >= _NEW_ABI:
        number = flags >> 8 & 0xFF
        has_suffix_a = flags & _NEW_SUFFIX_A
    else:
        number = flags & 0xFF
        has_suffix_a = flags & _OLD_SUFFIX_A
    if not number:
        return None
    suffix = "a" if has_suffix_a else ""
    # The compiler's command line in the notes also shows an `f` suffix, so it is preferred.
    built_for = _BUILT_FOR.search(notes)
    if built_for and int(built_for[1]) == number:
        suffix = built_for[2].decode()
    return Target(NVIDIA, number, suffix=suffix)


def _read_ptx(data: Span) -> CodeObject | None:
    """Return the PTX text that `data` starts with, or None if it is not PTX with a kernel."""
    match = _PTX_HEAD.match(data.peek(0, _PTX_HEAD_SIZE))
    if not match:
        return None
    end = next(data.find_all(b"\0"), len(data))
    text = data.part(0, end)
    # A library that generates PTX holds such a header as a template, with no kernel after it.
    if next(text.find_all(b".entry"), None) is None:
        return None
    target = Target(NVIDIA, int(match[1]), virtual=True, suffix=match[2].decode())
    return CodeObject(NVIDIA, target, len(text))


def is_code_file_name(name: str) -> bool:
    """Return whether a file's extension is one for device code, such as .cubin or .ptx."""
    return name.lower().endswith((".cubin", ".ptx", ".hsaco", ".co"))
