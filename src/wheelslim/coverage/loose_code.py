"""Find the cubins and PTX outside a package's fatbins that were built only for other GPUs.

The package itself picks among such code, by rules that wheelslim does not know. So even if a GPU
can load one piece, the package may not work on that GPU. But if the GPU can load no piece, it
surely cannot run that part of the package.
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
    """Yield a report entry if the code outside fatbins is all built for GPUs other than `gpu`.

    Two kinds of code are checked separately: files such as .cubin files, and code embedded in a
    library's data. Embedded code is ignored if it is under a tenth of the package's GPU code.
    `fatbin_size` is the size of the package's code in fatbins, counting one slice of each fatbin.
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
    """Total the code's size for each target, and return the largest total.

    The totals are not added up, since a GPU needs the code of only one target.
    """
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
