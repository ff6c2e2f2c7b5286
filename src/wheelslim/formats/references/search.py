"""Search data sections for many addresses at once, with NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wheelslim.formats.references.model import Loaded, Range, Sought

Numbers: TypeAlias = NDArray[np.integer[Any]]
_LONGEST_OFFSET_TABLE = 1024
# 128 bytes of compressed data have about 100 distinct values. Tables and text have far fewer.
_SURROUNDINGS = 64
_MOST_DISTINCT_BYTES = 85


class RangeSet:
    """A set of address ranges with a fast membership test.

    The ranges may overlap, and there must be at least one.
    """

    def __init__(self, ranges: Iterable[Range]) -> None:
        lows, highs = np.array(sorted(ranges), np.int64).T
        self._lows = lows
        self._highs = np.maximum.accumulate(highs)

    def select(self, addresses: Numbers) -> Numbers:
        """Return the indices of the `addresses` that lie in one of the ranges."""
        # A cheap test against the outer bounds rules out most addresses.
        candidates = np.flatnonzero(
            (addresses >= int(self._lows[0])) & (addresses < int(self._highs[-1]))
        )
        values = addresses[candidates].astype(np.int64)
        range_indices = np.searchsorted(self._lows, values, "right") - 1
        return candidates[values < self._highs[range_indices]]

    def __contains__(self, address: int) -> bool:
        index = int(np.searchsorted(self._lows, min(address, 2**63 - 1), "right")) - 1
        return index >= 0 and address < int(self._highs[index])


def words(data: bytes, dtype: str, step: int) -> Numbers:
    """Return a view of `data` as numbers of type `dtype`, with one starting every `step` bytes."""
    count = max(0, (len(data) - np.dtype(dtype).itemsize) // step + 1)
    return np.ndarray((count,), dtype, data, strides=(step,))


def plain_addresses(section: Loaded, sought: Sought) -> Iterator[int]:
    """Yield the sought addresses that a section holds as 64-bit or 32-bit numbers.

    A 32-bit number often matches by chance. It counts only if it is an object's exact start, and
    the bytes around it do not look like compressed data.
    """
    near = RangeSet(sought.near)
    starts = RangeSet((start, start + 1) for start in sought.starts)
    for _, chunk in section.chunks():
        values = words(chunk, "<i8", 4)
        yield from values[near.select(values)].tolist()
        values = words(chunk, "<u4", 4)
        for index in starts.select(values).tolist():
            if not _looks_compressed(chunk, 4 * index):
                yield int(values[index])


def _looks_compressed(chunk: bytes, position: int) -> bool:
    around = chunk[max(0, position - _SURROUNDINGS) : position + _SURROUNDINGS]
    return len(set(around)) > _MOST_DISTINCT_BYTES


def table_entries(section: Loaded, sought: Sought) -> Iterator[int]:
    """Yield the start of each sought object that a switch statement's lookup table points at.

    Clang compiles a switch that picks a pointer into a table of 32-bit distances from the table's
    start. One entry could match by chance. So a table is recognised only if two successive matches
    lead to different objects, and imply the same start for the table.
    """
    starts = np.array(sought.starts, np.int64)
    after_starts = RangeSet((start, start + _LONGEST_OFFSET_TABLE) for start in sought.starts)
    for address, chunk in section.chunks():
        entries = words(chunk, "<i4", 4)
        entry_addresses = np.arange(address, address + 4 * len(entries), 4, dtype=np.int64)
        # An entry's address plus its value overshoots the target by its position in the table.
        sums = entry_addresses + entries
        matches = after_starts.select(sums)
        targets = starts[np.searchsorted(starts, sums[matches], "right") - 1]
        table_starts = targets - entries[matches]
        is_confirmed = (np.diff(table_starts) == 0) & (np.diff(targets) != 0)
        for table_start in table_starts[1:][is_confirmed]:
            yield from targets[table_starts == table_start].tolist()
