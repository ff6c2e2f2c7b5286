"""The verifier's own rule for which slice of a fatbin or HIP bundle each GPU loads.

The planner has the same rule in `gpus/selection.py`. The rule is written twice on purpose, so that
each copy catches a mistake in the other. Only the table of GPUs is shared.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from wheelslim.gpus.table import (
    AMD,
    CAPABILITIES,
    GENERIC,
    NVIDIA,
    OLDEST_GROWING_MAJOR,
    PROCESSORS,
    SPIRV,
)
from wheelslim.verify.request import Architecture

_BLACKWELL = 100
_JETSONS = {number for number, chip in CAPABILITIES.items() if chip.is_integrated}
_WITHOUT_PRODUCT = {number for number, chip in CAPABILITIES.items() if not chip.names}
# Future GPUs are represented by the next major version, and by x.9 for each that may still grow.
_NEXT_MAJOR = max(CAPABILITIES) // 10 + 1
_FUTURE_MINORS = {10 * major + 9 for major in range(OLDEST_GROWING_MAJOR, _NEXT_MAJOR)}
_AMD_MODES = ("sramecc", "xnack")
_AMD_TARGET = re.compile(r"(?:gfx([0-9a-f]{3,4})|(gfx[\d-]+-generic))((?::[A-Za-z]+[+-])*)")


def _amd_numbers(processors: Iterable[str]) -> tuple[int, ...]:
    return tuple(int(name.removeprefix("gfx"), 16) for name in processors)


_GENERIC_MEMBERS = {name: _amd_numbers(GENERIC[name]) for name in GENERIC}


class Target(NamedTuple):
    """The architecture that a slice was compiled for, such as sm_90a, compute_80 or gfx942."""

    vendor: str
    number: int  # 90 for sm_90, 0x942 for gfx942
    ptx: bool = False  # the code is compiled at load time: PTX, Tile IR or SPIR-V
    suffix: str = ""  # "a" or "f", or the name of a generic AMD target or of SPIR-V
    features: frozenset[str] = frozenset()  # AMD modes that the code needs, such as "xnack-"

    def __str__(self) -> str:
        if self.vendor == AMD:
            return ":".join([self.suffix or f"gfx{self.number:x}", *sorted(self.features)])
        prefix = "compute" if self.ptx else "sm"
        return f"{prefix}_{self.number}{self.suffix}"


class Gpu(NamedTuple):
    """A GPU model in one configuration, such as gfx90a with xnack on and sramecc off."""

    vendor: str
    number: int
    features: frozenset[str] = frozenset()  # the AMD modes that it runs in, such as "xnack-"
    # It is unknown whether Jetsons and other GPUs of one major version run each other's cubins. So
    # each NVIDIA GPU is checked twice, once with each assumption.
    jetsons_share: bool = False

    @property
    def is_hypothetical(self) -> bool:
        """True if no such GPU is sold. --drop-arch needs no --allow-gpu-loss to drop its code."""
        return self.vendor == NVIDIA and self.number in _FUTURE_MINORS | _WITHOUT_PRODUCT

    @property
    def is_known_product(self) -> bool:
        """True for any AMD GPU. An NVIDIA GPU must be in wheelslim's table of GPUs, and be sold."""
        return self.vendor == AMD or (self.number in CAPABILITIES and not self.is_hypothetical)

    def __str__(self) -> str:
        if self.vendor == AMD:
            return ":".join([f"gfx{self.number:x}", *sorted(self.features)])
        chip = CAPABILITIES.get(self.number)
        name = chip.names.partition(",")[0] if chip and chip.names else "a future GPU"
        return f"{name} ({self.number / 10:.1f})"


# The targets that a fatbin offers to a GPU, one for each slice. None marks a slice to ignore.
Offer = tuple[Target | None, ...]


def amd_target(target_id: str) -> Target | None:
    """Parse an AMD target id such as gfx90a:xnack-. Return None if it is not recognized."""
    if target_id == SPIRV:
        return Target(AMD, 0, ptx=True, suffix=SPIRV)
    match = _AMD_TARGET.fullmatch(target_id)
    if not match:
        return None
    digits, generic, modes = match.groups()
    features = frozenset(modes.split(":")[1:])
    if digits:
        return Target(AMD, int(digits, 16), features=features)
    members = _GENERIC_MEMBERS.get(generic)
    return Target(AMD, members[0], suffix=generic, features=features) if members else None


def any_matches(drop_arch: Iterable[Architecture], target: Target) -> bool:
    """Return whether any item of --drop-arch matches `target`."""
    return any(_matches(item, target) for item in drop_arch)


def _matches(item: Architecture, target: Target) -> bool:
    accepts_any_suffix = not item.exact and not item.suffix
    accepts_kind = item.ptx if target.ptx else item.real
    return (
        (item.vendor, item.number) == (target.vendor, target.number)
        and accepts_kind
        and (accepts_any_suffix or item.suffix == target.suffix)
        and target.features.issuperset(item.features)
    )


def gpus_meant_by(architecture: Architecture) -> Iterator[Gpu]:
    """Yield the GPUs that an item of --arch names. A family such as 10.0f names all its members."""
    first = architecture.number
    numbers: Collection[int] = [first]
    if architecture.vendor == AMD:
        numbers = _GENERIC_MEMBERS.get(architecture.suffix, numbers)
    elif architecture.suffix == "f":
        later = [n for n in CAPABILITIES if n > first and n // 10 == first // 10]
        numbers = [first, *sorted(later)]
    for number in numbers:
        yield from variants_of(architecture.vendor, number, architecture.features)


def variants_of(vendor: str, number: int, features: Collection[str] = ()) -> list[Gpu]:
    """Return one `Gpu` for each configuration of a GPU model that has to be checked.

    An AMD model gets each combination of xnack and sramecc on and off, except where `features` sets
    a mode. An NVIDIA model gets two, because it is unknown whether Jetsons and other GPUs run each
    other's cubins. One configuration assumes that they do, and one that they do not.
    """
    if vendor == NVIDIA:
        return [Gpu(NVIDIA, number, jetsons_share=share) for share in (False, True)]
    fixed = _mode_names(features)
    choices = [(f"{mode}+", f"{mode}-") for mode in _AMD_MODES if mode not in fixed]
    return [Gpu(AMD, number, frozenset({*features, *chosen})) for chosen in product(*choices)]


def all_gpus(vendor: str, targets: Collection[Target], is_arm: bool) -> list[Gpu]:
    """Return the GPUs of `vendor` that must be checked for a library with code for `targets`.

    For AMD, those are the GPUs that can run one of the targets. For NVIDIA, they are all known GPUs
    and some future ones. Jetsons are included only if the library is built for Arm (`is_arm`).
    """
    targets = [target for target in targets if target.vendor == vendor]
    if vendor == AMD:
        numbers = {number for target in targets for number in _processors(target)}
    else:
        numbers = CAPABILITIES.keys() - (_WITHOUT_PRODUCT if is_arm else _JETSONS)
        majors = {number // 10 for number in numbers}
        numbers |= {future for future in _FUTURE_MINORS if future // 10 in majors}
        numbers.add(10 * _NEXT_MAJOR)
        numbers |= {target.number for target in targets} & _WITHOUT_PRODUCT
    return [gpu for number in sorted(numbers) for gpu in variants_of(vendor, number)]


@lru_cache(maxsize=2**16)
def picks(offer: Offer, gpu: Gpu) -> frozenset[int]:
    """Return the positions in `offer` of the slices that `gpu` may load.

    `offer` lists the target of each slice in a fatbin. The result usually has one position. It is
    empty if no slice runs on the GPU, and has several if the driver's preference is unknown.
    """
    targets = {target for target in offer if target and target.vendor == gpu.vendor}
    if gpu.vendor == AMD:
        best = _best_for_amd({target for target in targets if _runs_on_amd(target, gpu)}, gpu)
    else:
        best = _best_for_nvidia({target for target in targets if _runs_on_nvidia(target, gpu)}, gpu)
    return frozenset(position for position, target in enumerate(offer) if target in best)


def _runs_on_nvidia(target: Target, gpu: Gpu) -> bool:
    if target.number == gpu.number:
        return True
    if target.number > gpu.number or target.suffix == "a":
        return False
    if target.ptx and not target.suffix:
        return True
    involves_jetson = target.number in _JETSONS or gpu.number in _JETSONS
    if involves_jetson and not gpu.jetsons_share:
        return False
    return target.number // 10 == gpu.number // 10


def _best_for_nvidia(runnable: set[Target], gpu: Gpu) -> set[Target]:
    """Return the targets that the driver prefers: cubins over PTX, and then the newest."""
    if not runnable:
        return set()
    cubins = {target for target in runnable if not target.ptx}
    candidates = cubins or runnable
    newest = max(target.number for target in candidates)
    candidates = {target for target in candidates if target.number == newest}
    # Only before Blackwell is the driver known to prefer sm_90a to sm_90.
    specific = {target for target in candidates if target.suffix == "a"}
    if specific and gpu.number < _BLACKWELL:
        return specific
    return candidates


def _processors(target: Target) -> tuple[int, ...]:
    """Return the numbers of the AMD processors that are known to run code for `target`."""
    if target.ptx:
        return _amd_numbers(PROCESSORS)
    return _GENERIC_MEMBERS.get(target.suffix, (target.number,))


def _mode_names(features: Iterable[str]) -> set[str]:
    """Return AMD features without their signs, so that "xnack-" becomes "xnack"."""
    return {feature[:-1] for feature in features}


def _runs_on_amd(target: Target, gpu: Gpu) -> bool:
    if target.ptx:
        return True
    conflicting_modes = _mode_names(target.features - gpu.features) & _mode_names(gpu.features)
    return gpu.number in _processors(target) and not conflicting_modes


def _best_for_amd(runnable: set[Target], gpu: Gpu) -> set[Target]:
    """Return the targets that the runtime prefers: the GPU's own code, then generic, then SPIR-V.

    The preferred code may need a mode, such as xnack+. Unless `gpu` is known to be in that mode,
    the result also includes the runtime's next choice.
    """
    machine_code = {target for target in runnable if not target.ptx}
    specific = {target for target in machine_code if not target.suffix}
    for candidates in (specific, machine_code):
        if any(target.features <= gpu.features for target in candidates):
            return candidates
    return runnable
