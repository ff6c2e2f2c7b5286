"""Phrases that many messages share."""

from __future__ import annotations

from collections.abc import Sequence

_MOST_LISTED = 5
_LONGEST_NAME = 120


def counted(number: int, noun: str, plural: str = "") -> str:
    """Return a number with its noun, as in "1 slice" or "1,200 slices"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"


def listed(items: Sequence[str], most: int = _MOST_LISTED, separator: str = ", ") -> str:
    """Join the first `most` items and count the rest, as in "a, b and 3 more"."""
    rest = f" {and_more(len(items) - most)}" if len(items) > most else ""
    return separator.join(items[:most]) + rest


def and_more(count: int) -> str:
    """Return the ending of a list that leaves out `count` items, as in "and 3 more"."""
    return f"and {count:,} more"


def spell_kernels(names: Sequence[str]) -> str:
    """Name some kernels in a message, as in "kernels a, b and 3 more". Long names are cut."""
    noun = "kernels" if len(names) > 1 else "kernel"
    return f"{noun} {listed([_shortened(name) for name in names])}"


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."
