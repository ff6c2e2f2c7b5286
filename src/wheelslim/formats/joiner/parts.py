"""Take a container apart into the parts that the joiner puts together."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wheelslim.formats import scan
from wheelslim.formats.containers import Container, Slice
from wheelslim.formats.cuda import fatbin
from wheelslim.formats.hip import bundle
from wheelslim.formats.hip.bundle import Bundle
from wheelslim.support.spans import Piece, Span, align_up

_COUNTER_SIZE = 8  # both kinds of header end with their counter
_LONGEST_ID = 1024  # the joiner writes to an entry, so none may fill a page and be mapped


class Fragment(NamedTuple):
    """A header, a fatbin's slice, or the entry or the code of a bundle's slice."""

    owner: int | None  # the position of the slice that it comes and goes with
    data: Span
    digest: bytes
    weight: int = 0
    alignment: int = 1
    entry: int = 0  # the position of the part that starts with this one's offset


class Separated(NamedTuple):
    """A container in parts, with the symbol by which its host finds it."""

    symbol: str
    container: Container
    parts: tuple[Fragment, ...]
    counter: int  # the offset of its header's count of bytes or entries


def why_inseparable(container: Container) -> str:
    """Why a container's slices cannot lie in different packs. Empty if they can."""
    if not isinstance(container, Bundle):
        is_aligned = not any(slice_.size % container.alignment for slice_ in container.slices)
        return "" if is_aligned else "a slice's size is no multiple of 8"
    if container.version:
        return "its bundles are compressed as a whole"
    span, alignment = container.span, _code_alignment(container)
    end = bundle.HEADER.size + sum(bundle.ENTRY.size + len(s.header) for s in container.slices)
    for slice_ in container.slices:
        start = slice_.payload.offset - span.offset
        is_next = start == align_up(end, alignment) and span.part(end, start - end).is_zero()
        if not is_next or len(slice_.header) > _LONGEST_ID:
            return "a bundle is not laid out as clang does it"
        end = start + len(slice_.payload)
    return ""


def separate(symbol: str, pieces: Sequence[Piece]) -> Separated:
    """Read and hash the finished container that `pieces` make. An inseparable one is one part."""
    container = scan.parse(Span.of_parts([_as_span(piece) for piece in pieces]))
    if why_inseparable(container):
        return Separated(symbol, container, (_part(None, container.span),), 0)
    if isinstance(container, Bundle):
        counter, parts = bundle.HEADER.size - _COUNTER_SIZE, _bundle_parts(container)
    else:
        counter, parts = fatbin.HEADER.size - _COUNTER_SIZE, _fatbin_parts(container)
    header = _part(None, container.span.read(0, counter) + bytes(_COUNTER_SIZE))
    return Separated(symbol, container, (header, *parts), counter)


def _fatbin_parts(container: Container) -> Iterator[Fragment]:
    position = fatbin.HEADER.size
    for number, slice_ in enumerate(container.slices):
        yield _part(number, container.span.part(position, slice_.size), weight=slice_.size)
        position += slice_.size


def _bundle_parts(container: Bundle) -> Iterator[Fragment]:
    alignment = _code_alignment(container)
    for number, slice_ in enumerate(container.slices):
        yield _part(number, _entry_without_offset(slice_), weight=1)
    for number, slice_ in enumerate(container.slices):
        yield _part(number, slice_.payload, alignment=alignment, entry=1 + number)


def _entry_without_offset(slice_: Slice) -> bytes:
    return bundle.ENTRY.pack(0, len(slice_.payload), len(slice_.header)) + slice_.header


def _code_alignment(container: Bundle) -> int:
    offsets = [slice_.payload.offset - container.span.offset for slice_ in container.slices]
    return min([container.alignment, *(offset & -offset for offset in offsets if offset)])


def _part(owner: int | None, piece: Piece, **fields: int) -> Fragment:
    data, digest = _as_span(piece), hashlib.sha256()
    for chunk in data.chunks():
        digest.update(chunk)
    return Fragment(owner, data, digest.digest(), **fields)


def _as_span(piece: Piece) -> Span:
    return piece if isinstance(piece, Span) else Span.of_bytes(piece)
