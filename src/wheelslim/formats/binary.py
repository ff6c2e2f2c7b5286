"""What libraries, objects and archives have in common."""

from __future__ import annotations

import struct
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from types import MappingProxyType
from typing import Literal, NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.support.spans import Piece, Span, gaps, stream, write_file

Strip = Literal["none", "debug", "all"]

_WRAPPER = struct.Struct("<IIQQ")
HIP_MAGIC = 0x48495046
_WRAPPER_MAGICS = (0x466243B1, HIP_MAGIC)
KPACK_MAGIC = b"HIPK"  # of a wrapper that names files instead of pointing at a bundle
BARE = "(file)"


class Region(NamedTuple):
    """A section, by its place in the file."""

    name: str
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class Wrapper(NamedTuple):
    """The record through which the host hands a container to the runtime."""

    slot: int  # the address of its pointer
    version: int
    target: int | None  # the file offset that it points at, if it can be followed
    symbol: str = ""  # the undefined symbol through which another library supplies its container
    is_hip: bool = False


class Detach(NamedTuple):
    """Containers that leave a library, to be found in a device library at load time."""

    soname: str
    symbols: Mapping[int, str]  # by the container's offset in the original file
    # Where the device library may lie, from the host's folder. They hold only hashed names, so
    # that searching them changes nothing else.
    folders: tuple[str, ...]


@dataclass
class Edit:
    """Changes to a library, by offsets in the original file."""

    strip: Strip = "none"
    patches: list[tuple[int, Piece]] = field(default_factory=list)
    moves: dict[int, int] = field(default_factory=dict)  # of containers that wrappers point at
    used: dict[Region, int] = field(default_factory=dict)  # bytes of a section still in use
    detach: Detach | None = None


class EditOutcome(NamedTuple):
    """What an edit did, for the report."""

    stripped: tuple[Region, ...] = ()
    zeroed: int = 0  # freed bytes that could not be cut out
    notes: tuple[str, ...] = ()
    blanked: int = 0  # bytes of the edit's patches of zeros that are left to the loader


class Binary(ABC):
    """A file that may hold device code."""

    data: Span
    is_arm: bool | None = None
    why_left_alone: str = ""  # empty if it may be edited
    signed: bool = False
    is_linked: bool = True  # an object or an archive is not
    links_elsewhere: bool = False  # its relocatable code is device-linked by another library
    shares_ptx_version: bool = False  # CUB's, with other libraries of the process
    build_id: str = ""
    debug_link: str = ""  # the file that a PE file names, with a checksum, for its debug info
    loaded_span: int = 0
    device_regions: Sequence[Region] = ()
    wrappers: Sequence[Wrapper] = ()
    pinned: frozenset[int] = frozenset()  # offsets that something besides a wrapper points at
    external_code: str = ""  # says where its device code is, if that is in files of another format
    needed: Sequence[str] = ()  # the libraries that the loader loads for it
    exports: Mapping[str, int] = MappingProxyType({})  # symbols in device sections, with offsets

    def strippable(self, strip: Strip) -> list[Region]:
        """The sections that this level of stripping removes."""
        return []

    def host_data(self) -> Iterable[tuple[int, int]]:
        """The file ranges in which stray fatbins are looked for."""
        taken = [(r.offset, r.end) for r in (*self.device_regions, *self.strippable("all"))]
        return gaps(taken, 0, len(self.data))

    def why_not_detachable(self, detach: Detach, used: Mapping[Region, int]) -> str:
        """Why this edit cannot be made. Empty if it can."""
        return "it is not an ELF library"

    @abstractmethod
    def write(self, edit: Edit, path: Path) -> EditOutcome:
        """Write the edited file to `path`."""


def find_wrappers(section: bytes) -> Iterator[tuple[int, int, int]]:
    """Each wrapper's pointer position, version and stored pointer, skipping any padding."""
    position = 0
    while position + _WRAPPER.size <= len(section):
        magic, version, pointer, _ = _WRAPPER.unpack_from(section, position)
        if magic in _WRAPPER_MAGICS:
            yield position + 8, version, pointer
            position += _WRAPPER.size
        elif section.startswith(KPACK_MAGIC, position):
            position += _WRAPPER.size
        elif magic:
            raise MalformedError("its wrapper section holds something that is no wrapper")
        else:
            position += 8


class Patched:
    """A file seen through patches that do not overlap. They may cover patches beneath them."""

    def __init__(self, beneath: Span | Patched, patches: Sequence[tuple[int, Piece]]) -> None:
        self.beneath = beneath
        self.patches = sorted(((at, piece) for at, piece in patches if piece), key=itemgetter(0))
        self._offsets = [offset for offset, _ in self.patches]

    def between(self, start: int, end: int) -> Iterator[Piece]:
        """The patched bytes of a range."""
        first = max(bisect_right(self._offsets, start) - 1, 0)
        for offset, piece in self.patches[first : bisect_left(self._offsets, end)]:
            low, high = max(offset, start), min(offset + len(piece), end)
            if low < high:
                yield from self._unpatched(start, low)
                span = piece if isinstance(piece, Span) else Span.of_bytes(piece)
                yield span.part(low - offset, high - low)
                start = high
        yield from self._unpatched(start, end)

    def _unpatched(self, start: int, end: int) -> Iterator[Piece]:
        if start < end and isinstance(self.beneath, Patched):
            yield from self.beneath.between(start, end)
        elif start < end and isinstance(self.beneath, Span):
            yield self.beneath.part(start, end - start)


def moved_wrappers(
    wrappers: Sequence[Wrapper], moves: Mapping[int, int]
) -> Iterator[tuple[Wrapper, int]]:
    """The wrappers whose container moved, each with the distance."""
    for wrapper in wrappers:
        if wrapper.target is not None and wrapper.target in moves:
            yield wrapper, moves[wrapper.target] - wrapper.target


class BareCode(Binary):
    def __init__(self, data: Span) -> None:
        self.data = data
        self.device_regions = [Region(BARE, 0, len(data))]

    def write(self, edit: Edit, path: Path) -> EditOutcome:
        size = edit.used.get(self.device_regions[0], len(self.data))
        write_file(path, stream(Patched(self.data, edit.patches).between(0, size)))
        return EditOutcome()
