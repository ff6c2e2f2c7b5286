"""Split loaded segments around freed space, so that the space can be cut out of the file."""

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
    """The unused bytes at the end of a section whose device code has shrunk."""

    section: int  # the section's index
    start: int  # a file offset, as is `end`
    end: int
    is_emptied: bool = False  # no device code is left, so the section's start may move too

    @property
    def size(self) -> int:
        return self.end - self.start


def is_program(tables: Tables) -> bool:
    """Return whether the file can be run as a program, which the kernel loads itself."""
    return tables.header.type == ET_EXEC or any(s.type == PT_INTERP for s in tables.segments)


def tail_of(segment: Segment, offset: int) -> Segment:
    """Return the part of a segment that starts at the file offset `offset`."""
    skipped = offset - segment.offset
    return segment._replace(
        offset=offset,
        address=segment.address + skipped,
        physical_address=segment.physical_address + skipped,
        file_size=segment.file_size - skipped,
        memory_size=segment.memory_size - skipped,
    )


def split_around(
    segments: Sequence[Segment], holes: Sequence[Hole], most_segments: int
) -> tuple[list[Segment], dict[int, int]]:
    """Split segments so that they no longer cover `holes`, the freed ends of device sections.

    Holes are tried from the largest to the smallest. A hole is skipped if it is smaller than the
    segments' alignment, or does not lie in exactly one segment. It is also skipped if the split
    would give more than `most_segments`.

    Return the new segments, and a mapping from section index to the bytes that can now be cut.
    """
    result = list(segments)
    cuts = {}
    for hole in sorted(holes, key=lambda hole: -hole.size):
        owners = [s for s in result if s.offset < hole.end and hole.start < s.end]
        # The two parts must never share a page, and all later segments must stay aligned.
        alignments = [s.alignment for s in result if s.type == PT_LOAD and s.end >= hole.end]
        step = max([PAGE, *alignments])
        if len(owners) != 1 or hole.size < step:
            continue
        (owner,) = owners
        head_size = hole.start - owner.offset
        parts = [owner._replace(file_size=head_size, memory_size=head_size)]
        tail = tail_of(owner, hole.end)
        if tail.memory_size:
            if len(result) >= most_segments:
                continue
            parts.append(tail)
        position = result.index(owner)
        result[position : position + 1] = parts
        cuts[hole.section] = hole.size // step * step
    return result, cuts


def with_loads_first(tables: Tables, segments: Sequence[Segment]) -> list[Segment]:
    """Reorder `segments` so that each new PT_LOAD precedes other segments with the same offset.

    If two segments start at one offset, llvm-strip keeps only the alignment of the first listed.
    """
    old_offsets = {segment.offset for segment in tables.loads}
    new_offsets = {segment.offset for segment in segments if segment.type == PT_LOAD} - old_offsets
    for position, segment in enumerate(segments):
        if segment.type != PT_LOAD and segment.offset in new_offsets:
            rest = sorted(segments[position:], key=lambda later: later.type != PT_LOAD)
            return [*segments[:position], *rest]
    return list(segments)


def sections_in(segment: Segment, rows: Sequence[Section]) -> Iterator[Section]:
    """Yield the non-empty sections among `rows` that `segment` loads."""
    for row in rows:
        inside = 0 <= row.address - segment.address < segment.memory_size
        if inside and row.flags & SHF_ALLOC and row.size:
            yield row


def with_needed_permissions(tables: Tables, segment: Segment, rows: Sequence[Section]) -> Segment:
    """Return `segment` without any execute or write permission that its sections no longer need.

    `tables` describe the original file, and `rows` are the new sections.
    """
    if segment.type != PT_LOAD:
        return segment
    old_rows: list[Section] = []
    for original in tables.loads:
        if 0 <= segment.address - original.address < original.memory_size:
            old_rows += sections_in(original, tables.sections)
    for permission, flag in ((PF_X, SHF_EXECINSTR), (PF_W, SHF_WRITE)):
        was_needed = any(row.flags & flag for row in old_rows)
        if was_needed and not any(row.flags & flag for row in sections_in(segment, rows)):
            segment = segment._replace(flags=segment.flags & ~permission)
    return segment
