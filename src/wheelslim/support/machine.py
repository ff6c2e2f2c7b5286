"""The cores and the memory that this process may use, within a container's limits too."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

GROUPS, OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Those that it may run on, or fewer if it has a CPU quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    quotas = [*_limits("cpu.max"), *_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    shares = (math.ceil(time / period) for time, period in quotas if time > 0)
    return min([len(affinity(0)) if affinity else os.cpu_count() or 1, *shares])


def available_memory() -> int:
    """The bytes that the machine has to spare, or the limit that is set if that is less."""
    import psutil  # slow to import

    limits = [*_limits("memory.max"), *_limits("memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


def _limits(*names: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group that has them and does not say "max"."""
    for folder in _control_groups():
        with suppress(OSError, ValueError):
            yield [int(word) for name in names for word in (folder / name).read_bytes().split()]


def _control_groups() -> Iterator[Path]:
    """The folders of Linux's groups that this process is in, and of all above them."""
    for line in os.fsdecode(OWN_GROUPS.read_bytes()).splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        yield from (GROUPS / controllers / group for group in (own, *own.parents))
