"""Find the fatbins and HIP bundles in a library, and work out which of them may be moved."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

from wheelslim.errors import MalformedError
from wheelslim.formats import scan
from wheelslim.formats.binary import BARE, Binary
from wheelslim.formats.containers import Container
from wheelslim.formats.detect import RELOCATABLE_SECTIONS
from wheelslim.gpus.table import NVIDIA
from wheelslim.inventory.library import LocatedContainer, Role

LINKED_WRAPPER = 2  # the version field of a wrapper whose fatbin comes from a device link


def locate_containers(binary: Binary) -> tuple[LocatedContainer, ...]:
    """Return every fatbin and HIP bundle in a file, in the order of their offsets.

    A library registers each of them with the GPU runtime through a record, called a wrapper. Raise
    `MalformedError` if a wrapper points at an offset where no fatbin or bundle starts.
    """
    found = [*_in_device_sections(binary), *_in_host_data(binary)]
    targets = {wrapper.target for wrapper in binary.wrappers if wrapper.target is not None}
    if dangling := targets - {located.offset for located in found}:
        raise MalformedError(
            "it registers GPU code at an offset where no fatbin or HIP bundle starts",
            offset=min(dangling),
        )
    return tuple(sorted(_with_link_toolkits(found), key=lambda located: located.offset))


def _in_device_sections(binary: Binary) -> Iterator[LocatedContainer]:
    """Yield the containers in the sections that are meant for GPU code, such as .nv_fatbin."""
    wrapper_versions = {wrapper.target: wrapper.version for wrapper in binary.wrappers}
    pinned = sorted(binary.pinned)
    # A wrapper whose pointer cannot be followed might point at any container, so none may move.
    all_followed = None not in wrapper_versions
    for region in binary.device_regions:
        for container in scan.walk(binary.data.part(region.offset, region.size)):
            version = wrapper_versions.get(container.span.offset)
            role: Role = "plain"
            if region.name in RELOCATABLE_SECTIONS:
                role = "object"
            elif version == LINKED_WRAPPER and container.vendor == NVIDIA and binary.is_linked:
                # In an object file it stays "plain": which objects will join the link is unknown.
                role = "linked"
            yield LocatedContainer(
                container,
                region,
                role,
                movable=all_followed and version is not None and not _holds_any(container, pinned),
                stray=region.name == BARE,
                awaits_link=role == "object" and not binary.is_linked,
            )


def _holds_any(container: Container, sorted_offsets: Sequence[int]) -> bool:
    """Return whether one of these file offsets lies inside the container."""
    start = container.span.offset
    index = bisect_left(sorted_offsets, start)
    return index < len(sorted_offsets) and sorted_offsets[index] < start + len(container.span)


def _in_host_data(binary: Binary) -> Iterator[LocatedContainer]:
    """Yield the fatbins that are embedded in ordinary data, such as .rodata."""
    for start, end in binary.host_data():
        for container in scan.search(binary.data.part(start, end - start)):
            yield LocatedContainer(container, stray=True)


def _with_link_toolkits(found: list[LocatedContainer]) -> Iterator[LocatedContainer]:
    """Yield the items of `found`, adding a CUDA version to each linked fatbin that lacks one.

    A linked fatbin comes from an -rdc device link, and its cubin may be too large to read the
    version from. It gets the oldest version of the library's object fatbins. That is a safe guess,
    since a linker is never older than its objects.
    """
    toolkits = (located.container.toolkit for located in found if located.role == "object")
    oldest = min(toolkits, default=0)
    for located in found:
        if located.role == "linked" and not located.container.toolkit:
            located = replace(located, container=replace(located.container, toolkit=oldest))
        yield located
