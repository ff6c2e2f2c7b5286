"""Split loaded segments around freed pages, so that the pages can leave the file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wheelslim.formats.elf.tables import (
    ET_EXEC,
    PF_W,
    PF_X,
    PT_INTERP,
    PT_LOAD,
    SHF_ALLOC,
    SHF_EXECINSTR,
    SHF_WRITE,
    Section,
    Segment,
    Tables,
)

PAGE = 4096


class Hole(NamedTuple):
    """The freed end of a device section, by file offsets."""

    section: int
    start: int
    end: int
    is_emptied: bool = False  # nothing in the section is used, so it may start later


def is_program(tables: Tables) -> bool:
    """Whether the kernel may load the file itself."""
    return tables.header.type == ET_EXEC or any(s.type == PT_INTERP for s in tables.segments)


def piece_from(segment: Segment, offset: int) -> Segment:
    """The rest of a segment."""
    skipped = offset - segment.offset
    return segment._replace(
        offset=offset,
        address=segment.address + skipped,
        physical_address=segment.physical_address + skipped,
        file_size=segment.file_size - skipped,
        memory_size=segment.memory_size - skipped,
    )


def split_around(
    given: Sequence[Segment], holes: Sequence[Hole], most_rows: int
) -> tuple[list[Segment], dict[int, int]]:
    """Take holes out of their segments, the largest first, while there are rows for the pieces.

    Also returns, by section index, how many bytes can then leave the file.
    """
    segments, cuts = list(given), {}
    for section, start, end, _ in sorted(holes, key=lambda hole: hole.start - hole.end):
        owners = [s for s in segments if s.offset < end and start < s.end]
        # The pieces must never share a page, and later segments must be able to follow.
        unit = max([PAGE, *(s.alignment for s in segments if s.type == PT_LOAD and s.end >= end)])
        if len(owners) != 1 or end - start < unit:
            continue
        (owner,) = owners
        head = owner._replace(file_size=start - owner.offset, memory_size=start - owner.offset)
        tail = piece_from(owner, end)
        if not tail.memory_size or len(segments) < most_rows:
            position = segments.index(owner)
            segments[position : position + 1] = [head, tail] if tail.memory_size else [head]
            cuts[section] = (end - start) // unit * unit
    return segments, cuts


def with_loads_first(tables: Tables, segments: Sequence[Segment]) -> list[Segment]:
    """Put each new loaded segment ahead of any other that starts at the same offset.

    llvm-strip takes the earlier of two such rows for the outer one, and keeps only its alignment.
    """
    old = {s.offset for s in tables.segments if s.type == PT_LOAD}
    new = {s.offset for s in segments if s.type == PT_LOAD} - old
    rivals = (n for n, s in enumerate(segments) if s.type != PT_LOAD and s.offset in new)
    first = next(rivals, len(segments))
    return [*segments[:first], *sorted(segments[first:], key=lambda s: s.type != PT_LOAD)]


def sections_in(segment: Segment, rows: Sequence[Section]) -> Iterator[Section]:
    """The sections that a segment loads, and that are not empty."""
    for row in rows:
        inside = 0 <= row.address - segment.address < segment.memory_size
        if inside and row.flags & SHF_ALLOC and row.size:
            yield row


def with_needed_permissions(tables: Tables, segment: Segment, rows: Sequence[Section]) -> Segment:
    """A segment that has lost its last code or writable section loses that permission too."""
    origins = [
        old
        for old in tables.segments
        if old.type == segment.type == PT_LOAD
        and 0 <= segment.address - old.address < old.memory_size
    ]
    for permission, flag in ((PF_X, SHF_EXECINSTR), (PF_W, SHF_WRITE)):
        had = any(row.flags & flag for old in origins for row in sections_in(old, tables.sections))
        if had and not any(row.flags & flag for row in sections_in(segment, rows)):
            segment = segment._replace(flags=segment.flags & ~permission)
    return segment
