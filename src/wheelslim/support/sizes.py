"""Parse and format sizes in bytes, and divide a total in proportion to weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import TypeVar

from wheelslim.errors import InputError


class _PypiLimit(int):
    """The size limit `pypi`, which is 100 MiB.

    It is a subclass of int so that `is_for_pypi` can tell it from a plain limit of 100 MiB.
    """


MIB = 2**20
PYPI_LIMIT: int = _PypiLimit(100 * MIB)
PYPI_PROJECT_LIMIT = 10 * 2**30
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmg])i?b?|b|bytes?)?")
_UNITS = {None: 1, "k": 2**10, "m": MIB, "g": 2**30}
Key = TypeVar("Key")


def parse_size(size: str | int) -> int:
    """Convert `320MiB`, `1.5 GiB`, `1024` or `pypi` to a byte count. As on PyPI, MB means MiB."""
    text = str(size).strip().lower()
    if text == "pypi":
        return PYPI_LIMIT
    match = _SIZE.fullmatch(text)
    if match:
        number, unit = match.groups()
        count = Fraction(number) * _UNITS[unit]
        # "1.5 GiB" is a size, but "1.5" bytes is not.
        if count >= 1 and (unit or count.denominator == 1):
            return int(count)
    raise InputError(
        f"{size!r} is not a size", hint="Write 320MiB, 1.5 GiB, a number of bytes, or pypi."
    )


def is_for_pypi(limit: int | None) -> bool:
    """Return whether a size limit was given as `pypi`, which turns on PyPI's other rules too."""
    return isinstance(limit, _PypiLimit)


def human(size: int) -> str:
    """Format a number of bytes for people, as in "1.5 MiB"."""
    for unit, scale in (("GiB", 2**30), ("MiB", MIB), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def exact(size: int) -> str:
    """Format a number of bytes both rounded and in full, as in "1.5 MiB (1,572,864 bytes)"."""
    return f"{human(size)} ({size:,} bytes)"


def as_option(size: int) -> str:
    """Format a size as the value of a flag such as --max-size: "pypi", "320MiB" or "1234"."""
    if is_for_pypi(size):
        return "pypi"
    return str(size) if size % MIB else f"{size // MIB}MiB"


def apportion(total: int, weights: Mapping[Key, float]) -> dict[Key, int]:
    """Divide `total` into whole numbers that are proportional to `weights`.

    The largest weight gets what rounding leaves over. If all weights are 0, so are all results.
    """
    whole = sum(weights.values())
    if not whole:
        return dict.fromkeys(weights, 0)
    shares = {key: int(total * weight / whole) for key, weight in weights.items()}
    heaviest = max(weights, key=lambda key: weights[key])
    shares[heaviest] += total - sum(shares.values())
    return shares
