"""Lists of GPUs and targets, in the spellings of nvcc, CMake, PyTorch, ROCm and shops."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

from wheelslim.errors import InputError
from wheelslim.gpus.table import AMD, CAPABILITIES, GENERATIONS, NVIDIA, PRODUCT_LINES
from wheelslim.gpus.targets import FUTURE, KNOWN_GPUS, NEWEST, NEXT_MAJOR, Gpu, Target, amd_target

_NUMBER = re.compile(
    r"(?P<prefix>sm_?|compute_?)?(?:(?P<major>\d{1,2})\.(?P<minor>\d)|(?P<number>\d{2,3}))"
    r"(?P<suffix>[af]?)(?P<mode>-real|-virtual|\+ptx)?"
)
# nvcc's sets. all-major also has a toolkit's oldest GPU, and both have PTX for GPUs to come.
_SETS = {
    "all": (*CAPABILITIES, *FUTURE),
    "all-major": (*(n for n in CAPABILITIES if n % 10 == 0 or n in (35, 75)), NEXT_MAJOR),
}
# The parts of nvcc's flags that name no code: in arch=compute_80,code=sm_80 no PTX is kept.
_NVCC_SYNTAX = re.compile(
    r"(?<![\w-])(?:--?(?:gencode|generate-code)\b=?"
    r"|arch=compute_\d+[af]?(?=,\s*code=)|code=|--?(?:arch|gpu-architecture)[=\s]\s*(?=all))",
    re.IGNORECASE,
)
_NATIVE = re.compile(r"(?<![\w-])(?:--?(?:arch|gpu-architecture)[=\s]\s*)?native(?![\w+-])", re.I)
_QUOTING = re.compile(r"""[\[\]"'\\]""")
_LONGEST_NAME = 5  # words
BY_NAME = {
    name: gpu
    for gpu in KNOWN_GPUS
    for name in f"{gpu.names}, {gpu.chip.aliases}".split(", ")
    if name
}
# What surrounds a name without telling capabilities apart, as in "NVIDIA A100-SXM4-80GB".
_TRIMMINGS = re.compile(
    r"\b(?:nvidia|(?<!\+)tesla|geforce|amd|instinct|radeon|quadro(?=\s+g[pv]))\s+(?=[a-z])"
    r"|\b(?:ai\s+)?pro\s+(?=[rvw]\d{3})"
    r"|[\s-](?:\d+\s?gb|(?<=gh200\s)\d+g|hbm\d?e?|pcie|sxm\d?|nvl|3e|sff|generation|edition"
    r"|server|workstation|laptop|embedded|gpu|with|max-q|design)\b"
    r"|\s\((?:pascal|nvgpu)\)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ArchSpec:
    """One item of a list. It can be read as a GPU to serve, or as targets to drop."""

    text: str
    gpu: Gpu
    real: bool = True
    virtual: bool = False
    suffix: str = ""
    exact: bool = False  # sm_90 names one target, where 90 also covers 90a
    optional: bool = False  # from "all": it counts only if the wheel serves its GPU

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPU, or with a family or generic target, the family."""
        vendor, number, features = self.gpu
        if vendor == AMD:
            members = Target(AMD, number, self.virtual, self.suffix).processors
            return tuple(Gpu(AMD, member, features) for member in members)
        later = [n for n in CAPABILITIES if n > number and n // 10 == self.gpu.family]
        return (self.gpu, *(Gpu(NVIDIA, n) for n in later if self.suffix == "f"))

    def names(self, target: Target) -> bool:
        """Whether dropping this entry drops the target."""
        return (
            (target.vendor, target.number) == self.gpu[:2]
            and (self.virtual if target.virtual else self.real)
            and (target.suffix == self.suffix or not (self.exact or self.suffix))
            and set(self.gpu.features) <= set(target.features)
        )


# The GPUs of this machine. A configuration file is checked whole, also for commands and machines
# that have no use for them, so they are looked up later, by `resolve_native_gpus`.
NATIVE = ArchSpec("native", Gpu("", 0))


def parse_list(value: str | Iterable[str | int | float]) -> tuple[ArchSpec, ...]:
    """The specs of a list, given as one text or as its items."""
    text = value if isinstance(value, str) else ",".join(map(str, value))
    if not _NATIVE.search(text):
        return _parse(text)
    others = _NATIVE.sub("", text)
    return *(_parse(others) if re.search(r"\w", others) else ()), NATIVE


def _parse(text: str) -> tuple[ArchSpec, ...]:
    specs: list[ArchSpec] = []
    for group in re.split(r"[,;]", _NVCC_SYNTAX.sub("", _QUOTING.sub("", text))):
        words = trimmed(group).split()
        while words:
            if numbers := _SETS.get(words[0].lower()):
                word = words.pop(0)
                specs += (ArchSpec(word, Gpu(NVIDIA, n), optional=True) for n in numbers)
                continue
            words[:1] = GENERATIONS.get(words[0].lower(), words[0]).split()
            count, spec = _first_spec(words)
            specs.append(spec)
            del words[:count]
    if not specs:
        raise InputError("the list of architectures is empty")
    return tuple(specs)


def without_unserved(specs: Iterable[ArchSpec], served: Collection[Gpu]) -> tuple[ArchSpec, ...]:
    """The specs that count for a wheel which serves these GPUs."""
    return tuple(spec for spec in specs if not spec.optional or spec.gpu in served)


def _first_spec(words: list[str]) -> tuple[int, ArchSpec]:
    # Names such as "RTX 4090" hold spaces, so try the longest run of words first.
    for count in range(min(_LONGEST_NAME, len(words)), 0, -1):
        text = " ".join(words[:count])
        joins_numbers = any(a.isdigit() and b.isdigit() for a, b in pairwise(words[:count]))
        if not joins_numbers and (gpu := gpu_named(text)):
            return count, ArchSpec(text, gpu, exact=gpu.vendor == AMD)
    word = words[0]
    if spec := _numbered(word):
        return 1, spec
    if target := amd_target(word.lower()):
        gpu = Gpu(AMD, target.number, target.features)
        return 1, ArchSpec(word, gpu, not target.virtual, target.virtual, target.suffix, exact=True)
    names = ("native", *BY_NAME, *map(str.title, GENERATIONS))
    known = {squeezed(name): name for name in names}
    close = difflib.get_close_matches(squeezed(word), known, n=1)
    guess = f"Did you mean {known[close[0]]}? " if close else ""
    raise InputError(
        f"{word!r} is not a known GPU or architecture",
        hint=f"{guess}Examples: A100, 8.6, sm_90a, compute_90, 80-real, 8.0+PTX, gfx942.",
    )


def _numbered(word: str) -> ArchSpec | None:
    match = _NUMBER.fullmatch(word.lower())
    if not match or (match["prefix"] and match["mode"]):
        return None
    number = int(match["number"] or match["major"] + match["minor"])
    if number not in CAPABILITIES and not NEWEST < number < 200:
        return None
    prefix, mode = match["prefix"] or "", match["mode"]
    only_virtual = prefix.startswith("compute") or mode == "-virtual"
    both = mode == "+ptx" or not (prefix or mode or match["major"])
    gpu = Gpu(NVIDIA, number)
    return ArchSpec(
        word, gpu, not only_virtual, only_virtual or both, match["suffix"], bool(prefix)
    )


class Intent(IntEnum):
    """What --arch says about one GPU."""

    GIVEN_UP = 0
    THROUGH_PTX = 1  # only PTX was asked for it: worth a warning, but no refusal
    KEPT = 2


def intent_for(gpu: Gpu, arch: Sequence[ArchSpec]) -> Intent:
    """What the list `arch` means for `gpu`. A vendor that it does not name keeps all its GPUs."""
    specs = [spec for spec in arch if spec.gpu.vendor == gpu.vendor]
    naming = [spec for spec in specs if any(named.includes(gpu) for named in spec.gpus)]
    if not specs or any(spec.real for spec in naming):
        return Intent.KEPT
    by_ptx = naming or any(spec.virtual and gpu.number > spec.gpu.number for spec in specs)
    return Intent.THROUGH_PTX if by_ptx else Intent.GIVEN_UP


def squeezed(name: str) -> str:
    """A name in lower case, without spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]", "", name.lower())


_BY_SQUEEZED_NAME = {squeezed(name): gpu for name, gpu in BY_NAME.items()}


def trimmed(text: str) -> str:
    """The text without brands, memory sizes, form factors and editions."""
    return _TRIMMINGS.sub("", text)


def gpu_named(name: str) -> Gpu | None:
    """The GPU with this trimmed name, if there is one."""
    key = squeezed(name)
    lines = (Gpu(NVIDIA, number) for pattern, number in PRODUCT_LINES if re.fullmatch(pattern, key))
    return _BY_SQUEEZED_NAME.get(key) or next(lines, None)
