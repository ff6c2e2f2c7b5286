"""Phrases that many messages share."""

from __future__ import annotations

from collections.abc import Sequence

_NAMED, _LONGEST_NAME = 5, 120


def counted(number: int, noun: str, plural: str = "") -> str:
    """As in "1,200 slices"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def spell_kernels(names: Sequence[str]) -> str:
    """As in "kernels a, b and 3 more"."""
    shown = [name[:_LONGEST_NAME] + "..." * (len(name) > _LONGEST_NAME) for name in names[:_NAMED]]
    more = f" and {len(names) - len(shown):,} more" * (len(names) > len(shown))
    return f"{'kernels' if names[1:] else 'kernel'} {', '.join(shown)}{more}"
