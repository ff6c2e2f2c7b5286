"""Take byte ranges out of a file, and tell where the rest comes to lie."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate

from wheelslim.formats.binary import Patched
from wheelslim.support.spans import Piece, gaps


class Cuts:
    """Ranges of a file that leave it. They do not overlap."""

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self.ranges = sorted((start, end) for start, end in ranges if start < end)
        self._removed = [0, *accumulate(end - start for start, end in self.ranges)]

    @property
    def size(self) -> int:
        """How many bytes leave."""
        return self._removed[-1]

    def moved(self, offset: int) -> int:
        """The new place of an offset. One inside a cut lands where the cut was."""
        count = bisect_left(self.ranges, (offset,))
        behind = max(offset, self.ranges[count - 1][1]) if count else offset
        return behind - self._removed[count]

    def apply(self, source: Patched, size: int) -> Iterator[Piece]:
        """What stays of the first `size` bytes."""
        for start, end in gaps(self.ranges, 0, size):
            yield from source.between(start, end)
