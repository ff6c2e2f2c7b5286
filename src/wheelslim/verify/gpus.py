"""Which slice each GPU loads.

The facts are the planner's too, but it has a rule of its own. This second statement is deliberate.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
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

_JETSONS = {number for number, chip in CAPABILITIES.items() if chip.is_integrated}
_NO_PRODUCT = {number for number, chip in CAPABILITIES.items() if not chip.names}
# GPUs not made yet: a last minor of each major that may still grow, and the next major.
_NEXT_MAJOR = max(CAPABILITIES) // 10 + 1
_LATER_MINORS = {10 * major + 9 for major in range(OLDEST_GROWING_MAJOR, _NEXT_MAJOR)}
_GENERIC_MEMBERS = {name: tuple(int(p[3:], 16) for p in GENERIC[name]) for name in GENERIC}
_AMD_MODES = ("sramecc", "xnack")
_AMD_TARGET = re.compile(r"(?:gfx([0-9a-f]{3,4})|(gfx[\d-]+-generic))((?::[A-Za-z]+[+-])*)")


class Target(NamedTuple):
    """What a slice was compiled for."""

    vendor: str
    number: int
    ptx: bool = False  # it is compiled at load time, so Tile IR and SPIR-V count too
    suffix: str = ""  # "a" or "f", or the name of a generic AMD target or of SPIR-V
    features: frozenset[str] = frozenset()

    def __str__(self) -> str:
        if self.vendor == AMD:
            return ":".join([self.suffix or f"gfx{self.number:x}", *sorted(self.features)])
        return ("compute_" if self.ptx else "sm_") + f"{self.number}{self.suffix}"


class Gpu(NamedTuple):
    """One GPU, with nothing about it left open."""

    vendor: str
    number: int
    features: frozenset[str] = frozenset()
    # Whether Jetsons share cubins with the rest of their major is unknown, so both are tried.
    jetsons_share: bool = False

    @property
    def is_conjectured(self) -> bool:
        """Whether no such GPU is sold. Its slices stay, but --drop-arch may take them unasked."""
        return self.vendor == NVIDIA and self.number in _LATER_MINORS | _NO_PRODUCT

    def __str__(self) -> str:
        if self.vendor == AMD:
            return ":".join([f"gfx{self.number:x}", *sorted(self.features)])
        chip = CAPABILITIES.get(self.number)
        name = chip.names.partition(",")[0] if chip and chip.names else "a future GPU"
        return f"{name} ({self.number / 10:.1f})"


# The targets of a container's slices, with None for each that is not to be considered.
Offer = tuple[Target | None, ...]


def amd_target(target_id: str) -> Target | None:
    """Read an id such as gfx90a:xnack-. None if it is not understood."""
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
    return Target(AMD, members[0], False, generic, features) if members else None


def names(architecture: Architecture, target: Target) -> bool:
    """Whether an item of a list of targets to drop means this target."""
    any_suffix = not architecture.exact and not architecture.suffix
    return (
        (architecture.vendor, architecture.number) == (target.vendor, target.number)
        and (architecture.ptx if target.ptx else architecture.real)
        and (any_suffix or architecture.suffix == target.suffix)
        and target.features.issuperset(architecture.features)
    )


def gpus_meant_by(architecture: Architecture) -> Iterator[Gpu]:
    """The GPU that an item names, or with a family or generic target, each of its members."""
    first = architecture.number
    numbers: Collection[int] = [first]
    if architecture.vendor == AMD:
        numbers = _GENERIC_MEMBERS.get(architecture.suffix, numbers)
    elif architecture.suffix == "f":
        numbers = sorted({first, *CAPABILITIES.keys() & range(first, first // 10 * 10 + 10)})
    for number in numbers:
        yield from variants_of(architecture.vendor, number, architecture.features)


def variants_of(vendor: str, number: int, features: Collection[str] = ()) -> list[Gpu]:
    """A GPU in each mode that `features` leaves open, or under each reading of Jetsons."""
    if vendor == NVIDIA:
        return [Gpu(NVIDIA, number, jetsons_share=share) for share in (False, True)]
    settled = {feature[:-1] for feature in features}
    modes = [(f"{mode}+", f"{mode}-") for mode in _AMD_MODES if mode not in settled]
    return [Gpu(AMD, number, frozenset({*features, *chosen})) for chosen in product(*modes)]


def all_gpus(vendor: str, targets: Collection[Target], arm_host: bool) -> list[Gpu]:
    """Every GPU of a vendor that could be asked to run a library with these targets."""
    targets = [target for target in targets if target.vendor == vendor]
    if vendor == AMD:
        numbers = {number for target in targets for number in _processors(target)}
    else:
        numbers = CAPABILITIES.keys() - (_NO_PRODUCT if arm_host else _JETSONS)
        majors = {number // 10 for number in numbers}
        numbers |= {10 * _NEXT_MAJOR, *(later for later in _LATER_MINORS if later // 10 in majors)}
        numbers |= {target.number for target in targets} & _NO_PRODUCT
    return [gpu for number in sorted(numbers) for gpu in variants_of(vendor, number)]


@lru_cache(maxsize=2**16)
def picks(offer: Offer, gpu: Gpu) -> frozenset[int]:
    """The positions in `offer` of what `gpu` loads. Several where their order is not known."""
    runs, prefer = (_runs_on_amd, _amd_best) if gpu.vendor == AMD else (_runs_on_nvidia, _cuda_best)
    fitting = {target for target in offer if target and target.vendor == gpu.vendor}
    fitting = {target for target in fitting if runs(target, gpu)}
    best = prefer(fitting, gpu) if fitting else set()
    return frozenset(position for position, target in enumerate(offer) if target in best)


def _runs_on_nvidia(target: Target, gpu: Gpu) -> bool:
    if target.number == gpu.number:
        return True
    if target.number > gpu.number or target.suffix == "a":
        return False
    if target.ptx and not target.suffix:
        return True
    involves_jetson = not _JETSONS.isdisjoint((target.number, gpu.number))
    return target.number // 10 == gpu.number // 10 and (gpu.jetsons_share or not involves_jetson)


def _cuda_best(fitting: set[Target], gpu: Gpu) -> set[Target]:
    """Any cubin before any PTX, then the newest. Before Blackwell, `a` is known to come first."""
    pool = {target for target in fitting if not target.ptx} or fitting
    newest = max(target.number for target in pool)
    pool = {target for target in pool if target.number == newest}
    return {target for target in pool if target.suffix == "a" and gpu.number < 100} or pool


def _processors(target: Target) -> tuple[int, ...]:
    """The AMD processors that are known to run a target."""
    if target.ptx:
        return tuple(int(name.removeprefix("gfx"), 16) for name in PROCESSORS)
    return _GENERIC_MEMBERS.get(target.suffix, (target.number,))


def _runs_on_amd(target: Target, gpu: Gpu) -> bool:
    if target.ptx:
        return True
    differing = {feature[:-1] for feature in target.features - gpu.features}
    settled = {feature[:-1] for feature in gpu.features}
    return gpu.number in _processors(target) and not differing & settled


def _amd_best(fitting: set[Target], gpu: Gpu) -> set[Target]:
    """The processor's own code comes first, and any machine code before SPIR-V, if sure to fit."""
    machine_code = {target for target in fitting if not target.ptx}
    specific = {target for target in machine_code if not target.suffix}
    for pool in (specific, machine_code):
        if any(target.features <= gpu.features for target in pool):
            return pool
    return fitting
