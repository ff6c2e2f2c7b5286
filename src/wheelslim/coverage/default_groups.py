"""The groups of GPUs that a split makes unless it is told others."""

from __future__ import annotations

from collections.abc import Sequence

from wheelslim.errors import InputError
from wheelslim.gpu.archlist import ArchSpec
from wheelslim.gpu.targets import AMD, NVIDIA, Gpu, Target


def default_lists(
    targets: Sequence[Target], served: Sequence[Gpu], arch: Sequence[ArchSpec]
) -> dict[str, tuple[ArchSpec, ...]]:
    """One group for each major with cubins. A GPU that runs by JIT joins the nearest older one."""
    real = [target for target in targets if not target.virtual]
    vendor = NVIDIA if any(target.vendor == NVIDIA for target in real) else AMD
    gpus = [gpu for gpu in served if gpu.vendor == vendor]
    present = {gpu.family for gpu in gpus if not gpu.is_future}
    lowest: dict[int, Target] = {}
    for target in real:
        if target.vendor == vendor and (family := Gpu(vendor, target.number).family) in present:
            lowest.setdefault(family, target)
    if not lowest:
        raise InputError(
            "it holds no cubins or AMD code objects to split by",
            hint="Name the groups with --variant LABEL=LIST." if targets else None,
        )
    lists: dict[str, tuple[ArchSpec, ...]] = {}
    listed = [spec for spec in arch if spec.gpu.vendor == vendor]
    for spec in listed or [ArchSpec(gpu.id, gpu) for gpu in gpus]:
        older = (family for family in lowest if family <= spec.gpu.family)
        number = lowest[max(older, default=min(lowest))].number
        label = f"gfx{number:x}" if vendor == AMD else f"sm{number}"
        lists[label] = (*lists.get(label, ()), spec)
    return lists
