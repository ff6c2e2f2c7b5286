"""Explain why some slices are unreachable, which means that no GPU would ever load them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.gpus.selection import choose
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.reports.show import UnreachableCode
from wheelslim.sizing.measure import Estimates

# "shadowed": each GPU that could load the slice prefers another slice of the same fatbin.
# "linked": the slice is relocatable (-rdc) code, and GPUs load the result of its device link.
# "no_gpu": no GPU that could run this input can load the slice's target.
_Cause = Literal["shadowed", "linked", "no_gpu"]


def explain_unreachable(coverage: Coverage, estimates: Estimates) -> list[UnreachableCode]:
    """Return the slices that no GPU loads, totalled by library, target and cause, largest first."""
    rows: list[UnreachableCode] = []
    for code in coverage.codes:
        rows += _explain_library(code, coverage.gpus, estimates)
    return sorted(rows, key=lambda row: -row.zipped)


def _explain_library(
    code: DeviceCode, gpus: Sequence[Gpu], estimates: Estimates
) -> Iterator[UnreachableCode]:
    """Yield the unreachable slices of one library, totalled by target and cause."""
    groups: dict[tuple[str, _Cause], list[Slice]] = defaultdict(list)
    preferred: dict[tuple[str, _Cause], set[Target | None]] = defaultdict(set)
    for slice_, located in code.unreachable(gpus).items():
        targets = tuple(None if other.opaque else other.target for other in code.kept[located])
        could_load = [gpu for gpu in gpus if choose((slice_.target,), gpu)]
        chosen = {targets[position] for gpu in could_load for position in choose(targets, gpu)}
        cause: _Cause
        if located.role == "object" and slice_.target in chosen:
            cause = "linked"
        else:
            cause = "shadowed" if could_load else "no_gpu"
            preferred[slice_.label, cause] |= chosen
        groups[slice_.label, cause].append(slice_)
    copies = len(code.library.names)
    for (target, cause), slices in groups.items():
        yield UnreachableCode(
            member=code.library.name,
            target=target,
            slices=copies * len(slices),
            zipped=copies * sum(estimates.slices[slice_].zipped for slice_ in slices),
            cause=cause,
            shadowed_by=tuple(map(str, sorted(filter(None, preferred[target, cause])))),
        )
