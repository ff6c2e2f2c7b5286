"""GPUs, and the targets that device code is compiled for."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

NVIDIA, AMD = "nvidia", "amd"

CAPABILITIES = {
    30: "K10", 32: "Jetson TK1", 35: "K20, K40", 37: "K80",
    50: "M10, GTX 750", 52: "M40, M60, GTX 900", 53: "Jetson Nano, Jetson TX1",
    60: "P100", 61: "P40, P4, GTX 10", 62: "Jetson TX2",
    70: "V100", 72: "Jetson Xavier", 75: "T4, RTX 20",
    80: "A100, A30", 86: "A10, A40, RTX A6000, RTX 30", 87: "Jetson Orin", 88: "",
    89: "L4, L40, L40S, RTX 40", 90: "H100, H200, GH200",
    100: "B200, GB200", 101: "Jetson Thor on CUDA 12", 103: "B300, GB300", 107: "Rubin",
    110: "Jetson Thor", 120: "RTX 50, RTX PRO Blackwell", 121: "GB10",
}  # fmt: skip
# Chips that exist only beside an Arm host, and may not share cubins with their major.
INTEGRATED = frozenset({32, 53, 62, 72, 87, 88, 101, 110})
_UNPLACED = 88  # nvcc knows it, but no product is known: it counts wherever it is built for
NEWEST = max(CAPABILITIES)
NEXT_MAJOR = (NEWEST // 10 + 1) * 10
# Stand-ins for GPUs not made yet: a later minor of each recent major, and a later major.
FUTURE = (*range(99, NEXT_MAJOR, 10), NEXT_MAJOR)

PROCESSORS = {
    "gfx900": "MI25", "gfx906": "MI50, MI60", "gfx908": "MI100", "gfx90a": "MI210, MI250, MI250X",
    "gfx942": "MI300X, MI300A, MI325X", "gfx950": "MI350X, MI355X",
    "gfx1030": "RX 6800, RX 6900, W6800", "gfx1100": "RX 7900, W7900", "gfx1101": "RX 7800",
    "gfx1102": "RX 7600", "gfx1200": "RX 9060", "gfx1201": "RX 9070",
}  # fmt: skip
GENERIC = {
    "gfx9-generic": ("gfx900", "gfx902", "gfx904", "gfx906", "gfx909", "gfx90c"),
    "gfx9-4-generic": ("gfx942", "gfx950"),
    "gfx10-1-generic": ("gfx1010", "gfx1011", "gfx1012", "gfx1013"),
    "gfx10-3-generic": tuple(f"gfx103{stepping}" for stepping in range(7)),
    "gfx11-generic": (*(f"gfx110{n}" for n in range(4)), *(f"gfx115{n}" for n in range(5))),
    "gfx11-7-generic": ("gfx1170", "gfx1171", "gfx1172"),
    "gfx12-generic": ("gfx1200", "gfx1201"),
    "gfx12-5-generic": ("gfx1250", "gfx1251"),
    "gfx13-generic": ("gfx1310",),
}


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
        return self.vendor == AMD or self.number not in (_UNPLACED, *FUTURE[:-1])

    @property
    def names(self) -> str:
        if self.vendor == AMD:
            return PROCESSORS.get(f"gfx{self.number:x}", "")
        return CAPABILITIES.get(self.number, "GPUs not made yet")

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
    virtual: bool = False  # PTX
    suffix: str = ""  # "a" or "f"; for a generic AMD target, its name
    features: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.vendor == AMD:
            return ":".join((self.suffix or f"gfx{self.number:x}", *self.features))
        return f"{'compute' if self.virtual else 'sm'}_{self.number}{self.suffix}"

    @property
    def processors(self) -> tuple[int, ...]:
        """The AMD processors that run this target."""
        return tuple(map(processor_number, GENERIC[self.suffix])) if self.suffix else (self.number,)


def amd_target(target_id: str) -> Target | None:
    """Read a target id such as gfx90a:xnack-. None if it is not understood."""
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


def gpus_for(
    targets: Collection[Target], vendors: Iterable[str], arm_host: bool
) -> tuple[Gpu, ...]:
    """Every GPU, present or future, that could be asked to run code with these targets."""
    found: list[Gpu] = []
    vendors = set(vendors)
    if NVIDIA in vendors:
        present = [n for n in CAPABILITIES if n not in INTEGRATED or (arm_host and n != _UNPLACED)]
        present += {target.number for target in targets if target.number == _UNPLACED}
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
