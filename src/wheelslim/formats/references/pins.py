"""Decide which containers must keep their addresses, from all that points into their sections."""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from wheelslim.formats.references.model import Program, Range, Sought
from wheelslim.support.spans import Span

_FATBIN = struct.Struct("<4s2xHQ")
_FATBIN_MAGIC = b"\x50\xed\x55\xba"
# Chance matches fall anywhere, while code uses a container's headers or its end.
_HEADERS, _LARGEST_PADDING = 256, 4096


class DeviceSection(NamedTuple):
    """A section of containers, as it is loaded."""

    address: int
    data: Span
    starts: Sequence[int]  # the addresses of its containers, ascending
    shares_end: bool  # host data starts where it ends, so that address says nothing

    @property
    def end(self) -> int:
        return self.address + len(self.data)


def device_section(
    address: int, data: Span, wrapped: Iterable[int], shares_end: bool
) -> DeviceSection:
    """Find where a section's containers start. `wrapped` are the addresses that wrappers hold."""
    starts = {start for start in wrapped if 0 <= start - address < len(data)}
    position = data.skip_zeros()
    while position < len(data):
        starts.add(address + position)
        if not (size := fatbin_size(data.peek(position, _FATBIN.size))):
            break
        position = data.skip_zeros(position + size)
    return DeviceSection(address, data, sorted(starts), shares_end)


def fatbin_size(header: bytes) -> int:
    """The size of the fatbin that starts with these 16 bytes, or 0 if none does."""
    magic, header_size, size = _FATBIN.unpack(header.ljust(_FATBIN.size))
    return header_size + size if magic == _FATBIN_MAGIC and header_size >= _FATBIN.size else 0


def pinned_addresses(
    program: Program, sections: Sequence[DeviceSection], pointers: Collection[int]
) -> set[int]:
    """An address in each container that must not move. `pointers` are the relocated ones."""
    sections = [section for section in sections if section.starts]
    starts = sorted(start for section in sections for start in section.starts)
    if program.machine == "other" or not starts:
        return set(starts)
    near = [window for section in sections for window in _windows(section)]
    within = [(section.address, section.end + 1) for section in sections]
    used = {*pointers, *find_references(program, Sought(starts, near, within))}
    return {address for section in sections for address in _pins(section, used)}


def find_references(program: Program, sought: Sought) -> set[int]:
    """The sought addresses that the program uses. Its machine must be one that can be searched."""
    # NumPy and Capstone are slow to import, and only a library with device code needs them.
    from wheelslim.formats.references import aarch64, search, x86

    found = set((x86 if program.machine == "x86-64" else aarch64).search(program, sought))
    for section in program.constants:
        found.update(search.plain_addresses(section, sought))
    for section in program.offset_tables:
        found.update(search.table_entries(section, sought))
    return found


def _windows(section: DeviceSection) -> Iterator[Range]:
    for boundary in (*section.starts, section.end):
        start = max(section.address, boundary - _LARGEST_PADDING)
        before = section.data.read(start - section.address, boundary - start)
        yield start + len(before.rstrip(b"\0")), min(boundary + _HEADERS, section.end + 1)


def _pins(section: DeviceSection, used: set[int]) -> Iterator[int]:
    if section.end in used and section.address in used:
        yield from section.starts
    elif section.end in used and not section.shares_end:
        yield section.starts[-1]
    for address in used:
        if section.address <= address < section.end:
            # One container's start is the end of another, and either may be meant.
            yield from {address, max(address - 1, section.address)}


def addressed_size(section: DeviceSection, pinned: Collection[int]) -> int:
    """How much of a section has to stay loaded.

    Code that has a container's address may also have its size built in, and copy that much.
    """
    last = max((a for a in pinned if section.address <= a < section.end), default=None)
    if last is None:
        return 0
    return next((s for s in section.starts if s > last), section.end) - section.address
