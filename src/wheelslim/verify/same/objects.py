"""Prove that a linker will make of objects and archives what it made of the originals."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise

from wheelslim.errors import VerificationError
from wheelslim.support.spans import Span, gaps
from wheelslim.verify.read.containers import read_container
from wheelslim.verify.read.objects import (
    RELOCATIONS,
    SYMBOLS,
    ObjectFile,
    device_sections,
    members_of,
    open_object,
    wrapper_relocations,
)

Ranges = Sequence[tuple[int, int]]
_LOADED, _PAGE = 0x2, 4096
_LTO_SECTIONS = (".gnu.lto_", ".llvm.lto")


def verify_unlinked(old: Span, new: Span, strays: Ranges) -> None:
    """`strays` are the ranges in `old` of edited fatbins outside the usual sections."""
    had, has = members_of(old), members_of(new)
    if [member.label for member in had] != [member.label for member in has]:
        raise VerificationError("its members changed their number, names or attributes")
    for before, after in zip(had, has, strict=True):
        start, end = before.data.offset, before.data.offset + len(before.data)
        if before.listing != after.listing:
            raise VerificationError("its index names other members than it did")
        if (after.data.offset - start) % 8:
            raise VerificationError("a member lost its alignment", offset=start)
        if before.listing or before.data.equals(after.data):
            continue
        first, second = open_object(before.data), open_object(after.data)
        if not first or not second:
            raise VerificationError("a member changed that is no plain object", offset=start)
        if any(name.startswith(_LTO_SECTIONS) for name in first.names):
            raise VerificationError("an LTO link would undo the edit of an object", offset=start)
        _compare_sections(first, second, [stray for stray in strays if start <= stray[0] < end])
        _compare_references(first, second)


def _compare_sections(old: ObjectFile, new: ObjectFile, strays: Ranges) -> None:
    headers = {unit.data.read(0, 40) + unit.data.read(48, 16) for unit in (old, new)}
    if len(headers) > 1 or old.names != new.names or (old.table_offset - new.table_offset) % 8:
        raise VerificationError("an object's header changed")
    if any(start < end for (_, end), (start, _) in pairwise(new.owned)):
        raise VerificationError("an object's sections overlap")
    device = set(device_sections(old))
    for index, (before, after) in enumerate(zip(old.sections, new.sections, strict=True)):
        size = min(before.size, after.size) if index in device else before.size
        same = before._replace(offset=after.offset, size=size) == after
        if before.file_size:
            same &= (before.offset - after.offset) % min(before.alignment or 1, _PAGE) == 0
        if same and index not in device and before.type not in (SYMBOLS, RELOCATIONS):
            had, has = old.content(index), new.content(index)
            rest = gaps(strays, had.offset, had.offset + len(had))
            parts = ((low - had.offset, high - low) for low, high in rest)
            same = all(had.part(*part).equals(has.part(*part)) for part in parts)
        if not same:
            raise VerificationError(f"an object's section {old.names[index]} changed")


class _Shift:
    """The containers of one device section, before and after."""

    def __init__(self, old: Span, new: Span) -> None:
        self.before, self.after = _bounds(old), _bounds(new)
        if len(self.before) != len(self.after):
            raise VerificationError("an object's number of fatbins changed")
        self.is_still = len(old) == len(new) and self.before[1::2] == self.after[1::2]

    def follows(self, was: int, now: int, is_end: bool = False) -> bool:
        """Whether a position still marks the same container's start, inside or end."""
        search = bisect_left if is_end else bisect_right
        # Odd numbers are containers, and even ones the padding around them.
        part = min(max(search(self.before, was) - 1, 0), len(self.before) - 2)
        if was == self.before[part + is_end] and part % 2:
            return now == self.after[part + is_end] or (is_end and self._lies_in(part + 1, now))
        return was == now < 0 or self._lies_in(part, now)

    def _lies_in(self, part: int, position: int) -> bool:
        return self.after[part] <= position <= self.after[part + 1]


def _bounds(section: Span) -> list[int]:
    """Zero, the start and the end of each container, and the section's size."""
    found = [0]
    while (start := section.skip_zeros(found[-1])) < len(section):
        found += [start, start + len(read_container(section.part(start)).span)]
    return [*found, len(section)]


def _pinned_sections(unit: ObjectFile) -> set[int]:
    """The sections that a program reaches otherwise than through wrappers."""
    symbols, wrappers = unit.symbols, set(wrapper_relocations(unit))
    pinned = {
        symbols[row.symbol].section
        for row in unit.relocations()
        if row not in wrappers and row.symbol < len(symbols)
        if row.user < len(unit.sections) and unit.sections[row.user].flags & _LOADED
    }
    wrapped = {(symbols[r.symbol].section, symbols[r.symbol].value + r.addend) for r in wrappers}
    wrapped |= {(n, unit.sections[n].size) for n, _ in wrapped if n < len(unit.sections)}
    exported = (s for s in symbols if not s.is_local and (s.section, s.value) not in wrapped)
    return pinned | {symbol.section for symbol in exported}


def _compare_references(old: ObjectFile, new: ObjectFile) -> None:
    shifts, pinned = {}, _pinned_sections(old)
    for index in device_sections(old):
        before, after = old.content(index), new.content(index)
        if before.equals(after):
            continue
        shift = _Shift(before, after)
        if index not in pinned:
            shifts[index] = shift
        elif not shift.is_still:
            raise VerificationError(f"{old.names[index]} shrank or moved, though code points at it")
    for was, now in zip(old.symbols, new.symbols, strict=True):
        same = was == now
        if (marked := shifts.get(was.section)) and was.identity == now.identity:
            ends = was.value + was.size, now.value + now.size
            same = marked.follows(was.value, now.value) or was.value == now.value == was.size == 0
            same &= marked.follows(*ends, is_end=True) if was.size else not now.size
        if not same:
            raise VerificationError("a symbol does not mark what it marked")
    for had, has in zip(old.relocations(), new.relocations(), strict=True):
        same, number = had._replace(addend=has.addend) == has, had.symbol
        if same and number < len(old.symbols) and old.symbols[number].section in shifts:
            was, now = old.symbols[number], new.symbols[number]
            same = shifts[was.section].follows(was.value + had.addend, now.value + has.addend)
        else:
            same = had == has
        if not same:
            raise VerificationError("a relocation does not point at what it pointed at")
