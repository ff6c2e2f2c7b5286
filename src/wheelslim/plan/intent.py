"""Which GPUs the user means to keep. Refusals, warnings and the size search all ask here."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from wheelslim.gpu.archlist import ArchSpec
from wheelslim.gpu.targets import Gpu


class Intent(IntEnum):
    """What --arch says about one GPU."""

    GIVEN_UP = 0
    THROUGH_PTX = 1  # only PTX was asked for it: worth a warning, but no refusal
    KEPT = 2


def intent_for(gpu: Gpu, arch: Sequence[ArchSpec]) -> Intent:
    """What the list `arch` means for `gpu`. A vendor that it does not name keeps all its GPUs."""
    specs = [spec for spec in arch if spec.gpu.vendor == gpu.vendor]
    naming = [spec for spec in specs if any(named.includes(gpu) for named in spec.gpus)]
    if not specs or any(spec.real for spec in naming):
        return Intent.KEPT
    by_ptx = naming or any(spec.virtual and gpu.number > spec.gpu.number for spec in specs)
    return Intent.THROUGH_PTX if by_ptx else Intent.GIVEN_UP
