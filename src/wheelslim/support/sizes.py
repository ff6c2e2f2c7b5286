"""Sizes: how people write and read them, and how a total is shared out."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import TypeVar

from wheelslim.errors import InputError


class _PypiLimit(int):
    """The size `pypi`. Unlike 100MiB, it also says where the wheels are to go."""


MIB = 2**20
PYPI_LIMIT: int = _PypiLimit(100 * MIB)
PYPI_PROJECT_LIMIT = 10 * 2**30
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmg])i?b?|b|bytes?)?")
_UNITS = {None: 1, "k": 2**10, "m": MIB, "g": 2**30}
Key = TypeVar("Key")


def parse_size(size: str | int) -> int:
    """Read `320MiB`, `1.5 GiB`, a byte count or `pypi`. As on PyPI, MB means MiB."""
    text = str(size).strip().lower()
    if text == "pypi":
        return PYPI_LIMIT
    match = _SIZE.fullmatch(text)
    count = Fraction(match[1]) * _UNITS[match[2]] if match else 0
    if not match or count < 1 or (count % 1 and not match[2]):
        raise InputError(
            f"{size!r} is not a size", hint="Write 320MiB, 1.5 GiB, a number of bytes, or pypi."
        )
    return int(count)


def is_for_pypi(limit: int | None) -> bool:
    """Whether a limit was given as `pypi`, so that PyPI's other rules apply too."""
    return isinstance(limit, _PypiLimit)


def human(size: int) -> str:
    """As in "1.5 MiB"."""
    for unit, scale in (("GiB", 2**30), ("MiB", MIB), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"


def exact(size: int) -> str:
    """As in "1.5 MiB (1,572,864 bytes)"."""
    return f"{human(size)} ({size:,} bytes)"


def as_option(size: int) -> str:
    """A size as a user would type it."""
    if is_for_pypi(size):
        return "pypi"
    return str(size) if size % MIB else f"{size // MIB}MiB"


def apportion(total: int, weights: Mapping[Key, float]) -> dict[Key, int]:
    """Whole numbers in proportion to the weights, that add up to `total` if any has weight."""
    whole = sum(weights.values())
    if not whole:
        return dict.fromkeys(weights, 0)
    shares = {key: int(total * weight / whole) for key, weight in weights.items()}
    shares[max(weights, key=lambda key: weights[key])] += total - sum(shares.values())
    return shares
