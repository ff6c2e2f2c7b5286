"""Leave the zeroed pages behind stray fatbins out of the file.

Host code may know a stray's old length and read that far, so the pages stay loaded: the segment
is split, and the piece before them is longer in memory than in the file. glibc fills that with
zeros. musl does so only for writable segments, and older kernels only for a program's last one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from wheelslim.formats.elf.sections import device_sections
from wheelslim.formats.elf.segments import is_program, piece_from
from wheelslim.formats.elf.tables import (
    PF_R,
    PT_LOAD,
    SHF_ALLOC,
    SHN_LORESERVE,
    SHT_NOBITS,
    SHT_PROGBITS,
    Section,
    Segment,
    Tables,
)
from wheelslim.support.spans import Piece, Span, align_up

# Each blank costs two mappings at every load, and a row that each thrown exception looks at.
_SMALLEST, _SMALLEST_TOTAL, _MOST = 2**16, 2**20, 512
_KEPT_ZEROS = 256  # by which an emptied stray is recognised


class Blank(NamedTuple):
    """Whole pages of zeros inside a section, by file offsets."""

    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start


def find_blanks(
    tables: Tables, needed: Sequence[str], patches: Iterable[tuple[int, Piece]], page_size: int
) -> list[Blank]:
    """The ranges that `patches` fill with zeros and that are worth cutting, in order."""
    if "libc.so.6" not in needed or is_program(tables):
        return []
    if len(tables.sections) + 2 * _MOST >= SHN_LORESERVE:
        return []
    device, found = device_sections(tables), []
    rows = [
        row
        for index, row in enumerate(tables.sections)
        if row.type == SHT_PROGBITS and row.flags & SHF_ALLOC and index not in device
    ]
    for offset, piece in patches:
        end = offset + len(piece)
        if len(piece) < _SMALLEST or not any(r.offset <= offset and end <= r.end for r in rows):
            continue
        owners = [s for s in tables.segments if s.offset < end and offset < s.end]
        is_plain = [(s.type, s.alignment >= page_size) for s in owners] == [(PT_LOAD, True)]
        if is_plain and isinstance(piece, Span) and piece.is_zero():
            start = align_up(offset + _KEPT_ZEROS, page_size)
            blank = Blank(start, (end - 1) // page_size * page_size)
            found += [blank] if blank.size >= _SMALLEST else []
    found = sorted(found, key=lambda blank: -blank.size)[:_MOST]
    return sorted(found) if sum(blank.size for blank in found) >= _SMALLEST_TOTAL else []


def in_read_only(segments: Sequence[Segment], blanks: Sequence[Blank]) -> list[Blank]:
    """The blanks that may be cut. A security policy may refuse executable pages of zeros."""
    plain = [s for s in segments if (s.type, s.flags) == (PT_LOAD, PF_R)]
    return [blank for blank in blanks if any(s.offset < blank.start < s.end for s in plain)]


def split_segments(given: Sequence[Segment], blanks: Sequence[Blank], page: int) -> list[Segment]:
    """The segments, with one more for each blank. Only a first piece keeps a larger alignment."""
    segments = []
    for segment in given:
        for start, end in blanks if segment.type == PT_LOAD else ():
            if segment.offset < start < segment.end:
                sizes = {"file_size": start - segment.offset, "memory_size": end - segment.offset}
                segments.append(segment._replace(**sizes))
                segment = piece_from(segment, end)._replace(alignment=page)
        segments.append(segment)
    return segments


def split_sections(given: Sequence[Section], blanks: Sequence[Blank]) -> list[Section]:
    """The sections, with two more for each blank, which come last so that no number changes.

    strip and objcopy rebuild a file from its sections, so those have to show each blank too.
    """
    heads: list[Section] = []
    added: list[Section] = []
    for row in given:
        pieces, to_address = [], row.address - row.offset
        for start, end in blanks if row.type == SHT_PROGBITS and row.flags & SHF_ALLOC else ():
            if row.offset < start < row.end:
                blank = row._replace(address=start + to_address, offset=start, size=end - start)
                pieces += [row._replace(size=start - row.offset), blank._replace(type=SHT_NOBITS)]
                row = row._replace(address=end + to_address, offset=end, size=row.end - end)
        head, *rest = *pieces, row
        heads.append(head)
        added += [piece._replace(alignment=1) for piece in rest]
    return heads + added
