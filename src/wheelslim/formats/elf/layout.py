"""Plan the new sections and segments of an ELF file whose device code has shrunk.

A hole is the freed space at the end of a section of device code. Cutting a hole out splits a
segment in two, which needs one more program header. The program header table must grow in place,
since GNU strip destroys a file whose table was moved. So the notes and dynamic tables right after
the program headers move into a hole. All offsets here are those of the original file, and
`writer.py` closes the gaps.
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

# The segments that only describe some sections, and so have to move with those sections.
_FOLLOWING_SEGMENTS = (PT_NOTE, PT_GNU_PROPERTY, PT_INTERP, PT_DYNAMIC)
_SMALLEST_ALIGNMENT = 8
_PATCHELF_ROWS = 2  # the program headers that patchelf may add, besides one for each note


class Layout(NamedTuple):
    """The planned section headers and program headers. Every section keeps its index."""

    sections: list[Section]
    segments: list[Segment]
    moved: list[int]  # the indices of the sections that get a new address
    uncut: int  # the number of freed bytes that stay in the file
    blanks: Sequence[Blank] = ()  # `segments` are already split at these, but `sections` are not

    @property
    def blanked(self) -> int:
        """The total size of the zero pages that are cut from host data."""
        return sum(blank.size for blank in self.blanks)


@dataclass
class Planner:
    """Searches for the layout that removes the most bytes from an ELF file."""

    dynamic: Dynamic
    holes: Sequence[Hole]
    unowned: Sequence[tuple[int, int]]  # file ranges that must keep their bytes and offsets
    # Given section indices, this says whether the program points at any of those sections.
    is_addressed: Callable[[Collection[int]], bool]
    page_size: int
    sizes: Mapping[int, int] = field(default_factory=dict)  # new sizes of tables, by section index
    blanks: Sequence[Blank] = ()

    def __post_init__(self) -> None:
        self._tables = tables = self.dynamic.tables
        grown = {index for index, size in self.sizes.items() if size > tables.sections[index].size}
        # The loader writes to .dynamic, so a longer one is appended in a writable segment.
        self._appended = grown & {self.dynamic.index}
        self._grown = grown - self._appended
        self._emptied = {hole.section for hole in self.holes if hole.is_emptied}

    def plan(self) -> Layout | None:
        """Return the layout that gives the smallest file.

        A layout is ruled out if it moves a section that the file's own code or data may point at.
        Return None if no layout is left, as when enlarged dynamic tables fit nowhere.
        """
        layouts = sorted(self._candidates(), key=lambda layout: layout.uncut - layout.blanked)
        for layout in layouts:
            if not layout.moved or not self.is_addressed(layout.moved):
                return layout
        return None

    def _candidates(self) -> Iterator[Layout]:
        """Yield every possible layout of the file's sections and segments.

        The layouts differ in three choices:

        - Whether zero pages are cut from host data.
        - How many program headers are added.
        - Where the displaced sections go. They can use the freed end of any device section.
        """
        blank_choices = [(), self.blanks] if self.blanks else [()]
        row_counts = range(len(self.holes) + len(self._appended) + 1)
        for blanks, extra_rows in product(blank_choices, row_counts):
            groups = self._groups_to_move(extra_rows + len(blanks))
            if groups is None:
                continue
            destinations = self.holes if groups else [None]
            for destination in destinations:
                if layout := self._lay_out(extra_rows, groups, destination, blanks):
                    yield layout

    def _groups_to_move(self, extra_rows: int) -> list[list[int]] | None:
        """Return the sections that must move if `extra_rows` program headers are added.

        The section indices come in groups that have to stay together. Return None if the program
        header table cannot grow that far.
        """
        tables = self._tables
        end = tables.segment_table_end
        new_end = end + extra_rows * tables.segment_row.size
        loaded_ends = [load.end for load in tables.loads if load.offset <= tables.header.phoff]
        if extra_rows and max(loaded_ends, default=0) < new_end:
            return None  # the new rows would not be loaded
        if any(low < new_end and end < high for low, high in self.unowned):
            return None
        moving = self._sections_to_move(extra_rows, new_end)
        group_of = {index: [index] for index in moving}
        for segment in tables.segments:
            if segment.type not in _FOLLOWING_SEGMENTS:
                continue
            held = self._sections_between(segment.offset, segment.end)
            holds_moving = not moving.isdisjoint(held)
            must_move = holds_moving or end <= segment.offset < new_end
            if must_move and self._has_bytes_of_its_own(segment, held):
                return None
            if holds_moving:
                joined = {member for index in held for member in group_of.get(index, [index])}
                group_of |= dict.fromkeys(joined, sorted(joined, key=self._offset))
        if not all(self._can_move(index) for index in group_of):
            return None
        distinct_groups = {tuple(group) for group in group_of.values()}
        return [list(group) for group in sorted(distinct_groups)]

    def _sections_to_move(self, extra_rows: int, new_end: int) -> set[int]:
        """Return the indices of the sections that cannot stay where they are.

        Those are the dynamic tables that grew, and the sections in the way of new program headers.
        `new_end` is where the program headers will end, once `extra_rows` are added.
        """
        end = self._tables.segment_table_end
        moving = set(self._sections_between(end, new_end)) | self._grown
        if self._needs_spare_rows(extra_rows, moving):
            in_reach = set(self._sections_between(end, self._spare_end(extra_rows)))
            is_blocked = any(
                hole.section in in_reach and not hole.is_emptied for hole in self.holes
            )
            # Device code cannot move out of the way. That does no new harm if nothing before it
            # changes, so the spare room is then not required.
            if not is_blocked or extra_rows or moving & in_reach:
                moving |= in_reach
        return moving - self._emptied

    def _spare_end(self, extra_rows: int) -> int:
        """Return the offset up to which a later run of patchelf may extend the program headers."""
        tables = self._tables
        notes = [row for row in tables.sections if row.type == SHT_NOTE]
        added_rows = extra_rows + len(notes) + _PATCHELF_ROWS
        return tables.segment_table_end + added_rows * tables.segment_row.size

    def _needs_spare_rows(self, extra_rows: int, moving: Collection[int]) -> bool:
        """Return whether free space must be left after the program headers, for patchelf to use.

        patchelf adds program headers too. It moves sections out of their way only if the section
        table lists the sections in file order.

        The answer is always no for a program with fixed addresses. There, patchelf sorts the
        sections first, and would put the writable .dynamic into the read-only free space.
        """
        tables = self._tables
        if not self.dynamic.entries or tables.header.type == ET_EXEC:
            return False
        if moving:
            return True
        end = tables.segment_table_end
        offsets = [row.offset for row in tables.sections if has_bytes(row) and row.offset >= end]
        is_out_of_order = bool(offsets) and offsets[0] != min(offsets)
        return extra_rows > 0 and is_out_of_order

    def _has_bytes_of_its_own(self, segment: Segment, held: Sequence[int]) -> bool:
        """Return whether a segment holds data outside its sections, whose indices are `held`.

        Padding bytes (zero, X and Z) do not count as data, since old versions of patchelf leave
        segments that hold nothing else.
        """
        rows = [self._tables.sections[index] for index in held]
        covered = [(row.offset, row.end) for row in rows]
        for start, end in gaps(covered, segment.offset, segment.end):
            gap = self._tables.data.part(start, end - start)
            if any(chunk.strip(FILLERS) for chunk in gap.chunks()):
                return True
        return False

    def _offset(self, index: int) -> int:
        return self._tables.sections[index].offset

    def _sections_between(self, start: int, end: int) -> list[int]:
        """Return the indices of the sections that have bytes in a file range."""
        return [
            index
            for index, row in enumerate(self._tables.sections)
            if has_bytes(row) and max(row.offset, start) < min(row.end, end)
        ]

    def _can_move(self, index: int) -> bool:
        """Return whether a section may move: only a loaded dynamic table, note or .interp may."""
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
        destination: Hole | None,
        blanks: Sequence[Blank],
    ) -> Layout | None:
        """Return the layout in which the sections in `groups` move into the space `destination`.

        The layout may add `extra_rows` program headers. It may also add one for each of the
        `blanks`, which are ranges of zero pages to cut from host data. Return None if the sections
        or the program headers do not fit.
        """
        tables = self._tables
        rows = [
            row._replace(size=self.sizes.get(index, row.size))
            for index, row in enumerate(tables.sections)
        ]
        holes = [self._make_way(rows, hole, extra_rows + len(blanks)) for hole in self.holes]
        receiver = destination.section if destination else None
        free = [
            self._move_into(rows, groups, hole) if hole.section == receiver else hole
            for hole in holes
        ]
        if any(hole.size < 0 for hole in free):
            return None

        moved = [index for group in groups for index in group] + sorted(self._appended)
        added = [self._append(rows, index) for index in sorted(self._appended)]
        kept = [s for s in tables.segments if s.type != PT_NULL and not self._is_vacated(s, rows)]
        segments = [self._follow_sections(segment, rows, moved) for segment in kept] + added
        most_segments = len(tables.segments) + extra_rows
        if len(segments) > most_segments:
            return None

        fixed_end = max((end for _, end in self.unowned), default=0)
        cuttable = [hole for hole in free if hole.start >= fixed_end]
        segments, cuts = split_around(segments, cuttable, most_segments)
        for hole in holes:
            # A section shrinks only if its hole is cut out or reused. Otherwise it keeps its zeros.
            if hole.section == receiver or hole.section in cuts:
                row = rows[hole.section]
                rows[hole.section] = row._replace(size=hole.start - row.offset)

        segments = [with_needed_permissions(tables, segment, rows) for segment in segments]
        blanks = in_read_only(segments, blanks)
        segments = split_segments(segments, blanks, self.page_size)
        segments = self._with_resized_phdr(with_loads_first(tables, segments))
        uncut = sum(hole.size for hole in self.holes) - sum(cuts.values())
        return Layout(rows, segments, moved, uncut, blanks)

    def _with_resized_phdr(self, segments: Sequence[Segment]) -> list[Segment]:
        """Return `segments` with PT_PHDR set to the new size of the program header table."""
        size = len(segments) * self._tables.segment_row.size
        return [
            s._replace(file_size=size, memory_size=size) if s.type == PT_PHDR else s
            for s in segments
        ]

    def _make_way(self, rows: list[Section], hole: Hole, extra_rows: int) -> Hole:
        """Move the start of an emptied device section, so that the program headers can grow.

        `hole` is the section's freed space. This updates `rows`, and returns what is left of
        `hole`. Nothing changes if the section still holds code, or is not in the headers' way.
        """
        row = rows[hole.section]
        spare_end = self._spare_end(extra_rows)
        if not hole.is_emptied or not self._tables.header.phoff < row.offset < spare_end:
            return hole
        step = align_up(spare_end - row.offset, row.alignment)
        rows[hole.section] = row._replace(
            offset=row.offset + step, address=row.address + step, size=row.size - step
        )
        return hole._replace(start=hole.start + step)

    def _move_into(self, rows: list[Section], groups: Sequence[Sequence[int]], hole: Hole) -> Hole:
        """Move the sections in `groups` to the start of the freed space `hole`.

        This updates `rows`, and returns the space that is left. Its size is negative if the
        sections do not fit.
        """
        cursor = hole.start
        to_address = rows[hole.section].address - rows[hole.section].offset
        for group in groups:
            alignment = max(_SMALLEST_ALIGNMENT, *(rows[index].alignment for index in group))
            first = rows[group[0]]
            # The address changes by a multiple of the alignment, so the group stays aligned.
            start = cursor + (first.address - cursor - to_address) % alignment
            for index in group:
                offset = start + rows[index].offset - first.offset
                rows[index] = rows[index]._replace(offset=offset, address=offset + to_address)
                cursor = rows[index].end
        return hole._replace(start=cursor)

    def _append(self, rows: list[Section], index: int) -> Segment:
        """Move the section `index` to the end of the file, and return a writable segment for it.

        The section's header is updated in `rows`.
        """
        page = self.page_size
        memory_end = max(load.address + load.memory_size for load in self._tables.loads)
        offset = align_up(len(self._tables.data), page)
        address = align_up(memory_end, page)
        rows[index] = rows[index]._replace(offset=offset, address=address)
        size = rows[index].size
        return Segment(PT_LOAD, PF_R | PF_W, offset, address, address, size, size, page)

    def _follow_sections(
        self, segment: Segment, rows: Sequence[Section], moved: list[int]
    ) -> Segment:
        """Return `segment` moved to where its sections now lie.

        This applies to segments such as PT_NOTE. A PT_LOAD is returned unchanged, and so is a
        segment whose sections did not move.
        """
        if segment.type not in _FOLLOWING_SEGMENTS:
            return segment
        held = self._sections_between(segment.offset, segment.end)
        first = min(held, key=self._offset, default=None)
        if first is None or first not in moved:
            return segment
        new = rows[first]
        distance = segment.offset - self._offset(first)
        size = new.size if segment.type == PT_DYNAMIC else segment.file_size
        return segment._replace(
            offset=new.offset + distance,
            address=new.address + distance,
            physical_address=new.address + distance,
            file_size=size,
            memory_size=size,
        )

    def _is_vacated(self, segment: Segment, rows: Sequence[Section]) -> bool:
        """Return whether everything in a PT_LOAD has moved away, so that it can be dropped.

        That can happen to a segment that patchelf added.
        """
        tables = self._tables
        elf_header, segment_table, _ = tables.header_ranges
        staying = [elf_header, segment_table, *self.unowned]
        return (
            segment.type == PT_LOAD
            and any(sections_in(segment, tables.sections))
            and not any(sections_in(segment, rows))
            and not any(start < segment.end and segment.offset < end for start, end in staying)
        )
