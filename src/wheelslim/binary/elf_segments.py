"""Split loaded segments around freed pages, so that the pages can leave the file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wheelslim.binary.elf_sections import has_bytes
from wheelslim.support.elf_tables import Segment, Tables

PT_NULL, PT_LOAD, PT_INTERP, PT_NOTE, PT_PHDR, PT_GNU_PROPERTY = 0, 1, 3, 4, 6, 0x6474E553
PAGE = 4096
FILLERS = b"\0XZ"  # what linkers and patchelf leave in bytes that nothing owns

_NOTE_GIVEN_UP = (
    "a PT_NOTE program header made room for a split segment; the note's section is still there"
)


class Split(NamedTuple):
    segments: list[Segment]
    uncut: int
    notes: tuple[str, ...]


def is_program(tables: Tables) -> bool:
    return tables.header.type == 2 or any(s.type == PT_INTERP for s in tables.segments)


def split_around(tables: Tables, holes: Sequence[tuple[int, int]]) -> Split:
    """Take each hole (file start, end) out of its segment, the largest first."""
    segments = list(tables.segments)
    spare_rows = _spare_rows(tables)
    donors = _donors(tables)
    uncut, notes = 0, []
    for start, end in sorted(holes, key=lambda hole: hole[0] - hole[1]):
        owners = [s for s in segments if s.offset < end and start < s.end]
        owner = owners[0]
        # The pieces must never share a page, and later segments must be able to follow.
        unit = max(PAGE, *(s.alignment for s in segments if s.type == PT_LOAD and s.end >= end))
        if len(owners) > 1 or owner.offset >= start or end - start < unit:
            uncut += end - start
            continue
        head = owner._replace(file_size=start - owner.offset, memory_size=start - owner.offset)
        skipped = end - owner.offset
        tail = owner._replace(
            offset=end,
            address=owner.address + skipped,
            physical_address=owner.physical_address + skipped,
            file_size=owner.file_size - skipped,
            memory_size=owner.memory_size - skipped,
        )
        if tail.memory_size and spare_rows:
            spare_rows -= 1
        elif tail.memory_size and (donor := next(donors, None)):
            segments.remove(donor[0])
            notes += donor[1]
        elif tail.memory_size:
            uncut += end - start
            continue
        position = segments.index(owner)
        segments[position : position + 1] = [head, tail] if tail.memory_size else [head]
        uncut += (end - start) % unit
    table_size = len(segments) * tables.segment_row.size
    segments = [
        s._replace(file_size=table_size, memory_size=table_size) if s.type == PT_PHDR else s
        for s in segments
    ]
    return Split(segments, uncut, tuple(dict.fromkeys(notes)))


def _spare_rows(tables: Tables) -> int:
    """How many rows fit in the filler that patchelf leaves behind the table."""
    start, end = tables.header_ranges[1]
    limits = [s.end for s in tables.segments if s.type == PT_LOAD and s.offset <= start < s.end]
    if not limits:
        return 0
    limits += [row.offset for row in tables.sections if has_bytes(row) and row.end > end]
    limits += [s.offset for s in tables.segments if s.file_size and s.offset >= end]
    room = tables.data.peek(end, max(0, min(min(limits) - end, 4 * tables.segment_row.size)))
    return (len(room) - len(room.lstrip(FILLERS))) // tables.segment_row.size


def _donors(tables: Tables) -> Iterator[tuple[Segment, list[str]]]:
    """Rows that the loader can do without, the cheapest first, each with what it costs."""
    notes = [s for s in tables.segments if s.type == PT_NOTE]
    properties = {(s.offset, s.end) for s in tables.segments if s.type == PT_GNU_PROPERTY}
    yield from ((s, []) for s in tables.segments if s.type == PT_NULL)
    yield from ((s, []) for s in notes if (s.offset, s.end) in properties)
    if not is_program(tables) and tables.header.phoff == tables.header_row.size:
        yield from ((s, []) for s in tables.segments if s.type == PT_PHDR)
    yield from ((s, [_NOTE_GIVEN_UP]) for s in notes if (s.offset, s.end) not in properties)
