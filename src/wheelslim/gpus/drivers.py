"""The oldest NVIDIA driver branch that can load a given piece of code."""

from __future__ import annotations

import re
from functools import cache

from wheelslim.gpus.functions import RELEASE_BY_FUNCTION
from wheelslim.gpus.table import (
    CAPABILITIES,
    DRIVER_BY_PTX_VERSION,
    DRIVER_BY_RELEASE,
    DRIVER_BY_TOOLKIT,
)


@cache
def for_gpu(number: int) -> int:
    """The first driver of a capability, such as 86, or 0 if it is older than any that matters.

    A GPU that is not made yet needs no older driver than any known one below its number.
    """
    if number in CAPABILITIES:
        return CAPABILITIES[number].driver
    return max((chip.driver for known, chip in CAPABILITIES.items() if known <= number), default=0)


@cache
def for_toolkit(major: int) -> int:
    """The first driver that loads the cubins of this major version of CUDA."""
    return max((driver for since, driver in DRIVER_BY_TOOLKIT.items() if since <= major), default=0)


@cache
def for_ptx(version: tuple[int, int]) -> int:
    """The first driver that compiles this PTX version. Past the table, it is a lower bound."""
    return max(
        (driver for since, driver in DRIVER_BY_PTX_VERSION.items() if since <= version), default=0
    )


@cache
def for_release(release: tuple[int, int]) -> int:
    """The driver that came with a release of CUDA. Past the table, it is a lower bound."""
    known = (driver for since, driver in DRIVER_BY_RELEASE.items() if since <= release)
    return max(known, default=0)


def for_function(symbol: str) -> int:
    """The first driver that exports this function, or 0 if it is old or unknown."""
    name = re.sub(r"_pt(?:sz|ds)$", "", symbol)
    first_form = re.sub(r"_v\d$", "", name)
    release = RELEASE_BY_FUNCTION.get(name) or RELEASE_BY_FUNCTION.get(first_form)
    return for_release(release) if release else 0


def toolkit_of_ptx(version: tuple[int, int]) -> int:
    """The major version of CUDA that writes this PTX version, or 0 if it is older than 9."""
    if version >= (7, 0):
        return version[0] + 4
    return 10 if version >= (6, 3) else 9 if version >= (6, 0) else 0
