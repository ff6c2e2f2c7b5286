"""Remove byte ranges from a file, and compute the new offsets of the remaining bytes."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate

from wheelslim.formats.binary import Patched
from wheelslim.support.spans import Piece, gaps


class Cuts:
    """The (start, end) byte ranges to remove from a file. They must not overlap."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self.ranges = sorted((start, end) for start, end in ranges if start < end)
        # Item n is the total size of the first n ranges.
        self._removed = [0, *accumulate(end - start for start, end in self.ranges)]

    @property
    def size(self) -> int:
        """The total number of bytes that are removed."""
        return self._removed[-1]

    def moved(self, offset: int) -> int:
        """Return the new offset of the byte that was at `offset`.

        If that byte was removed, return the new offset of the first byte after the removed range.
        """
        count = bisect_left(self.ranges, (offset,))
        if not count:
            return offset
        _, last_end = self.ranges[count - 1]
        return max(offset, last_end) - self._removed[count]

    def apply(self, source: Patched, size: int) -> Iterator[Piece]:
        """Yield the first `size` bytes of `source`, without the removed ranges."""
        for start, end in gaps(self.ranges, 0, size):
            yield from source.between(start, end)
