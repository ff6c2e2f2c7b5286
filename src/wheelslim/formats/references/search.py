"""Search bytes for many addresses at once, with NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wheelslim.formats.references.model import Loaded, Range, Sought

Numbers: TypeAlias = NDArray[np.integer[Any]]
_LONGEST_OFFSET_TABLE = 1024
# Of 128 compressed bytes about 100 differ from each other. Of tables and text, far fewer do.
_SURROUNDINGS, _MOST_DISTINCT_BYTES = 64, 85


class Windows:
    """Ranges of addresses, which may overlap. There is at least one."""

    def __init__(self, ranges: Iterable[Range]) -> None:
        lows, highs = np.array(sorted(ranges), np.int64).T
        self._lows, self._highs = lows, np.maximum.accumulate(highs)

    def select(self, addresses: Numbers) -> Numbers:
        """The positions of those addresses that lie in a range."""
        rough = np.flatnonzero(
            (addresses >= int(self._lows[0])) & (addresses < int(self._highs[-1]))
        )
        close = addresses[rough].astype(np.int64)
        return rough[close < self._highs[np.searchsorted(self._lows, close, "right") - 1]]

    def __contains__(self, address: int) -> bool:
        index = int(np.searchsorted(self._lows, min(address, 2**63 - 1), "right")) - 1
        return index >= 0 and address < int(self._highs[index])


def words(data: bytes, kind: str, step: int) -> Numbers:
    """A view of the number of this NumPy type that starts at every `step`th byte."""
    count = max(0, (len(data) - np.dtype(kind).itemsize) // step + 1)
    return np.ndarray((count,), kind, data, strides=(step,))


def plain_addresses(section: Loaded, sought: Sought) -> Iterator[int]:
    """The sought addresses that a section holds as 32-bit or 64-bit numbers."""
    near, starts = Windows(sought.near), Windows((start, start + 1) for start in sought.starts)
    for _, piece in section.pieces():
        for kind, windows in (("<i8", near), ("<u4", starts)):
            values = words(piece, kind, 4)
            for index in windows.select(values).tolist():
                around = piece[max(0, 4 * index - _SURROUNDINGS) : 4 * index + _SURROUNDINGS]
                if kind == "<i8" or len(set(around)) <= _MOST_DISTINCT_BYTES:
                    yield int(values[index])


def table_entries(section: Loaded, sought: Sought) -> Iterator[int]:
    """Clang turns a switch that picks a pointer into 32-bit distances from the table's start."""
    starts = np.array(sought.starts, np.int64)
    windows = Windows((start, start + _LONGEST_OFFSET_TABLE) for start in sought.starts)
    for address, piece in section.pieces():
        entries = words(piece, "<i4", 4)
        places = np.arange(address, address + 4 * len(entries), 4, dtype=np.int64)
        # An entry's address plus its value overshoots by the entry's position in the table.
        indices = windows.select(places + entries)
        owners = starts[np.searchsorted(starts, places[indices] + entries[indices], "right") - 1]
        tables = owners - entries[indices]
        for table in tables[1:][(np.diff(tables) == 0) & (np.diff(owners) != 0)]:
            yield from owners[tables == table].tolist()
