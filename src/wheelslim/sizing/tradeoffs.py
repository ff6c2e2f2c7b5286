"""Options that save space at the cost of something other than a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from wheelslim.gpu.drivers import ZSTD_DRIVER
from wheelslim.options.model import Slimming


class Tradeoff(NamedTuple):
    """Flags, what they cost, and what they do to the options."""

    flags: tuple[str, ...]
    cost: str
    apply: Callable[[Slimming], Slimming]


TRADEOFFS = (
    Tradeoff(
        ("--min-driver", str(ZSTD_DRIVER)),
        f"needs driver {ZSTD_DRIVER} or newer",
        lambda slimming: slimming.with_defaults(min_driver=(ZSTD_DRIVER,)),
    ),
    Tradeoff(
        ("--strip", "all"),
        "backtraces lose the names of static functions",
        lambda slimming: slimming.with_defaults(strip="all"),
    ),
)
