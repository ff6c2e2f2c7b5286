"""A library in a wheel, and where its containers of device code lie."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from wheelslim.binary.bare import BARE
from wheelslim.binary.detect import RELOCATABLE_SECTIONS, open_host
from wheelslim.binary.model import Host, Region
from wheelslim.binary.modeller import Modeller
from wheelslim.core.kernel_index import KernelIndex
from wheelslim.core.unmanaged import UnmanagedCode, find_unmanaged
from wheelslim.errors import MalformedError
from wheelslim.gpu import scan
from wheelslim.gpu.model import Container
from wheelslim.gpu.targets import NVIDIA
from wheelslim.support.spans import Span, gaps

Role = Literal["plain", "linked", "object"]
_LINKED_WRAPPER = 2


@dataclass(frozen=True, eq=False)
class Placed:
    """A container in its library."""

    container: Container
    region: Region | None = None
    role: Role = "plain"
    movable: bool = False
    stray: bool = False  # outside the usual sections, so edited only on request

    @property
    def offset(self) -> int:
        return self.container.span.offset


@dataclass(frozen=True, eq=False)
class Library:
    names: tuple[str, ...]  # several when the wheel holds identical copies
    data: Span
    host: Host | None = None
    placed: tuple[Placed, ...] = ()
    malformed: str = ""
    unmanaged: tuple[UnmanagedCode, ...] = ()
    kernels: KernelIndex = field(default_factory=lambda: KernelIndex(()))

    @property
    def is_editable(self) -> bool:
        """Whether any options could change it."""
        host = self.host
        return bool(host and not host.obstacle and (self.placed or host.strippable("all")))

    def host_parts(self) -> list[Span]:
        """Its bytes other than containers, debug info and symbols."""
        taken = [(each.offset, each.offset + len(each.container.span)) for each in self.placed]
        taken += [(r.offset, r.end) for r in (self.host.strippable("all") if self.host else ())]
        return [self.data.part(start, end - start) for start, end in gaps(taken, 0, len(self.data))]

    @property
    def name(self) -> str:
        return self.names[0]


def read_library(names: tuple[str, ...], path: Path, modeller: Modeller) -> Library | None:
    """None if the file only starts like a library."""
    data = Span.of_file(path)
    try:
        host = open_host(path, modeller)
        if not host:
            return None
        placed = _place(host)
        kernels = KernelIndex(each.container for each in placed)
        library = Library(names, data, host, placed, kernels=kernels)
        return replace(
            library, unmanaged=find_unmanaged(names[0], "embedded", library.host_parts())
        )
    except MalformedError as error:
        return Library(names, data, malformed=str(error))


def _place(host: Host) -> tuple[Placed, ...]:
    versions = {wrapper.target: wrapper.version for wrapper in host.wrappers}
    pinned = sorted(host.pinned)
    # A wrapper that cannot be followed might point at any of the containers.
    followed = None not in versions
    placed = []
    for region in host.device_regions:
        for container in scan.walk(host.data.part(region.offset, region.size)):
            start = container.span.offset
            index = bisect_left(pinned, start)
            is_pinned = index < len(pinned) and pinned[index] < start + len(container.span)
            role: Role = "plain"
            if region.name in RELOCATABLE_SECTIONS:
                role = "object"
            elif versions.get(start) == _LINKED_WRAPPER and container.vendor == NVIDIA:
                role = "linked"
            movable = followed and start in versions and not is_pinned
            placed.append(Placed(container, region, role, movable, stray=region.name == BARE))
    taken = [(region.offset, region.end) for region in host.device_regions]
    taken += [(region.offset, region.end) for region in host.strippable("all")]
    for start, end in gaps(taken, 0, len(host.data)):
        found = scan.search(host.data.part(start, end - start))
        placed += [Placed(container, stray=True) for container in found]
    if lost := versions.keys() - {None} - {each.offset for each in placed}:
        offset = min(target for target in lost if target is not None)
        raise MalformedError("a wrapper points at no fatbin or bundle", offset=offset)
    return tuple(sorted(_with_link_toolkits(placed), key=lambda each: each.offset))


def _with_link_toolkits(placed: list[Placed]) -> Iterator[Placed]:
    """A linked cubin may be too large to probe, but its linker is no older than its objects."""
    oldest = min((each.container.toolkit for each in placed if each.role == "object"), default=0)
    for each in placed:
        unknown = each.role == "linked" and not each.container.toolkit
        yield replace(each, container=replace(each.container, toolkit=oldest)) if unknown else each
