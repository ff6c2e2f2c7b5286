"""Test many addresses against many ranges at once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from wheelslim.formats.references.model import Range

Numbers: TypeAlias = NDArray[np.integer[Any]]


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
