"""Options that save space at the cost of something other than a GPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from wheelslim.core.options import Options
from wheelslim.gpu.drivers import ZSTD_DRIVER


class Concession(NamedTuple):
    flags: tuple[str, ...]
    cost: str
    apply: Callable[[Options], Options]


CONCESSIONS = (
    Concession(
        ("--min-driver", str(ZSTD_DRIVER)),
        f"needs driver {ZSTD_DRIVER} or newer",
        lambda options: replace(options, min_driver=(ZSTD_DRIVER,)),
    ),
    Concession(
        ("--strip", "all"),
        "backtraces lose the names of static functions",
        lambda options: replace(options, strip="all"),
    ),
)
