"""How one fatbin serves one GPU, and the one rule for when that has become worse."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from wheelslim.gpu.model import Slice


class Level(IntEnum):
    """How a GPU comes by its code, from the worst to the best."""

    MISSING = 0
    UNCERTAIN = 1  # it runs only if Jetsons share cubins with the other GPUs of their major
    JIT = 2
    NATIVE = 3


class Regression(IntEnum):
    """How much worse a GPU is served than before, from the least to the most."""

    NONE = 0
    OLDER = 1
    JIT = 2
    LOST = 3


class Service(NamedTuple):
    """How one fatbin, or one device link, serves a GPU."""

    level: Level
    number: float = (
        0  # of the target that is loaded, or of its twin that was; for a relink, the mean
    )
    slices: tuple[Slice, ...] = ()
    driver: int = 0
    lost_kernels: frozenset[str] = frozenset()  # which the slices that it loaded before had

    @property
    def runs(self) -> bool:
        """Whether the GPU surely has code."""
        return self.level >= Level.JIT

    @property
    def native_share(self) -> float:
        """The share of its slices that are machine code. A relink may mix cubins with PTX."""
        return sum(not slice_.is_ptx for slice_ in self.slices) / max(len(self.slices), 1)

    def regression_from(self, before: Service) -> Regression:
        """How much worse this is than `before`."""
        if self.level < min(before.level, Level.JIT) or self.lost_kernels:
            return Regression.LOST
        if self.level > before.level:
            return Regression.NONE
        if self.native_share < before.native_share:
            return Regression.JIT
        return Regression.OLDER if self.number < before.number else Regression.NONE


NO_SERVICE = Service(Level.MISSING)
