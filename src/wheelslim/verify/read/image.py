"""`Image`, the verifier's model of a library in any format, as the system's loader sees it.

A "wrapper" is the record through which a library passes a fatbin or HIP bundle to the GPU runtime.
A "slot" is the address of a pointer, such as the one in a wrapper. "Device sections" hold nothing
but fatbins or bundles.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from wheelslim.support.spans import CHUNK, Span, gaps

WRITABLE, EXECUTABLE = 0x2, 0x1  # the values of ELF's PF_W and PF_X
_WRAPPER_MAGIC = re.compile(rb"\xb1CbF|FPIH")  # CUDA's and HIP's
_WRAPPER_SIZE = 24
_POINTER_OFFSET, _POINTER_SIZE = 8, 8  # of the pointer in a wrapper
# Real data has 16 bytes in a row that are not filler (0, X or Z). Padding does not, and neither do
# the stale header tables that patchelf leaves behind.
_PAYLOAD = re.compile(rb"[^\0XZ]{16}")


class Mapping(NamedTuple):
    """A range of the file that is loaded at an address: an ELF segment, or a PE section."""

    address: int
    offset: int
    file_size: int
    memory_size: int
    flags: int
    alignment: int = 1


class SectionView(NamedTuple):
    """An ELF or PE section: its name, its address and a view of its bytes."""

    name: str
    address: int
    data: Span
    loaded: bool
    traits: tuple[object, ...] = ()  # ELF: type, flags, alignment, linked section. PE: flags
    kind: str = ""  # ELF's section type
    permissions: int = 0  # WRITABLE and EXECUTABLE, if its mapping must have them

    @property
    def end(self) -> int:
        """The address just past the section's bytes."""
        return self.address + len(self.data)


@dataclass
class Image:
    """Everything that the verifier has read from one library, object file or archive."""

    data: Span
    mappings: list[Mapping]
    sections: list[SectionView] = field(default_factory=list)
    # The loaded ELF sections other than device sections, by their index in the section table.
    host_sections: dict[int, SectionView] = field(default_factory=dict)
    # Values that no edit may change, each under the name that an error message calls it by.
    facts: dict[str, object] = field(default_factory=dict)
    # The file ranges of the headers that an edit may rewrite.
    headers: list[tuple[int, int]] = field(default_factory=list)
    # The address that each wrapper points at, by the wrapper's slot.
    pointers: dict[int, int] = field(default_factory=dict)
    # The address ranges that store those pointers: the slots, and their relocations' addends.
    pointer_ranges: list[tuple[int, int]] = field(default_factory=list)
    # The address ranges of the device sections.
    device_ranges: list[tuple[int, int]] = field(default_factory=list)
    # The defects for which a loader might refuse the file, as messages.
    faults: list[str] = field(default_factory=list)
    machine: str = ""  # "x86-64", "aarch64" or "other"; "" unless it is a linked ELF or PE file
    has_plain_addresses: bool = False  # code and data may hold absolute addresses
    # The slots of the wrappers whose pointers the dynamic linker fills in from a symbol.
    imports: set[int] = field(default_factory=set)
    # The (tag, value) entries of ELF's dynamic section.
    dynamic: list[tuple[int, int]] = field(default_factory=list)
    # PE only: addresses in device sections that something other than a wrapper points at.
    other_pointers: list[int] = field(default_factory=list)
    # File ranges that hold data but belong to no section or header, such as an appended payload.
    unowned: list[tuple[int, int]] = field(default_factory=list)
    has_executable_stack: bool = True  # ELF's default, unless PT_GNU_STACK says otherwise
    is_signed: bool = False  # with Authenticode
    has_checksum: bool = False  # in its PE header
    is_linked: bool = True  # False for an object file or a static archive
    machine_number: int | None = None  # from the ELF or PE header; None for a bare fatbin file

    def address_of(self, offset: int) -> int | None:
        """Return the address at which a file offset is loaded, or None if it is not loaded."""
        for mapping in self.mappings:
            if 0 <= offset - mapping.offset < mapping.file_size:
                return offset - mapping.offset + mapping.address
        return None

    def mapping_at(self, address: int) -> Mapping | None:
        """Return the mapping that contains `address`, or None."""
        candidates = self.mappings
        if not self.is_linked:  # an archive has very many mappings, sorted by address
            position = bisect_right(candidates, address, key=attrgetter("address"))
            candidates = candidates[max(position - 1, 0) : position]
        return next((m for m in candidates if 0 <= address - m.address < m.memory_size), None)

    def bytes_from(self, address: int) -> Span:
        """Return the file's bytes from `address` to the end of its mapping. Empty if unmapped."""
        mapping = self.mapping_at(address)
        if not mapping or address - mapping.address >= mapping.file_size:
            return Span.of_zeros(0)
        return self.data.part(mapping.offset, mapping.file_size).part(address - mapping.address)


def wrapper_slots(section: SectionView) -> Iterator[tuple[int, int]]:
    """Yield the address and the stored value of the pointer in each wrapper of a section."""
    content = section.data.read()
    position = 0
    while position + _WRAPPER_SIZE <= len(content):
        if _WRAPPER_MAGIC.match(content, position):
            pointer = position + _POINTER_OFFSET
            stored = int.from_bytes(content[pointer : pointer + _POINTER_SIZE], "little")
            yield section.address + pointer, stored
            position += _WRAPPER_SIZE
        else:
            position += _POINTER_SIZE


def payloads(data: Span, owned: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield the file ranges of any data outside the `owned` ranges, with its padding trimmed."""
    for start, end in gaps(owned, 0, len(data)):
        first = last = None
        for offset in range(start, end, CHUNK):
            chunk = data.read(offset, min(CHUNK, end - offset))
            forwards = _PAYLOAD.search(chunk)
            if not forwards:
                continue
            backwards = _PAYLOAD.search(chunk[::-1])
            assert backwards  # the pattern matches in either direction
            if first is None:
                first = offset + forwards.start()
            last = offset + len(chunk) - backwards.start()
        if first is not None and last is not None:
            yield first, last
