"""Decide which containers (fatbins and HIP bundles) must keep their addresses.

A wrapper is the record that registers a container with the GPU runtime, and wheelslim can update
its pointer. If anything else points at a container, the container is "pinned": it may shrink, but
it cannot move.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from wheelslim.formats.references.model import Program, Range, Sought
from wheelslim.support.spans import Span

FATBIN_HEADER = struct.Struct("<4s2xHQ")  # magic, size of the header, size of the slices
_FATBIN_MAGIC = b"\x50\xed\x55\xba"
# Real code points at a container's headers or at its end, while chance matches fall anywhere.
_HEADERS_SIZE = 256
_LARGEST_PADDING = 4096


class DeviceSection(NamedTuple):
    """A loaded section that holds only containers, such as `.nv_fatbin`."""

    address: int
    data: Span
    starts: Sequence[int]  # the addresses of its containers, in ascending order
    shares_end: bool  # host data starts at its end, so a pointer to there may mean that data

    @property
    def end(self) -> int:
        return self.address + len(self.data)


def device_section(
    address: int, data: Span, wrapped: Iterable[int], shares_end: bool
) -> DeviceSection:
    """Find where the containers in a section start, and return the `DeviceSection`.

    A container is a fatbin or HIP bundle. `wrapped` are the addresses that the host code registers
    with the GPU runtime. Each of those addresses inside the section is also taken as a start.
    """
    starts = {start for start in wrapped if 0 <= start - address < len(data)}
    position = data.skip_zeros()
    while position < len(data):
        starts.add(address + position)
        size = fatbin_size(data.peek(position, FATBIN_HEADER.size))
        if not size:
            break
        position = data.skip_zeros(position + size)
    return DeviceSection(address, data, sorted(starts), shares_end)


def fatbin_size(header: bytes) -> int:
    """Return a fatbin's total size from its 16-byte header, or 0 if the header is not valid."""
    magic, header_size, slices_size = FATBIN_HEADER.unpack(header.ljust(FATBIN_HEADER.size))
    if magic != _FATBIN_MAGIC or header_size < FATBIN_HEADER.size:
        return 0
    return int(header_size + slices_size)


def pinned_addresses(
    program: Program, sections: Sequence[DeviceSection], pointers: Collection[int]
) -> set[int]:
    """Return at least one address inside each fatbin or HIP bundle that must not move.

    `pointers` are the addresses that relocations point at. They leave out the records that register
    code with the GPU runtime, since an edit can update those. If the program's machine code cannot
    be searched, no fatbin or bundle may move.
    """
    sections = [section for section in sections if section.starts]
    starts = sorted(start for section in sections for start in section.starts)
    if program.machine == "other" or not starts:
        return set(starts)
    near = [window for section in sections for window in _boundary_ranges(section)]
    within = [(section.address, section.end + 1) for section in sections]
    used = {*pointers, *find_references(program, Sought(starts, near, within))}
    return {address for section in sections for address in _pinned_in(section, used)}


def find_references(program: Program, sought: Sought) -> set[int]:
    """Return the sought addresses that an x86-64 or AArch64 program uses in its code or data."""
    # NumPy and Capstone are slow to import, and only a library with device code needs them.
    from wheelslim.formats.references import aarch64, search, x86

    search_code = x86.search if program.machine == "x86-64" else aarch64.search
    found = set(search_code(program, sought))
    for section in program.constants:
        found.update(search.plain_addresses(section, sought))
    for section in program.offset_tables:
        found.update(search.table_entries(section, sought))
    return found


def _boundary_ranges(section: DeviceSection) -> Iterator[Range]:
    """Yield an address range around each container's start, and around the section's end.

    Each range covers the zero padding before that boundary and the headers after it.
    """
    for boundary in (*section.starts, section.end):
        start = max(section.address, boundary - _LARGEST_PADDING)
        before = section.data.read(start - section.address, boundary - start)
        padding_start = start + len(before.rstrip(b"\0"))
        yield padding_start, min(boundary + _HEADERS_SIZE, section.end + 1)


def _pinned_in(section: DeviceSection, used: set[int]) -> Iterator[int]:
    """Yield an address inside each fatbin or bundle of `section` that `used` may refer to."""
    if section.end in used and section.address in used:
        yield from section.starts  # the program may walk through the whole section
    elif section.end in used and not section.shares_end:
        yield section.starts[-1]
    for address in used:
        if section.address <= address < section.end:
            yield address
            # One container's start is also the end of the one before it, and either may be meant.
            yield max(address - 1, section.address)


def addressed_size(section: DeviceSection, pinned: Collection[int]) -> int:
    """Return how many bytes at the start of a section must stay loaded.

    The count runs up to the original end of the last fatbin or bundle that cannot move. `pinned`
    has an address inside each one that cannot move. Code that knows a fatbin's address may also
    have the fatbin's old size built in, and read that far.
    """
    inside = [address for address in pinned if section.address <= address < section.end]
    if not inside:
        return 0
    last = max(inside)
    end = next((start for start in section.starts if start > last), section.end)
    return end - section.address
