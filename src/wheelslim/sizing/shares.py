"""Share an exact total by estimated weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

Key = TypeVar("Key")


def apportion(total: int, weights: Mapping[Key, float]) -> dict[Key, int]:
    """Whole numbers in proportion to the weights, that add up to `total` if any has weight."""
    whole = sum(weights.values())
    if not whole:
        return dict.fromkeys(weights, 0)
    shares = {key: int(total * weight / whole) for key, weight in weights.items()}
    shares[max(weights, key=lambda key: weights[key])] += total - sum(shares.values())
    return shares
