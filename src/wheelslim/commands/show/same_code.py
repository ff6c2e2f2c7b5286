"""Find cubins that repeat the code of an older target, as sm_89 often repeats sm_86."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.gpus.selection import surely_fits
from wheelslim.gpus.targets import Gpu, Target


def repeated_cubins(code: DeviceCode, ignored: Collection[Slice] = ()) -> dict[Slice, Target]:
    """Map each cubin to the target that its GPU would fall back to, if that has the same code."""
    found = {}
    for slices in code.kept.values():
        targets = {s: s.target for s in slices if s.target and not s.is_ptx and s not in ignored}
        for cubin, target in targets.items():
            older = [s for s, other in targets.items() if other < target and other.suffix != "a"]
            shape = tuple(targets[other] for other in older)
            for position in surely_fits(shape, Gpu(target.vendor, target.number)):
                if code.library.kernels.twins.have_same_code(cubin, older[position]):
                    found[cubin] = shape[position]
    return found


def identical_shares(codes: Iterable[DeviceCode]) -> dict[Target, tuple[Target, float]]:
    """Map targets to the one that they repeat most, and the share of their bytes that does so."""
    totals, repeats = Counter[Target | None](), Counter[tuple[Target, Target]]()
    for code in codes:
        for slice_ in code.slices():
            totals[slice_.target] += slice_.content_size
        for cubin, older in repeated_cubins(code).items():
            assert cubin.target
            repeats[cubin.target, older] += cubin.content_size
    shares: dict[Target, tuple[Target, float]] = {}
    for (target, older), size in repeats.most_common():
        shares.setdefault(target, (older, size / totals[target]))
    return shares
