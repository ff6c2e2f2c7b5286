"""Verdicts, which say whether a package runs on a GPU, and what code that GPU lacks.

Missing code is a *specialty* if it seems meant only for other GPUs, as sm_90a kernels are. Any
other missing code is a *gap*. Only gaps make a verdict worse.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from wheelslim.reports.base import Status

Cause = Literal["not_built", "traps", "not_linked", "not_installed", "not_understood", "removed"]


@dataclass(frozen=True)
class Shortfall:
    """Code in one library that a GPU cannot run."""

    member: str
    cause: Cause
    is_whole_library: bool
    share: float  # of the package's GPU code, from 0 to 1
    targets: tuple[str, ...]  # the targets for which this code does work
    kernels: tuple[str, ...]  # a few of the affected kernel templates; empty for `repair`


@dataclass(frozen=True)
class Verdict:
    """Whether a package runs on one GPU, ignoring kernels that are meant for other GPUs."""

    gpu: str
    names: str
    status: Status
    reason: str | None  # the explanation, if the status is "cannot-run" or "unknown"
    # Whether the package counts towards the GPU's overall status. It does not if it has no
    # kernels in fatbins while other packages do.
    decides: bool
    driver: int | None
    driver_reason: str | None  # set if the host code needs a newer driver than the GPU code
    is_mostly_jit: bool  # the driver must compile most of the code that the GPU loads
    gaps: tuple[Shortfall, ...]
    specialties: tuple[Shortfall, ...]
    stubs: tuple[str, ...]  # kernel templates that only trap or return; empty for `repair`
    install: str | None  # for a split package: the command that installs this GPU's code

    @property
    def runs(self) -> bool:
        """Whether the package runs on the GPU, natively or by JIT, with no needed code missing."""
        return self.status in ("native", "jit")


@dataclass(frozen=True)
class PackageVerdicts:
    """Whether one package runs on each GPU. `name` is None for a single wheel or library."""

    name: str | None
    version: str | None
    targets: tuple[str, ...]
    gpus: tuple[Verdict, ...]
