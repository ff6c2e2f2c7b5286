"""Compare two wheels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from wheelslim.core.breakdown import member_sizes, target_costs
from wheelslim.core.coverage import DeviceCode
from wheelslim.core.inventory import Inventory, read_wheel_or_library
from wheelslim.core.kernel_table import kernel_table
from wheelslim.core.options import Options
from wheelslim.core.report import Report
from wheelslim.core.standing import GpuChange, changes
from wheelslim.core.survey import survey
from wheelslim.core.workspace import Workspace, open_workspace
from wheelslim.errors import concerning
from wheelslim.support.workers import Progress

# Zipped size, size before zipping, and a count: of files, slices or instantiations.
Measures = Mapping[str, tuple[int, int, int]]


@dataclass(frozen=True)
class Change:
    name: str
    zipped_before: int
    zipped_after: int
    size_before: int
    size_after: int
    count_before: int
    count_after: int


@dataclass(frozen=True)
class DiffReport(Report):
    old: str
    new: str
    size_before: int
    size_after: int
    installed_before: int
    installed_after: int
    members: tuple[Change, ...]
    targets: tuple[Change, ...]
    templates: tuple[Change, ...]
    gpus: tuple[GpuChange, ...]


@dataclass(frozen=True)
class _Side:
    inventory: Inventory
    size: int
    members: Measures
    targets: Measures
    templates: Measures

    @property
    def codes(self) -> list[DeviceCode]:
        return [DeviceCode(library) for library in self.inventory.libraries]


def diff(old: Path, new: Path, options: Options, progress: Progress | None = None) -> DiffReport:
    with concerning(new), open_workspace(options.jobs, progress) as workspace:
        before, after = _measure(old, workspace), _measure(new, workspace)
    gpus = sorted({*before.inventory.gpus, *after.inventory.gpus})
    unmanaged = before.inventory.unmanaged, after.inventory.unmanaged
    standings = changes(gpus, before.codes, after.codes, *unmanaged)
    return DiffReport(
        old=str(old),
        new=str(new),
        size_before=before.size,
        size_after=after.size,
        installed_before=before.inventory.installed_size,
        installed_after=after.inventory.installed_size,
        members=_compare(before.members, after.members, exact=True),
        targets=_compare(before.targets, after.targets),
        templates=_compare(before.templates, after.templates),
        gpus=tuple(change for change in standings if change.changed),
    )


def _measure(path: Path, workspace: Workspace) -> _Side:
    with concerning(path):
        inventory = read_wheel_or_library(path, workspace)
        measured = survey(inventory, workspace.workers, None, kernels=True)
    members = member_sizes(inventory, measured)
    return _Side(
        inventory,
        inventory.size if inventory.archive else members[0].zipped,
        {_unversioned(inventory, m.member): (m.zipped, m.installed, 1) for m in members},
        {
            t.target: (t.zipped, t.installed, t.slices)
            for t in target_costs(inventory, measured).values()
        },
        {
            t.name: (t.zipped, t.size, t.instantiations)
            for t in kernel_table(inventory, measured).templates
        },
    )


def _unversioned(inventory: Inventory, name: str) -> str:
    """Let a member meet its counterpart although the version in its folder's name changed."""
    if not inventory.archive:
        return "(library)"
    top, slash, rest = name.partition("/")
    stem = inventory.archive.dist_info.removesuffix(".dist-info")
    return (
        f"*{top.removeprefix(stem)}/{rest}"
        if slash and top in (f"{stem}.dist-info", f"{stem}.data")
        else name
    )


def _compare(before: Measures, after: Measures, exact: bool = False) -> tuple[Change, ...]:
    """An estimate of the zipped size is no change by itself."""
    found = []
    for name in sorted({*before, *after}):
        old, new = before.get(name, (0, 0, 0)), after.get(name, (0, 0, 0))
        if old[1:] != new[1:] or (exact and old != new):
            found.append(Change(name, old[0], new[0], old[1], new[1], old[2], new[2]))
    return tuple(sorted(found, key=lambda each: -abs(each.zipped_after - each.zipped_before)))
