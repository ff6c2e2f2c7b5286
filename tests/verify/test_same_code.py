"""The verifier's own proofs of twins and of stripped PTX."""

import pytest
from support.edits import edited, refused, sm, verify, without
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.twins import DIFFERENCES, OBSTACLES, PTX, STRIPPED_PTX, cubin_for

from wheelslim.verify.same.content import fingerprint


def twins(*targets, codec="raw", **more):
    """A fatbin of twins. `codec` is that of the first."""
    return make_fatbin(
        make_slice(
            f"sm_{target}",
            cubin_for(int(target.rstrip("a")), target.lstrip("0123456789"), **more),
            "raw" if index else codec,
        )
        for index, target in enumerate(targets)
    )


@pytest.mark.parametrize("abi", [7, 8])
@pytest.mark.parametrize(
    ("held", "gone", "asked", "message"),
    [
        ("86 89", "sm_89", {}, "L4 .* sm_89"),
        ("86 89", "sm_89", {"arch": sm(89)}, "L4 .* sm_89"),
        ("120 121a", "sm_121a", {}, "GB10"),
        ("86 89", "sm_86", {}, "A10 .* sm_86"),
        ("89 90", "sm_90", {}, "H100"),
        ("90 90a", "sm_90a", {}, ""),
        ("120 120a", "sm_120a", {}, ""),
        ("120 120a", "sm_120", {}, "GB10"),
        ("86 87", "sm_87", {"arch": sm(87)}, "Orin"),
    ],
)
def test_which_twins_may_go(held, gone, asked, message, abi):
    library = make_library([twins(*held.split(), abi=abi)])
    with refused(message):
        verify(library, without(library, *gone.split()), **asked)


@pytest.mark.parametrize("difference", [*DIFFERENCES.values(), {"made_from": 80}])
def test_a_cubin_that_differs_is_no_twin(difference):
    other = make_slice("sm_90a", cubin_for(90, "a", **difference))
    fatbins = [twins("90", "90a"), make_fatbin([make_slice("sm_90", cubin_for(90)), other])]
    library = make_library(fatbins)
    with refused("H100 .* would not load the sm_90a"):
        verify(library, without(library, "sm_90a"))


def test_equal_bytes_under_another_capability_are_no_twin():
    library = make_library([make_fatbin(make_slice(n, cubin_for(86)) for n in ("sm_86", "sm_89"))])
    with refused("L4"):
        verify(library, without(library, "sm_89"))


def test_the_fallback_needs_no_newer_driver():
    library = make_library([twins("90", "90a", codec="zstd")])
    verify(library, without(library, "sm_90a"), min_driver=(550,))
    with refused("newer driver"):
        verify(library, without(library, "sm_90a"))


def test_a_stray_fatbin_keeps_its_twins():
    fatbin = twins("90", "90a")
    with refused("no option allows"):
        verify(fatbin, without(fatbin, "sm_90a"))


def verify_ptx(old, new, codec="raw", **asked):
    library = make_library([make_fatbin([make_slice("compute_80", old)])])
    verify(library, edited(library, lambda *_: make_slice("compute_80", new, codec)), **asked)


@pytest.mark.parametrize("codec", ["raw", "zstd"])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_ptx_may_lose_its_line_information(codec, line_end):
    old, new = (text.replace(b"\n", line_end) for text in (PTX, STRIPPED_PTX))
    verify_ptx(old, new, codec)
    assert fingerprint(old) == fingerprint(new)
    with refused("content of a compute_80"):
        verify_ptx(old, new, codec, strip="none")


@pytest.mark.parametrize(
    "damage",
    [
        (b"\tret;\n", b""),
        (b"\t.local .align 4 .b8 depot[4];\n", b""),
        (b"\tret;", b"\t.loc 1 2 0\n\tret;"),
        (b"\0", b""),
    ],
    ids=["a statement", ".local", ".loc without .file", "the final NUL"],
)
def test_ptx_may_lose_nothing_else(damage):
    with refused("content of a compute_80"):
        verify_ptx(PTX, STRIPPED_PTX.replace(*damage), "zstd")


@pytest.mark.parametrize("kind", OBSTACLES)
def test_line_information_that_is_needed_stays(kind):
    old, new = (text.replace(*OBSTACLES[kind]) for text in (PTX, STRIPPED_PTX))
    lines = new.splitlines(keepends=True)
    careless = b"".join(
        line for line in lines if not line.lstrip().startswith((b".loc ", b".file"))
    )
    for attempt in (new, careless):
        assert fingerprint(old) != fingerprint(attempt)
        with refused("content of a compute_80"):
            verify_ptx(old, attempt)
