"""The base class of all reports, and the types that say how well a GPU can run an input."""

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
        """Return the report as the dicts, lists and scalars that --json prints."""
        return {"schema_version": SCHEMA_VERSION, **json.loads(json.dumps(asdict(self)))}


@dataclass(frozen=True)
class Standing:
    """How well one GPU can run an input, and which code it loads.

    `native`, `jit` and `missing` are numbers of fatbins. Relocatable (-rdc) objects that were
    linked together count as one fatbin.
    """

    status: Status  # the worst status that any package of the input has on this GPU
    native: int  # fatbins from which the GPU loads machine code
    jit: int  # fatbins from which it loads code that the driver must compile, such as PTX
    missing: int  # fatbins that have no code for it
    targets: tuple[str, ...]  # the targets of the code that it loads
    driver: int | None  # the oldest NVIDIA driver that works, if known
    # Kernels that the GPU had before, but that are absent from the older code or PTX which it
    # loads now. Their fatbins count as missing.
    lost_kernels: tuple[str, ...]


@dataclass(frozen=True)
class GpuChange:
    """How well one GPU can run an input before and after a change."""

    gpu: str  # such as "9.0", "gfx942" or "future"
    names: str  # its products, such as "H100, H200, GH200"
    before: Standing
    after: Standing
    new_stubs: tuple[str, ...]  # for `diff`: kernels that worked, and now only trap or return

    @property
    def changed(self) -> bool:
        """Whether the GPU's status, targets, driver or number of missing fatbins changed.

        This is always False if the GPU's status is "cannot-run" both before and after.
        """
        before = self.before
        after = self.after
        if before.status == after.status == "cannot-run":
            return False
        return (
            before.status != after.status
            or before.missing != after.missing
            or before.targets != after.targets
            or before.driver != after.driver
        )

    @property
    def keeps_all_code(self) -> bool:
        """Whether the GPU still loads some code, and no more fatbins are missing than before."""
        return bool(self.after.targets) and self.after.missing <= self.before.missing


@dataclass(frozen=True)
class GpuStanding:
    """A GPU's id and names, with how well it can run an input."""

    gpu: str  # such as "9.0", "gfx942" or "future"
    names: str  # its products, such as "H100, H200, GH200"
    standing: Standing


@dataclass(frozen=True)
class MissingFatbin:
    """A fatbin that has no code for some GPU."""

    member: str
    offset: int  # of the fatbin in the member
    objects: int  # how many relocatable (-rdc) objects were linked into the fatbin, or 0
    kernels: tuple[str, ...]


@dataclass(frozen=True)
class Gap:
    """Fatbins that certain GPUs cannot run, although those GPUs run other code of the input."""

    targets: tuple[str, ...]  # the targets that these fatbins have code for
    runs_on: tuple[str, ...]  # the ids of the GPUs that can run these fatbins
    missing_on: tuple[str, ...]  # the ids of the GPUs that cannot
    fatbins: tuple[MissingFatbin, ...]
