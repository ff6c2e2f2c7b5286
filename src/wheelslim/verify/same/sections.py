"""Check that an edited library has the original's sections, except those that --strip removes."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence

from wheelslim.errors import VerificationError
from wheelslim.verify.read.image import Image, SectionView
from wheelslim.verify.same.tables import ChangedTable

DEBUG_PREFIXES = (".debug_", ".zdebug_", ".gdb_index", ".stab", ".gnu.debuglto_")
_EI_CLASS = 4
_ELFCLASS64 = 2
_LITTLE_ENDIAN = 1
# An ELF section's `traits` are its type, flags and alignment, and then the section it links to.
_LINK = 3


def compare_sections(
    old: Image,
    new: Image,
    strays: Sequence[tuple[int, int]],
    strip: str,
    tables: Sequence[ChangedTable],
) -> None:
    """Check that `new` has the sections of `old` in order, except those that --strip removes.

    The content of loaded sections is left to `compare_memory`. `strays` are the file ranges of
    edited fatbins outside the usual sections, and `tables` may have moved or changed size.
    """
    remaining = list(new.sections)
    for before in old.sections:
        if not remaining or remaining[0].name != before.name:
            if _may_be_stripped(before, strip):
                continue
            raise VerificationError(f"the section {before.name} is gone from the output")
        after = remaining.pop(0)
        may_move = (before, after) in tables or _is_shrunk_gpu_section(old, before, after)
        is_in_place = before.address == after.address or may_move
        holds_stray = any(0 <= start - before.data.offset < len(before.data) for start, _ in strays)
        if before.kind == "SHT_SYMTAB":
            has_same_content = _host_symbols(old, before) == _host_symbols(new, after)
        elif before.loaded or holds_stray:
            has_same_content = before.end == after.end or may_move
        else:
            has_same_content = before.data.equals(after.data)
        if not (_has_same_header(before, after, strip) and is_in_place and has_same_content):
            raise VerificationError(f"the section {before.name} changed")
    if remaining:
        raise VerificationError(f"the output has an unexpected section {remaining[0].name}")


def _may_be_stripped(section: SectionView, strip: str) -> bool:
    """Return whether this value of --strip allows the section to be removed."""
    if section.loaded or strip == "none":
        return False
    if section.name.removeprefix(".rela").removeprefix(".rel").startswith(DEBUG_PREFIXES):
        return True
    links_to_symtab = section.traits[_LINK:] == (".symtab",)
    return strip == "all" and (section.name in (".symtab", ".strtab") or links_to_symtab)


def _has_same_header(before: SectionView, after: SectionView, strip: str) -> bool:
    """Return whether a section kept its type, flags, alignment and linked section."""
    if strip == "all":
        # The section that it linked to may have been stripped.
        return before.traits[:_LINK] == after.traits[:_LINK]
    return before.traits == after.traits


def _is_shrunk_gpu_section(old: Image, before: SectionView, after: SectionView) -> bool:
    """Return whether a section holds GPU code and still lies within its old addresses."""
    holds_gpu_code = (before.address, before.end) in old.device_ranges
    return holds_gpu_code and before.address <= after.address and after.end <= before.end


def _host_symbols(image: Image, table: SectionView) -> list[tuple[object, ...]]:
    """Return the symbols that lie in loaded host sections, which a backtrace could name."""
    found: list[tuple[object, ...]] = []
    for name, info, index, value, size in _read_symbols(image, table):
        if section := image.host_sections.get(index):
            # A symbol inside a section moves with that section, so compare its relative position.
            start = section.address if section.address <= value <= section.end else 0
            found.append((name, info, section.name, value - start, size))
    return found


def _read_symbols(image: Image, table: SectionView) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield the st_name, st_info, st_shndx, st_value and st_size of each symbol in a table."""
    elf_class, byte_order = image.data.read(_EI_CLASS, 2)
    order = "<" if byte_order == _LITTLE_ENDIAN else ">"
    content = table.data.read()
    if elf_class == _ELFCLASS64:
        yield from struct.iter_unpack(order + "IBxHQQ", content)
    else:
        for name, value, size, info, index in struct.iter_unpack(order + "IIIBxH", content):
            yield name, info, index, value, size
