"""Find and parse containers, which are CUDA fatbins or HIP bundles, in a section or a file."""

from __future__ import annotations

from collections.abc import Iterator

from wheelslim.errors import MalformedError
from wheelslim.formats.containers import Container, ContainerWriter
from wheelslim.formats.cuda import fatbin
from wheelslim.formats.hip import bundle
from wheelslim.support.spans import Span

_SMALLEST_SLICE = 256
_BUNDLE_MAGICS = (bundle.MAGIC, bundle.COMPRESSED_MAGIC)


def parse(data: Span) -> Container:
    """Parse the fatbin or HIP bundle at the start of `data`."""
    is_bundle = data.peek(0, len(bundle.MAGIC)).startswith(_BUNDLE_MAGICS)
    return bundle.parse(data) if is_bundle else fatbin.parse(data)


def walk(section: Span) -> Iterator[Container]:
    """Yield each container of a section that holds only containers and zero padding."""
    position = section.skip_zeros()
    while position < len(section):
        container = parse(section.part(position))
        yield container
        position = section.skip_zeros(position + len(container.span))


def has_traces(data: Span) -> bool:
    """Return whether a file has any sign of device code, such as a magic number or section name.

    This is for files that are too damaged to parse.
    """
    signs = (fatbin.MAGIC[:4], *_BUNDLE_MAGICS, b"nv_fatb", b"FatBinary")
    return any(next(data.find_all(sign), None) is not None for sign in signs)


def search(data: Span) -> Iterator[Container]:
    """Yield each fatbin that is embedded anywhere in `data`, skipping chance matches."""
    end = 0
    for position in data.find_all(fatbin.MAGIC):
        if position < end:
            continue
        try:
            found = fatbin.parse(data.part(position))
        except MalformedError:
            continue
        end = position + len(found.span)
        # A header without slices counts only if zeros follow, as when its slices were removed.
        emptied = data.peek(end, _SMALLEST_SLICE) == bytes(_SMALLEST_SLICE)
        if fatbin.is_plausible(found) and (found.slices or emptied):
            yield found


def search_bundles(data: Span) -> Iterator[Container]:
    """Yield each HIP bundle that is embedded anywhere in `data`."""
    for magic in _BUNDLE_MAGICS:
        for position in data.find_all(magic):
            try:
                yield bundle.parse(data.part(position))
            except MalformedError:
                continue


def writer_for(container: Container) -> ContainerWriter:
    """Return the writer for this container's format, which is either fatbin or HIP bundle."""
    if isinstance(container, bundle.Bundle):
        return bundle.BundleWriter(container)
    return fatbin.FatbinWriter()
