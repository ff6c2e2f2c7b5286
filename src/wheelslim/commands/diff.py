"""Compare two inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.new_stubs import new_stubs
from wheelslim.coverage.verdicts import Verdicts, judge
from wheelslim.errors import concerning
from wheelslim.gpus.targets import Target
from wheelslim.inventory.device_wheels import inspect_input
from wheelslim.inventory.inventory import Inventory
from wheelslim.options.model import Options
from wheelslim.packages.folder.source import FileSource
from wheelslim.reports.base import GpuChange
from wheelslim.reports.diff import Change, CodecChange, DiffReport
from wheelslim.sizing.breakdown import kernel_table, member_sizes, target_costs
from wheelslim.sizing.measure import measure
from wheelslim.support.workspace import Invocation, Workspace, open_workspace


class _Amount(NamedTuple):
    zipped: int = 0
    size: int = 0  # before zipping
    items: int = 0  # files, slices or instantiations


class _Side(NamedTuple):
    inventory: Inventory
    size: int
    installed: int
    members: Mapping[str, _Amount]
    targets: Mapping[str, _Amount]
    templates: Mapping[str, _Amount]
    codecs: Mapping[Target, tuple[str, ...]]


def diff(old: Path, new: Path, options: Options, invocation: Invocation) -> DiffReport:
    """List what grew or shrank, and the GPUs that are served differently."""
    with concerning(new), open_workspace(invocation) as workspace:
        before, after = _measure(old, workspace), _measure(new, workspace)
        gpus = tuple(_gpu_changes(before.inventory, after.inventory))
    return DiffReport(
        old=str(old),
        new=str(new),
        size_before=before.size,
        size_after=after.size,
        installed_before=before.installed,
        installed_after=after.installed,
        members=_compare(before.members, after.members, exact=True),
        targets=_compare(before.targets, after.targets),
        templates=_compare(before.templates, after.templates),
        gpus=gpus,
        codecs=_codec_changes(before, after),
    )


def _measure(path: Path, workspace: Workspace) -> _Side:
    inventory = inspect_input(path, workspace)
    source, estimates = inventory.source, measure(inventory, workspace.workers, None, kernels=True)
    members = member_sizes(inventory, estimates)
    targets = target_costs(inventory, estimates).values()
    templates = kernel_table(inventory, estimates).templates
    return _Side(
        inventory,
        sum(member.zipped for member in members) if isinstance(source, FileSource) else source.size,
        source.installed_size,
        {source.unversioned(m.member): _Amount(m.zipped, m.installed, 1) for m in members},
        {t.target: _Amount(t.zipped, t.installed, t.slices) for t in targets},
        {t.name: _Amount(t.zipped, t.size, t.instantiations) for t in templates},
        _codecs(inventory),
    )


def _gpu_changes(old: Inventory, new: Inventory) -> Iterator[GpuChange]:
    """The GPUs that are served differently. A twin of the same capability is no difference."""
    had, has = Coverage.of(old), Coverage.of(new)
    gpus = sorted({*had.listed_gpus(), *has.listed_gpus()})

    @cache
    def without_twins() -> tuple[Verdicts, Verdicts]:
        return judge(old, had.without_twins(), gpus), judge(new, has.without_twins(), gpus)

    changes = judge(new, has, gpus).changes_from(judge(old, had, gpus))
    for gpu, change in zip(gpus, changes, strict=True):
        if stubs := new_stubs(had, has, gpu):
            yield replace(change, new_stubs=stubs)
        elif change.changed:
            was, now = (side.standings[gpu] for side in without_twins())
            if replace(change, before=was, after=now).changed:
                yield change


def _codecs(inventory: Inventory) -> dict[Target, tuple[str, ...]]:
    found = defaultdict(set)
    for _, located, slice_ in inventory.slices():
        if slice_.target:
            found[slice_.target].add(
                located.container.codec if slice_.codec == "raw" else slice_.codec
            )
    return {target: tuple(sorted(codecs)) for target, codecs in found.items()}


def _codec_changes(before: _Side, after: _Side) -> tuple[CodecChange, ...]:
    found = defaultdict(list)
    for target in sorted(before.codecs.keys() & after.codecs.keys()):
        found[before.codecs[target], after.codecs[target]].append(str(target))
    return tuple(
        CodecChange(old, new, tuple(targets)) for (old, new), targets in found.items() if old != new
    )


def _compare(
    before: Mapping[str, _Amount], after: Mapping[str, _Amount], exact: bool = False
) -> tuple[Change, ...]:
    """Unless it is `exact`, the zipped size is an estimate, and no change by itself."""
    found = []
    for name in sorted({*before, *after}):
        old, new = before.get(name, _Amount()), after.get(name, _Amount())
        if (old.size, old.items) != (new.size, new.items) or (exact and old != new):
            found.append(
                Change(name, old.zipped, new.zipped, old.size, new.size, old.items, new.items)
            )
    return tuple(sorted(found, key=lambda change: -abs(change.zipped_after - change.zipped_before)))
