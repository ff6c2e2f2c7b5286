"""The `diff` command, which compares the sizes and the GPU support of two inputs."""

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
from wheelslim.errors import errors_about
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
    """The size of one member, one target or one kernel template."""

    zipped: int = 0
    size: int = 0  # before zipping
    items: int = 0  # how many files, slices or template instantiations it has


class _Side(NamedTuple):
    """The measurements of one of the two inputs."""

    inventory: Inventory
    size: int
    installed: int
    members: Mapping[str, _Amount]
    targets: Mapping[str, _Amount]
    templates: Mapping[str, _Amount]
    codecs: Mapping[Target, tuple[str, ...]]


def diff(old: Path, new: Path, options: Options, invocation: Invocation) -> DiffReport:
    """Report what grew or shrank from `old` to `new`, and which GPUs' support changed."""
    with errors_about(new), open_workspace(invocation) as workspace:
        before = _measure(old, workspace)
        after = _measure(new, workspace)
        gpus = tuple(_gpu_changes(before.inventory, after.inventory))
    return DiffReport(
        old=str(old),
        new=str(new),
        size_before=before.size,
        size_after=after.size,
        installed_before=before.installed,
        installed_after=after.installed,
        members=_size_changes(before.members, after.members, zipped_is_exact=True),
        targets=_size_changes(before.targets, after.targets),
        templates=_size_changes(before.templates, after.templates),
        gpus=gpus,
        codecs=_codec_changes(before, after),
    )


def _measure(path: Path, workspace: Workspace) -> _Side:
    """Read an input, and measure it by member, by target and by kernel template."""
    inventory = inspect_input(path, workspace)
    source = inventory.source
    estimates = measure(inventory, workspace.workers, None, kernels=True)
    members = member_sizes(inventory, estimates)
    targets = target_costs(inventory, estimates).values()
    templates = kernel_table(inventory, estimates).templates
    return _Side(
        inventory=inventory,
        size=sum(m.zipped for m in members) if isinstance(source, FileSource) else source.size,
        installed=source.installed_size,
        members={source.unversioned(m.member): _Amount(m.zipped, m.installed, 1) for m in members},
        targets={t.target: _Amount(t.zipped, t.installed, t.slices) for t in targets},
        templates={t.name: _Amount(t.zipped, t.size, t.instantiations) for t in templates},
        codecs=_codecs(inventory),
    )


def _gpu_changes(old: Inventory, new: Inventory) -> Iterator[GpuChange]:
    """Yield a change for each GPU whose support differs between the two inputs.

    Loading sm_120 instead of sm_120a is not a change if the two cubins have the same code.
    """
    before = Coverage.of(old)
    after = Coverage.of(new)
    gpus = sorted({*before.listed_gpus(), *after.listed_gpus()})

    @cache  # finding cubins with the same code is slow, so it is done only if needed
    def without_twins() -> tuple[Verdicts, Verdicts]:
        return judge(old, before.without_twins(), gpus), judge(new, after.without_twins(), gpus)

    changes = judge(new, after, gpus).changes_from(judge(old, before, gpus))
    for gpu, change in zip(gpus, changes, strict=True):
        if stubs := new_stubs(before, after, gpu):
            yield replace(change, new_stubs=stubs)
        elif change.changed:
            was, now = without_twins()
            if replace(change, before=was.standings[gpu], after=now.standings[gpu]).changed:
                yield change


def _codecs(inventory: Inventory) -> dict[Target, tuple[str, ...]]:
    """Map each target to the codecs that its slices are compressed with."""
    found = defaultdict(set)
    for _, located, slice_ in inventory.slices():
        if slice_.target:
            # A HIP bundle is compressed as a whole, and the slices in it are raw.
            codec = located.container.codec if slice_.codec == "raw" else slice_.codec
            found[slice_.target].add(codec)
    return {target: tuple(sorted(codecs)) for target, codecs in found.items()}


def _codec_changes(before: _Side, after: _Side) -> tuple[CodecChange, ...]:
    """Return each change of codec, such as lz4 to zstd, with the targets that changed that way."""
    found = defaultdict(list)
    for target in sorted(before.codecs.keys() & after.codecs.keys()):
        old, new = before.codecs[target], after.codecs[target]
        if old != new:
            found[old, new].append(str(target))
    return tuple(CodecChange(old, new, tuple(targets)) for (old, new), targets in found.items())


def _size_changes(
    before: Mapping[str, _Amount], after: Mapping[str, _Amount], zipped_is_exact: bool = False
) -> tuple[Change, ...]:
    """Return a change for each name whose size or number of items differs, the largest first.

    A difference in the zipped size alone is ignored unless `zipped_is_exact`, because that size is
    otherwise an estimate.
    """
    changes = []
    for name in sorted({*before, *after}):
        old = before.get(name, _Amount())
        new = after.get(name, _Amount())
        zipped_differs = zipped_is_exact and old.zipped != new.zipped
        if zipped_differs or old.size != new.size or old.items != new.items:
            changes.append(
                Change(name, old.zipped, new.zipped, old.size, new.size, old.items, new.items)
            )
    changes.sort(key=lambda change: -abs(change.zipped_after - change.zipped_before))
    return tuple(changes)
