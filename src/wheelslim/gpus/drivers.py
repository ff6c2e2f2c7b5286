"""The oldest NVIDIA driver branch that can load a given piece of code."""

from __future__ import annotations

from typing import TYPE_CHECKING

from wheelslim.gpus.targets import NVIDIA

if TYPE_CHECKING:  # the options import this module, and must not load a codec
    from wheelslim.formats.codecs import Codec
    from wheelslim.formats.containers import Container, Slice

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
    (9, 0): 580, (9, 1): 590, (9, 2): 595, (9, 3): 610, (9, 4): 615,
    (9, 5): 616,  # a lower bound: the branch of CUDA 13.5 is unknown, but comes after 615
}  # fmt: skip
# The driver of the first toolkit that knew each capability. Xavier and older Jetsons have
# drivers that are numbered apart, and 8.8 has no known product.
_BY_GPU = {
    70: 384, 72: 0, 75: 410, 80: 450, 86: 455, 87: 470, 89: 520, 90: 520,
    100: 570, 101: 570, 103: 575, 107: 615, 110: 580, 120: 570, 121: 575,
}  # fmt: skip


def for_gpu(number: int) -> int:
    """The first driver of a capability, such as 86, or 0 if it is older than any that matters.

    A GPU that is not made yet needs no older driver than any known one below its number.
    """
    if number in _BY_GPU:
        return _BY_GPU[number]
    return max((driver for known, driver in _BY_GPU.items() if known <= number), default=0)


def for_toolkit(major: int) -> int:
    """The first driver that loads the cubins of this major version of CUDA."""
    return max((driver for since, driver in _BY_TOOLKIT.items() if since <= major), default=0)


def for_ptx(version: tuple[int, int]) -> int:
    """The first driver that compiles this PTX version. Past the table, it is a lower bound."""
    return max((driver for since, driver in _BY_PTX_VERSION.items() if since <= version), default=0)


def toolkit_of_ptx(version: tuple[int, int]) -> int:
    """The major version of CUDA that writes this PTX version, or 0 if it is older than 9."""
    if version >= (7, 0):
        return version[0] + 4
    return 10 if version >= (6, 3) else 9 if version >= (6, 0) else 0


def for_slice(container: Container, slice_: Slice, codec: Codec) -> int:
    """The first driver that loads this slice in this codec. 0 for AMD, or if none is known."""
    if container.vendor != NVIDIA:
        return 0
    return max(
        for_toolkit(container.toolkit),
        for_gpu(slice_.target.number) if slice_.target else 0,
        ZSTD_DRIVER if codec == "zstd" else 0,
        for_ptx(slice_.ptx_version) if slice_.ptx_version else 0,
    )
