"""Find the containers in a section, or hidden anywhere in a file."""

from __future__ import annotations

from collections.abc import Iterator

from wheelslim.errors import MalformedError
from wheelslim.gpu import bundle, fatbin
from wheelslim.gpu.model import Container
from wheelslim.spans import Span


def parse(data: Span) -> Container:
    is_bundle = data.peek(0, 24).startswith((bundle.MAGIC, bundle.COMPRESSED_MAGIC))
    return bundle.parse(data) if is_bundle else fatbin.parse(data)


def walk(section: Span) -> Iterator[Container]:
    """Read a section that holds nothing but containers and zeros."""
    position = section.skip_zeros()
    while position < len(section):
        container = parse(section.part(position))
        yield container
        position = section.skip_zeros(position + len(container.span))


def search(data: Span) -> Iterator[Container]:
    """Find fatbins among other bytes. Only what validates strictly counts."""
    end = 0
    for position in data.find_all(fatbin.MAGIC):
        if position < end:
            continue
        try:
            found = fatbin.parse(data.part(position))
        except MalformedError:
            continue
        end = position + len(found.span)
        # A bare header is a fatbin emptied in place only if zeros follow it.
        emptied = data.peek(end, 64) == bytes(64)
        if fatbin.is_plausible(found) and (found.slices or emptied):
            yield found
