"""Whether each package runs on each GPU, and what it lacks there."""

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
    share: float  # of the package's device code, from 0 to 1
    targets: tuple[str, ...]  # for which it has working code
    kernels: tuple[str, ...]  # a few of their templates; not in the report of `repair`


@dataclass(frozen=True)
class Verdict:
    """Whether a package runs on one GPU. Specialties do not count against it."""

    gpu: str
    names: str
    status: Status
    reason: str | None  # why, if the status is "cannot-run" or "unknown"
    decides: bool  # False for a package without kernels in fatbins, beside others that have some
    driver: int | None
    driver_reason: str | None  # if host code needs a newer driver than device code
    is_mostly_jit: bool
    gaps: tuple[Shortfall, ...]
    specialties: tuple[Shortfall, ...]
    stubs: tuple[str, ...]  # templates that only trap or return here; not for `repair`
    install: str | None  # for a split package, the command that brings this GPU's code

    @property
    def runs(self) -> bool:
        """Whether it has no gap."""
        return self.status in ("native", "jit")


@dataclass(frozen=True)
class PackageVerdicts:
    """An installed package with GPU code. Any other input is one package, without a name."""

    name: str | None
    version: str | None
    targets: tuple[str, ...]
    gpus: tuple[Verdict, ...]
