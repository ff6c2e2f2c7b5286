"""Parse the lists of GPUs and targets that options such as --arch take.

A list may use the spellings of nvcc (sm_90a), CMake (80-real), PyTorch (8.0+PTX) and ROCm (gfx942),
and product names (RTX 4090).
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

from wheelslim.errors import InputError
from wheelslim.gpus.table import AMD, CAPABILITIES, GENERATIONS, NVIDIA, PRODUCT_LINES
from wheelslim.gpus.targets import FUTURE, KNOWN_GPUS, NEWEST, NEXT_MAJOR, Gpu, Target, amd_target

# An NVIDIA architecture by number, as in 8.6, 86, sm_90a, compute_90, 80-real or 8.0+ptx.
_NUMBER = re.compile(
    r"(?P<prefix>sm_?|compute_?)?(?:(?P<major>\d{1,2})\.(?P<minor>\d)|(?P<number>\d{2,3}))"
    r"(?P<suffix>[af]?)(?P<mode>-real|-virtual|\+ptx)?"
)
_IMPLAUSIBLE_CAPABILITY = 200  # a number from here up is a typing error, and no future GPU
_OLDEST_OF_TOOLKITS = (35, 75)  # the oldest GPUs of CUDA 11 and 13, which all-major includes
# What nvcc's -arch=all and -arch=all-major stand for. Both include PTX for future GPUs.
_NVCC_SETS = {
    "all": (*CAPABILITIES, *FUTURE),
    "all-major": (
        *(number for number in CAPABILITIES if number % 10 == 0 or number in _OLDEST_OF_TOOLKITS),
        NEXT_MAJOR,
    ),
}
# The parts of nvcc's flags to ignore. For example, arch=compute_80,code=sm_80 means only sm_80.
_NVCC_SYNTAX = re.compile(
    r"(?<![\w-])(?:--?(?:gencode|generate-code)\b=?"
    r"|arch=compute_\d+[af]?(?=,\s*code=)|code=|--?(?:arch|gpu-architecture)[=\s]\s*(?=all))",
    re.IGNORECASE,
)
_NATIVE = re.compile(r"(?<![\w-])(?:--?(?:arch|gpu-architecture)[=\s]\s*)?native(?![\w+-])", re.I)
_QUOTING = re.compile(r"""[\[\]"'\\]""")
_MAX_WORDS_IN_NAME = 5
# The words to ignore in a product name, so that "NVIDIA A100-SXM4-80GB" becomes "A100".
_MARKETING_WORDS = re.compile(
    r"\b(?:nvidia|(?<!\+)tesla|geforce|amd|instinct|radeon|quadro(?=\s+g[pv]))\s+(?=[a-z])"
    r"|\b(?:ai\s+)?pro\s+(?=[rvw]\d{3})"
    r"|[\s-](?:\d+\s?gb|(?<=gh200\s)\d+g|hbm\d?e?|pcie|sxm\d?|nvl|3e|sff|generation|edition"
    r"|server|workstation|laptop|embedded|gpu|with|max-q|design)\b"
    r"|\s\((?:pascal|nvgpu)\)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ArchSpec:
    """One item of a list of architectures, such as "H100", "sm_90a" or "8.0+PTX".

    For --arch and --require, the item means GPUs that must work, which the property `gpus` lists.
    For --drop-arch, it means targets to remove, which the method `names` matches.
    """

    text: str  # as the user wrote it
    gpu: Gpu
    real: bool = True  # the item names machine code, as sm_90 does
    virtual: bool = False  # the item names PTX or SPIR-V, as compute_90 does
    suffix: str = ""  # as in `Target`
    exact: bool = False  # the suffix has to match: sm_90 is exact, while 90 also covers 90a
    optional: bool = False  # ignore the item if the wheel has no code for its GPU, as for "all"

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPUs that this item names.

        Most items name one GPU. A family target such as sm_100f, or a generic AMD target, names
        several.
        """
        vendor, number, features = self.gpu
        if vendor == AMD:
            processors = Target(AMD, number, self.virtual, self.suffix).processors
            return tuple(Gpu(AMD, processor, features) for processor in processors)
        if self.suffix != "f":
            return (self.gpu,)
        later = [Gpu(NVIDIA, n) for n in CAPABILITIES if n > number and n // 10 == self.gpu.family]
        return (self.gpu, *later)

    def names(self, target: Target) -> bool:
        """Return whether this item matches `target`, so that --drop-arch would drop its slices."""
        if (target.vendor, target.number) != (self.gpu.vendor, self.gpu.number):
            return False
        names_kind = self.virtual if target.virtual else self.real
        if not names_kind:
            return False
        if (self.exact or self.suffix) and target.suffix != self.suffix:
            return False
        return set(self.gpu.features) <= set(target.features)


# A placeholder for the word "native", which `resolve_native_gpus` later replaces with this
# machine's GPUs. Parsing must not look them up: the whole configuration file is parsed for every
# command, also on machines without a GPU.
NATIVE = ArchSpec("native", Gpu("", 0))


def parse_list(value: str | Iterable[str | int | float]) -> tuple[ArchSpec, ...]:
    """Parse a list of GPUs and targets, given as one string or as separate items.

    Raise `InputError` if the list is empty or an item is not known.
    """
    text = value if isinstance(value, str) else ",".join(map(str, value))
    if not _NATIVE.search(text):
        return _parse(text)
    others = _NATIVE.sub("", text)
    if not re.search(r"\w", others):
        return (NATIVE,)
    return (*_parse(others), NATIVE)


def _parse(text: str) -> tuple[ArchSpec, ...]:
    """Parse a list that does not contain the word "native"."""
    text = _QUOTING.sub("", text)
    text = _NVCC_SYNTAX.sub("", text)
    specs: list[ArchSpec] = []
    for phrase in re.split(r"[,;]", text):
        words = _MARKETING_WORDS.sub("", phrase).split()
        specs += _parse_words(words)
    if not specs:
        raise InputError("the list of architectures is empty")
    return tuple(specs)


def _parse_words(words: list[str]) -> Iterator[ArchSpec]:
    """Yield the items of a list that is separated by spaces, such as "8.0 RTX 4090 hopper"."""
    while words:
        first = words[0]
        if numbers := _NVCC_SETS.get(first.lower()):
            yield from (ArchSpec(first, Gpu(NVIDIA, number), optional=True) for number in numbers)
            words = words[1:]
            continue
        if capabilities := GENERATIONS.get(first.lower()):
            words = capabilities.split() + words[1:]
        word_count, spec = _first_spec(words)
        yield spec
        words = words[word_count:]


def _first_spec(words: list[str]) -> tuple[int, ArchSpec]:
    """Parse the item that `words` start with. Return its number of words, and the item."""
    # Names such as "RTX 4090" hold spaces, so try the longest run of words first.
    for count in range(min(_MAX_WORDS_IN_NAME, len(words)), 0, -1):
        if any(left.isdigit() and right.isdigit() for left, right in pairwise(words[:count])):
            continue  # "RTX 40 90" is two items, and not an RTX 4090
        name = " ".join(words[:count])
        if gpu := _gpu_named(name):
            return count, ArchSpec(name, gpu, exact=gpu.vendor == AMD)
    spec = _parse_nvidia_number(words[0]) or _parse_amd_target(words[0])
    if not spec:
        raise _unknown_item_error(words[0])
    return 1, spec


def _parse_nvidia_number(word: str) -> ArchSpec | None:
    """Parse an item such as 8.6, sm_90a or 80-real. Return None if `word` has another form."""
    match = _NUMBER.fullmatch(word.lower())
    if not match:
        return None
    prefix = match["prefix"] or ""
    mode = match["mode"]
    if prefix and mode:
        return None
    number = int(match["number"] or match["major"] + match["minor"])
    if number not in CAPABILITIES and not NEWEST < number < _IMPLAUSIBLE_CAPABILITY:
        return None
    only_virtual = prefix.startswith("compute") or mode == "-virtual"
    # CMake reads a bare 86 as the cubin and the PTX, while PyTorch reads 8.6 as only the cubin.
    is_bare_number = not (prefix or mode or match["major"])
    return ArchSpec(
        word,
        Gpu(NVIDIA, number),
        real=not only_virtual,
        virtual=only_virtual or is_bare_number or mode == "+ptx",
        suffix=match["suffix"],
        exact=bool(prefix),
    )


def _parse_amd_target(word: str) -> ArchSpec | None:
    """Parse an item such as gfx90a:xnack-. Return None if `word` has another form."""
    target = amd_target(word.lower())
    if not target:
        return None
    return ArchSpec(
        word,
        Gpu(AMD, target.number, target.features),
        real=not target.virtual,
        virtual=target.virtual,
        suffix=target.suffix,
        exact=True,
    )


def _unknown_item_error(word: str) -> InputError:
    """Return the error for an item that is not known. Its hint suggests a similar name."""
    generations = [name.title() for name in GENERATIONS]
    known = {_normalized(name): name for name in ("native", *_GPU_BY_NAME, *generations)}
    similar = difflib.get_close_matches(_normalized(word), known, n=1)
    guess = f"Did you mean {known[similar[0]]}? " if similar else ""
    return InputError(
        f"{word!r} is not a known GPU or architecture",
        hint=f"{guess}Examples: A100, 8.6, sm_90a, compute_90, 80-real, 8.0+PTX, gfx942.",
    )


def without_unserved(specs: Iterable[ArchSpec], served: Collection[Gpu]) -> tuple[ArchSpec, ...]:
    """Remove the optional items of `specs` whose GPU the input has no code for.

    An item is optional if it comes from a word such as "all", and so was not named by the user.
    `served` lists the GPUs that the input has code for.
    """
    return tuple(spec for spec in specs if not spec.optional or spec.gpu in served)


class Intent(IntEnum):
    """Whether the list given to --arch asks to keep a GPU working."""

    GIVEN_UP = 0  # the list leaves the GPU out
    THROUGH_PTX = 1  # the list covers the GPU only with PTX; losing it is a warning, not an error
    KEPT = 2


def intent_for(gpu: Gpu, arch: Sequence[ArchSpec]) -> Intent:
    """Return whether --arch asks to keep `gpu`, to keep only PTX for it, or to give it up.

    `arch` is the value of --arch. If it names only NVIDIA GPUs, all AMD GPUs are kept, and the
    reverse.
    """
    same_vendor = [spec for spec in arch if spec.gpu.vendor == gpu.vendor]
    if not same_vendor:
        return Intent.KEPT
    naming_gpu = [spec for spec in same_vendor if any(named.includes(gpu) for named in spec.gpus)]
    if any(spec.real for spec in naming_gpu):
        return Intent.KEPT
    has_older_ptx = any(spec.virtual and spec.gpu.number < gpu.number for spec in same_vendor)
    if naming_gpu or has_older_ptx:
        return Intent.THROUGH_PTX
    return Intent.GIVEN_UP


def _normalized(name: str) -> str:
    """Return a name in lower case, without spaces, hyphens or underscores."""
    return re.sub(r"[\s_-]", "", name.lower())


def _index_gpus_by_name() -> dict[str, Gpu]:
    """Map each product name and alias in the table of GPUs to its GPU."""
    by_name = {}
    for gpu in KNOWN_GPUS:
        for name in f"{gpu.names}, {gpu.chip.aliases}".split(", "):
            if name:
                by_name[name] = gpu
    return by_name


_GPU_BY_NAME = _index_gpus_by_name()
_GPU_BY_NORMALIZED_NAME = {_normalized(name): gpu for name, gpu in _GPU_BY_NAME.items()}


def _gpu_named(name: str) -> Gpu | None:
    """Return the GPU with a product name such as "A100" or "RTX 4090", or None if it is unknown."""
    key = _normalized(name)
    if key in _GPU_BY_NORMALIZED_NAME:
        return _GPU_BY_NORMALIZED_NAME[key]
    for pattern, number in PRODUCT_LINES:
        if re.fullmatch(pattern, key):
            return Gpu(NVIDIA, number)
    return None
