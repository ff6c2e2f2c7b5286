"""Lists of GPUs and targets, in the spellings of nvcc, CMake, PyTorch, ROCm and shops."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from wheelslim.errors import InputError
from wheelslim.gpu.targets import (
    AMD,
    CAPABILITIES,
    NEWEST,
    NVIDIA,
    PROCESSORS,
    Gpu,
    Target,
    amd_target,
    processor_number,
)

_NUMBER = re.compile(
    r"(?P<prefix>sm_?|compute_?)?(?:(?P<major>\d{1,2})\.(?P<minor>\d)|(?P<number>\d{2,3}))"
    r"(?P<suffix>[af]?)(?P<mode>-real|-virtual|\+ptx)?"
)
_RTX_CARD = re.compile(r"((?:rtx[2-5]|gtx1)0)[5-9]0(?:ti|super)?")
_ALIASES = {
    "a10g": 86, "a16": 86, "a2": 86, "a800": 80, "h20": 90, "h800": 90, "l20": 89, "b100": 100,
    "orin": 87, "thor": 110, "xavier": 72, "rtxpro6000": 120, "rtx2050": 86,
}  # fmt: skip
# As PyTorch reads them in TORCH_CUDA_ARCH_LIST.
_GENERATIONS = {
    "maxwell": "5.0 5.2+PTX", "pascal": "6.0 6.1+PTX", "volta": "7.0+PTX", "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX", "ada": "8.9+PTX", "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
}  # fmt: skip
# What nvidia-smi and shops put around a name, as in "NVIDIA A100-SXM4-80GB".
_TRIMMINGS = re.compile(
    r"\b(?:nvidia|tesla|geforce|amd|instinct|radeon)\s+(?=[a-z])"
    r"|[\s-](?:\d+gb|hbm\d?e?|pcie|sxm\d?|nvl)\b",
    re.IGNORECASE,
)
_LONGEST_NAME = 5  # words


def _squeeze(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


_BY_NAME = {
    name: gpu
    for gpu in (
        *(Gpu(NVIDIA, number) for number in CAPABILITIES),
        *(Gpu(AMD, processor_number(processor)) for processor in PROCESSORS),
    )
    for name in gpu.names.split(", ")
    if name
} | {alias.upper(): Gpu(NVIDIA, number) for alias, number in _ALIASES.items()}
_NAMED = {_squeeze(name): gpu for name, gpu in _BY_NAME.items()}


@dataclass(frozen=True)
class Entry:
    """One item of a list. It can be read as a GPU to serve, or as targets to drop."""

    text: str
    gpu: Gpu
    real: bool = True
    virtual: bool = False
    suffix: str = ""
    exact: bool = False  # sm_90 names one target, where 90 also covers 90a

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPU, or with a family or generic target, the family."""
        vendor, number, features = self.gpu
        if vendor == AMD:
            members = Target(AMD, number, suffix=self.suffix).processors
            return tuple(Gpu(AMD, member, features) for member in members)
        later = [n for n in CAPABILITIES if n > number and n // 10 == self.gpu.family]
        return (self.gpu, *(Gpu(NVIDIA, n) for n in later if self.suffix == "f"))

    def names(self, target: Target) -> bool:
        return (
            (target.vendor, target.number) == self.gpu[:2]
            and (self.virtual if target.virtual else self.real)
            and (target.suffix == self.suffix or not (self.exact or self.suffix))
            and set(self.gpu.features) <= set(target.features)
        )


def parse_list(value: str | Iterable[str | int | float]) -> tuple[Entry, ...]:
    text = value if isinstance(value, str) else ",".join(map(str, value))
    entries: list[Entry] = []
    for group in re.split(r"[,;]", text):
        words = _TRIMMINGS.sub("", group).split()
        while words:
            words[:1] = _GENERATIONS.get(words[0].lower(), words[0]).split()
            count, entry = _first_entry(words)
            entries.append(entry)
            del words[:count]
    if not entries:
        raise InputError("the list of architectures is empty")
    return tuple(entries)


def _first_entry(words: list[str]) -> tuple[int, Entry]:
    # Names such as "RTX 4090" hold spaces, so try the longest run of words first.
    for count in range(min(_LONGEST_NAME, len(words)), 0, -1):
        text = " ".join(words[:count])
        card = _RTX_CARD.fullmatch(key := _squeeze(text))
        joins_numbers = any(a.isdigit() and b.isdigit() for a, b in pairwise(words[:count]))
        if not joins_numbers and (gpu := _NAMED.get(key) or _NAMED.get(card[1] if card else "")):
            return count, Entry(text, gpu, exact=gpu.vendor == AMD)
    word = words[0]
    if entry := _numbered(word):
        return 1, entry
    if target := amd_target(word.lower()):
        gpu = Gpu(AMD, target.number, target.features)
        return 1, Entry(word, gpu, suffix=target.suffix, exact=True)
    known = {_squeeze(name): name for name in (*_BY_NAME, *map(str.title, _GENERATIONS))}
    close = difflib.get_close_matches(_squeeze(word), known, n=1)
    guess = f"Did you mean {known[close[0]]}? " if close else ""
    raise InputError(
        f"{word!r} is not a known GPU or architecture",
        hint=f"{guess}Examples: A100, 8.6, sm_90a, compute_90, 80-real, 8.0+PTX, gfx942.",
    )


def _numbered(word: str) -> Entry | None:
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
    return Entry(word, gpu, not only_virtual, only_virtual or both, match["suffix"], bool(prefix))
