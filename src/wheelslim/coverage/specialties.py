"""The rule that tells a specialty, which a GPU runs without, from a gap in its support.

docs/commands.md states it for users. It was drawn from PyTorch, NVIDIA's libraries, vllm,
torchao and lmdeploy, which have specialties, and from faiss and openimpala, which have gaps.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wheelslim.coverage.device_code import Level
from wheelslim.coverage.working_code import WorkingCode
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import INTEGRATED, Gpu, Target, generation_of
from wheelslim.inventory.library import LocatedContainer

# Below this share of the best served GPU's fatbins, a GPU has only a package's odds and ends.
_LEAST_SHARE = 0.05
_ARCHITECTURE_IN_NAME = re.compile(r"(?<![a-z])sm_?(\d{2,3})(?!\d)")


class Group(NamedTuple):
    """The containers of one library that are built alike, and that the same GPUs run."""

    code: WorkingCode
    containers: Sequence[LocatedContainer]
    targets: frozenset[Target]
    runners: frozenset[Gpu]
    native: frozenset[Gpu]
    lacking: frozenset[Gpu]


def groups_in(code: WorkingCode, gpus: Sequence[Gpu]) -> Iterator[Group]:
    """The containers with kernels, by how they serve these GPUs."""
    services = [code.services(gpu) for gpu in gpus]
    found = defaultdict(list)
    for located in code.kept:
        levels = tuple(served[located].level if located in served else None for served in services)
        if levels.count(None) < len(levels):
            found[code.working_targets(located), levels].append(located)
    for (targets, levels), containers in found.items():
        known = {gpu: level for gpu, level in zip(gpus, levels, strict=True) if level is not None}
        runners = frozenset(gpu for gpu in known if known[gpu] >= Level.JIT)
        native = frozenset(gpu for gpu in known if known[gpu] is Level.NATIVE)
        yield Group(code, containers, targets, runners, native, frozenset(known) - runners)


def is_specialty(lacked: Group, gpu: Gpu, package: Sequence[Group]) -> bool:
    """Whether `gpu` runs a package without this group of its containers."""
    if not lacked.code.has_device_links:
        return False
    if not lacked.targets:
        return True  # a repair emptied them, or they never worked, so no GPU has them
    served = [group for group in package if gpu in group.runners]
    if _has_only_remnants(gpu, served, package):
        return False
    if _is_marked(lacked):
        return True
    beside = [group for group in served if group.code is lacked.code]
    if any(g.runners & lacked.runners for g in beside) and _has_counterpart(lacked, gpu, beside):
        return True
    is_stubbed = lacked.code.as_loaded.services(gpu)[lacked.containers[0]].runs
    if is_stubbed and _count([lacked]) < _LEAST_SHARE * _count(beside):
        return True
    if min(target.number for target in lacked.targets) <= gpu.number:
        # Built for older GPUs. Unless the package is made of variants, this one was left out.
        return _is_minor_part(lacked, gpu, beside) and _has_counterpart(lacked, gpu, served)
    is_one_generation = len(set(map(generation_of, lacked.targets))) == 1
    if _is_minor_part(lacked, gpu, served if is_one_generation else beside):
        return True
    return _has_counterpart(lacked, gpu, list(filter(_is_marked, served)))


def _is_minor_part(lacked: Group, gpu: Gpu, served: Sequence[Group]) -> bool:
    """Whether more containers have machine code both for `gpu` and for its GPUs."""
    general = [group for group in served if gpu in group.native and group.native & lacked.runners]
    return _count(general) > _count([lacked])


def _count(groups: Sequence[Group]) -> int:
    return sum(len(group.containers) for group in groups)


def _has_only_remnants(gpu: Gpu, served: Sequence[Group], package: Sequence[Group]) -> bool:
    """Whether `gpu` has next to nothing, or only the PTX that a repair kept for another GPU."""
    gpus = {runner for group in package for runner in group.runners}
    most = max((_count([g for g in package if other in g.runners]) for other in gpus), default=0)
    was_narrowed = any(
        not group.code.kept[group.containers[0]] for group in package if not group.targets
    )
    is_native = any(gpu in group.native for group in served)
    return _count(served) < _LEAST_SHARE * most or (was_narrowed and not is_native)


def _is_marked(group: Group) -> bool:
    """Whether its targets, or the name of its library, say that it is for particular GPUs."""
    name = group.code.library.name.rpartition("/")[2]
    named = {int(number) for number in _ARCHITECTURE_IN_NAME.findall(name.lower())}
    return all(
        target.suffix in ("a", "f")
        or (target.vendor == NVIDIA and not target.virtual and target.number in INTEGRATED)
        or target.number in named
        for target in group.targets
    )


def _has_counterpart(lacked: Group, gpu: Gpu, served: Sequence[Group]) -> bool:
    """Whether `gpu` has machine code that is not meant for the GPUs which run `lacked`."""
    # The later GPUs of a major also run the cubins of the earlier ones, so there targets tell.
    is_for_kin = gpu.vendor == NVIDIA and all(t.number // 10 == gpu.family for t in lacked.targets)
    return any(
        not (group.targets & lacked.targets if is_for_kin else group.runners & lacked.runners)
        for group in served
        if gpu in group.native
    )
