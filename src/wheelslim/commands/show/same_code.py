"""Find cubins with the same code as a cubin for an older target. sm_89 often repeats sm_86."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.gpus.selection import surely_fits
from wheelslim.gpus.targets import Gpu, Target


class Repetition(NamedTuple):
    """How much of one target's code is identical to that of an older target."""

    older: Target
    share: float  # of the newer target's bytes, from 0 to 1


def repeated_cubins(code: DeviceCode, ignored: Collection[Slice] = ()) -> dict[Slice, Target]:
    """Find the needless cubins: their GPUs could load an older cubin with the same code.

    The result maps each needless cubin to the older cubin's target. Slices in `ignored` are treated
    as absent.
    """
    found = {}
    for slices in code.kept.values():
        cubins = {s: s.target for s in slices if s.target and not s.is_ptx and s not in ignored}
        for cubin, target in cubins.items():
            older = [s for s, other in cubins.items() if other < target and other.suffix != "a"]
            older_targets = tuple(cubins[other] for other in older)
            for position in surely_fits(older_targets, Gpu(target.vendor, target.number)):
                if code.library.kernels.twins.have_same_code(cubin, older[position]):
                    found[cubin] = older_targets[position]
    return found


def repetitions_by_target(codes: Iterable[DeviceCode]) -> dict[Target, Repetition]:
    """Map each target to the older target with which it shares the most identical code.

    For example, sm_89 may map to sm_86, with a share of 0.9. A target that shares no code is left
    out.
    """
    total_sizes = Counter[Target | None]()
    repeated_sizes = Counter[tuple[Target, Target]]()
    for code in codes:
        for slice_ in code.slices():
            total_sizes[slice_.target] += slice_.content_size
        for cubin, older in repeated_cubins(code).items():
            assert cubin.target
            repeated_sizes[cubin.target, older] += cubin.content_size
    repetitions: dict[Target, Repetition] = {}
    for (target, older), size in repeated_sizes.most_common():
        repetitions.setdefault(target, Repetition(older, size / total_sizes[target]))
    return repetitions
