"""Cut a fatbin or HIP bundle into pieces, so that its slices can go to different add-ons.

The pieces are called fragments. The joiner, a small library, reassembles them at load time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wheelslim.formats import scan
from wheelslim.formats.containers import Container, Slice
from wheelslim.formats.cuda import fatbin
from wheelslim.formats.hip import bundle
from wheelslim.formats.hip.bundle import Bundle
from wheelslim.support.spans import Piece, Span, align_up, joined

# A fatbin's header ends with the size of its slices, and a bundle's with the number of its entries.
# Both are called the "counter".
_COUNTER_SIZE = 8
# The joiner writes to a bundle's entries, so each must be too small to be mapped read-only.
_LONGEST_ID = 1024


class Fragment(NamedTuple):
    """A piece of a container: its header, a fatbin's slice, or a bundle's entry or code object."""

    owner: int | None  # the index of the slice that it belongs to; None if it is always present
    data: Span
    digest: bytes  # the SHA-256 of `data`
    weight: int = 0  # what it adds to the counter in the container's header
    alignment: int = 1
    entry: int = 0  # for a bundle's code object, the index of the fragment that holds its offset


class Separated(NamedTuple):
    """A fatbin or bundle cut into pieces, with the symbol by which its host library finds it."""

    symbol: str
    container: Container
    parts: tuple[Fragment, ...]
    counter: int  # the offset of its header's count of bytes or entries


def why_inseparable(container: Container) -> str:
    """Return why a container's slices cannot go to different add-ons, or "" if they can."""
    if not isinstance(container, Bundle):
        is_aligned = not any(slice_.size % container.alignment for slice_ in container.slices)
        return "" if is_aligned else "a fatbin has a slice whose size is not a multiple of 8"
    if container.version:
        return "each HIP bundle is compressed as a whole, so it cannot be divided among add-ons"
    span = container.span
    alignment = _code_alignment(container)
    end = bundle.HEADER.size + sum(bundle.ENTRY.size + len(s.header) for s in container.slices)
    for slice_ in container.slices:
        start = slice_.payload.offset - span.offset
        is_next = start == align_up(end, alignment) and span.part(end, start - end).is_zero()
        if not is_next or len(slice_.header) > _LONGEST_ID:
            return "a HIP bundle does not have the layout that clang writes"
        end = start + len(slice_.payload)
    return ""


def separate(symbol: str, pieces: Sequence[Piece]) -> Separated:
    """Cut a finished fatbin or bundle into its header and the parts that belong to each slice.

    `pieces` are the bytes of the fatbin or bundle. If `why_inseparable` gives a reason not to cut
    it, the result has a single part.
    """
    container = scan.parse(joined(pieces))
    if why_inseparable(container):
        return Separated(symbol, container, (_fragment(None, container.span),), 0)
    if isinstance(container, Bundle):
        counter = bundle.HEADER.size - _COUNTER_SIZE
        fragments = _bundle_fragments(container)
    else:
        counter = fatbin.HEADER.size - _COUNTER_SIZE
        fragments = _fatbin_fragments(container)
    # The counter starts at 0, and the joiner adds the weight of each fragment that is present.
    header = _fragment(None, container.span.read(0, counter) + bytes(_COUNTER_SIZE))
    return Separated(symbol, container, (header, *fragments), counter)


def _fatbin_fragments(container: Container) -> Iterator[Fragment]:
    position = fatbin.HEADER.size
    for number, slice_ in enumerate(container.slices):
        yield _fragment(number, container.span.part(position, slice_.size), weight=slice_.size)
        position += slice_.size


def _bundle_fragments(container: Bundle) -> Iterator[Fragment]:
    """Yield all of a bundle's entries, and then all of its code objects."""
    alignment = _code_alignment(container)
    for number, slice_ in enumerate(container.slices):
        yield _fragment(number, _entry_without_offset(slice_), weight=1)
    for number, slice_ in enumerate(container.slices):
        yield _fragment(number, slice_.payload, alignment=alignment, entry=1 + number)


def _entry_without_offset(slice_: Slice) -> bytes:
    """Return a bundle's entry with an offset of 0. The real offset is filled in at load time."""
    return bundle.ENTRY.pack(0, len(slice_.payload), len(slice_.header)) + slice_.header


def _code_alignment(container: Bundle) -> int:
    """Return the largest power of two, up to a page, that divides each code object's offset."""
    offsets = [slice_.payload.offset - container.span.offset for slice_ in container.slices]
    return min([container.alignment, *(offset & -offset for offset in offsets if offset)])


def _fragment(owner: int | None, piece: Piece, **fields: int) -> Fragment:
    data = joined([piece])
    return Fragment(owner, data, data.digest(), **fields)
