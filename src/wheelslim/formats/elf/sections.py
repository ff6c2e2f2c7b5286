"""Classify the sections of an ELF file: which hold device code, and which may be stripped."""

from __future__ import annotations

from wheelslim.errors import MalformedError
from wheelslim.formats.binary import Strip
from wheelslim.formats.elf.tables import (
    SHF_ALLOC,
    SHN_LORESERVE,
    SHT_GROUP,
    SHT_NOBITS,
    SHT_NULL,
    SHT_PROGBITS,
    SHT_REL,
    SHT_RELA,
    SHT_SYMTAB,
    SHT_SYMTAB_SHNDX,
    Section,
    Tables,
)

RELOCATABLE_SECTION = "__nv_relfatbin"
_DEVICE_SECTIONS = (b".nv_fatbin", RELOCATABLE_SECTION.encode(), b".hip_fatbin")
_SHF_INFO_LINK = 0x40
_DEBUG_PREFIXES = (b".debug_", b".zdebug_", b".gdb_index", b".stab", b".gnu.debuglto_")


def has_bytes(row: Section) -> bool:
    """Return whether a section takes up space in the file."""
    return row.type not in (SHT_NULL, SHT_NOBITS) and row.size > 0


def is_loaded_content(row: Section) -> bool:
    """Return whether a section is ordinary code or data, which means loaded SHT_PROGBITS."""
    return row.type == SHT_PROGBITS and bool(row.flags & SHF_ALLOC)


def is_loaded(tables: Tables, row: Section) -> bool:
    """Return whether a section has the flag SHF_ALLOC or overlaps any segment."""
    if row.flags & SHF_ALLOC:
        return True
    return any(row.offset < segment.end and segment.offset < row.end for segment in tables.segments)


def info_is_index(row: Section) -> bool:
    """Return whether the `info` field of a section header is the index of another section."""
    return row.type in (SHT_REL, SHT_RELA) or bool(row.flags & _SHF_INFO_LINK)


def device_sections(tables: Tables) -> list[int]:
    """Return the indices of the sections that hold only fatbins or HIP bundles."""
    rows = enumerate(zip(tables.names, tables.sections, strict=True))
    return [index for index, (name, row) in rows if name in _DEVICE_SECTIONS and has_bytes(row)]


def why_unsupported(tables: Tables) -> str:
    """Return why wheelslim cannot rewrite this file's section table, or "" if it can.

    Raise MalformedError if the table is not valid.
    """
    rows = tables.sections
    if any(row.link >= len(rows) or (info_is_index(row) and row.info >= len(rows)) for row in rows):
        raise MalformedError("a section header refers to a section that does not exist")
    if any(row.type == SHT_SYMTAB and row.size % tables.symbol_row.size for row in rows):
        raise MalformedError("a symbol table ends in the middle of a symbol")
    if len(rows) >= SHN_LORESERVE or any(row.type in (SHT_GROUP, SHT_SYMTAB_SHNDX) for row in rows):
        return "it has section groups or extended section numbers, which wheelslim cannot rewrite"
    return ""


def removable(tables: Tables, strip: Strip) -> set[int]:
    """Return the indices of the sections that this level of stripping removes.

    "debug" removes debug info, and "all" also removes the static symbol table. Relocations for a
    removed section go too. A loaded section is never removed.
    """
    if strip == "none":
        return set()
    candidates = {
        index: row
        for index, row in enumerate(tables.sections)
        if index not in (0, tables.names_index) and not is_loaded(tables, row)
    }
    removed = {index for index in candidates if tables.names[index].startswith(_DEBUG_PREFIXES)}
    if strip == "all":
        for index, row in candidates.items():
            if row.type == SHT_SYMTAB:
                removed |= {index, row.link} & candidates.keys()  # `link` is its string table
    relocations = {
        index
        for index, row in candidates.items()
        if row.type in (SHT_REL, SHT_RELA) and (row.info in removed or row.link in removed)
    }
    return removed | relocations
