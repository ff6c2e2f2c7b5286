"""Decide whether code that a GPU cannot run is a specialty or a gap.

A specialty is code that the package's builder meant for other GPUs only, such as kernels for
sm_90a. A GPU that lacks only specialties still runs the package. Any other missing code is a gap.
docs/commands.md states the rule for users, and docs/design.md gives the reasons for the rule.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from wheelslim.coverage.device_code import Level
from wheelslim.coverage.weights import CodeGroup, total_code_size
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import INTEGRATED, Gpu, Target

# A GPU's own variant replaces that of another GPU only if it is at least this fraction as large.
_MIN_REPLACEMENT = 0.1
# Missing code is a small extra up to this fraction of what the GPU runs in the same library.
_MAX_EXTRAS = 0.25
# A GPU that runs less than this fraction of what the best served GPU runs is not supported.
_MIN_SHARE = 0.1
# The same limit for a GPU that has no code of its own, and so may run only a helper library.
_MIN_SHARE_WITHOUT_OWN_CODE = 1 / 3


def find_specialties(package: Sequence[CodeGroup], gpu: Gpu) -> set[CodeGroup]:
    """Return the groups of a package's code that `gpu` cannot run, but is not meant to need.

    There are four kinds:

    - code that works on no GPU;
    - code for particular GPUs, such as sm_90a;
    - code that `gpu` has its own version of;
    - small amounts of optional code.

    If `gpu` runs very little of the package, only the first kind is returned.
    """
    served = [group for group in package if group.runs_on(gpu)]
    lacked = [group for group in package if gpu in group.causes]
    found = {group for group in lacked if group.is_for_no_gpu}
    if _is_barely_served(gpu, served, package):
        return found
    found.update(group for group in lacked if _is_for_particular_gpus(group))
    ordinary = [group for group in lacked if group not in found and group.targets]
    found.update(group for group in ordinary if _is_variant(group, served, ordinary))
    rest = [group for group in ordinary if group not in found]
    return found.union(_small_extras(rest, gpu, served))


def _is_barely_served(gpu: Gpu, served: Sequence[CodeGroup], package: Sequence[CodeGroup]) -> bool:
    """Return whether `gpu` runs too little of a package for its missing code to be optional.

    The yardstick is the GPU that runs the most code. Too little means under a third of that amount.
    The limit drops to a tenth if `gpu` runs some code that the yardstick GPU lacks.

    The answer is also True if an earlier repair emptied some fatbins and `gpu` now runs only PTX.
    That repair may have dropped the cubins for `gpu`.
    """
    was_narrowed = any(group.is_emptied for group in package)
    has_machine_code = any(group.services[gpu].level is Level.NATIVE for group in served)
    if was_narrowed and not has_machine_code:
        return True
    size_by_gpu = Counter[Gpu]()
    for group in package:
        for runner in group.runners:
            if runner.vendor == gpu.vendor:
                size_by_gpu[runner] += group.size
    if not size_by_gpu:
        return False
    best = max(sorted(size_by_gpu), key=lambda runner: size_by_gpu[runner])
    has_own_code = any(best not in group.runners for group in served)
    least_share = _MIN_SHARE if has_own_code else _MIN_SHARE_WITHOUT_OWN_CODE
    return total_code_size(served) < least_share * size_by_gpu[best]


def _is_for_particular_gpus(group: CodeGroup) -> bool:
    """Return whether a group is built only for targets such as sm_90a, sm_100f or a Jetson's.

    That means the suffix `a` or `f`, or a cubin for a Jetson.
    """
    return bool(group.targets) and all(_is_particular(target) for target in group.targets)


def _is_particular(target: Target) -> bool:
    if target.vendor != NVIDIA:
        return False
    return bool(target.suffix) or (not target.virtual and target.number in INTEGRATED)


def _is_variant(group: CodeGroup, served: Sequence[CodeGroup], lacked: Sequence[CodeGroup]) -> bool:
    """Return whether the GPU being judged has its own version of `group`, which it cannot run.

    Call this GPU A. `served` is the code that A runs, and `lacked` is code that A cannot run. Call
    a GPU that does run `group` B. Both of these must hold:

    - In the library that holds `group`, A and at least one B run some of the same code.
    - For every B, the code that only A runs is at least a tenth as large as the code that only B
      runs.
    """
    same_library = (other for other in served if other.library is group.library)
    if not any(other.runners & group.runners for other in same_library):
        return False
    for runner in group.runners:
        only_theirs = total_code_size(other for other in lacked if runner in other.runners)
        only_ours = total_code_size(other for other in served if runner not in other.runners)
        if only_ours < _MIN_REPLACEMENT * only_theirs:
            return False
    return True


def _small_extras(
    lacked: Sequence[CodeGroup], gpu: Gpu, served: Sequence[CodeGroup]
) -> Iterator[CodeGroup]:
    """Yield the `lacked` groups that are small and optional, so that `gpu` can do without them.

    A group is optional if it is built only for newer GPUs, or if its kernels only trap or return on
    `gpu`. The optional groups of one library are small if their total size is within either limit:

    - a quarter of the code that `gpu` runs in that library;
    - the size of all the GPU-specific code (such as sm_90a) that `gpu` runs in the package.
    """
    extras = defaultdict(list)
    for group in lacked:
        is_for_newer_gpus = all(target.number > gpu.number for target in group.targets)
        if is_for_newer_gpus or group.causes[gpu] == "traps":
            extras[group.library].append(group)
    particular_size = total_code_size(group for group in served if _is_for_particular_gpus(group))
    for library, groups in extras.items():
        served_size = total_code_size(group for group in served if group.library is library)
        if total_code_size(groups) <= max(_MAX_EXTRAS * served_size, particular_size):
            yield from groups
