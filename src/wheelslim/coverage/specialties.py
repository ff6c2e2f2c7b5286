"""The rule that tells a specialty, which a GPU does without, from a gap in its support.

docs/commands.md states it for users, and docs/design.md gives the reasons for each part.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from wheelslim.coverage.device_code import Level
from wheelslim.coverage.weights import CodeGroup
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import INTEGRATED, Gpu, Target

# A GPU needs at least this much code of its own, for each byte of the variants that it lacks.
_LEAST_REPLACEMENT = 0.1
# A library's extras may be at most this large, for each byte of it that the GPU runs.
_MOST_EXTRAS = 0.25
# With less than this share of what the best served GPU runs, a GPU has only remnants.
_LEAST_SHARE = 0.1


def find_specialties(package: Sequence[CodeGroup], gpu: Gpu) -> set[CodeGroup]:
    """Return the groups that `gpu` cannot run, and that the package is not meant to need there."""
    served = [group for group in package if group.runs_on(gpu)]
    lacked = [group for group in package if gpu in group.causes]
    found = {group for group in lacked if group.is_for_no_gpu}
    if _has_only_remnants(gpu, served, package):
        return found
    found.update(group for group in lacked if _is_for_particular_gpus(group))
    ordinary = [group for group in lacked if group not in found and group.targets]
    found.update(group for group in ordinary if _is_variant(group, served, ordinary))
    rest = [group for group in ordinary if group not in found]
    return found.union(_small_extras(rest, gpu, served))


def _size(groups: Iterable[CodeGroup]) -> int:
    return sum(group.size for group in groups)


def _has_only_remnants(gpu: Gpu, served: Sequence[CodeGroup], package: Sequence[CodeGroup]) -> bool:
    """Whether `gpu` runs next to nothing, or only the PTX that a repair kept for another GPU."""
    was_narrowed = any(group.is_emptied for group in package)
    has_machine_code = any(group.services[gpu].level is Level.NATIVE for group in served)
    if was_narrowed and not has_machine_code:
        return True
    others = {other for group in package for other in group.runners if other.vendor == gpu.vendor}
    sizes = (_size(group for group in package if other in group.runners) for other in others)
    return _size(served) < _LEAST_SHARE * max(sizes, default=0)


def _is_for_particular_gpus(group: CodeGroup) -> bool:
    """Whether all its targets end in `a` or `f`, or are Jetsons'."""
    return bool(group.targets) and all(map(_is_particular, group.targets))


def _is_particular(target: Target) -> bool:
    if target.vendor != NVIDIA:
        return False
    return bool(target.suffix) or (not target.virtual and target.number in INTEGRATED)


def _is_variant(group: CodeGroup, served: Sequence[CodeGroup], lacked: Sequence[CodeGroup]) -> bool:
    """Whether the GPU shares code with those that run `group`, and has its own in its place."""
    beside = (other for other in served if other.library is group.library)
    if not any(other.runners & group.runners for other in beside):
        return False
    for runner in group.runners:
        only_theirs = _size(other for other in lacked if runner in other.runners)
        only_ours = _size(other for other in served if runner not in other.runners)
        if only_ours < _LEAST_REPLACEMENT * only_theirs:
            return False
    return True


def _small_extras(
    lacked: Sequence[CodeGroup], gpu: Gpu, served: Sequence[CodeGroup]
) -> Iterator[CodeGroup]:
    """Yield the groups for newer GPUs, and those that are stubs here, where they are small."""
    extras = defaultdict(list)
    for group in lacked:
        is_for_newer_gpus = all(target.number > gpu.number for target in group.targets)
        if is_for_newer_gpus or group.causes[gpu] == "traps":
            extras[group.library].append(group)
    particular = _size(filter(_is_for_particular_gpus, served))
    for library, groups in extras.items():
        beside = _size(group for group in served if group.library is library)
        if _size(groups) <= max(_MOST_EXTRAS * beside, particular):
            yield from groups
