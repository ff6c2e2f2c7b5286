"""Prove that a GPU which --drop-arch moved to other code still has all its kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from wheelslim.errors import VerificationError
from wheelslim.verify.containers import Slice
from wheelslim.verify.content import Definitions
from wheelslim.verify.gpus import Gpu


class Move(NamedTuple):
    """A GPU that --drop-arch moved from some slices to others, or to none."""

    gpu: Gpu
    before: tuple[Slice, ...]
    after: tuple[Slice, ...]


def check_move(move: Move, defined: Mapping[Slice, Definitions]) -> None:
    """Raise if a GPU that was moved has lost its code, or a kernel of it."""
    had = [defined[slice_] for slice_ in move.before]
    if not move.after and not all(definitions.is_empty for definitions in had):
        raise VerificationError(f"{move.gpu} would not load any code for a fatbin that served it")
    has = [defined[slice_].kernels for slice_ in move.after]
    if None in has:
        return
    lost = {name for definitions in had for name in definitions.kernels or ()}
    lost.difference_update(*filter(None, has))
    if lost:
        name = min(lost)[:200].decode("ascii", "replace")
        raise VerificationError(f"{move.gpu} would lose the kernel {name}")
