"""The rule for which slice of a fatbin or HIP bundle a GPU loads.

A slice is the code for one target. The rule needs only the list of the slices' targets, which is
called a `Shape`. This rule decides which GPUs are reported to run a wheel, which slices no GPU
would load, what --arch keeps, and how a wheel is split. docs/formats.md gives the evidence for it,
under "What a GPU loads".
"""

from __future__ import annotations

from functools import lru_cache
from itertools import product

from wheelslim.gpus.table import AMD
from wheelslim.gpus.targets import INTEGRATED, Gpu, Target

Shape = tuple[Target | None, ...]  # the target of each slice, or None for a slice to ignore
Rank = tuple[int, ...]  # of the slices that a GPU can run, it loads one with the highest rank

_AMD_FEATURES = ("sramecc", "xnack")
_FIRST_WITH_F_TARGETS = 100


@lru_cache(maxsize=2**16)
def choose(shape: Shape, gpu: Gpu) -> tuple[int, ...]:
    """Return the positions in `shape` of the slices that `gpu` may load.

    The result is empty if the GPU can run no slice. It has several positions if the driver's
    choice among them is not known.
    """
    if_shared = _best_fits(shape, gpu, jetsons_share=True)
    if_not_shared = _best_fits(shape, gpu, jetsons_share=False)
    return tuple(sorted({*if_shared, *if_not_shared}))


@lru_cache(maxsize=2**16)
def surely_fits(shape: Shape, gpu: Gpu) -> tuple[int, ...]:
    """Like `choose`, but assume that Jetsons and other GPUs cannot run each other's cubins.

    For example, it is not confirmed that a Jetson of capability 8.7 runs an sm_80 cubin. `choose`
    includes that cubin as a possibility, and this function does not.
    """
    return tuple(_best_fits(shape, gpu, jetsons_share=False))


def choose_ptx(shape: Shape, gpu: Gpu, suffix: str = "") -> tuple[int, ...]:
    """Return the positions of the PTX slices that `gpu` may load, if all cubins are ignored.

    PTX for a plain target such as compute_90 is always considered. PTX for compute_90a is
    considered only if `suffix` is "a", and likewise for "f".
    """
    allowed = ("", suffix)
    only_ptx = tuple(t if t and t.virtual and t.suffix in allowed else None for t in shape)
    return choose(only_ptx, gpu)


def _best_fits(shape: Shape, gpu: Gpu, jetsons_share: bool) -> list[int]:
    """Of the slices that `gpu` can run, return the positions of those that it prefers most.

    If `jetsons_share` is true, Jetsons and other GPUs of the same major version are assumed to run
    one another's cubins.
    """
    if gpu.vendor == AMD:
        return sorted({position for mode in _modes(gpu) for position in _best_amd(shape, mode)})
    ranks = {}
    for position, target in enumerate(shape):
        if not target or target.vendor != gpu.vendor:
            continue
        if rank := _rank(target, gpu, jetsons_share):
            ranks[position] = rank
    best = max(ranks.values(), default=None)
    return [position for position, rank in ranks.items() if rank == best]


def _rank(target: Target, gpu: Gpu, jetsons_share: bool) -> Rank | None:
    """Return how much an NVIDIA GPU prefers `target`, or None if it cannot run that target."""
    if target.number > gpu.number:
        return None
    is_own_capability = target.number == gpu.number
    if target.suffix == "a" and not is_own_capability:
        return None
    is_cubin = not target.virtual
    if is_cubin or target.suffix == "f":
        if target.number // 10 != gpu.family:
            return None
        involves_jetson = target.number in INTEGRATED or gpu.number in INTEGRATED
        if involves_jetson and not is_own_capability and not jetsons_share:
            return None
    # 90a beats 90. The order of 100, 100f and 100a is unknown, so they tie.
    suffix_wins = target.suffix == "a" and target.number < _FIRST_WITH_F_TARGETS
    return (is_cubin, target.number, suffix_wins)


def _modes(gpu: Gpu) -> list[Gpu]:
    """Return a copy of an AMD GPU for each possible setting of its unspecified features.

    For example, gfx90a:xnack- gives one copy with sramecc on, and one with sramecc off.
    """
    given = {feature[:-1] for feature in gpu.features}
    choices = [(f"{name}+", f"{name}-") for name in _AMD_FEATURES if name not in given]
    return [gpu._replace(features=(*gpu.features, *chosen)) for chosen in product(*choices)]


def _best_amd(shape: Shape, gpu: Gpu) -> list[int]:
    """Return the positions in `shape` of the slices that an AMD GPU may load.

    The GPU prefers code for its own processor, then code for a generic target, and then SPIR-V.
    Some slices need a feature, such as xnack, to be on or off. If `gpu` leaves that feature
    unspecified, return both those slices and the ones that the GPU would load otherwise.
    """
    amd = {position: t for position, t in enumerate(shape) if t and t.vendor == AMD}
    ruled_out = {_opposite(feature) for feature in gpu.features}
    fitting = {
        position: target
        for position, target in amd.items()
        if gpu.number in target.processors and ruled_out.isdisjoint(target.features)
    }
    sure = [target for target in fitting.values() if set(target.features) <= set(gpu.features)]
    if any(not target.suffix for target in sure):  # only generic targets have a suffix here
        return [position for position, target in fitting.items() if not target.suffix]
    if sure:
        return list(fitting)
    spirv = [position for position, target in amd.items() if target.virtual]
    return [*fitting, *spirv]


def _opposite(feature: str) -> str:
    """Return "xnack-" for "xnack+", and the reverse."""
    sign = "-" if feature.endswith("+") else "+"
    return feature[:-1] + sign
