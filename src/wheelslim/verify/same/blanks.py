"""Put back the zero pages that an edit left out of a library's file.

The writer can leave a "blank", a run of zero pages, out of the file by splitting its segment in
two. The loader then fills the gap with zeros. With the blanks put back, the other checks can
compare the input with the output as it lies in memory.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.support.spans import Span
from wheelslim.verify.read.dynamic import Tag
from wheelslim.verify.read.image import Image, Mapping, SectionView

_READ_ONLY = 0x4
_MAX_MAPPINGS = 1024
_GLIBC = b"libc.so.6\0"


class _Blank(NamedTuple):
    """A run of zero pages that is in memory but not in the file."""

    address: int
    offset: int  # where the zeros belong in the edited file
    size: int


class _RefilledFile:
    """A view of an edited file with its omitted zero pages inserted again."""

    def __init__(self, data: Span, blanks: Sequence[_Blank]) -> None:
        self._offsets = [blank.offset for blank in blanks]
        self._inserted = [0, *accumulate(blank.size for blank in blanks)]
        parts: list[Span] = []
        start = 0
        for blank in blanks:
            parts.append(data.part(start, blank.offset - start))
            parts.append(Span.of_zeros(blank.size))
            start = blank.offset
        parts.append(data.part(start, len(data) - start))
        self.data = Span.of_parts(parts)

    def offset_of(self, offset: int) -> int:
        """Convert an offset in the edited file to the offset of the same byte in this view."""
        return offset + self._inserted[bisect_right(self._offsets, offset)]

    def extend(self, section: SectionView, size: int) -> SectionView:
        """Return a section of the edited file as it lies in this view, with `size` bytes."""
        return section._replace(data=self.data.part(self.offset_of(section.data.offset), size))


def refill(old: Image, new: Image) -> Image:
    """Return `new` with the zero pages that the edit left out of the file put back.

    The segments and sections that were split around those pages are joined again. Raise
    `VerificationError` if the loader might not fill the pages with zeros.
    """
    if not new.is_linked or not new.dynamic:
        return new
    blanks = list(_find_blanks(old, new))
    if not blanks:
        return new
    _check_loader_fills_blanks(new)
    file = _RefilledFile(new.data, blanks)
    mappings = _join_mappings(new, blanks, file)
    sections = _join_sections(new, blanks, file)
    host_sections = {
        index: sections[id(section)]
        for index, section in new.host_sections.items()
        if id(section) in sections
    }
    headers = []
    for start, end in new.headers:
        offset = file.offset_of(start)
        headers.append((offset, offset + end - start))
    return replace(
        new,
        data=file.data,
        mappings=mappings,
        sections=list(sections.values()),
        host_sections=host_sections,
        headers=headers,
    )


def _find_blanks(old: Image, new: Image) -> Iterator[_Blank]:
    """Yield each zero-filled gap between two segments of `new` where `old` had file content."""
    page = 4096 if new.machine == "x86-64" else 65536
    for head, tail in pairwise(new.mappings):
        start = head.address + head.file_size
        size = head.memory_size - head.file_size
        if size <= 0 or start + size != tail.address or not len(old.bytes_from(start)):
            continue
        is_adjacent = head.offset + head.file_size == tail.offset
        is_read_only = head.flags == tail.flags == _READ_ONLY
        is_aligned = tail.alignment >= page and start % page == 0 and size % page == 0
        if not (is_adjacent and is_read_only and is_aligned):
            raise VerificationError(
                f"a segment was split at {start:#x} to leave zeros out of the file, "
                "but its two parts are not adjacent, read-only and page-aligned"
            )
        yield _Blank(start, tail.offset, size)


def _check_loader_fills_blanks(new: Image) -> None:
    """Raise unless the loader is known to fill in zero pages that were left out of the file.

    That is known only for a shared library that uses glibc and has at most 1024 segments.
    """
    strings = new.bytes_from(dict(new.dynamic).get(Tag.STRTAB, 0))
    needed = {strings.peek(value, len(_GLIBC)) for tag, value in new.dynamic if tag == Tag.NEEDED}
    is_program = new.has_plain_addresses or any(s.name == ".interp" for s in new.sections)
    if _GLIBC not in needed or is_program or len(new.mappings) > _MAX_MAPPINGS:
        raise VerificationError(
            "zero pages were left out of the file, which is safe only in a shared library "
            "that uses glibc and has at most 1024 segments"
        )


def _join_mappings(new: Image, blanks: Sequence[_Blank], file: _RefilledFile) -> list[Mapping]:
    """Return the segments of `file`, with the two halves around each gap of zeros joined again."""
    blank_ends = {blank.address + blank.size for blank in blanks}
    mappings: list[Mapping] = []
    for mapping in new.mappings:
        if mapping.address in blank_ends:
            head = mappings.pop()
            file_size = head.memory_size + mapping.file_size
            memory_size = head.memory_size + mapping.memory_size
            mappings.append(head._replace(file_size=file_size, memory_size=memory_size))
        else:
            mappings.append(mapping._replace(offset=file.offset_of(mapping.offset)))
    return mappings


def _join_sections(
    new: Image, blanks: Sequence[_Blank], file: _RefilledFile
) -> dict[int, SectionView]:
    """Return the sections of the refilled file, each keyed by the `id` of its section in `new`.

    Each run of omitted zeros has a NOBITS section, which is joined with its two neighbours.
    """
    joined = {id(s): file.extend(s, len(s.data)) if len(s.data) else s for s in new.sections}
    loaded = [section for section in new.sections if section.loaded]
    nobits = {s.address: s for s in loaded if s.kind == "SHT_NOBITS"}
    by_start = {s.address: s for s in loaded if len(s.data)}
    by_end = {s.end: s for s in loaded if len(s.data)}
    for blank in reversed(blanks):
        head = by_end.get(blank.address)
        middle = nobits.get(blank.address)
        tail = by_start.get(blank.address + blank.size)
        # The first two traits are the section's type and flags.
        if not (head and middle and tail) or head.traits[:2] != tail.traits[:2]:
            raise VerificationError(
                "the section headers do not describe the zero pages "
                f"that were left out of the file at {blank.address:#x}"
            )
        del joined[id(middle)]
        tail_size = len(joined.pop(id(tail)).data)
        joined[id(head)] = file.extend(head, len(head.data) + blank.size + tail_size)
    return joined
