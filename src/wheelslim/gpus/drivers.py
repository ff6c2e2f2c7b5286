"""Find the oldest NVIDIA driver that a GPU, a piece of code or a driver function needs.

A driver is given as the number of its branch, such as 550. 0 means that no minimum is known.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import TypeVar

from wheelslim.gpus.functions import RELEASE_BY_FUNCTION
from wheelslim.gpus.table import (
    CAPABILITIES,
    DRIVER_BY_PTX_VERSION,
    DRIVER_BY_RELEASE,
    DRIVER_BY_TOOLKIT,
)

_Version = TypeVar("_Version", int, tuple[int, int])
_DRIVER_BY_CAPABILITY = {number: chip.driver for number, chip in CAPABILITIES.items()}


def _required_driver(table: Mapping[_Version, int], version: _Version) -> int:
    """Return the highest driver that `table` lists for `version` or an earlier one, or 0."""
    return max((driver for since, driver in table.items() if since <= version), default=0)


@cache
def for_gpu(number: int) -> int:
    """Return the oldest driver that supports a compute capability, given as 86 for 8.6.

    For an unknown capability, look at all the lower ones, and return the highest of their minimums.
    """
    if number in _DRIVER_BY_CAPABILITY:
        return _DRIVER_BY_CAPABILITY[number]
    return _required_driver(_DRIVER_BY_CAPABILITY, number)


@cache
def for_toolkit(major: int) -> int:
    """Return the oldest driver that loads the cubins of this major version of CUDA."""
    return _required_driver(DRIVER_BY_TOOLKIT, major)


@cache
def for_ptx(version: tuple[int, int]) -> int:
    """Return the oldest driver that compiles this version of the PTX ISA, such as (8, 4).

    For a version that is newer than the table, the result is a lower bound.
    """
    return _required_driver(DRIVER_BY_PTX_VERSION, version)


@cache
def for_release(release: tuple[int, int]) -> int:
    """Return the driver that came with a release of CUDA, such as (12, 4).

    For a release that is newer than the table, the result is a lower bound.
    """
    return _required_driver(DRIVER_BY_RELEASE, release)


def for_function(symbol: str) -> int:
    """Return the oldest driver that exports a function of the driver API, such as cuMemAllocAsync.

    Return 0 if the function is unknown, or if CUDA 11.0 already had it.
    """
    name = re.sub(r"_pt(?:sz|ds)$", "", symbol)  # these variants use the per-thread default stream
    unversioned = re.sub(r"_v\d$", "", name)
    release = RELEASE_BY_FUNCTION.get(name) or RELEASE_BY_FUNCTION.get(unversioned)
    return for_release(release) if release else 0


def toolkit_of_ptx(version: tuple[int, int]) -> int:
    """Return the major version of CUDA that writes this PTX version, or 0 if before CUDA 9."""
    if version >= (7, 0):
        major, _ = version
        return major + 4  # CUDA 11 writes PTX 7.x, CUDA 12 writes 8.x, and so on
    if version >= (6, 3):
        return 10
    if version >= (6, 0):
        return 9
    return 0
