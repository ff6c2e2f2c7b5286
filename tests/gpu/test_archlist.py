"""The spellings of architecture lists."""

import pytest

from wheelslim import InputError
from wheelslim.gpu.archlist import parse_list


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
    ],
)
def test_spelling(text, expected):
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
        "native",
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
def test_names_do_not_swallow_their_neighbours(text, numbers):
    assert [entry.gpu.number for entry in parse_list(text)] == numbers
