"""What reports have in common, such as how a GPU is served."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

SCHEMA_VERSION = 2
Status = Literal["native", "jit", "partial", "cannot-run", "unknown"]


@dataclass(frozen=True)
class Report:
    """The result of one command on one input."""

    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON values."""
        return {"schema_version": SCHEMA_VERSION, **json.loads(json.dumps(asdict(self)))}


@dataclass(frozen=True)
class Standing:
    """Whether a GPU runs an input, and what it loads. A device link counts as one fatbin."""

    status: Status  # the worst of its packages' statuses
    native: int
    jit: int
    missing: int
    targets: tuple[str, ...]
    driver: int | None
    lost_kernels: tuple[str, ...]  # by a move to older code or PTX; their fatbins are missing


@dataclass(frozen=True)
class GpuChange:
    """One GPU's standing before and after."""

    gpu: str
    names: str
    before: Standing
    after: Standing
    new_stubs: tuple[str, ...]  # for `diff`, kernels that worked, and now only trap or return

    @property
    def changed(self) -> bool:
        """Whether it is served differently. More fatbins that run alike are no change."""
        old, new = ((s.status, s.missing, s.targets, s.driver) for s in (self.before, self.after))
        return old != new and not self.before.status == self.after.status == "cannot-run"


@dataclass(frozen=True)
class GpuStanding:
    """One GPU's standing."""

    gpu: str
    names: str
    standing: Standing


@dataclass(frozen=True)
class MissingFatbin:
    """A fatbin that has no code for some GPU."""

    member: str
    offset: int
    objects: int  # for a device link, how many relocatable objects stand behind it
    kernels: tuple[str, ...]


@dataclass(frozen=True)
class Gap:
    """Fatbins that the same GPUs lack, although those GPUs run other parts of the wheel."""

    targets: tuple[str, ...]
    runs_on: tuple[str, ...]
    missing_on: tuple[str, ...]
    fatbins: tuple[MissingFatbin, ...]
