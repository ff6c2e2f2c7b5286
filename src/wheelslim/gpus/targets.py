"""GPUs, and the targets that device code is compiled for."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from wheelslim.gpus.table import (
    AMD,
    CAPABILITIES,
    GENERATIONS,
    GENERIC,
    NVIDIA,
    OLDEST_GROWING_MAJOR,
    PROCESSORS,
    SPIRV,
    Chip,
)

# The capabilities of Jetsons.
INTEGRATED = frozenset(number for number, chip in CAPABILITIES.items() if chip.is_integrated)
# A capability with no known product is considered only if the input has code built for it.
_WITHOUT_PRODUCT = frozenset(number for number, chip in CAPABILITIES.items() if not chip.names)
NEWEST = max(CAPABILITIES)
NEXT_MAJOR = (NEWEST // 10 + 1) * 10
# Placeholders for GPUs not made yet: minor version 9 of each recent major, and the next major.
_FUTURE_MINORS = tuple(range(OLDEST_GROWING_MAJOR * 10 + 9, NEXT_MAJOR, 10))
FUTURE = (*_FUTURE_MINORS, NEXT_MAJOR)


def processor_number(processor: str) -> int:
    """Return an AMD processor's name as a number that can be sorted: 0x90a for "gfx90a"."""
    return int(processor.removeprefix("gfx"), 16)


class Gpu(NamedTuple):
    """A kind of GPU: one NVIDIA compute capability, or one AMD processor."""

    vendor: str
    number: int  # 86 for capability 8.6, 0x90a for gfx90a
    features: tuple[str, ...] = ()  # AMD settings such as "xnack-"; an omitted one is unknown

    @property
    def id(self) -> str:
        """The GPU's short name in reports, such as "8.6", "gfx90a:xnack-" or "future"."""
        if self.vendor == AMD:
            return ":".join((f"gfx{self.number:x}", *self.features))
        if self.is_future and self.number in FUTURE:
            return f"{self.number // 10}.x" if self.number < NEXT_MAJOR else "future"
        return f"{self.number // 10}.{self.number % 10}"

    @property
    def is_future(self) -> bool:
        """Whether this is an NVIDIA capability that is missing from `table.CAPABILITIES`."""
        return self.vendor == NVIDIA and self.number not in CAPABILITIES

    @property
    def is_listed(self) -> bool:
        """Whether reports may show this GPU.

        Reports hide capabilities without a known product, and the placeholders for future minor
        versions. wheelslim still keeps the slices that a hidden GPU would load.
        """
        return self.vendor == AMD or self.number not in (*_WITHOUT_PRODUCT, *_FUTURE_MINORS)

    @property
    def chip(self) -> Chip:
        """The GPU's row in the table of GPUs, or a default row if it has none."""
        if self.vendor == AMD:
            return PROCESSORS.get(f"gfx{self.number:x}", Chip(""))
        return CAPABILITIES.get(self.number, Chip("GPUs not made yet"))

    @property
    def names(self) -> str:
        """The names of the products with this chip, such as "A100, A30". Empty if unknown."""
        return self.chip.names

    @property
    def family(self) -> int:
        """The GPU's number without its last digit: 8 for capability 8.6, and 0x90 for gfx90a."""
        return self.number // (16 if self.vendor == AMD else 10)

    def includes(self, other: Gpu) -> bool:
        """Return whether `other` is the same chip, and has every feature setting of this GPU.

        For example, gfx90a includes gfx90a:xnack-, but not the reverse.
        """
        same_chip = (self.vendor, self.number) == (other.vendor, other.number)
        return same_chip and set(self.features) <= set(other.features)

    def __str__(self) -> str:
        return f"{self.names} ({self.id})" if self.names else self.id


class Target(NamedTuple):
    """What a piece of device code was compiled for, such as sm_90a, compute_80 or gfx942."""

    vendor: str
    number: int  # as Gpu.number; for a generic AMD target, its oldest processor
    virtual: bool = False  # the code is compiled when it is loaded: PTX, Tile IR or SPIR-V
    suffix: str = ""  # "a" or "f"; for a generic AMD target or SPIR-V, its name
    features: tuple[str, ...] = ()  # the AMD settings that the code needs, such as "xnack-"

    def __str__(self) -> str:
        if self.vendor == AMD:
            return ":".join((self.suffix or f"gfx{self.number:x}", *self.features))
        return f"{'compute' if self.virtual else 'sm'}_{self.number}{self.suffix}"

    @property
    def processors(self) -> tuple[int, ...]:
        """The AMD processors that run this target's machine code. SPIR-V has none."""
        if self.virtual:
            return ()
        if self.suffix:
            return tuple(processor_number(name) for name in GENERIC[self.suffix])
        return (self.number,)


def amd_target(target_id: str) -> Target | None:
    """Parse an AMD target id such as "gfx90a:xnack-". Return None if it is not understood."""
    if target_id == SPIRV:
        return Target(AMD, 0, virtual=True, suffix=SPIRV)
    processor, *features = target_id.split(":")
    if not all(feature[:-1].isalpha() and feature[-1] in "+-" for feature in features):
        return None
    settings = tuple(sorted(features))
    if processor in GENERIC:
        oldest = processor_number(GENERIC[processor][0])
        return Target(AMD, oldest, suffix=processor, features=settings)
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", processor):
        return Target(AMD, processor_number(processor), features=settings)
    return None


def parse_target(label: str) -> Target | None:
    """Parse a target's name, such as "sm_90a" or "gfx942". Return None if it is not understood."""
    if match := re.fullmatch(r"(sm|compute)_(\d{2,3})([af]?)", label):
        prefix, number, suffix = match.groups()
        return Target(NVIDIA, int(number), virtual=prefix == "compute", suffix=suffix)
    return amd_target(label)


def generation_of(target: Target) -> str:
    """Return the name of a target's GPU generation, such as "Hopper".

    For an AMD target, or if the generation is unknown, return the name of the target itself.
    """
    if target.vendor != NVIDIA:
        return str(target)
    capability = f"{target.number // 10}.{target.number % 10}"
    for name, members in GENERATIONS.items():
        if capability in members.replace("+PTX", "").split():
            generation, _, _ = name.partition("+")  # as in "ampere+tegra"
            return generation.title()
    return str(target)


def gpus_for(
    targets: Collection[Target], vendors: Iterable[str], arm_host: bool
) -> tuple[Gpu, ...]:
    """Return the GPUs, present and future, on which to judge code built for `targets`.

    Only GPUs of `vendors` are returned. Jetsons are included if `arm_host` is true, which means
    that the code may run on a machine with an Arm CPU.
    """
    gpus: list[Gpu] = []
    vendors = set(vendors)
    if NVIDIA in vendors:
        gpus += _nvidia_gpus_for(targets, arm_host)
    if AMD in vendors:
        gpus += _amd_gpus_for(targets)
    return tuple(gpus)


def _nvidia_gpus_for(targets: Collection[Target], arm_host: bool) -> list[Gpu]:
    """Return NVIDIA's GPUs, with placeholders for future ones. `arm_host` adds the Jetsons."""
    present = set(CAPABILITIES) - INTEGRATED
    if arm_host:
        present |= INTEGRATED - _WITHOUT_PRODUCT
    present |= {target.number for target in targets} & _WITHOUT_PRODUCT
    # If a major has only Jetsons, its future members are taken to be Jetsons too.
    majors = {number // 10 for number in (*present, NEXT_MAJOR)}
    future = [number for number in FUTURE if number // 10 in majors]
    return [Gpu(NVIDIA, number) for number in sorted((*present, *future))]


def _amd_gpus_for(targets: Collection[Target]) -> list[Gpu]:
    """Return AMD's known GPUs, plus any GPU that `targets` name, such as gfx90a:xnack-."""
    gpus = {Gpu(AMD, processor_number(name)) for name in PROCESSORS}
    for target in targets:
        if target.vendor != AMD:
            continue
        for number in target.processors:
            gpus.add(Gpu(AMD, number))
            gpus.add(Gpu(AMD, number, target.features))
    return sorted(gpus)


def spell_targets(targets: Iterable[Target]) -> str:
    """Return the targets as text for a message: "sm_80, sm_90", or "no device code" if empty."""
    return ", ".join(map(str, targets)) or "no device code"


def listed_ids(gpus: Iterable[Gpu]) -> tuple[str, ...]:
    """Return the ids of `gpus`, such as "8.6", leaving out the GPUs that reports hide."""
    return tuple(gpu.id for gpu in gpus if gpu.is_listed)


KNOWN_GPUS = (
    *(Gpu(NVIDIA, number) for number in CAPABILITIES),
    *(Gpu(AMD, processor_number(processor)) for processor in PROCESSORS),
)
