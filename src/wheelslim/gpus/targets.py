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

INTEGRATED = frozenset(number for number, chip in CAPABILITIES.items() if chip.is_integrated)
# With no known product, a capability counts only where something is built for it.
_UNPLACED = frozenset(number for number, chip in CAPABILITIES.items() if not chip.names)
NEWEST = max(CAPABILITIES)
NEXT_MAJOR = (NEWEST // 10 + 1) * 10
# Stand-ins for GPUs not made yet: a later minor of each recent major, and a later major.
FUTURE = (*range(OLDEST_GROWING_MAJOR * 10 + 9, NEXT_MAJOR, 10), NEXT_MAJOR)


def processor_number(processor: str) -> int:
    """gfx90a as 0x90a, which sorts processors by age."""
    return int(processor.removeprefix("gfx"), 16)


class Gpu(NamedTuple):
    vendor: str
    number: int  # 86 for capability 8.6, 0x90a for gfx90a
    features: tuple[str, ...] = ()  # AMD modes such as "xnack-"; one not given may be either

    @property
    def id(self) -> str:
        if self.vendor == AMD:
            return ":".join((f"gfx{self.number:x}", *self.features))
        if self.is_future and self.number in FUTURE:
            return f"{self.number // 10}.x" if self.number < NEXT_MAJOR else "future"
        return f"{self.number // 10}.{self.number % 10}"

    @property
    def is_future(self) -> bool:
        return self.vendor == NVIDIA and self.number not in CAPABILITIES

    @property
    def is_listed(self) -> bool:
        """Reports show one stand-in for future GPUs. The others only keep slices alive."""
        return self.vendor == AMD or self.number not in (*_UNPLACED, *FUTURE[:-1])

    @property
    def chip(self) -> Chip:
        if self.vendor == AMD:
            return PROCESSORS.get(f"gfx{self.number:x}", Chip(""))
        return CAPABILITIES.get(self.number, Chip("GPUs not made yet"))

    @property
    def names(self) -> str:
        return self.chip.names

    @property
    def family(self) -> int:
        return self.number // (16 if self.vendor == AMD else 10)

    def includes(self, other: Gpu) -> bool:
        """Whether `other` is this GPU, in a mode that this leaves open or also names."""
        same_chip = (self.vendor, self.number) == (other.vendor, other.number)
        return same_chip and set(self.features) <= set(other.features)

    def __str__(self) -> str:
        return f"{self.names} ({self.id})" if self.names else self.id


class Target(NamedTuple):
    vendor: str
    number: int  # as Gpu.number; for a generic AMD target, its oldest processor
    virtual: bool = False  # it is compiled when it is loaded: PTX, Tile IR or SPIR-V
    suffix: str = ""  # "a" or "f"; for a generic AMD target or SPIR-V, its name
    features: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.vendor == AMD:
            return ":".join((self.suffix or f"gfx{self.number:x}", *self.features))
        return f"{'compute' if self.virtual else 'sm'}_{self.number}{self.suffix}"

    @property
    def processors(self) -> tuple[int, ...]:
        """The AMD processors that run this target's machine code. SPIR-V has none."""
        if self.virtual:
            return ()
        return tuple(map(processor_number, GENERIC[self.suffix])) if self.suffix else (self.number,)


def amd_target(target_id: str) -> Target | None:
    """Read a target id such as gfx90a:xnack-. None if it is not understood."""
    if target_id == SPIRV:
        return Target(AMD, 0, virtual=True, suffix=SPIRV)
    processor, *features = target_id.split(":")
    if not all(feature[:-1].isalpha() and feature[-1] in "+-" for feature in features):
        return None
    modes = tuple(sorted(features))
    if processor in GENERIC:
        return Target(AMD, processor_number(GENERIC[processor][0]), False, processor, modes)
    digits = processor.removeprefix("gfx")
    if digits != processor and 3 <= len(digits) <= 4 and set(digits) <= set("0123456789abcdef"):
        return Target(AMD, processor_number(processor), features=modes)
    return None


def parse_target(label: str) -> Target | None:
    """The target that is spelt so, such as sm_90a. None if it is not understood."""
    if match := re.fullmatch(r"(sm|compute)_(\d{2,3})([af]?)", label):
        return Target(NVIDIA, int(match[2]), match[1] == "compute", match[3])
    return amd_target(label)


def generation_of(target: Target) -> str:
    """As in "Hopper". An AMD target, or one of no known generation, stands for itself."""
    capability = f"{target.number // 10}.{target.number % 10}"
    for name, members in GENERATIONS.items() if target.vendor == NVIDIA else ():
        if capability in members.replace("+PTX", "").split():
            return name.partition("+")[0].title()
    return str(target)


def gpus_for(
    targets: Collection[Target], vendors: Iterable[str], arm_host: bool
) -> tuple[Gpu, ...]:
    """Every GPU, present or future, that could be asked to run code with these targets."""
    found: list[Gpu] = []
    vendors = set(vendors)
    if NVIDIA in vendors:
        present = [
            n for n in CAPABILITIES if n not in INTEGRATED or (arm_host and n not in _UNPLACED)
        ]
        present += {target.number for target in targets} & _UNPLACED
        # A major that only Jetsons belong to has no future on other hosts either.
        majors = {number // 10 for number in (*present, NEXT_MAJOR)}
        future = [number for number in FUTURE if number // 10 in majors]
        found += [Gpu(NVIDIA, number) for number in sorted((*present, *future))]
    if AMD in vendors:
        amd = [target for target in targets if target.vendor == AMD]
        plain = {Gpu(AMD, processor_number(name)) for name in PROCESSORS}
        plain |= {Gpu(AMD, number) for target in amd for number in target.processors}
        moded = {Gpu(AMD, n, target.features) for target in amd for n in target.processors}
        found += sorted(plain | moded)
    return tuple(found)


def spell_targets(targets: Iterable[Target]) -> str:
    """A list of targets, for a message."""
    return ", ".join(map(str, targets)) or "no device code"


def listed_ids(gpus: Iterable[Gpu]) -> tuple[str, ...]:
    """The ids of those GPUs that reports list."""
    return tuple(gpu.id for gpu in gpus if gpu.is_listed)


KNOWN_GPUS = (
    *(Gpu(NVIDIA, number) for number in CAPABILITIES),
    *(Gpu(AMD, processor_number(processor)) for processor in PROCESSORS),
)
