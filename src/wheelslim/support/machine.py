"""Find out how many cores and how much memory this process may use, honouring cgroup limits."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

GROUPS = Path("/sys/fs/cgroup")
OWN_GROUPS = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Return the number of cores that this process may run on, or fewer under a CPU quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else (os.cpu_count() or 1)
    quotas = [*_limits("cpu.max"), *_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    for quota, period in quotas:
        if quota > 0:
            cores = min(cores, math.ceil(quota / period))
    return cores


def available_memory() -> int:
    """Return the machine's available memory in bytes, or the cgroup's limit if that is lower."""
    import psutil  # slow to import

    limits = [*_limits("memory.max"), *_limits("memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


def _limits(*file_names: str) -> Iterator[list[int]]:
    """Yield the numbers in these cgroup files, once for each cgroup that limits this process.

    A cgroup is skipped if it lacks one of the files, or if a file says "max" (no limit).
    """
    for folder in _control_groups():
        with suppress(OSError, ValueError):
            contents = b" ".join((folder / name).read_bytes() for name in file_names)
            yield [int(word) for word in contents.split()]


def _control_groups() -> Iterator[Path]:
    """Yield the folder of each Linux cgroup that this process is in, and its parent folders."""
    if not OWN_GROUPS.exists():
        return
    for line in os.fsdecode(OWN_GROUPS.read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        yield from (GROUPS / controllers / group for group in (own, *own.parents))
