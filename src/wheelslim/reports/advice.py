"""The parts of `show` that say what to change, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# What a suggestion costs, the least first.
Harm = Literal["none", "split", "driver", "debugging", "speed", "gpu"]


@dataclass(frozen=True)
class BuildChange:
    """A change that makes the next build smaller, or one that would not."""

    topic: Literal["targets", "device_debug", "compression", "host_debug"]
    change: str
    helps: bool
    note: str  # what it costs; or if it does not help, why
    saving: int = 0  # zipped, and an estimate
    members: tuple[str, ...] = ()
    cmake: str | None = None
    pytorch: str | None = None
    nvcc: str | None = None


@dataclass(frozen=True)
class UnreachableCode:
    """The slices of one target in one library that no GPU would load."""

    member: str
    target: str
    slices: int
    zipped: int
    cause: Literal["shadowed", "linked", "no_gpu"]
    shadowed_by: tuple[str, ...]  # what its GPUs load instead


@dataclass(frozen=True)
class SpareMembers:
    """Whole members that the wheel may not need."""

    kind: Literal["copies", "debug_files", "static_archives", "nvidia_library"]
    members: tuple[str, ...]
    saving: int
    change: str
    cost: str
