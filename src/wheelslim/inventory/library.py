"""A library, the containers of device code in it, and why it may have to stay as it is."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from wheelslim.formats.binary import Binary, Region
from wheelslim.formats.containers import Container, Slice
from wheelslim.formats.joiner.reader import PackStatus
from wheelslim.inventory.host_needs import HostNeeds
from wheelslim.inventory.kernel_index import KernelIndex
from wheelslim.inventory.unmanaged import UnmanagedCode
from wheelslim.support.spans import Span, gaps

# With -rdc, each object has a fatbin of relocatable code, and the device link has another.
Role = Literal["plain", "linked", "object"]
# The name that `plan.detaching` gives a joiner. auditwheel adds a hash when it grafts one.
# The number at the end is the part's, in a device library of wheelslim 0.1.
DEVICE_LIBRARY = re.compile(r"libdevice-\w*-[0-9a-f]{16}(?:-[0-9a-f]{8})*\.so\.\d+")
SYMBOL_PREFIX = "__device_"  # starts the symbol of each detached container
OBJECT_SUFFIX = "_rel"  # ends the symbol of a detached fatbin that has the role "object"


class Cause(Enum):
    """The kinds of reason, which refusals and warnings tell apart."""

    EXCLUDED = auto()
    MALFORMED = auto()
    SIGNED = auto()
    CHECKSUMMED = auto()
    UNSUPPORTED = auto()  # sound, but no library that can be edited safely
    IRREPLACEABLE = auto()  # where it is installed
    NO_GAIN = auto()


class LeftAlone(NamedTuple):
    """Why a member stays byte for byte."""

    cause: Cause
    detail: str

    def __str__(self) -> str:
        return f"it is malformed: {self.detail}" if self.cause is Cause.MALFORMED else self.detail


@dataclass(frozen=True, eq=False)
class LocatedContainer:
    """A container, with its place in its library."""

    container: Container
    region: Region | None = None
    role: Role = "plain"
    movable: bool = False  # nothing but wrappers points at it
    stray: bool = False  # outside the usual sections, so edited only on request
    detached: bool = False  # it lies in a device library, and `offset` is its place there
    awaits_link: bool = False  # a later device link may choose any of its slices

    @property
    def offset(self) -> int:
        """Where it starts in the library's file."""
        return self.container.span.offset

    @property
    def size(self) -> int:
        """The bytes that it takes there."""
        return len(self.container.span)

    @property
    def is_host_data(self) -> bool:
        """Whether it lies among its library's data, where the package picks it by itself."""
        return self.region is None and not self.detached


@dataclass(frozen=True, eq=False)
class Library:
    """A file that may hold device code or debug info: a shared library, a program or a fatbin."""

    names: tuple[str, ...]  # several when the input holds identical copies
    data: Span
    binary: Binary | None = None  # None if it is malformed
    containers: tuple[LocatedContainer, ...] = ()
    left_alone: LeftAlone | None = None  # whatever the options are
    unmanaged: tuple[UnmanagedCode, ...] = ()
    kernels: KernelIndex = field(default_factory=lambda: KernelIndex(()))
    packs: Mapping[str, PackStatus] = field(default_factory=dict)  # that its joiner seeks, by place
    needs: HostNeeds = field(default_factory=HostNeeds)

    @property
    def name(self) -> str:
        """The name of its first copy."""
        return self.names[0]

    @property
    def fault(self) -> str:
        """What is malformed about it, if anything."""
        reason = self.left_alone
        return reason.detail if reason and reason.cause is Cause.MALFORMED else ""

    @property
    def is_editable(self) -> bool:
        """Whether any options could change it."""
        return not self.left_alone and bool(self.containers or self.strippable("all"))

    @property
    def is_detached(self) -> bool:
        """Whether it finds device code in another library, whatever that is called now."""
        wrappers = self.binary.wrappers if self.binary else ()
        symbols = (wrapper.symbol for wrapper in wrappers if wrapper.symbol)
        return any(symbol.startswith(SYMBOL_PREFIX) for symbol in symbols)

    @property
    def device_libraries(self) -> list[str]:
        """The names by which it asks the loader for device libraries."""
        return list(filter(DEVICE_LIBRARY.fullmatch, self.binary.needed if self.binary else ()))

    @property
    def is_device_library(self) -> bool:
        """Whether it is a device library, or a part of one."""
        return bool(DEVICE_LIBRARY.fullmatch(self.name.rpartition("/")[2]))

    def slices(self) -> Iterator[tuple[LocatedContainer, Slice]]:
        """Every slice, with its container."""
        return ((located, s) for located in self.containers for s in located.container.slices)

    def embedded_containers(self) -> list[LocatedContainer]:
        """The containers that lie in its file, and not in a device library."""
        return [located for located in self.containers if not located.detached]

    def embedded_slices(self) -> Iterator[tuple[LocatedContainer, Slice]]:
        """The slices of its embedded containers, with those."""
        return (pair for pair in self.slices() if not pair[0].detached)

    def strippable(self, strip: Literal["none", "debug", "all"]) -> list[Region]:
        """The host's sections that this --strip mode removes."""
        return self.binary.strippable(strip) if self.binary else []

    def host_parts(self) -> list[Span]:
        """Its bytes other than containers, debug info and symbols."""
        taken = [
            (located.offset, located.offset + located.size)
            for located in self.embedded_containers()
        ]
        taken += [(region.offset, region.end) for region in self.strippable("all")]
        return [self.data.part(start, end - start) for start, end in gaps(taken, 0, len(self.data))]
