"""Find the cubins and PTX outside a package's fatbins that were built only for other GPUs.

The package, not the driver, picks from such code. So a piece that fits a GPU proves nothing, but if
no piece fits, the GPU cannot run that part of the package.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.unmanaged import UnmanagedCode
from wheelslim.reports.verdicts import Shortfall

# Libraries embed small probes and helpers for particular GPUs. Below this share of the package's
# GPU code, embedded code is taken for those. Code in files of its own counts at any size.
_LEAST_EMBEDDED_SHARE = 0.1


def loose_code_gaps(
    unmanaged: Sequence[UnmanagedCode], gpu: Gpu, fatbin_size: int
) -> Iterator[Shortfall]:
    """Yield a report entry for each kind of code outside fatbins of which nothing fits `gpu`.

    One kind is files of their own, such as .cubin files. The other is code embedded in a library's
    data, which counts only if it is at least a tenth of the package's GPU code. `fatbin_size` is
    the size of the package's code in fatbins, counting one slice of each.
    """
    for location in ("file", "embedded"):
        found = [code for code in unmanaged if code.place == location and code.vendor == gpu.vendor]
        if not found or any(code.may_run_on(gpu) for code in found):
            continue
        size = _size_for_one_target(found)
        share = size / max(size + fatbin_size, 1)
        if location == "embedded" and share < _LEAST_EMBEDDED_SHARE:
            continue
        members = sorted({code.member for code in found})
        targets = sorted({code.target for code in found if code.target})
        yield Shortfall(
            member=_name_for(members),
            cause="not_built",
            is_whole_library=location == "file" and len(members) == 1,
            share=round(share, 4),
            targets=tuple(map(str, targets)),
            kernels=(),
        )


def _size_for_one_target(found: Sequence[UnmanagedCode]) -> int:
    """Return the size of the code for the target that has the most, since a GPU needs only one."""
    sizes = Counter[str]()
    for code in found:
        sizes[code.label] += code.size
    return max(sizes.values())


def _name_for(members: Sequence[str]) -> str:
    """Return the common folder of several members. If there is none, return the first member."""
    if len(members) > 1:
        for folder in PurePosixPath(members[0]).parents:
            if all(member.startswith(f"{folder}/") for member in members):
                return str(folder)
    return members[0]
