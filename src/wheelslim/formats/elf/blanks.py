"""Cut out the zeros that are left when a fatbin shrinks inside host data, such as `.rodata`.

Such a fatbin cannot move, and host code may still read up to its old length. So the zeros have to
stay in memory, but they need not stay in the file.

A "blank" is a range of those zero pages that is left out of the file. The segment is split at the
blank, and its first part is made longer in memory than in the file. glibc fills the difference with
zeros. musl does so only for writable segments, and older kernels only for a program's last segment.
So only libraries that use glibc get blanks.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from wheelslim.formats.elf.sections import device_sections, is_loaded_content
from wheelslim.formats.elf.segments import is_program, tail_of
from wheelslim.formats.elf.tables import (
    PF_R,
    PT_LOAD,
    SHN_LORESERVE,
    SHT_NOBITS,
    Section,
    Segment,
    Tables,
)
from wheelslim.support.spans import Piece, Span, align_up

# Each blank costs two memory mappings at every load, and one more program header that every thrown
# exception has to search. So blanks are limited in size and in number.
_SMALLEST = 2**16
_SMALLEST_TOTAL = 2**20
_MOST_BLANKS = 512
_KEPT_ZEROS = 256  # `scan.search` recognises a fatbin without slices by the zeros that follow it


class Blank(NamedTuple):
    """A file range of zero pages that can be cut out, since the loader recreates the zeros."""

    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def find_blanks(
    tables: Tables, needed: Sequence[str], patches: Iterable[tuple[int, Piece]], page_size: int
) -> list[Blank]:
    """Return the ranges of zero pages that are worth cutting from host data, in file order.

    The zeros are looked for in `patches`, the new bytes that the edit writes. `needed` are the
    libraries in DT_NEEDED. The list is empty unless the file is a library that uses glibc.
    """
    if "libc.so.6" not in needed or is_program(tables):
        return []
    if len(tables.sections) + 2 * _MOST_BLANKS >= SHN_LORESERVE:
        return []  # the added sections could run out of section numbers
    device = device_sections(tables)
    host_rows = [
        row
        for index, row in enumerate(tables.sections)
        if is_loaded_content(row) and index not in device
    ]
    found = []
    for start, piece in patches:
        end = start + len(piece)
        if len(piece) < _SMALLEST or not isinstance(piece, Span):
            continue
        if not any(row.offset <= start and end <= row.end for row in host_rows):
            continue
        if not _can_split(tables, start, end, page_size) or not piece.is_zero():
            continue
        blank = Blank(align_up(start + _KEPT_ZEROS, page_size), (end - 1) // page_size * page_size)
        if blank.size >= _SMALLEST:
            found.append(blank)
    largest = sorted(found, key=lambda blank: -blank.size)[:_MOST_BLANKS]
    if sum(blank.size for blank in largest) < _SMALLEST_TOTAL:
        return []
    return sorted(largest)


def _can_split(tables: Tables, start: int, end: int, page_size: int) -> bool:
    """Return whether a file range overlaps only one segment, which is a page-aligned PT_LOAD."""
    owners = [s for s in tables.segments if s.offset < end and start < s.end]
    if len(owners) != 1:
        return False
    (owner,) = owners
    return owner.type == PT_LOAD and owner.alignment >= page_size


def in_read_only(segments: Sequence[Segment], blanks: Sequence[Blank]) -> list[Blank]:
    """Return the `blanks` (ranges of zero pages) in segments with no permission except read.

    A security policy may forbid the loader to create executable pages of zeros.
    """
    read_only = [s for s in segments if s.type == PT_LOAD and s.flags == PF_R]
    return [blank for blank in blanks if any(s.offset < blank.start < s.end for s in read_only)]


def split_segments(
    segments: Sequence[Segment], blanks: Sequence[Blank], page_size: int
) -> list[Segment]:
    """Return `segments` split so that the `blanks`, ranges of zero pages, are only in memory.

    The loader supplies those zeros, so the file need not hold them. The first part of a split
    segment keeps the segment's alignment, and the later parts are aligned to a page.
    """
    result = []
    for segment in segments:
        for start, end in blanks:
            if segment.type == PT_LOAD and segment.offset < start < segment.end:
                head = segment._replace(
                    file_size=start - segment.offset, memory_size=end - segment.offset
                )
                result.append(head)
                segment = tail_of(segment, end)._replace(alignment=page_size)
        result.append(segment)
    return result


def split_sections(rows: Sequence[Section], blanks: Sequence[Blank]) -> list[Section]:
    """Return the section headers `rows`, split so that each blank becomes a NOBITS section.

    A blank is a range of zero pages that is left out of the file. strip and objcopy rebuild a file
    from its sections, so the sections have to show the blanks too. The new sections come last, so
    that no section index changes.
    """
    heads = []
    added = []
    for row in rows:
        head, *rest = _split_section(row, blanks)
        heads.append(head)
        added += [part._replace(alignment=1) for part in rest]
    return heads + added


def _split_section(row: Section, blanks: Sequence[Blank]) -> list[Section]:
    if not is_loaded_content(row):
        return [row]
    to_address = row.address - row.offset
    parts = []
    for start, end in blanks:
        if row.offset < start < row.end:
            before = row._replace(size=start - row.offset)
            zeros = row._replace(
                type=SHT_NOBITS, address=start + to_address, offset=start, size=end - start
            )
            parts += [before, zeros]
            row = row._replace(address=end + to_address, offset=end, size=row.end - end)
    return [*parts, row]
