"""Share device code among the parts of a wheel."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

Key = TypeVar("Key")


def spread(sizes: Mapping[Key, int], count: int) -> dict[Key, int]:
    """Each item's part, counted from 1. The largest goes first, to the part that holds least."""
    loads, parts = dict.fromkeys(range(1, count + 1), 0), {}
    for key, size in sorted(sizes.items(), key=lambda item: -item[1]):
        parts[key] = min(loads, key=loads.__getitem__)
        loads[parts[key]] += size
    return parts
