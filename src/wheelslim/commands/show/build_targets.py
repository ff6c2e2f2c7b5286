"""Suggest a shorter list of GPU targets to build for, written for CMake, PyTorch and nvcc."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from wheelslim.commands.show.same_code import repeated_cubins
from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Target, spell_targets
from wheelslim.inventory.library import Library
from wheelslim.reports.show import BuildChange
from wheelslim.sizing.measure import Estimates

# A library counts as built for one list of targets if this share of its device code is. The rest
# often comes from another project's static library.
_NEARLY_ALL = 0.9


class LibraryBuild(NamedTuple):
    """A library, with the slices that its build could have left out at no cost to any GPU."""

    library: Library
    unreachable: frozenset[Slice]  # no GPU loads these
    repeated: frozenset[Slice]  # cubins with the same code as a cubin for an older target

    @classmethod
    def of(cls, code: DeviceCode, coverage: Coverage) -> LibraryBuild:
        """Find the needless slices in one library's `code`. `coverage` is for the whole input."""
        unreachable = frozenset(code.unreachable(coverage.gpus))
        return cls(code.library, unreachable, frozenset(repeated_cubins(code, unreachable)))

    @property
    def names(self) -> tuple[str, ...]:
        """The member names of the library and of its identical copies."""
        return self.library.names

    def needs(self, slice_: Slice) -> bool:
        """Return whether some GPU would load worse code, or none, without this slice."""
        return slice_ not in self.unreachable and slice_ not in self.repeated


class _TargetList(NamedTuple):
    """One library's targets, divided into those that can go and those that have to stay."""

    unreachable: tuple[Target, ...]  # no GPU loads these
    repeated: tuple[Target, ...]  # these have the same code as another target
    remaining: tuple[Target, ...]  # empty if its source files are built for different lists


def target_changes(builds: Sequence[LibraryBuild], estimates: Estimates) -> list[BuildChange]:
    """Return the advice to stop building targets that no GPU needs.

    Libraries with the same needed and needless targets share one entry. If every target is needed,
    return a single note that a shorter list would not help.
    """
    by_list = defaultdict(list)
    for build in builds:
        by_list[_target_list(build)].append(build)
    changes = []
    for targets, libraries in by_list.items():
        if targets.unreachable or targets.repeated:
            changes.append(_shorter_list(targets, libraries, estimates))
    if builds and not changes:
        why = "every target is needed: dropping any would leave some GPU with worse code, or none"
        return [BuildChange.unhelpful("targets", "a shorter list of targets", why, ())]
    return changes


def _target_list(build: LibraryBuild) -> _TargetList:
    """Divide the NVIDIA targets of a library into those that GPUs need and those that can go."""
    by_target = defaultdict(set)
    size_by_list = Counter[frozenset[Target]]()
    for located in build.library.containers:
        container = located.container
        if container.vendor != NVIDIA or container.inert:
            continue
        targets = {slice_: slice_.target for slice_ in container.slices if slice_.target}
        for slice_, target in targets.items():
            by_target[target].add(slice_)
        if located.role != "linked":  # a device link never has PTX, so it does not show the list
            size_by_list[frozenset(targets.values())] += located.size
    needless = {target for target, slices in by_target.items() if not any(map(build.needs, slices))}
    unreachable = {target for target in needless if by_target[target] <= build.unreachable}
    least = _NEARLY_ALL * size_by_list.total()
    main_list = next((each for each, size in size_by_list.items() if size >= least), frozenset())
    return _TargetList(
        unreachable=tuple(sorted(unreachable)),
        repeated=tuple(sorted(needless - unreachable)),
        remaining=tuple(sorted(main_list - needless)),
    )


def _shorter_list(
    targets: _TargetList, builds: Sequence[LibraryBuild], estimates: Estimates
) -> BuildChange:
    """Return the advice to build these libraries without their needless targets."""
    needless = sorted(targets.unreachable + targets.repeated)
    remaining = targets.remaining
    saving = 0
    for build in builds:
        for _, slice_ in build.library.slices():
            if slice_.target in needless:
                saving += estimates.slices[slice_].zipped * len(build.names)
    reasons = []
    if targets.unreachable:
        reasons.append(f"no GPU loads {spell_targets(targets.unreachable)}")
    if targets.repeated:
        reasons.append(f"{spell_targets(targets.repeated)} holds the same code as another target")
    if not remaining:
        reasons.append("the source files have different lists of targets, so change each list")
    return BuildChange(
        topic="targets",
        change=f"build without {spell_targets(needless)}",
        helps=True,
        note=f"no GPU would load worse code: {'; '.join(reasons)}",
        saving=saving,
        members=tuple(name for build in builds for name in build.names),
        cmake=for_cmake(remaining) if remaining else None,
        pytorch=for_pytorch(remaining) if remaining else None,
        nvcc=for_nvcc(remaining) if remaining else None,
    )


def _by_architecture(targets: Collection[Target]) -> Iterator[tuple[Target, bool, bool]]:
    """Yield each architecture in `targets`, whether it has a cubin, and whether it has PTX."""
    for arch in sorted({target._replace(virtual=False) for target in targets}):
        yield arch, arch in targets, arch._replace(virtual=True) in targets


def for_cmake(targets: Collection[Target]) -> str:
    """Return the CMake option that builds these targets."""
    items = []
    for arch, has_cubin, has_ptx in _by_architecture(targets):
        item = f"{arch.number}{arch.suffix}"
        if not has_ptx:
            item += "-real"
        elif not has_cubin:
            item += "-virtual"
        items.append(item)
    return f'-DCMAKE_CUDA_ARCHITECTURES="{";".join(items)}"'


def for_pytorch(targets: Collection[Target]) -> str | None:
    """Return the shell assignment that makes a PyTorch extension build these targets.

    For example, sm_80, sm_90 and compute_90 give `TORCH_CUDA_ARCH_LIST="8.0;9.0+PTX"`.
    Return None if some architecture has PTX but no cubin, because that variable cannot express it.
    """
    items = []
    for arch, has_cubin, has_ptx in _by_architecture(targets):
        if not has_cubin:
            return None
        major, minor = divmod(arch.number, 10)
        item = f"{major}.{minor}{arch.suffix}"
        items.append(f"{item}+PTX" if has_ptx else item)
    return f'TORCH_CUDA_ARCH_LIST="{";".join(items)}"'


def for_nvcc(targets: Collection[Target]) -> str:
    """Return the -gencode flags of nvcc that build these targets."""
    return " ".join(f"-gencode=arch={t._replace(virtual=True)},code={t}" for t in sorted(targets))
