"""Plan where sections and segments go once device code has shrunk.

Each cut needs another program header. The table grows where it lies, since GNU strip destroys a
file whose table was moved. The loader's tables that are in its way move into the freed space.
All offsets here are those of the original file; the writer closes the gaps.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from wheelslim.formats.elf.blanks import Blank, in_read_only, split_segments
from wheelslim.formats.elf.dynamic import Dynamic
from wheelslim.formats.elf.sections import has_bytes
from wheelslim.formats.elf.segments import (
    Hole,
    sections_in,
    split_around,
    with_loads_first,
    with_needed_permissions,
)
from wheelslim.formats.elf.tables import (
    ET_EXEC,
    PF_R,
    PF_W,
    PT_DYNAMIC,
    PT_GNU_PROPERTY,
    PT_INTERP,
    PT_LOAD,
    PT_NOTE,
    PT_NULL,
    PT_PHDR,
    SHF_ALLOC,
    SHT_NOTE,
    Section,
    Segment,
)
from wheelslim.formats.elf.unowned import FILLERS
from wheelslim.support.spans import align_up, gaps

_FOLLOWING_SEGMENTS = (PT_NOTE, PT_GNU_PROPERTY, PT_INTERP, PT_DYNAMIC)


class Layout(NamedTuple):
    """The new header tables. Sections keep their indices."""

    sections: list[Section]
    segments: list[Segment]
    moved: list[int]  # the indices of the sections that have a new address
    uncut: int  # freed bytes that stay in the file
    blanks: Sequence[Blank] = ()  # the segments are split at these, and the sections not yet

    @property
    def blanked(self) -> int:
        return sum(blank.size for blank in self.blanks)


@dataclass
class Planner:
    """Finds the layout that lets the most bytes leave the file."""

    dynamic: Dynamic
    holes: Sequence[Hole]
    unowned: Sequence[tuple[int, int]]  # file ranges that keep their bytes and offsets
    is_addressed: Callable[[Collection[int]], bool]  # the program points at one of these sections
    page_size: int
    sizes: Mapping[int, int] = field(default_factory=dict)  # of tables with new content
    blanks: Sequence[Blank] = ()

    def __post_init__(self) -> None:
        self._tables = tables = self.dynamic.tables
        grown = {i for i, size in self.sizes.items() if size > tables.sections[i].size}
        # The loader writes to the dynamic section, so a longer one needs a segment of its own.
        self._appended = grown & {self.dynamic.index}
        self._grown = grown - self._appended
        self._emptied = {hole.section for hole in self.holes if hole.is_emptied}

    def plan(self) -> Layout | None:
        """None if the tables that grew have no place to go."""
        layouts = []
        counts = range(len(self.holes) + len(self._appended) + 1)
        for blanks, extra_rows in product([(), self.blanks] if self.blanks else [()], counts):
            groups = self._groups_to_move(extra_rows + len(blanks))
            if groups is not None:
                homes = self.holes if groups else [None]
                layouts += [self._lay_out(extra_rows, groups, home, blanks) for home in homes]
        possible = (layout for layout in layouts if layout)
        for layout in sorted(possible, key=lambda new: new.uncut - new.blanked):
            if not layout.moved or not self.is_addressed(layout.moved):
                return layout
        return None

    def _groups_to_move(self, extra_rows: int) -> list[list[int]] | None:
        """The sections that have to move, in runs that stay together. None if some cannot."""
        tables, row_size = self._tables, self._tables.segment_row.size
        start, end = tables.header_ranges[1]
        new_end = end + extra_rows * row_size
        loaded_ends = [s.end for s in tables.segments if s.type == PT_LOAD and s.offset <= start]
        if extra_rows and max(loaded_ends, default=0) < new_end:
            return None
        moving = set(self._in_range(end, new_end)) | self._grown
        if self._needs_spare_rows(bool(extra_rows), moving):
            in_reach = set(self._in_range(end, self._spare_end(extra_rows)))
            # Device code that cannot make way is no worse off if all before it stays as it was.
            is_blocked = any(h.section in in_reach and not h.is_emptied for h in self.holes)
            if not is_blocked or extra_rows or moving & in_reach:
                moving |= in_reach
        moving -= self._emptied
        if any(low < new_end and end < high for low, high in self.unowned):
            return None
        groups = {index: [index] for index in moving}
        for segment in tables.segments:
            held = list(self._in_range(segment.offset, segment.end))
            if segment.type not in _FOLLOWING_SEGMENTS:
                continue
            in_the_way = end <= segment.offset < new_end or moving & {*held}
            if in_the_way and self._has_bytes_of_its_own(segment, held):
                return None
            if moving & {*held}:
                joined = {member for index in held for member in groups.get(index, [index])}
                groups |= dict.fromkeys(joined, sorted(joined, key=self._offset))
        runs = sorted({tuple(group) for group in groups.values()})
        return [list(run) for run in runs] if all(map(self._can_move, groups)) else None

    def _spare_end(self, extra_rows: int) -> int:
        """How far patchelf may grow the table."""
        tables = self._tables
        notes = sum(row.type == SHT_NOTE for row in tables.sections)
        return tables.header_ranges[1][1] + (extra_rows + notes + 2) * tables.segment_row.size

    def _needs_spare_rows(self, grows: bool, moving: Collection[int]) -> bool:
        """patchelf grows the table too, and clears the way only if sections are in file order.

        In a program with fixed addresses it sorts them first. There, it would take any room behind
        the table for the dynamic section, though that room is read-only.
        """
        tables = self._tables
        if not self.dynamic.entries or tables.header.type == ET_EXEC:
            return False
        end = tables.header_ranges[1][1]
        offsets = [row.offset for row in tables.sections if has_bytes(row) and row.offset >= end]
        return bool(moving) or (grows and offsets[:1] != sorted(offsets)[:1])

    def _has_bytes_of_its_own(self, segment: Segment, held: Sequence[int]) -> bool:
        """Old versions of patchelf leave segments behind that hold only filler."""
        rows = [self._tables.sections[index] for index in held]
        return any(
            chunk.strip(FILLERS)
            for start, end in gaps([(r.offset, r.end) for r in rows], segment.offset, segment.end)
            for chunk in self._tables.data.part(start, end - start).chunks()
        )

    def _offset(self, index: int) -> int:
        return self._tables.sections[index].offset

    def _in_range(self, start: int, end: int) -> Iterator[int]:
        for index, row in enumerate(self._tables.sections):
            if has_bytes(row) and max(row.offset, start) < min(row.end, end):
                yield index

    def _can_move(self, index: int) -> bool:
        row = self._tables.sections[index]
        if not row.flags & SHF_ALLOC or self._tables.offset_of(row.address) != row.offset:
            return False
        interpreters = [(s.offset, s.end) for s in self._tables.segments if s.type == PT_INTERP]
        is_table = index in self.dynamic.sections.values()
        return is_table or row.type == SHT_NOTE or (row.offset, row.end) in interpreters

    def _lay_out(
        self,
        extra_rows: int,
        groups: Sequence[Sequence[int]],
        home: Hole | None,
        blanks: Sequence[Blank],
    ) -> Layout | None:
        tables = self._tables
        rows = [
            row._replace(size=self.sizes.get(index, row.size))
            for index, row in enumerate(tables.sections)
        ]
        cleared = [self._make_way(rows, hole, extra_rows + len(blanks)) for hole in self.holes]
        home = home and cleared[self.holes.index(home)]
        holes = [self._settle(rows, groups, hole) if hole == home else hole for hole in cleared]
        if any(hole.start > hole.end for hole in holes):
            return None
        moved = [index for group in groups for index in group] + sorted(self._appended)
        added = [self._append(rows, index) for index in sorted(self._appended)]
        segments = [
            self._following(segment, rows, moved)
            for segment in tables.segments
            if segment.type != PT_NULL and not self._is_vacated(segment, rows)
        ] + added
        most_rows = len(tables.segments) + extra_rows
        if len(segments) > most_rows:
            return None
        fixed = max((end for _, end in self.unowned), default=0)
        segments, cuts = split_around(segments, [h for h in holes if h.start >= fixed], most_rows)
        for hole in cleared:
            # A section that was neither cut nor settled in keeps its zeros.
            if hole == home or hole.section in cuts:
                row = rows[hole.section]
                rows[hole.section] = row._replace(size=hole.start - row.offset)
        segments = [with_needed_permissions(tables, segment, rows) for segment in segments]
        blanks = in_read_only(segments, blanks)
        segments = with_loads_first(tables, split_segments(segments, blanks, self.page_size))
        size = len(segments) * tables.segment_row.size
        segments = [
            s._replace(file_size=size, memory_size=size) if s.type == PT_PHDR else s
            for s in segments
        ]
        freed = sum(hole.end - hole.start for hole in self.holes)
        return Layout(rows, segments, moved, freed - sum(cuts.values()), blanks)

    def _make_way(self, rows: list[Section], hole: Hole, extra_rows: int) -> Hole:
        """Let an emptied section start behind the program headers, and return its hole."""
        row, spare_end = rows[hole.section], self._spare_end(extra_rows)
        if not hole.is_emptied or not self._tables.header.phoff < row.offset < spare_end:
            return hole
        step = align_up(spare_end - row.offset, row.alignment)
        rows[hole.section] = row._replace(
            offset=row.offset + step, address=row.address + step, size=row.size - step
        )
        return hole._replace(start=hole.start + step)

    def _settle(self, rows: list[Section], groups: Sequence[Sequence[int]], home: Hole) -> Hole:
        """Give the groups places at the start of a hole, and return the rest of it."""
        cursor = home.start
        to_address = rows[home.section].address - rows[home.section].offset
        for group in groups:
            alignment = max(8, *(rows[index].alignment for index in group))
            first = rows[group[0]]
            start = cursor + (first.address - cursor - to_address) % alignment
            for index in group:
                offset = start + rows[index].offset - first.offset
                rows[index] = rows[index]._replace(offset=offset, address=offset + to_address)
                cursor = rows[index].end
        return home._replace(start=cursor)

    def _append(self, rows: list[Section], index: int) -> Segment:
        """Give a section a writable segment behind all others."""
        page = self.page_size
        top = max(s.address + s.memory_size for s in self._tables.segments if s.type == PT_LOAD)
        offset, address = align_up(len(self._tables.data), page), align_up(top, page)
        row = rows[index] = rows[index]._replace(offset=offset, address=address)
        return Segment(PT_LOAD, PF_R | PF_W, offset, address, address, row.size, row.size, page)

    def _following(self, segment: Segment, rows: Sequence[Section], moved: list[int]) -> Segment:
        held = sorted(self._in_range(segment.offset, segment.end), key=self._offset)
        if segment.type not in _FOLLOWING_SEGMENTS or not held or held[0] not in moved:
            return segment
        old, new = self._tables.sections[held[0]], rows[held[0]]
        size = new.size if segment.type == PT_DYNAMIC else segment.file_size
        address = new.address + segment.offset - old.offset
        return segment._replace(
            offset=new.offset + segment.offset - old.offset,
            address=address,
            physical_address=address,
            file_size=size,
            memory_size=size,
        )

    def _is_vacated(self, segment: Segment, rows: Sequence[Section]) -> bool:
        """Whether all that a segment held has moved, as can happen to one of patchelf's."""
        tables = self._tables
        staying = [*tables.header_ranges[:2], *self.unowned]
        return (
            segment.type == PT_LOAD
            and any(sections_in(segment, tables.sections))
            and not any(sections_in(segment, rows))
            and not any(start < segment.end and segment.offset < end for start, end in staying)
        )
