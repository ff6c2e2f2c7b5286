"""A library of the input, the containers of GPU code in it, and the reasons to leave it unedited.

A *container* is a CUDA fatbin or a HIP bundle. A *wrapper* is the record through which a library
hands a container to the GPU runtime.
"""

from __future__ import annotations

import posixpath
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

# With `nvcc -rdc`, each object file has a fatbin of relocatable code ("object"), and the device
# link adds a fatbin of finished code ("linked"). Every other container is "plain".
Role = Literal["plain", "linked", "object"]
# The name of the library that supplies a split library's containers; see `plan.detaching`.
# auditwheel adds a hash when it copies one. wheelslim 0.1 counted parts in the last number.
DEVICE_LIBRARY = re.compile(r"libdevice-\w*-[0-9a-f]{16}(?:-[0-9a-f]{8})*\.so\.\d+")
SYMBOL_PREFIX = "__device_"  # starts the symbol of each container that a split moved out
OBJECT_SUFFIX = "_rel"  # ends such a symbol if the fatbin has the role "object"


class Cause(Enum):
    """Why a member is left unedited. This decides whether the user gets a warning or an error."""

    EXCLUDED = auto()  # by --exclude, or because an installed library is better skipped
    MALFORMED = auto()
    SIGNED = auto()
    CHECKSUMMED = auto()
    UNSUPPORTED = auto()  # a valid file, but of a kind that cannot be edited safely
    IRREPLACEABLE = auto()  # an installed file that cannot be replaced, as in a read-only folder
    NO_GAIN = auto()  # the edit would make the output larger


class LeftAlone(NamedTuple):
    """The reason why a member is copied byte for byte instead of being edited."""

    cause: Cause
    detail: str

    def __str__(self) -> str:
        return f"it is malformed: {self.detail}" if self.cause is Cause.MALFORMED else self.detail


@dataclass(frozen=True, eq=False)
class LocatedContainer:
    """A fatbin or a HIP bundle, with its place in a library and how the library refers to it."""

    container: Container
    region: Region | None = None  # the section for GPU code that it lies in, if any
    role: Role = "plain"
    movable: bool = False  # only wrappers point at it, so it can move if they are updated
    stray: bool = False  # it is outside the usual sections, so it is edited only on request
    detached: bool = False  # a split moved it to another file, which `offset` then refers to
    awaits_link: bool = False  # it is in an object file, whose device link may pick any slice

    @property
    def offset(self) -> int:
        """The file offset at which the container starts."""
        return self.container.span.offset

    @property
    def size(self) -> int:
        """The size of the container in the file, in bytes."""
        return len(self.container.span)

    @property
    def is_host_data(self) -> bool:
        """Whether this fatbin lies in ordinary data, such as .rodata, and not in a GPU section.

        The program has to load such a fatbin by itself.
        """
        return self.region is None and not self.detached


@dataclass(frozen=True, eq=False)
class Library:
    """A file that may hold GPU code or debug info, such as a shared library or a fatbin file."""

    names: tuple[str, ...]  # several when the input holds identical copies
    data: Span
    binary: Binary | None = None  # None if the file is malformed
    containers: tuple[LocatedContainer, ...] = ()
    left_alone: LeftAlone | None = None  # set if the file cannot be edited, whatever the options
    unmanaged: tuple[UnmanagedCode, ...] = ()  # its GPU code outside `containers`
    kernels: KernelIndex = field(default_factory=lambda: KernelIndex(()))
    # For a split library, the state of each add-on file that it can load, by pack label.
    packs: Mapping[str, PackStatus] = field(default_factory=dict)
    needs: HostNeeds = field(default_factory=HostNeeds)

    @property
    def name(self) -> str:
        """The member name of the library, or of its first copy if it has several."""
        return self.names[0]

    @property
    def fault(self) -> str:
        """What is malformed about the library, or "" if nothing is."""
        reason = self.left_alone
        return reason.detail if reason and reason.cause is Cause.MALFORMED else ""

    @property
    def is_editable(self) -> bool:
        """Whether the library has GPU code, debug info or symbols, and nothing forbids an edit."""
        return not self.left_alone and bool(self.containers or self.strippable("all"))

    @property
    def is_detached(self) -> bool:
        """Whether a split has moved GPU code out of this library, which now imports that code."""
        wrappers = self.binary.wrappers if self.binary else ()
        symbols = (wrapper.symbol for wrapper in wrappers if wrapper.symbol)
        return any(symbol.startswith(SYMBOL_PREFIX) for symbol in symbols)

    @property
    def device_libraries(self) -> list[str]:
        """The names of the `libdevice-*` libraries that supply this library's GPU code.

        Only a library that was split has any.
        """
        needed = self.binary.needed if self.binary else ()
        return [name for name in needed if DEVICE_LIBRARY.fullmatch(name)]

    @property
    def is_device_library(self) -> bool:
        """Whether this is a `libdevice-*` library, which supplies GPU code to a split library."""
        return bool(DEVICE_LIBRARY.fullmatch(posixpath.basename(self.name)))

    def slices(self) -> Iterator[tuple[LocatedContainer, Slice]]:
        """Yield every slice of the library, with its container."""
        for located in self.containers:
            for slice_ in located.container.slices:
                yield located, slice_

    def embedded_containers(self) -> list[LocatedContainer]:
        """Return the containers in the library's own file, without those that a split moved out."""
        return [located for located in self.containers if not located.detached]

    def embedded_slices(self) -> Iterator[tuple[LocatedContainer, Slice]]:
        """Yield each slice that lies in the library's own file, with its container."""
        return ((located, slice_) for located, slice_ in self.slices() if not located.detached)

    def strippable(self, strip: Literal["none", "debug", "all"]) -> list[Region]:
        """Return the sections of the library that this --strip mode removes."""
        return self.binary.strippable(strip) if self.binary else []

    def host_parts(self) -> list[Span]:
        """Return the file's bytes other than its fatbins, bundles, debug info and symbol tables."""
        taken = [
            (located.offset, located.offset + located.size)
            for located in self.embedded_containers()
        ]
        taken += [(region.offset, region.end) for region in self.strippable("all")]
        return [self.data.part(start, end - start) for start, end in gaps(taken, 0, len(self.data))]
