"""Which slice a GPU loads. Coverage, dead-slice removal, --arch and splitting all use this."""

from __future__ import annotations

from functools import lru_cache
from itertools import product

from wheelslim.gpus.table import AMD
from wheelslim.gpus.targets import INTEGRATED, Gpu, Target

Shape = tuple[Target | None, ...]
Rank = tuple[int, ...]

_AMD_FEATURES = ("sramecc", "xnack")


@lru_cache(maxsize=2**16)
def choose(shape: Shape, gpu: Gpu) -> tuple[int, ...]:
    """The positions of the slices that `gpu` may load. Several when the choice is unsure."""
    chosen = {*best_fits(shape, gpu, apart=False), *best_fits(shape, gpu, apart=True)}
    return tuple(sorted(chosen))


@lru_cache(maxsize=2**16)
def surely_fits(shape: Shape, gpu: Gpu) -> tuple[int, ...]:
    """As `choose`, but without the slices that only a hopeful reading of Jetsons would load."""
    return tuple(best_fits(shape, gpu, apart=True))


def choose_ptx(shape: Shape, gpu: Gpu, suffix: str = "") -> tuple[int, ...]:
    """The PTX that serves `gpu`. Without a suffix it serves every newer GPU too."""
    allowed = ("", suffix)
    return choose(tuple(t if t and t.virtual and t.suffix in allowed else None for t in shape), gpu)


def best_fits(shape: Shape, gpu: Gpu, apart: bool) -> list[int]:
    """The positions that rank first. With `apart`, Jetsons share no cubins with their major."""
    if gpu.vendor == AMD:
        return sorted({position for mode in _modes(gpu) for position in _best_amd(shape, mode)})
    ranks = {
        position: rank
        for position, target in enumerate(shape)
        if target and target.vendor == gpu.vendor
        if (rank := _rank(target, gpu, apart))
    }
    best = max(ranks.values(), default=None)
    return [position for position, rank in ranks.items() if rank == best]


def _rank(target: Target, gpu: Gpu, apart: bool) -> Rank | None:
    if target.number > gpu.number or (target.suffix == "a" and target.number != gpu.number):
        return None
    if not target.virtual or target.suffix == "f":
        if target.number // 10 != gpu.family:
            return None
        if apart and target.number != gpu.number and INTEGRATED & {target.number, gpu.number}:
            return None
    # 90a beats 90. The order of 100, 100f and 100a is unknown, so they tie.
    return (not target.virtual, target.number, target.suffix == "a" and target.number < 100)


def _modes(gpu: Gpu) -> list[Gpu]:
    """An AMD GPU in each mode that it may be in: a feature that is not given may be on or off."""
    given = {feature[:-1] for feature in gpu.features}
    choices = [(f"{name}+", f"{name}-") for name in _AMD_FEATURES if name not in given]
    return [gpu._replace(features=(*gpu.features, *chosen)) for chosen in product(*choices)]


def _best_amd(shape: Shape, gpu: Gpu) -> list[int]:
    """The positions that an AMD GPU may load: its own code, else generic code, else SPIR-V.

    Code that depends on a mode which is not known may fit or not, so it hides nothing.
    """
    opposite = {feature[:-1] + ("-" if feature[-1] == "+" else "+") for feature in gpu.features}
    fitting = {
        position: target
        for position, target in enumerate(shape)
        if target and target.vendor == AMD and gpu.number in target.processors
        if opposite.isdisjoint(target.features)
    }
    sure = [target for target in fitting.values() if set(target.features) <= set(gpu.features)]
    if any(not target.suffix for target in sure):
        return [position for position, target in fitting.items() if not target.suffix]
    if sure:
        return list(fitting)
    spirv = [position for position, t in enumerate(shape) if t and t.vendor == AMD and t.virtual]
    return [*fitting, *spirv]
