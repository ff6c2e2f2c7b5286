"""GPUs by their product names, as nvidia-smi and shops print them."""

from __future__ import annotations

import re

from wheelslim.gpus.targets import AMD, CAPABILITIES, NVIDIA, PROCESSORS, Gpu, processor_number

_ALIASES = {
    "A10G": 86, "A16": 86, "A2": 86, "A800": 80, "H20": 90, "H800": 90, "L2": 89, "L20": 89,
    "B100": 100, "V100S": 70, "T4G": 75, "M4": 52, "M6": 52, "P6": 61, "K20C": 35, "K20M": 35,
    "K40C": 35, "K40M": 35, "GP100": 60, "GV100": 70, "Orin": 87, "Thor": 110, "Xavier": 72,
    "GTX TITAN": 35, "GTX TITAN Black": 35, "GTX TITAN Z": 35, "GTX TITAN X": 52,
    "TITAN X": 61, "TITAN Xp": 61, "TITAN V": 70, "TITAN RTX": 75,
}  # fmt: skip
BY_NAME = {
    name: gpu
    for gpu in (
        *(Gpu(NVIDIA, number) for number in CAPABILITIES),
        *(Gpu(AMD, processor_number(processor)) for processor in PROCESSORS),
    )
    for name in gpu.names.split(", ")
    if name
} | {alias: Gpu(NVIDIA, number) for alias, number in _ALIASES.items()}

_MODEL = r"[5-9]0(?:ti)?(?:super)?(?:d(?:v2)?)?"
# Product lines, as patterns of squeezed names. The first that matches counts.
_LINES = (
    (r"rtxpro\d{3,4}d?(?:blackwell)?", 120),
    (r"rtx\d{3,4}ada", 89),
    (r"rtxa\d{3,4}", 86),
    (r"(?:quadro)?rtx[34568]000", 75),
    (r"rtx2050", 86),
    (rf"rtx20{_MODEL}", 75),
    (rf"rtx30{_MODEL}", 86),
    (rf"rtx40{_MODEL}", 89),
    (rf"rtx50{_MODEL}", 120),
    (rf"gtx16(?:30|{_MODEL})?", 75),
    (rf"gtx10{_MODEL}|gt1030", 61),
    (r"gtx9[5-8]0(?:ti)?|gtx9[78]0m", 52),
    (r"gtx750ti|gtx9[56]0m", 50),
    (r"(?:quadro)?t(?:[4-6][05]0|1[02]00|2000)", 75),
    (r"(?:quadro)?p(?:[4-6][02]0|[1-6][02]00)", 61),
    (r"(?:quadro)?m[2456]000", 52),
)
# What surrounds a name without telling capabilities apart, as in "NVIDIA A100-SXM4-80GB".
_TRIMMINGS = re.compile(
    r"\b(?:nvidia|(?<!\+)tesla|geforce|amd|instinct|radeon|quadro(?=\s+g[pv]))\s+(?=[a-z])"
    r"|[\s-](?:\d+\s?gb|(?<=gh200\s)\d+g|hbm\d?e?|pcie|sxm\d?|nvl|3e|sff|generation|edition"
    r"|server|workstation|laptop|embedded|gpu|with|max-q|design)\b"
    r"|\s\((?:pascal|nvgpu)\)",
    re.IGNORECASE,
)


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
    lines = (Gpu(NVIDIA, number) for pattern, number in _LINES if re.fullmatch(pattern, key))
    return _BY_SQUEEZED_NAME.get(key) or next(lines, None)
