"""Facts about GPUs and drivers, which the planner and the verifier both read.

To add an NVIDIA GPU, add a row to `CAPABILITIES`. For a new generation, also add a row to
`GENERATIONS`. For a new release of CUDA, extend the `DRIVER_BY_` tables.
"""

from __future__ import annotations

from typing import NamedTuple

NVIDIA = "nvidia"
AMD = "amd"


class Chip(NamedTuple):
    """One NVIDIA compute capability, or one AMD processor."""

    names: str  # the products that reports name; empty if no product is known
    driver: int = 0  # the oldest driver branch that supports the chip; 0 if too old to matter
    aliases: str = ""  # other product names that a user may give
    is_common: bool = False  # widely used, so suggestions for a smaller wheel drop it last
    is_integrated: bool = False  # a Jetson: it needs an Arm CPU, and may need cubins of its own


# NVIDIA's compute capabilities. 86 stands for 8.6.
CAPABILITIES = {
    30: Chip("K10"),
    32: Chip("Jetson TK1", is_integrated=True),
    35: Chip("K20, K40", 0, "K20C, K20M, K40C, K40M, GTX TITAN, GTX TITAN Black, GTX TITAN Z"),
    37: Chip("K80"),
    50: Chip("M10, GTX 750"),
    52: Chip("M40, M60, GTX 900", 0, "M4, M6, GTX TITAN X"),
    53: Chip("Jetson Nano, Jetson TX1", is_integrated=True),
    60: Chip("P100", 0, "GP100"),
    61: Chip("P40, P4, GTX 10", 0, "P6, TITAN X, TITAN Xp"),
    62: Chip("Jetson TX2", is_integrated=True),
    70: Chip("V100", 384, "V100S, GV100, TITAN V"),
    72: Chip("Jetson Xavier", 0, "Xavier", is_integrated=True),  # has other driver numbers
    75: Chip("T4, RTX 20", 410, "T4G, TITAN RTX", is_common=True),
    80: Chip("A100, A30", 450, "A800", is_common=True),
    86: Chip("A10, A40, RTX A6000, RTX 30", 455, "A10G, A16, A2", is_common=True),
    87: Chip("Jetson Orin", 470, "Orin", is_integrated=True),
    88: Chip("", 470, is_integrated=True),  # only nvcc knows it
    89: Chip("L4, L40, L40S, RTX 40", 520, "L2, L20", is_common=True),
    90: Chip("H100, H200, GH200", 520, "H20, H800", is_common=True),
    100: Chip("B200, GB200", 570, "B100"),
    101: Chip("Jetson Thor on CUDA 12", 570, is_integrated=True),
    103: Chip("B300, GB300", 575),
    107: Chip("Rubin", 615),
    110: Chip("Jetson Thor", 580, "Thor", is_integrated=True),
    120: Chip("RTX 50, RTX PRO Blackwell", 570),
    121: Chip("GB10", 575),
}
OLDEST_GROWING_MAJOR = 9  # major versions from this one up may still get new capabilities
# The capabilities that each generation's name stands for in PyTorch's TORCH_CUDA_ARCH_LIST.
GENERATIONS = {
    "kepler": "3.5+PTX", "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX", "maxwell+tegra": "5.3", "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX", "volta+tegra": "7.2", "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX", "ampere+tegra": "8.7", "ada": "8.9+PTX", "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX", "blackwell+tegra": "11.0", "rubin": "10.7+PTX",
}  # fmt: skip
_MODEL = r"[5-9]0(?:ti)?(?:super)?(?:d(?:v2)?)?"
# The capability of each product line. A pattern is matched against a name in lower case without
# spaces, and the first match counts.
PRODUCT_LINES = (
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

# AMD's processors.
PROCESSORS = {
    "gfx900": Chip("MI25"),
    "gfx906": Chip("MI50, MI60"),
    "gfx908": Chip("MI100"),
    "gfx90a": Chip("MI210, MI250, MI250X", is_common=True),
    "gfx942": Chip("MI300X, MI300A, MI325X", is_common=True),
    "gfx950": Chip("MI350X, MI355X"),
    "gfx1030": Chip("RX 6800, RX 6900, W6800", 0, "RX 6800 XT, RX 6900 XT, RX 6950 XT, V620"),
    "gfx1100": Chip(
        "RX 7900, W7900, W7800", 0, "RX 7900 XTX, RX 7900 XT, RX 7900 GRE, RX 7900M", is_common=True
    ),
    "gfx1101": Chip("RX 7800", 0, "RX 7800 XT, RX 7700, RX 7700 XT, W7700, V710"),
    "gfx1102": Chip("RX 7600", 0, "RX 7600 XT, W7600, W7500"),
    "gfx1200": Chip("RX 9060", 0, "RX 9060 XT"),
    "gfx1201": Chip("RX 9070, R9700", 0, "RX 9070 XT, RX 9070 GRE"),
}
# AMD's generic targets, each with the processors that run it.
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
# The target of SPIR-V, which AMD's runtime compiles for any GPU that has no code of its own.
SPIRV = "amdgcnspirv"

# The oldest driver that reads zstd slices: its branch, and its full version.
ZSTD_DRIVER = 550
ZSTD_DRIVER_EXACT = (550, 54, 14)
# The oldest driver that reads what nvcc --concat writes. This is inferred: the cuobjdump of
# CUDA 13.2 reads such slices, and that of 13.1 refuses them.
CONCAT_DRIVER = 595
# The oldest driver that loads the cubins of each major version of CUDA.
DRIVER_BY_TOOLKIT = {9: 384, 10: 410, 11: 450, 12: 525, 13: 580}
# The branch that came with each release of CUDA, and so the first that has its new functions.
DRIVER_BY_RELEASE = {
    (11, 0): 450, (11, 1): 455, (11, 2): 460, (11, 3): 465, (11, 4): 470, (11, 5): 495,
    (11, 6): 510, (11, 7): 515, (11, 8): 520,
    (12, 0): 525, (12, 1): 530, (12, 2): 535, (12, 3): 545, (12, 4): 550, (12, 5): 555,
    (12, 6): 560, (12, 8): 570, (12, 9): 575,
    (13, 0): 580, (13, 1): 590, (13, 2): 595, (13, 3): 610, (13, 4): 615,
    (13, 5): 616,  # a lower bound: its branch is unknown, but comes after 615
}  # fmt: skip
# PTX needs the driver of its own toolkit release, not only of that major version.
DRIVER_BY_PTX_VERSION = {
    (6, 0): 384, (6, 3): 410, (6, 4): 418, (6, 5): 440,
    (7, 0): 450, (7, 1): 455, (7, 2): 460, (7, 3): 465, (7, 4): 470, (7, 5): 495, (7, 6): 510,
    (7, 7): 515, (7, 8): 520,
    (8, 0): 525, (8, 1): 530, (8, 2): 535, (8, 3): 545, (8, 4): 550, (8, 5): 555, (8, 6): 565,
    (8, 7): 570, (8, 8): 575,
    (9, 0): 580, (9, 1): 590, (9, 2): 595, (9, 3): 610, (9, 4): 615,
    (9, 5): DRIVER_BY_RELEASE[13, 5],
}  # fmt: skip
