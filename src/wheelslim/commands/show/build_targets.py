"""Advice on the list of targets that a library is built for, in the spellings of three tools."""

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

_MOST = 0.9  # of a library's device code; the rest often comes from a static library of others


class Built(NamedTuple):
    """A library, and the slices that a build need not have made. A repair may have to keep them."""

    library: Library
    unreachable: frozenset[Slice]
    twins: frozenset[Slice]

    @classmethod
    def of(cls, code: DeviceCode, coverage: Coverage) -> Built:
        """Judge one of the libraries of `coverage`."""
        unreachable = frozenset(code.unreachable(coverage.gpus))
        return cls(code.library, unreachable, frozenset(repeated_cubins(code, unreachable)))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the library's copies."""
        return self.library.names

    def needs(self, slice_: Slice) -> bool:
        """Whether some GPU would be served worse without this slice."""
        return slice_ not in self.unreachable and slice_ not in self.twins


class _Verdict(NamedTuple):
    """What one library's list could be."""

    unreachable: tuple[Target, ...]
    twins: tuple[Target, ...]
    remaining: tuple[Target, ...]  # empty if its files are built for different lists


def target_changes(builds: Sequence[Built], estimates: Estimates) -> Iterator[BuildChange]:
    """For the libraries that share a list, that list without the targets which add nothing."""
    groups = defaultdict(list)
    for built in builds:
        groups[_judge(built)].append(built)
    changes = [
        _change(verdict, alike, estimates)
        for verdict, alike in groups.items()
        if verdict.unreachable or verdict.twins
    ]
    yield from changes
    if builds and not changes:
        why = "some GPU would be served worse without any one of them"
        yield BuildChange.in_vain("targets", "a shorter list of targets", why, ())


def _judge(built: Built) -> _Verdict:
    by_target = defaultdict(set)
    lists = Counter[frozenset[Target]]()
    for located in built.library.containers:
        container = located.container
        if container.vendor != NVIDIA or container.inert:
            continue
        known = {s: s.target for s in container.slices if s.target}
        for slice_, target in known.items():
            by_target[target].add(slice_)
        if located.role != "linked":  # a device link has no PTX, whatever the list
            lists[frozenset(known.values())] += located.size
    spare = {target for target, slices in by_target.items() if not any(map(built.needs, slices))}
    unreachable = {target for target in spare if by_target[target] <= built.unreachable}
    common = [targets for targets, size in lists.items() if size >= _MOST * lists.total()]
    remaining = common[0] - spare if common else ()
    return _Verdict(
        unreachable=tuple(sorted(unreachable)),
        twins=tuple(sorted(spare - unreachable)),
        remaining=tuple(sorted(remaining)),
    )


def _change(verdict: _Verdict, builds: Sequence[Built], estimates: Estimates) -> BuildChange:
    spare, remaining = sorted(verdict.unreachable + verdict.twins), verdict.remaining
    saving = sum(
        estimates.slices[slice_].zipped * len(built.names)
        for built in builds
        for _, slice_ in built.library.slices()
        if slice_.target in spare
    )
    reasons = [f"no GPU loads {spell_targets(verdict.unreachable)}"] * bool(verdict.unreachable)
    if verdict.twins:
        reasons.append(f"{spell_targets(verdict.twins)} holds the same code as another target")
    if not remaining:
        reasons.append("the files have different lists, so change each")
    return BuildChange(
        "targets",
        f"build without {spell_targets(spare)}",
        True,
        f"no GPU is served worse: {'; '.join(reasons)}",
        saving,
        tuple(name for built in builds for name in built.names),
        cmake=for_cmake(remaining) if remaining else None,
        pytorch=for_pytorch(remaining) if remaining else None,
        nvcc=for_nvcc(remaining) if remaining else None,
    )


def _by_architecture(targets: Collection[Target]) -> Iterator[tuple[Target, bool, bool]]:
    """Each architecture, with whether the list has its cubin and its PTX."""
    for real in sorted({target._replace(virtual=False) for target in targets}):
        yield real, real in targets, real._replace(virtual=True) in targets


def for_cmake(targets: Collection[Target]) -> str:
    """The list as an option of CMake."""
    items = (
        f"{arch.number}{arch.suffix}{'' if cubin and ptx else '-real' if cubin else '-virtual'}"
        for arch, cubin, ptx in _by_architecture(targets)
    )
    return f'-DCMAKE_CUDA_ARCHITECTURES="{";".join(items)}"'


def for_pytorch(targets: Collection[Target]) -> str | None:
    """The list as PyTorch's variable. None if it has PTX without its cubin, which that lacks."""
    found = list(_by_architecture(targets))
    items = (
        f"{arch.number // 10}.{arch.number % 10}{arch.suffix}{'+PTX' * ptx}"
        for arch, _, ptx in found
    )
    return f'TORCH_CUDA_ARCH_LIST="{";".join(items)}"' if all(c for _, c, _ in found) else None


def for_nvcc(targets: Collection[Target]) -> str:
    """The list as flags of nvcc."""
    return " ".join(f"-gencode=arch={t._replace(virtual=True)},code={t}" for t in sorted(targets))
