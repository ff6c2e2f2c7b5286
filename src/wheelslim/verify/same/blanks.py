"""Put back the pages of zeros that an edit left for the loader to supply.

The other proofs then compare the original with the library as it lies in memory.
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

_READ_ONLY, _MOST_MAPPINGS = 0x4, 1024


class _Blank(NamedTuple):
    address: int
    offset: int  # in the edited file, where the next piece starts
    size: int


class _Refilled:
    """A file with zeros inserted."""

    def __init__(self, data: Span, blanks: Sequence[_Blank]) -> None:
        self._offsets = [blank.offset for blank in blanks]
        self._added = [0, *accumulate(blank.size for blank in blanks)]
        parts: list[Span] = []
        bounds = pairwise([0, *self._offsets, len(data)])
        for (start, end), size in zip(bounds, [*(b.size for b in blanks), 0], strict=True):
            parts += [data.part(start, end - start), Span.of_zeros(size)]
        self.whole = Span.of_parts(parts)

    def place(self, offset: int) -> int:
        """Where an offset of the edited file lies once the zeros are back."""
        return offset + self._added[bisect_right(self._offsets, offset)]


def refill(old: Image, new: Image) -> Image:
    """`new` with its segments and sections whole, where `old` had them whole."""
    blanks = list(_find_blanks(old, new)) if new.is_linked and new.dynamic else []
    if not blanks:
        return new
    strings = new.bytes_from(dict(new.dynamic).get(Tag.STRTAB, 0))
    needed = {strings.peek(value, 10) for tag, value in new.dynamic if tag == Tag.NEEDED}
    is_program = new.has_plain_addresses or any(s.name == ".interp" for s in new.sections)
    if b"libc.so.6\0" not in needed or is_program or len(new.mappings) > _MOST_MAPPINGS:
        raise VerificationError("pages were left out that its loader may not fill with zeros")
    file, ends = _Refilled(new.data, blanks), {blank.address + blank.size for blank in blanks}
    mappings: list[Mapping] = []
    for mapping in new.mappings:
        if mapping.address in ends:
            head = mappings.pop()
            file_size = head.memory_size + mapping.file_size
            memory_size = head.memory_size + mapping.memory_size
            mappings.append(head._replace(file_size=file_size, memory_size=memory_size))
        else:
            mappings.append(mapping._replace(offset=file.place(mapping.offset)))
    sections = _join_sections(new, blanks, file)
    return replace(
        new,
        data=file.whole,
        mappings=mappings,
        sections=list(sections.values()),
        host_sections={
            n: sections[id(s)] for n, s in new.host_sections.items() if id(s) in sections
        },
        headers=[
            (file.place(start), file.place(start) + end - start) for start, end in new.headers
        ],
    )


def _find_blanks(old: Image, new: Image) -> Iterator[_Blank]:
    page = 4096 if new.machine == "x86-64" else 65536
    for head, tail in pairwise(new.mappings):
        start, size = head.address + head.file_size, head.memory_size - head.file_size
        if size > 0 and start + size == tail.address and len(old.bytes_from(start)):
            adjoins = head.offset + head.file_size == tail.offset
            alike = head.flags == tail.flags == _READ_ONLY and tail.alignment >= page
            if not (adjoins and alike) or start % page or size % page:
                raise VerificationError(f"the segment at {start:#x} is not split at whole pages")
            yield _Blank(start, tail.offset, size)


def _join_sections(new: Image, blanks: Sequence[_Blank], file: _Refilled) -> dict[int, SectionView]:
    """The sections in the refilled file, by the identity of their views in `new`."""
    joined = {
        id(s): s._replace(data=file.whole.part(file.place(s.data.offset), len(s.data)))
        if len(s.data)
        else s
        for s in new.sections
    }
    loaded = [section for section in new.sections if section.loaded]
    empty = {s.address: s for s in loaded if s.kind == "SHT_NOBITS"}
    by_start = {s.address: s for s in loaded if len(s.data)}
    by_end = {s.end: s for s in loaded if len(s.data)}
    for address, _, size in reversed(blanks):
        head, blank, tail = by_end.get(address), empty.get(address), by_start.get(address + size)
        if not (head and blank and tail) or head.traits[:2] != tail.traits[:2]:
            raise VerificationError(f"its sections do not show the pages left out at {address:#x}")
        del joined[id(blank)]
        length = len(head.data) + size + len(joined.pop(id(tail)).data)
        joined[id(head)] = head._replace(data=file.whole.part(file.place(head.data.offset), length))
    return joined
