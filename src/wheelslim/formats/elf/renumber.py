"""Remove sections from an ELF file's section table, and renumber the sections that remain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wheelslim.formats.elf.sections import device_sections, info_is_index, is_loaded
from wheelslim.formats.elf.tables import (
    NULL_SECTION,
    SHN_ABS,
    SHN_LORESERVE,
    SHT_DYNAMIC,
    SHT_DYNSYM,
    SHT_SYMTAB,
    Section,
    Symbol,
    Tables,
)


class Renumbered(NamedTuple):
    """A section table from which some sections have been removed."""

    rows: list[Section]
    patches: list[tuple[int, bytes]]  # the file offset and new content of each static symbol table
    names_index: int  # the new index of the section that holds the section names


def remove_sections(
    tables: Tables, rows: Sequence[Section], removed: set[int], moves: Mapping[int, int]
) -> Renumbered:
    """Remove the sections with the indices `removed`, and update the static symbols to match.

    `rows` are the section headers of the new layout. `moves` maps the old address of each fatbin or
    bundle that moved to its new address.
    """
    # Dynamic symbols are loaded, so the section indices in them must not change. A removed section
    # below the highest such index therefore stays in the table, as a null row.
    highest = _highest_dynamic_index(tables, rows)
    staying = [index for index in range(len(rows)) if index not in removed or index <= highest]
    new_indices = {old: new for new, old in enumerate(staying) if old not in removed}
    affects_symbols = bool(removed or moves) or list(rows) != tables.sections
    new_rows = []
    patches = []
    for index in staying:
        row = NULL_SECTION if index in removed else rows[index]
        if row.type == SHT_SYMTAB and affects_symbols and not is_loaded(tables, row):
            content, local_count = _updated_symbols(tables, index, rows, new_indices, moves)
            patches.append((row.offset, content))
            row = row._replace(size=len(content), info=local_count)
        if info_is_index(row):
            row = row._replace(info=new_indices.get(row.info, 0))
        new_rows.append(row._replace(link=new_indices.get(row.link, 0)))
    return Renumbered(new_rows, patches, new_indices[tables.names_index])


def _highest_dynamic_index(tables: Tables, rows: Sequence[Section]) -> int:
    """Return the highest section index that any dynamic symbol refers to, or 0."""
    used = {0}
    for index, row in enumerate(rows):
        if row.type == SHT_DYNSYM:
            used.update(symbol.section for symbol in tables.symbols(index))
    return max(index for index in used if index < SHN_LORESERVE)


def _updated_symbols(
    tables: Tables,
    table_index: int,
    rows: Sequence[Section],
    new_indices: Mapping[int, int],
    moves: Mapping[int, int],
) -> tuple[bytes, int]:
    """Return the new content of a static symbol table, and the number of local symbols in it.

    Symbols of removed sections are dropped, unless relocations refer to this table. In that case
    every symbol has to keep its index, so those symbols are made absolute instead.
    """
    keeps_positions = any(rows[index].link == table_index for index in new_indices if index)
    device = device_sections(tables)
    changed = {index for index, row in enumerate(rows) if row != tables.sections[index]}
    dynamic_moves = {
        tables.sections[index].address: rows[index].address
        for index in changed
        if rows[index].type == SHT_DYNAMIC
    }
    first_global = rows[table_index].info
    kept = []
    local_count = 0
    for position, symbol in enumerate(tables.symbols(table_index)):
        section = symbol.section
        if section in device and symbol.value in moves:
            symbol = symbol._replace(value=moves[symbol.value])
        if section == SHN_ABS and symbol.value in dynamic_moves:  # _DYNAMIC, on aarch64
            symbol = symbol._replace(value=dynamic_moves[symbol.value])
        if section in changed:
            symbol = _moved_with_section(symbol, tables.sections[section], rows[section])
        if section < SHN_LORESERVE and new_indices.get(section) != section:
            if section not in new_indices and not keeps_positions:
                continue
            symbol = symbol._replace(section=new_indices.get(section, SHN_ABS))
        kept.append(symbol)
        if position < first_global:
            local_count += 1
    return tables.pack_symbols(kept), local_count


def _moved_with_section(symbol: Symbol, old: Section, new: Section) -> Symbol:
    """Return `symbol` adjusted to stay inside its section, which has moved or changed size."""
    position = symbol.value - old.address
    if not 0 <= position <= old.size:
        return symbol
    position = min(position, new.size)
    return symbol._replace(value=new.address + position, size=min(symbol.size, new.size - position))
