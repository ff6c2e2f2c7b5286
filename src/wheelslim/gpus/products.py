"""GPUs by their product names, as nvidia-smi and shops print them."""

from __future__ import annotations

import re

from wheelslim.gpus.table import NVIDIA, PRODUCT_LINES
from wheelslim.gpus.targets import KNOWN_GPUS, Gpu

BY_NAME = {
    name: gpu
    for gpu in KNOWN_GPUS
    for name in f"{gpu.names}, {gpu.chip.aliases}".split(", ")
    if name
}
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
    lines = (Gpu(NVIDIA, number) for pattern, number in PRODUCT_LINES if re.fullmatch(pattern, key))
    return _BY_SQUEEZED_NAME.get(key) or next(lines, None)
