"""Why code is unreachable: which targets, and what their GPUs load instead."""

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
from wheelslim.sizing.estimates import Estimates

_Cause = Literal["shadowed", "linked", "no_gpu"]


def explain_unreachable(coverage: Coverage, estimates: Estimates) -> list[UnreachableCode]:
    """The unreachable code by library, target and cause, the largest first."""
    found = [row for code in coverage.codes for row in _explain(code, coverage.gpus, estimates)]
    return sorted(found, key=lambda row: -row.zipped)


def _explain(
    code: DeviceCode, gpus: Sequence[Gpu], estimates: Estimates
) -> Iterator[UnreachableCode]:
    groups: dict[tuple[str, _Cause], list[Slice]] = defaultdict(list)
    winners: dict[tuple[str, _Cause], set[Target | None]] = defaultdict(set)
    for slice_, located in code.unreachable(gpus).items():
        shape = tuple(None if other.opaque else other.target for other in code.kept[located])
        suited = [gpu for gpu in gpus if choose((slice_.target,), gpu)]
        chosen = {shape[position] for gpu in suited for position in choose(shape, gpu)}
        cause: _Cause = "shadowed" if suited else "no_gpu"
        if located.role == "object" and slice_.target in chosen:
            cause, chosen = "linked", set()
        groups[slice_.label, cause].append(slice_)
        winners[slice_.label, cause] |= chosen
    for (target, cause), slices in groups.items():
        copies = len(code.library.names)
        zipped = copies * sum(estimates.slices[slice_].zipped for slice_ in slices)
        instead = tuple(map(str, sorted(filter(None, winners[target, cause]))))
        yield UnreachableCode(
            code.library.name, target, copies * len(slices), zipped, cause, instead
        )
