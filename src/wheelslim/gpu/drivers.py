"""The oldest NVIDIA driver branch that can load a given piece of code."""

from __future__ import annotations

ZSTD_DRIVER = 550
ZSTD_DRIVER_EXACT = (550, 54, 14)

_BY_TOOLKIT = {9: 384, 10: 410, 11: 450, 12: 525, 13: 580}
# PTX needs the driver of its own toolkit release, not only of that major version.
_BY_PTX_VERSION = {
    (6, 0): 384, (6, 3): 410, (6, 4): 418, (6, 5): 440,
    (7, 0): 450, (7, 1): 455, (7, 2): 460, (7, 3): 465, (7, 4): 470, (7, 5): 495, (7, 6): 510,
    (7, 7): 515, (7, 8): 520,
    (8, 0): 525, (8, 1): 530, (8, 2): 535, (8, 3): 545, (8, 4): 550, (8, 5): 555, (8, 6): 565,
    (8, 7): 570, (8, 8): 575,
    (9, 0): 580, (9, 1): 590,
}  # fmt: skip


def for_toolkit(major: int) -> int:
    return max((driver for since, driver in _BY_TOOLKIT.items() if since <= major), default=0)


def for_ptx(version: tuple[int, int]) -> int:
    return max((driver for since, driver in _BY_PTX_VERSION.items() if since <= version), default=0)


def toolkit_of_ptx(version: tuple[int, int]) -> int:
    if version >= (7, 0):
        return version[0] + 4
    return 10 if version >= (6, 3) else 9 if version >= (6, 0) else 0
