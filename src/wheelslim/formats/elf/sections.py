"""Remove sections from an ELF file's tables, and renumber what refers to the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from wheelslim.errors import MalformedError
from wheelslim.formats.binary import Strip
from wheelslim.formats.elf.tables import (
    SHF_ALLOC,
    SHN_ABS,
    SHN_LORESERVE,
    SHT_DYNAMIC,
    SHT_DYNSYM,
    SHT_GROUP,
    SHT_NOBITS,
    SHT_NULL,
    SHT_REL,
    SHT_RELA,
    SHT_SYMTAB,
    SHT_SYMTAB_SHNDX,
    Section,
    Symbol,
    Tables,
)

RELOCATABLE_SECTION = "__nv_relfatbin"
_DEVICE_SECTIONS = (b".nv_fatbin", RELOCATABLE_SECTION.encode(), b".hip_fatbin")
_SHF_INFO_LINK = 0x40
_DEBUG_PREFIXES = (b".debug_", b".zdebug_", b".gdb_index", b".stab", b".gnu.debuglto_")
_NULL = Section(*[0] * 10)


def device_sections(tables: Tables) -> list[int]:
    """The indices of the sections that hold nothing but containers."""
    rows = enumerate(zip(tables.names, tables.sections, strict=True))
    return [index for index, (name, row) in rows if name in _DEVICE_SECTIONS and has_bytes(row)]


def is_debug_name(name: bytes) -> bool:
    return name.startswith(_DEBUG_PREFIXES)


def why_unsupported(tables: Tables) -> str:
    count = len(tables.sections)
    if any(
        row.link >= count or (_info_is_index(row) and row.info >= count) for row in tables.sections
    ):
        raise MalformedError("a section refers to one that does not exist")
    if any(row.type == SHT_SYMTAB and row.size % tables.symbol_row.size for row in tables.sections):
        raise MalformedError("a symbol table ends in the middle of a symbol")
    if count >= SHN_LORESERVE or any(
        row.type in (SHT_GROUP, SHT_SYMTAB_SHNDX) for row in tables.sections
    ):
        return "it has section groups or extended section numbers"
    return ""


def _info_is_index(row: Section) -> bool:
    return row.type in (SHT_REL, SHT_RELA) or bool(row.flags & _SHF_INFO_LINK)


def is_loaded(tables: Tables, row: Section) -> bool:
    return bool(row.flags & SHF_ALLOC) or any(
        row.offset < segment.end and segment.offset < row.end for segment in tables.segments
    )


def removable(tables: Tables, strip: Strip) -> set[int]:
    if strip == "none":
        return set()
    free = {
        index: row
        for index, row in enumerate(tables.sections)
        if index not in (0, tables.names_index) and not is_loaded(tables, row)
    }
    removed = {index for index in free if is_debug_name(tables.names[index])}
    if strip == "all":
        for index, row in free.items():
            if row.type == SHT_SYMTAB:
                removed |= {index, row.link} & free.keys()
    return removed | {
        index
        for index, row in free.items()
        if row.type in (SHT_REL, SHT_RELA) and removed & {row.info, row.link}
    }


def without(
    tables: Tables, rows: Sequence[Section], removed: set[int], moves: Mapping[int, int]
) -> tuple[list[Section], dict[int, bytes], int]:
    """The new rows, the new content of symbol tables by new index, and the names' new index.

    `rows` are the sections in their new places, and `moves` gives the new address of each
    container that moved.
    """
    # Dynamic symbols are loaded, so their section numbers cannot change. Rows below the highest
    # of them become inactive rather than vanish.
    highest = max(
        (
            symbol.section
            for index, row in enumerate(rows)
            if row.type == SHT_DYNSYM
            for symbol in tables.symbols(index)
            if symbol.section < SHN_LORESERVE
        ),
        default=0,
    )
    staying = [index for index in range(len(rows)) if index not in removed or index <= highest]
    numbers = {old: new for new, old in enumerate(staying) if old not in removed}
    changed = list(rows) != tables.sections
    result: list[Section] = []
    contents = {}
    for index in staying:
        row = _NULL if index in removed else rows[index]
        if row.type == SHT_SYMTAB and not is_loaded(tables, row) and (removed or moves or changed):
            indexed = any(rows[i].link == index for i in numbers if i)
            contents[len(result)], locals_ = _symbols(tables, index, rows, numbers, moves, indexed)
            row = row._replace(size=len(contents[len(result)]), info=locals_)
        info = numbers.get(row.info, 0) if _info_is_index(row) else row.info
        result.append(row._replace(link=numbers.get(row.link, 0), info=info))
    return result, contents, numbers[tables.names_index]


def _symbols(
    tables: Tables,
    index: int,
    rows: Sequence[Section],
    numbers: Mapping[int, int],
    moves: Mapping[int, int],
    indexed: bool,
) -> tuple[bytes, int]:
    """`indexed` says that relocations count on the symbols' positions, so none may go."""
    device = device_sections(tables)
    changed = {i for i, row in enumerate(rows) if row != tables.sections[i]}
    dynamic = {
        tables.sections[i].address: rows[i].address for i in changed if rows[i].type == SHT_DYNAMIC
    }
    kept, locals_ = [], 0
    for position, symbol in enumerate(tables.symbols(index)):
        if symbol.section in device and symbol.value in moves:
            symbol = symbol._replace(value=moves[symbol.value])
        if symbol.section == SHN_ABS and symbol.value in dynamic:  # _DYNAMIC, on aarch64
            symbol = symbol._replace(value=dynamic[symbol.value])
        if symbol.section in changed:
            symbol = _following(symbol, tables.sections[symbol.section], rows[symbol.section])
        if symbol.section < SHN_LORESERVE and numbers.get(symbol.section) != symbol.section:
            if symbol.section not in numbers and not indexed:
                continue
            symbol = symbol._replace(section=numbers.get(symbol.section, SHN_ABS))
        kept.append(symbol)
        locals_ += position < rows[index].info
    return tables.pack_symbols(kept), locals_


def _following(symbol: Symbol, old: Section, new: Section) -> Symbol:
    """Keep a symbol inside its section, which has moved or changed its size."""
    if not 0 <= symbol.value - old.address <= old.size:
        return symbol
    position = min(symbol.value - old.address, new.size)
    return symbol._replace(value=new.address + position, size=min(symbol.size, new.size - position))


def has_bytes(row: Section) -> bool:
    """Whether a section takes room in the file."""
    return row.type not in (SHT_NULL, SHT_NOBITS) and row.size > 0
