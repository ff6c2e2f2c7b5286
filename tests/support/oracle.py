"""Which slices a discrete NVIDIA GPU may load, worked out by elimination."""

import re
from collections.abc import Sequence

PRESENT = (50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 107, 120, 121)
FUTURE = (99, 109, 129, 150)


def loaded(targets: Sequence[str], gpu: int) -> list[int]:
    """Positions in `targets`: several where the driver's choice is not known."""
    cubins, ptx = [], []
    for position, target in enumerate(targets):
        kind, digits, suffix = re.fullmatch(r"(sm|compute)_(\d+)([af]?)", target).groups()
        number = int(digits)
        if suffix == "a":
            runs = gpu == number
        elif suffix == "f" or kind == "sm":
            runs = number <= gpu < number // 10 * 10 + 10
        else:
            runs = number <= gpu
        if runs:
            (cubins if kind == "sm" else ptx).append((number, suffix, position))
    fitting = cubins or ptx
    nearest = [each for each in fitting if each[0] == max(fitting)[0]]
    specific = [each for each in nearest if each[:2] == (90, "a")]
    return [position for _, _, position in specific or nearest]
