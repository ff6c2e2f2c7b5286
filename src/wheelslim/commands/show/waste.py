"""What an input may not need: whole members, and code that no GPU would load."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Literal

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.gpus.selection import choose
from wheelslim.gpus.targets import Gpu, Target
from wheelslim.inventory.cautions import bundled_drivers
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.packages.folder.source import FileSource, InstalledSource
from wheelslim.reports.show import SpareMembers, UnreachableCode
from wheelslim.sizing.measure import Estimates
from wheelslim.support.wording import counted

_DEBUG_SUFFIXES = (".pdb", ".debug", ".dbg", ".dwp", ".dwo")
_ARCHIVE_SUFFIXES = (".a", ".lib")
# By the start of a library's name, the package that NVIDIA publishes it in. The first match counts.
_PACKAGES = {
    "cublas": "cublas", "cudart": "cuda-runtime", "cudnn": "cudnn", "cudss": "cudss",
    "cufft": "cufft", "cufile": "cufile", "cupti": "cuda-cupti", "curand": "curand",
    "cusolver": "cusolver", "cusparselt": "cusparselt", "cusparse": "cusparse", "nccl": "nccl",
    "npp": "npp", "nvjitlink": "nvjitlink", "nvjpeg2k": "nvjpeg2k", "nvjpeg": "nvjpeg",
    "nvrtc": "cuda-nvrtc", "nvshmem_host": "nvshmem",
}  # fmt: skip
# The packages of the toolkit itself have no suffix from CUDA 13 on. These are released apart.
_ALWAYS_SUFFIXED = ("cudnn", "cudss", "cusparselt", "nccl", "nvjpeg2k", "nvshmem")
# As in libcublasLt-1a2b3c4d.so.12, libcudnn_ops.so.9, libnppig.so.12 and cufft64_11.dll.
_NVIDIA_LIBRARY = re.compile(
    rf"(?:lib)?(?P<start>{'|'.join(_PACKAGES)})"
    r"(?:lt|w|mg|-builtins|(?<=cudnn)_[a-z_]+|(?<=npp)[a-z]{1,4})?"
    r"(?:(?:-[0-9a-f]{8})*\.so[.\d]*|64_[\d_]+(?:-[0-9a-f]+)?\.dll)"
)
_Cause = Literal["shadowed", "linked", "no_gpu"]


def nvidia_package_of(member: str) -> str | None:
    """For one of NVIDIA's own libraries, the middle of its package's name, such as "cublas"."""
    match = _NVIDIA_LIBRARY.fullmatch(PurePosixPath(member).name.lower())
    return _PACKAGES[match["start"]] if match else None


def find_spare_members(
    inventory: Inventory, estimates: Estimates, least: float
) -> list[SpareMembers]:
    """The groups of members that take more than `least` bytes, the largest first."""
    if isinstance(inventory.source, FileSource):
        return []
    found = [*_copies(inventory), *_by_suffix(inventory), *_nvidia_libraries(inventory)]
    found += (*_drivers(inventory), *_repeated_fatbins(inventory, estimates))
    return sorted((row for row in found if row.saving > least), key=lambda row: -row.saving)


def _size(inventory: Inventory, names: Iterable[str]) -> int:
    return sum(inventory.source.files[name].stored_size for name in names)


def _copies(inventory: Inventory) -> Iterator[SpareMembers]:
    by_digest = defaultdict(list)
    for name, digest in inventory.digests.items():
        by_digest[digest].append(name)
    # On disk, equal files may be links to one another, which take no room.
    for names in by_digest.values() if not isinstance(inventory.source, InstalledSource) else ():
        yield SpareMembers(
            "copies",
            tuple(names),
            _size(inventory, names[1:]),
            f"keep one of {len(names):,} identical copies",
            "the other names stop working; of a library, keep the one that is its SONAME",
        )


def _drivers(inventory: Inventory) -> Iterator[SpareMembers]:
    if names := tuple(bundled_drivers(inventory)):
        cost = "none: every machine with a GPU has the driver that suits it"
        yield SpareMembers(
            "driver", names, _size(inventory, names), "do not bundle the driver", cost
        )


def _repeated_fatbins(inventory: Inventory, estimates: Estimates) -> Iterator[SpareMembers]:
    """For each set of libraries, the fatbins that all of them hold."""
    by_size: dict[int, list[tuple[Library, LocatedContainer]]] = defaultdict(list)
    for library in inventory.libraries:
        for located in library.embedded_containers():
            by_size[located.size].append((library, located))
    holders: dict[bytes, dict[Library, LocatedContainer]] = defaultdict(dict)
    for alike in by_size.values():
        for library, located in alike if len({library for library, _ in alike}) > 1 else ():
            holders[located.container.span.digest()][library] = located
    savings = Counter[tuple[str, ...]]()
    for copies in holders.values():
        repeats = (s for located in list(copies.values())[1:] for s in located.container.slices)
        names = tuple(library.name for library in copies)
        savings[names] += sum(estimates.slices[slice_].zipped for slice_ in repeats)
    for names, saving in savings.items():
        change = f"{len(names):,} libraries repeat the same fatbins; one could hold them for all"
        cost = "their builder has to move those kernels into a shared library"
        yield SpareMembers("repeated_fatbins", names, saving, change, cost)


def _by_suffix(inventory: Inventory) -> Iterator[SpareMembers]:
    def ending_in(suffixes: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in inventory.source.files if name.endswith(suffixes))

    def change(names: tuple[str, ...], noun: str) -> str:
        suffixes = sorted({name.rpartition(".")[2] for name in names})
        flags = " ".join(f"--remove '*.{suffix}'" for suffix in suffixes)
        return f"leave out {counted(len(names), noun)} with {flags}"

    if names := ending_in(_DEBUG_SUFFIXES):
        cost = "debuggers need the files from elsewhere"
        yield SpareMembers(
            "debug_files", names, _size(inventory, names), change(names, "debug file"), cost
        )
    if names := ending_in(_ARCHIVE_SUFFIXES):
        cost = "other projects, and code that is compiled at run time, cannot link to them"
        yield SpareMembers(
            "static_archives", names, _size(inventory, names), change(names, "static archive"), cost
        )


def _nvidia_libraries(inventory: Inventory) -> Iterator[SpareMembers]:
    source = inventory.source
    if isinstance(source, InstalledSource) or source.path.name.lower().startswith("nvidia_"):
        return
    by_package = defaultdict(list)
    for name in source.files:
        if package := nvidia_package_of(name):
            by_package[package].append(name)
    toolkit = max((at.container.toolkit for _, at, _ in inventory.slices()), default=0)
    for package, names in by_package.items():
        suffix = f"-cu{toolkit or 'NN'}" * (toolkit < 13 or package in _ALWAYS_SUFFIXED)
        yield SpareMembers(
            "nvidia_library",
            tuple(names),
            _size(inventory, names),
            f"depend on nvidia-{package}{suffix} instead of bundling it",
            "tell auditwheel or delvewheel to exclude it, and load it from that package",
        )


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
