"""Find the files that an input may not need, such as copies, debug files and NVIDIA's libraries."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from wheelslim.inventory.cautions import bundled_drivers
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.packages.folder.source import FileSource, InstalledSource
from wheelslim.reports.show import SpareMembers
from wheelslim.sizing.measure import Estimates
from wheelslim.support.wording import counted

_DEBUG_SUFFIXES = (".pdb", ".debug", ".dbg", ".dwp", ".dwo")
_ARCHIVE_SUFFIXES = (".a", ".lib")
# Maps the start of a library's name to the NVIDIA package that has it. The first match counts.
_PACKAGES = {
    "cublas": "cublas", "cudart": "cuda-runtime", "cudnn": "cudnn", "cudss": "cudss",
    "cufft": "cufft", "cufile": "cufile", "cupti": "cuda-cupti", "curand": "curand",
    "cusolver": "cusolver", "cusparselt": "cusparselt", "cusparse": "cusparse", "nccl": "nccl",
    "npp": "npp", "nvjitlink": "nvjitlink", "nvjpeg2k": "nvjpeg2k", "nvjpeg": "nvjpeg",
    "nvrtc": "cuda-nvrtc", "nvshmem_host": "nvshmem",
}  # fmt: skip
# From CUDA 13 on, most package names have no suffix such as -cu12. These packages still have one.
_ALWAYS_SUFFIXED = ("cudnn", "cudss", "cusparselt", "nccl", "nvjpeg2k", "nvshmem")
# As in libcublasLt-1a2b3c4d.so.12, libcudnn_ops.so.9, libnppig.so.12 and cufft64_11.dll.
_NVIDIA_LIBRARY = re.compile(
    rf"(?:lib)?(?P<start>{'|'.join(_PACKAGES)})"
    r"(?:lt|w|mg|-builtins|(?<=cudnn)_[a-z_]+|(?<=npp)[a-z]{1,4})?"
    r"(?:(?:-[0-9a-f]{8})*\.so[.\d]*|64_[\d_]+(?:-[0-9a-f]+)?\.dll)"
)


def nvidia_package_of(member: str) -> str | None:
    """Return the NVIDIA package that provides a library, or None if it is not known as NVIDIA's.

    For example, libcublasLt.so.12 gives "cublas".
    """
    match = _NVIDIA_LIBRARY.fullmatch(PurePosixPath(member).name.lower())
    return _PACKAGES[match["start"]] if match else None


def find_spare_members(
    inventory: Inventory, estimates: Estimates, least: float
) -> list[SpareMembers]:
    """Return the groups of files whose removal would save over `least` bytes, the largest first."""
    if isinstance(inventory.source, FileSource):
        return []
    found = [
        *_identical_copies(inventory),
        *_debug_files_and_archives(inventory),
        *_nvidia_libraries(inventory),
        *_driver_libraries(inventory),
        *_repeated_fatbins(inventory, estimates),
    ]
    return sorted((row for row in found if row.saving > least), key=lambda row: -row.saving)


def _stored_size(inventory: Inventory, names: Iterable[str]) -> int:
    return sum(inventory.source.files[name].stored_size for name in names)


def _identical_copies(inventory: Inventory) -> Iterator[SpareMembers]:
    """Yield each set of members with the same content, and the saving if only one were kept."""
    if isinstance(inventory.source, InstalledSource):
        return  # installed copies may be links to one file, and then take no extra room
    by_digest = defaultdict(list)
    for name, digest in inventory.digests.items():
        by_digest[digest].append(name)
    for names in by_digest.values():
        yield SpareMembers(
            kind="copies",
            members=tuple(names),
            saving=_stored_size(inventory, names[1:]),
            change=f"keep one of {len(names):,} identical copies",
            cost="the removed paths stop working; for a library, keep the copy named by its SONAME",
        )


def _debug_files_and_archives(inventory: Inventory) -> Iterator[SpareMembers]:
    """Yield the separate debug files as one group, and the static archives as another."""
    files = inventory.source.files
    if debug_files := tuple(name for name in files if name.endswith(_DEBUG_SUFFIXES)):
        yield SpareMembers(
            kind="debug_files",
            members=debug_files,
            saving=_stored_size(inventory, debug_files),
            change=_removal_advice(debug_files, "debug file"),
            cost="anyone who debugs the package has to get these files separately",
        )
    if archives := tuple(name for name in files if name.endswith(_ARCHIVE_SUFFIXES)):
        yield SpareMembers(
            kind="static_archives",
            members=archives,
            saving=_stored_size(inventory, archives),
            change=_removal_advice(archives, "static archive"),
            cost="other projects, and code compiled at run time, cannot link to these archives",
        )


def _removal_advice(names: Sequence[str], noun: str) -> str:
    """Return advice such as "leave out 2 debug files with --remove '*.pdb'"."""
    suffixes = sorted({name.rpartition(".")[2] for name in names})
    flags = " ".join(f"--remove '*.{suffix}'" for suffix in suffixes)
    return f"leave out {counted(len(names), noun)} with {flags}"


def _nvidia_libraries(inventory: Inventory) -> Iterator[SpareMembers]:
    """Yield the NVIDIA libraries in a wheel, grouped by the NVIDIA package that provides them."""
    source = inventory.source
    if isinstance(source, InstalledSource) or source.path.name.lower().startswith("nvidia_"):
        return
    by_package = defaultdict(list)
    for name in source.files:
        if package := nvidia_package_of(name):
            by_package[package].append(name)
    toolkit = max((located.container.toolkit for _, located, _ in inventory.slices()), default=0)
    for package, names in by_package.items():
        project = f"nvidia-{package}"
        if toolkit < 13 or package in _ALWAYS_SUFFIXED:
            project += f"-cu{toolkit or 'NN'}"
        yield SpareMembers(
            kind="nvidia_library",
            members=tuple(names),
            saving=_stored_size(inventory, names),
            change=f"depend on {project} instead of bundling it",
            cost="tell auditwheel or delvewheel to exclude it, and load NVIDIA's installed copy",
        )


def _driver_libraries(inventory: Inventory) -> Iterator[SpareMembers]:
    """Yield the libraries of the GPU driver, such as libcuda, if the input bundles any."""
    if names := tuple(bundled_drivers(inventory)):
        yield SpareMembers(
            kind="driver",
            members=names,
            saving=_stored_size(inventory, names),
            change="do not bundle the driver",
            cost="none: every machine with a GPU has the driver that suits it",
        )


def _repeated_fatbins(inventory: Inventory, estimates: Estimates) -> Iterator[SpareMembers]:
    """Yield each set of libraries that hold identical fatbins, with the size of the repeats."""
    savings = Counter[tuple[str, ...]]()
    for copies in _fatbins_by_content(inventory):
        names = tuple(library.name for library in copies)
        _, *repeats = copies.values()
        for located in repeats:
            savings[names] += sum(estimates.slices[s].zipped for s in located.container.slices)
    for names, saving in savings.items():
        yield SpareMembers(
            kind="repeated_fatbins",
            members=names,
            saving=saving,
            change=f"{len(names):,} libraries repeat the same fatbins; keep only one copy of each",
            cost="you have to change the build, to move those kernels into a shared library",
        )


def _fatbins_by_content(inventory: Inventory) -> Iterable[dict[Library, LocatedContainer]]:
    """Group identical fatbins. Each group maps a library to its own copy of the fatbin.

    A fatbin is hashed only if another library has a fatbin of the same size. The rest are left out.
    """
    by_size: dict[int, list[tuple[Library, LocatedContainer]]] = defaultdict(list)
    for library in inventory.libraries:
        for located in library.embedded_containers():
            by_size[located.size].append((library, located))
    by_digest: dict[bytes, dict[Library, LocatedContainer]] = defaultdict(dict)
    for same_size in by_size.values():
        if len({library for library, _ in same_size}) > 1:
            for library, located in same_size:
                by_digest[located.container.span.digest()][library] = located
    return by_digest.values()
