"""The interface shared by all files that can hold device code, such as libraries and archives.

These terms are used throughout:

- A container is a CUDA fatbin or a HIP bundle.
- A device section is a section that holds only containers, such as `.nv_fatbin`.
- A wrapper is the 24-byte record, with a pointer to a container, that host code passes to the
  CUDA or HIP runtime.
- A container is pinned if something other than a wrapper points at it, so that it cannot move.
"""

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

_WRAPPER = struct.Struct("<IIQQ")  # magic, version, pointer to the container, another pointer
WRAPPER_POINTER_OFFSET = 8
_WRAPPER_ALIGNMENT = 8
_CUDA_MAGIC = 0x466243B1
HIP_MAGIC = 0x48495046
KPACK_MAGIC = b"HIPK"  # starts a ROCm wrapper that names .kpack files instead of a bundle
BARE = "(file)"  # the section name that stands for the whole of a .fatbin file


class Region(NamedTuple):
    """A section's name and its byte range in the file."""

    name: str
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class Wrapper(NamedTuple):
    """The record through which host code passes a fatbin or bundle to the CUDA or HIP runtime."""

    slot: int  # the address of the wrapper's pointer field; in an object file, its file offset
    version: int
    target: int | None  # the file offset of the container, or None if that is unknown
    symbol: str = ""  # the undefined symbol that names the container, if another library has it
    is_hip: bool = False


class Detach(NamedTuple):
    """A request to move fatbins or bundles from a library into another, the "device library".

    The device library defines a symbol for each of them, and the first library imports the symbols.
    """

    soname: str  # the device library's name
    symbols: Mapping[int, str]  # each container's symbol, by its offset in the original file
    # The folders to search for the device library, relative to the edited library. All file names
    # in them contain a hash, so they cannot shadow another library.
    folders: tuple[str, ...]


@dataclass
class Edit:
    """The changes to make to a binary. All offsets are those of the original file."""

    strip: Strip = "none"
    patches: list[tuple[int, Piece]] = field(default_factory=list)  # (offset, new bytes)
    moves: dict[int, int] = field(default_factory=dict)  # containers' new offsets, by the old ones
    used: dict[Region, int] = field(default_factory=dict)  # the new size of each device section
    detach: Detach | None = None

    @property
    def freed(self) -> int:
        """The total number of bytes by which the device sections shrink."""
        return sum(region.size - size for region, size in self.used.items())


class EditOutcome(NamedTuple):
    """The facts about a finished edit that the report shows."""

    stripped: tuple[Region, ...] = ()  # the sections that were removed
    zeroed: int = 0  # freed bytes that could not be cut out, and stay in the file as zeros
    notes: tuple[str, ...] = ()
    blanked: int = 0  # zeros in the edit's patches that were cut out, since the loader fills them


class Binary(ABC):
    """A file that may hold device code: a library, program, object, archive or .fatbin file."""

    data: Span
    is_arm: bool | None = None  # None if the file is not for any one processor
    why_left_alone: str = ""  # why the file must not be edited, or "" if it may be
    signed: bool = False  # whether the file has an Authenticode signature
    is_linked: bool = True  # False for an object file or a static archive
    links_elsewhere: bool = False  # another library does the device link of its relocatable code
    shares_ptx_version: bool = False  # CUB's cached PTX version is shared with other libraries
    build_id: str = ""  # the GNU build id in hexadecimal, or "" if there is none
    debug_link: str = ""  # the debug file that a PE file names in .gnu_debuglink
    loaded_span: int = 0  # the size of the address range that the loaded file takes
    device_regions: Sequence[Region] = ()  # the device sections
    wrappers: Sequence[Wrapper] = ()
    pinned: frozenset[int] = frozenset()  # file offsets inside the containers that cannot move
    external_code: str = ""  # a note for the report, if its device code is in .kpack files
    needed: Sequence[str] = ()  # the libraries that the file names in DT_NEEDED
    exports: Mapping[str, int] = MappingProxyType({})  # offsets of symbols in device sections

    def strippable(self, strip: Strip) -> list[Region]:
        """Return the sections that this level of stripping removes."""
        return []

    def host_data(self) -> Iterable[tuple[int, int]]:
        """Return the (start, end) file ranges to search for fatbins outside device sections."""
        skipped = [*self.device_regions, *self.strippable("all")]
        return gaps([(region.offset, region.end) for region in skipped], 0, len(self.data))

    def why_not_detachable(self, detach: Detach, used: Mapping[Region, int]) -> str:
        """Return why the containers in `detach` cannot move to another library, or "" if they can.

        A container is a fatbin or HIP bundle. `used` gives the size that each section of device
        code would have after the move.
        """
        return "it is not an ELF library"

    @abstractmethod
    def write(self, edit: Edit, path: Path) -> EditOutcome:
        """Write the edited file to `path`."""


def why_appended(size: int, file_format: str) -> str:
    """Return the reason for not editing a file that has `size` unknown bytes at its end."""
    return (
        f"{size:,} bytes are appended after its {file_format} structures, "
        "and an edit could break code that reads them"
    )


def why_unowned(start: int, end: int, file_format: str) -> str:
    """Return the reason for not editing a file that has unknown bytes between its sections."""
    return (
        f"{end - start:,} bytes at offset {start:,} belong to no {file_format} structure, "
        "and an edit could break code that reads them"
    )


def find_wrappers(section: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield (position of the pointer field, version, pointer) for each wrapper in a section.

    A wrapper is the record that points the GPU runtime at a fatbin or HIP bundle. Zero padding is
    skipped. A ROCm wrapper is skipped too if it names a separate .kpack file instead of a bundle.
    """
    position = 0
    while position + _WRAPPER.size <= len(section):
        magic, version, pointer, _ = _WRAPPER.unpack_from(section, position)
        if magic in (_CUDA_MAGIC, HIP_MAGIC):
            yield position + WRAPPER_POINTER_OFFSET, version, pointer
            position += _WRAPPER.size
        elif section.startswith(KPACK_MAGIC, position):
            position += _WRAPPER.size
        elif magic:
            raise MalformedError("its section of fatbin wrappers holds an unknown kind of record")
        else:
            position += _WRAPPER_ALIGNMENT


class Patched:
    """A view of a file in which some byte ranges are replaced.

    Each patch is (offset, new bytes), and the patches must not overlap. To overwrite a patch, put
    a second `Patched` on top of the first.
    """

    def __init__(self, beneath: Span | Patched, patches: Sequence[tuple[int, Piece]]) -> None:
        self.beneath = beneath
        not_empty = [(offset, piece) for offset, piece in patches if piece]
        self.patches = sorted(not_empty, key=itemgetter(0))
        self._offsets = [offset for offset, _ in self.patches]

    def between(self, start: int, end: int) -> Iterator[Piece]:
        """Yield the bytes from `start` to `end`, with the patches applied."""
        first = max(bisect_right(self._offsets, start) - 1, 0)
        stop = bisect_left(self._offsets, end)
        for offset, piece in self.patches[first:stop]:
            low = max(offset, start)
            high = min(offset + len(piece), end)
            if low < high:
                yield from self._unpatched(start, low)
                span = piece if isinstance(piece, Span) else Span.of_bytes(piece)
                yield span.part(low - offset, high - low)
                start = high
        yield from self._unpatched(start, end)

    def _unpatched(self, start: int, end: int) -> Iterator[Piece]:
        if start >= end:
            return
        if isinstance(self.beneath, Patched):
            yield from self.beneath.between(start, end)
        else:
            yield self.beneath.part(start, end - start)


def moved_wrappers(
    wrappers: Sequence[Wrapper], moves: Mapping[int, int]
) -> Iterator[tuple[Wrapper, int]]:
    """Yield (wrapper, distance in bytes) for each fatbin or bundle that moved.

    A wrapper is the record that points the GPU runtime at a fatbin or bundle.
    """
    for wrapper in wrappers:
        if wrapper.target is not None and wrapper.target in moves:
            yield wrapper, moves[wrapper.target] - wrapper.target


class FatbinFile(Binary):
    """A file that holds only fatbins, such as the output of `nvcc --fatbin`."""

    def __init__(self, data: Span) -> None:
        self.data = data
        self.device_regions = [Region(BARE, 0, len(data))]

    def write(self, edit: Edit, path: Path) -> EditOutcome:
        size = edit.used.get(self.device_regions[0], len(self.data))
        patched = Patched(self.data, edit.patches)
        write_file(path, stream(patched.between(0, size)))
        return EditOutcome()
