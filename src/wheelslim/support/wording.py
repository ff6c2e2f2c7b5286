"""Phrases that many messages share."""

from __future__ import annotations

from collections.abc import Sequence

_NAMED, _LONGEST_NAME = 5, 120


def counted(number: int, noun: str, plural: str = "") -> str:
    """As in "1,200 slices"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Sequence[str], most: int = _NAMED, separator: str = ", ") -> str:
    """As in "a, b and 3 more"."""
    rest = f" {and_more(len(items) - most)}" if len(items) > most else ""
    return separator.join(items[:most]) + rest


def and_more(count: int) -> str:
    """The end of a list that leaves `count` items out."""
    return f"and {count:,} more"


def spell_kernels(names: Sequence[str]) -> str:
    """As in "kernels a, b and 3 more"."""
    short = [name[:_LONGEST_NAME] + "..." * (len(name) > _LONGEST_NAME) for name in names]
    return f"{'kernels' if names[1:] else 'kernel'} {listed(short)}"
