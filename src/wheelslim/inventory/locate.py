"""Find the containers in a library, and work out which of them may move."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from wheelslim.errors import MalformedError
from wheelslim.formats import scan
from wheelslim.formats.binary import BARE, Binary
from wheelslim.formats.detect import RELOCATABLE_SECTIONS
from wheelslim.gpus.table import NVIDIA
from wheelslim.inventory.library import LocatedContainer, Role

LINKED_WRAPPER = 2


def locate_containers(host: Binary) -> tuple[LocatedContainer, ...]:
    """Every container in the file, in order."""
    found = [*_in_device_sections(host), *_strays(host)]
    targets = {wrapper.target for wrapper in host.wrappers if wrapper.target is not None}
    if lost := targets - {located.offset for located in found}:
        raise MalformedError("a wrapper points at no fatbin or bundle", offset=min(lost))
    return tuple(sorted(_with_link_toolkits(found), key=lambda located: located.offset))


def _in_device_sections(host: Binary) -> Iterator[LocatedContainer]:
    versions = {wrapper.target: wrapper.version for wrapper in host.wrappers}
    pinned = sorted(host.pinned)
    # A wrapper that cannot be followed might point at any of the containers.
    followed = None not in versions
    for region in host.device_regions:
        for container in scan.walk(host.data.part(region.offset, region.size)):
            start = container.span.offset
            index = bisect_left(pinned, start)
            is_pinned = index < len(pinned) and pinned[index] < start + len(container.span)
            role: Role = "plain"
            if region.name in RELOCATABLE_SECTIONS:
                role = "object"
            elif versions.get(start) == LINKED_WRAPPER and container.vendor == NVIDIA:
                # Which objects will join an unfinished link is unknown, so it is judged alone.
                role = "linked" if host.is_linked else "plain"
            movable = followed and start in versions and not is_pinned
            awaits_link = role == "object" and not host.is_linked
            yield LocatedContainer(
                container, region, role, movable, region.name == BARE, awaits_link=awaits_link
            )


def _strays(host: Binary) -> Iterator[LocatedContainer]:
    for start, end in host.host_data():
        for container in scan.search(host.data.part(start, end - start)):
            yield LocatedContainer(container, stray=True)


def _with_link_toolkits(found: list[LocatedContainer]) -> Iterator[LocatedContainer]:
    """A linked cubin may be too large to probe, but its linker is no older than its objects."""
    toolkits = (located.container.toolkit for located in found if located.role == "object")
    oldest = min(toolkits, default=0)
    for located in found:
        if located.role == "linked" and not located.container.toolkit:
            located = replace(located, container=replace(located.container, toolkit=oldest))
        yield located
