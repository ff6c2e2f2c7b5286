"""Decide whether code that a GPU cannot run is a specialty or a gap.

A specialty is code that the package's builder meant for other GPUs only, such as kernels for
sm_90a. A GPU that lacks only specialties still runs the package. Any other code that it lacks is a
gap. docs/commands.md states the rule for users, and docs/design.md gives the reasons for it.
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

    There are four kinds: code that works on no GPU, code for particular GPUs (such as sm_90a), code
    in place of which `gpu` has its own, and small amounts of optional code. If `gpu` runs very
    little of the package, only the first kind is returned.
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
    """Return whether `gpu` runs so little of a package that its missing code is not optional.

    `gpu` is compared with the GPU that runs the most code. It needs a third as much, or a tenth if
    it has some code that the other GPU lacks. A GPU also runs too little if an earlier repair
    emptied some fatbins and left it only PTX, since its own code may be gone.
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
    """Return whether every target of a group has the suffix `a` or `f`, or is a Jetson's cubin."""
    return bool(group.targets) and all(_is_particular(target) for target in group.targets)


def _is_particular(target: Target) -> bool:
    if target.vendor != NVIDIA:
        return False
    return bool(target.suffix) or (not target.virtual and target.number in INTEGRATED)


def _is_variant(group: CodeGroup, served: Sequence[CodeGroup], lacked: Sequence[CodeGroup]) -> bool:
    """Return whether the GPU being judged has code of its own in place of `group`, which it lacks.

    `served` is the code that this GPU runs, and `lacked` is code that it cannot run. Both of these
    must hold:

    - This GPU runs some code in the same library that a GPU which runs `group` also runs.
    - For each GPU that runs `group`, compare the code that only one of the two GPUs runs. This
      GPU's part is at least a tenth as large as the other GPU's part.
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
    - the size of the code for particular GPUs (such as sm_90a) that `gpu` runs in the package.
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
