"""Check that an edited object file or static archive will link to the same host code as before.

`strays` are the file ranges of edited fatbins that lie outside the usual sections for GPU code.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise

from wheelslim.errors import VerificationError
from wheelslim.support.spans import Span, gaps
from wheelslim.verify.read.containers import read_container
from wheelslim.verify.read.objects import (
    RELOCATIONS,
    SYMBOLS,
    ArchiveMember,
    ObjectFile,
    ObjectSymbol,
    device_sections,
    members_of,
    open_object,
    wrapper_relocations,
)

_Ranges = Sequence[tuple[int, int]]
_SHF_ALLOC = 0x2
_PAGE = 4096
_ALIGNMENT = 8  # of an archive member, and of an object's section table
_LTO_SECTIONS = (".gnu.lto_", ".llvm.lto")


def check_unlinked(old: Span, new: Span, strays: _Ranges) -> None:
    """Check that an object file or static archive changed only in its GPU code.

    `strays` are the ranges in `old` of edited fatbins that lie outside the usual sections.
    """
    old_members = members_of(old)
    new_members = members_of(new)
    if [member.label for member in old_members] != [member.label for member in new_members]:
        raise VerificationError("the number, names or attributes of the archive's members changed")
    for before, after in zip(old_members, new_members, strict=True):
        _compare_member(before, after, strays)


def _compare_member(before: ArchiveMember, after: ArchiveMember, strays: _Ranges) -> None:
    start = before.data.offset
    end = start + len(before.data)
    if before.listing != after.listing:
        raise VerificationError("the archive's symbol index no longer points at the same members")
    if (after.data.offset - start) % _ALIGNMENT:
        raise VerificationError("an archive member lost its 8-byte alignment", offset=start)
    if before.listing or before.data.equals(after.data):
        return
    old = open_object(before.data)
    new = open_object(after.data)
    if not old or not new:
        message = "an object file was edited although its format is not supported"
        raise VerificationError(message, offset=start)
    if any(name.startswith(_LTO_SECTIONS) for name in old.names):
        message = "an object file with LTO data was edited, but an LTO link would undo the edit"
        raise VerificationError(message, offset=start)
    _compare_sections(old, new, [(low, high) for low, high in strays if start <= low < end])
    moved = _moved_sections(old, new)
    _compare_symbols(old, new, moved)
    _compare_relocations(old, new, moved)


def _compare_sections(old: ObjectFile, new: ObjectFile, strays: _Ranges) -> None:
    """Check that sections kept their headers and content, except that GPU code may shrink."""
    is_table_aligned = (old.table_offset - new.table_offset) % _ALIGNMENT == 0
    if _fixed_header(old) != _fixed_header(new) or old.names != new.names or not is_table_aligned:
        raise VerificationError("an object file's ELF header or list of sections changed")
    if any(start < end for (_, end), (start, _) in pairwise(new.owned)):
        raise VerificationError("an object file's sections overlap")
    gpu_sections = set(device_sections(old))
    for index, (before, after) in enumerate(zip(old.sections, new.sections, strict=True)):
        holds_gpu_code = index in gpu_sections
        size = min(before.size, after.size) if holds_gpu_code else before.size
        is_same = before._replace(offset=after.offset, size=size) == after
        alignment = min(before.alignment or 1, _PAGE)
        if before.file_size and (before.offset - after.offset) % alignment:
            is_same = False
        if is_same and not holds_gpu_code and before.type not in (SYMBOLS, RELOCATIONS):
            is_same = _is_equal_outside(strays, old.content(index), new.content(index))
        if not is_same:
            raise VerificationError(f"an object file's section {old.names[index]} changed")


def _fixed_header(file: ObjectFile) -> bytes:
    """Return the ELF header without e_shoff, the only field that an edit may change."""
    return file.data.read(0, 40) + file.data.read(48, 16)


def _is_equal_outside(ignored: _Ranges, old: Span, new: Span) -> bool:
    """Return whether two sections have the same bytes outside the `ignored` file ranges."""
    for low, high in gaps(ignored, old.offset, old.offset + len(old)):
        offset = low - old.offset
        if not old.part(offset, high - low).equals(new.part(offset, high - low)):
            return False
    return True


class _MovedSection:
    """The positions of the fatbins in one section of GPU code, before and after an edit.

    The boundaries cut the section into pieces. Those with an odd index are the fatbins, and those
    with an even index are the padding around them.
    """

    def __init__(self, old: Span, new: Span) -> None:
        self._before = _boundaries(old)
        self._after = _boundaries(new)
        if len(self._before) != len(self._after):
            raise VerificationError("the number of fatbins in an object file changed")
        # True if the section kept its size, and every fatbin starts where it did.
        self.is_in_place = len(old) == len(new) and self._before[1::2] == self._after[1::2]

    def is_same_position(self, old: int, new: int) -> bool:
        """Return whether offset `old` in the input points at the same thing as `new` in the output.

        If `old` is the start of a fatbin, `new` must be the start of that fatbin. Otherwise `new`
        may lie anywhere in the same fatbin, or in the same gap between fatbins.
        """
        piece = self._clamp(bisect_right(self._before, old) - 1)
        if piece % 2 == 1 and old == self._before[piece]:
            return new == self._after[piece]
        return old == new < 0 or self._lies_in(piece, new)

    def is_same_end(self, old: int, new: int) -> bool:
        """Like `is_same_position`, but for end offsets, such as the end of a symbol.

        If `old` is the end of a fatbin, `new` must be the end of that fatbin, or lie in the padding
        after it.
        """
        piece = self._clamp(bisect_left(self._before, old) - 1)
        if piece % 2 == 1 and old == self._before[piece + 1]:
            return new == self._after[piece + 1] or self._lies_in(piece + 1, new)
        return old == new < 0 or self._lies_in(piece, new)

    def _clamp(self, piece: int) -> int:
        return min(max(piece, 0), len(self._before) - 2)

    def _lies_in(self, piece: int, new: int) -> bool:
        return self._after[piece] <= new <= self._after[piece + 1]


def _boundaries(section: Span) -> list[int]:
    """Return the offsets 0, the start and end of each fatbin in turn, and the section's size."""
    found = [0]
    while (start := section.skip_zeros(found[-1])) < len(section):
        found += [start, start + len(read_container(section.part(start)).span)]
    return [*found, len(section)]


def _moved_sections(old: ObjectFile, new: ObjectFile) -> dict[int, _MovedSection]:
    """Return the old and new fatbin positions in each edited section of GPU code, by its index.

    A section is left out if the program refers to it directly, without a wrapper. Raise if such a
    section shrank or its fatbins moved.
    """
    moved = {}
    referenced = _directly_referenced_sections(old)
    for index in device_sections(old):
        before = old.content(index)
        after = new.content(index)
        if before.equals(after):
            continue
        section = _MovedSection(before, after)
        if index not in referenced:
            moved[index] = section
        elif not section.is_in_place:
            raise VerificationError(
                f"the section {old.names[index]} shrank or its fatbins moved, "
                "although code points at it directly"
            )
    return moved


def _directly_referenced_sections(file: ObjectFile) -> set[int]:
    """Return the indexes of the sections that a program can reach without a fatbin wrapper."""
    symbols = file.symbols
    wrappers = set(wrapper_relocations(file))
    referenced = set()
    for row in file.relocations():
        if row in wrappers or row.symbol >= len(symbols) or row.user >= len(file.sections):
            continue
        if file.sections[row.user].flags & _SHF_ALLOC:
            referenced.add(symbols[row.symbol].section)
    # A global symbol counts too, unless it marks a wrapper's fatbin or the end of that section.
    harmless = set()
    for row in wrappers:
        symbol = symbols[row.symbol]
        harmless.add((symbol.section, symbol.value + row.addend))
        if symbol.section < len(file.sections):
            harmless.add((symbol.section, file.sections[symbol.section].size))
    for symbol in symbols:
        if not symbol.is_local and (symbol.section, symbol.value) not in harmless:
            referenced.add(symbol.section)
    return referenced


def _compare_symbols(old: ObjectFile, new: ObjectFile, moved: Mapping[int, _MovedSection]) -> None:
    """Check that each symbol is unchanged, or has moved together with its fatbin."""
    for before, after in zip(old.symbols, new.symbols, strict=True):
        if before.section in moved and before.identity == after.identity:
            is_same = _marks_same_data(before, after, moved[before.section])
        else:
            is_same = before == after
        if not is_same:
            raise VerificationError("a symbol does not mark the same data as in the input")


def _marks_same_data(before: ObjectSymbol, after: ObjectSymbol, section: _MovedSection) -> bool:
    """Return whether a symbol's start and end moved together with the fatbins of its section."""
    marks_section_start = before.value == after.value == before.size == 0
    if not marks_section_start and not section.is_same_position(before.value, after.value):
        return False
    if not before.size:
        return not after.size
    return section.is_same_end(before.value + before.size, after.value + after.size)


def _compare_relocations(
    old: ObjectFile, new: ObjectFile, moved: Mapping[int, _MovedSection]
) -> None:
    """Check that each relocation is unchanged, or that its addend moved together with a fatbin."""
    for before, after in zip(old.relocations(), new.relocations(), strict=True):
        index = before.symbol
        points_at_moved = index < len(old.symbols) and old.symbols[index].section in moved
        if points_at_moved and before._replace(addend=after.addend) == after:
            old_target = old.symbols[index].value + before.addend
            new_target = new.symbols[index].value + after.addend
            is_same = moved[old.symbols[index].section].is_same_position(old_target, new_target)
        else:
            is_same = before == after
        if not is_same:
            raise VerificationError("a relocation does not point at the same data as in the input")
