"""Find the containers in a section or anywhere in a file, and the writer for each."""

from __future__ import annotations

from collections.abc import Iterator

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Container, ContainerWriter
from wheelslim.formats.cuda import fatbin
from wheelslim.formats.hip import bundle
from wheelslim.support.spans import Span

_SMALLEST_SLICE = 256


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


def has_traces(data: Span) -> bool:
    """Whether a file that cannot be read might hold device code, or might have before a cut."""
    signs = (fatbin.MAGIC[:4], bundle.MAGIC, bundle.COMPRESSED_MAGIC, b"nv_fatb", b"FatBinary")
    return any(next(data.find_all(sign), None) is not None for sign in signs)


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
        emptied = data.peek(end, _SMALLEST_SLICE) == bytes(_SMALLEST_SLICE)
        if fatbin.is_plausible(found) and (found.slices or emptied):
            yield found


def search_bundles(data: Span) -> Iterator[Container]:
    """Find HIP bundles among other bytes."""
    for magic in (bundle.MAGIC, bundle.COMPRESSED_MAGIC):
        for position in data.find_all(magic):
            try:
                yield bundle.parse(data.part(position))
            except MalformedError:
                continue


def writer_for(container: Container) -> ContainerWriter:
    """The writer that can encode this container's slices."""
    if isinstance(container, bundle.Bundle):
        return bundle.BundleWriter(container)
    return fatbin.FatbinWriter()
