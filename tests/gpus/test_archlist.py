"""The spellings of architecture lists."""

import pytest

from wheelslim import InputError
from wheelslim.gpus.archlist import parse_list, without_unserved
from wheelslim.gpus.table import NVIDIA
from wheelslim.gpus.targets import Gpu


def read(value):
    return [
        e.gpu.id + e.suffix + {(1, 0): "", (0, 1): " ptx", (1, 1): " both"}[e.real, e.virtual]
        for e in parse_list(value)
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sm_80", ["8.0"]),
        ("SM_80", ["8.0"]),
        ("compute_90", ["9.0 ptx"]),
        ("8.6", ["8.6"]),
        ("12.0", ["12.0"]),
        ("90", ["9.0 both"]),
        ("90a", ["9.0a both"]),
        ("9.0a", ["9.0a"]),
        ("sm_100F", ["10.0f"]),
        ("80-real;90-virtual", ["8.0", "9.0 ptx"]),
        ("7.5 8.0+PTX", ["7.5", "8.0 both"]),
        ("t4,A100; h100", ["7.5", "8.0", "9.0"]),
        ("RTX 4090 RTX A6000 L4", ["8.9", "8.6", "8.9"]),
        (" ,8.0;; ", ["8.0"]),
        (["8.0", 90, 8.6], ["8.0", "9.0 both", "8.6"]),
        ("gfx942;GFX90A:xnack-", ["gfx942", "gfx90a:xnack-"]),
        ("MI300X", ["gfx942"]),
        ("Blackwell", ["10.0", "10.3", "12.0", "12.1 both"]),
        ("RTX PRO Blackwell", ["12.0"]),
        ("Tesla T4, NVIDIA A100-SXM4-80GB, NVIDIA H100 80GB HBM3", ["7.5", "8.0", "9.0"]),
        ("NVIDIA GeForce RTX 4090; AMD Instinct MI300X", ["8.9", "gfx942"]),
        ("Rubin", ["10.7 both"]),
        ("Kepler Kepler+Tesla Ampere+Tegra;Blackwell+Tegra", ["3.5 both", "3.7", "8.7", "11.0"]),
        ("arch=compute_80,code=sm_86", ["8.6"]),
        ("-gencode arch=compute_80,code=[sm_80,compute_80]", ["8.0", "8.0 ptx"]),
        (r"-gencode=arch=compute_90a,code=\"sm_90a,compute_90a\" T4", ["9.0a", "9.0a ptx", "7.5"]),
        (
            "--generate-code 'arch=compute_75,code=sm_75' -gencode arch=compute_80,code=sm_80",
            ["7.5", "8.0"],
        ),
        (["-gencode", "arch=compute_80", "code=compute_80"], ["8.0 ptx"]),
    ],
)
def test_each_spelling_is_understood(text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        " ; ",
        "sm_",
        "8",
        "sm_81",
        "80b",
        "sm_80-real",
        "8.0+",
        "gfx",
        "gfx90a:",
        "natively",
        "arch=compute_80",
        "RTX 2000",
        "nvidia",
        "80GB",
    ],
)
def test_nonsense_is_refused(text):
    with pytest.raises(InputError):
        parse_list(text)


def test_a_near_miss_gets_a_suggestion():
    with pytest.raises(InputError, match="H1000") as caught:
        parse_list("H1000")
    assert "H100?" in caught.value.hint


def test_a_family_stands_for_its_later_members():
    assert [gpu.id for gpu in parse_list("100f")[0].gpus] == ["10.0", "10.1", "10.3", "10.7"]


@pytest.mark.parametrize(
    ("text", "numbers"),
    [("RTX 20 80 90", [75, 80, 90]), ("RTX 2050", [86]), ("Ampere;Hopper", [80, 86, 90])],
)
def test_a_name_of_several_words_does_not_take_in_the_next_item(text, numbers):
    assert [entry.gpu.number for entry in parse_list(text)] == numbers


PRODUCTS = {
    "12.0": """NVIDIA RTX PRO 6000 Blackwell, NVIDIA RTX PRO 6000 Blackwell Server Edition,
        NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition, RTX PRO 6000,
        NVIDIA RTX PRO 4000 Blackwell SFF Edition, NVIDIA GeForce RTX 5090 D,
        NVIDIA RTX PRO 500 Blackwell Generation Laptop GPU""",
    "9.0": "NVIDIA H100 NVL, NVIDIA H100 PCIe, NVIDIA GH200 480GB, GH200 144G HBM3e, H20-3e",
    "8.9": """NVIDIA RTX 6000 Ada Generation, RTX 5000 Ada, NVIDIA RTX 4000 SFF Ada Generation,
        NVIDIA GeForce RTX 4070 Ti SUPER, NVIDIA GeForce RTX 4060 Laptop GPU""",
    "8.7": "Orin (nvgpu)",
    "8.6": "NVIDIA RTX A5000, NVIDIA RTX A2000 12GB, NVIDIA GeForce RTX 3050 Ti Laptop GPU",
    "7.5": """NVIDIA GeForce GTX 1660 SUPER, GTX 1660, Quadro RTX 6000, NVIDIA TITAN RTX,
        NVIDIA T1000 8GB, GeForce RTX 2070 with Max-Q Design""",
    "7.0": "NVIDIA TITAN V, Quadro GV100, Tesla V100S-PCIE-32GB",
    "6.1": "NVIDIA TITAN Xp, NVIDIA TITAN X (Pascal), Quadro P4000, GeForce GTX 1060 6GB",
    "5.2": "GeForce GTX TITAN X, GeForce GTX 980 Ti, Quadro M6000 24GB",
}


@pytest.mark.parametrize("capability", PRODUCTS)
def test_a_product_is_one_gpu(capability):
    for name in PRODUCTS[capability].split(","):
        assert read(name) == [capability], name


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("all", [80, 86, 90, 130]),
        ("-arch=all-major", [80, 90, 130]),
        ("ALL-MAJOR T4", [80, 90, 130, 75]),
    ],
)
def test_all_stands_for_the_gpus_that_are_served(text, numbers):
    served = [Gpu(NVIDIA, number) for number in (80, 86, 90, 130)]
    assert [entry.gpu.number for entry in without_unserved(parse_list(text), served)] == numbers


@pytest.mark.parametrize(
    ("name", "processor"),
    [
        ("AMD Radeon RX 7900 XTX", "gfx1100"),
        ("RX 9070 XT", "gfx1201"),
        ("Radeon PRO W7800", "gfx1100"),
        ("AMD Radeon AI PRO R9700", "gfx1201"),
    ],
)
def test_radeons_by_name(name, processor):
    assert [spec.gpu.id for spec in parse_list(name)] == [processor]
