"""The verifier's own proofs of twins and of stripped PTX."""

import pytest
from support.edits import edited, refused, sm, verify, without
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.twins import DIFFERENCES, OBSTACLES, PTX, STRIPPED_PTX, cubin_for
from support.verifying import verify_wheel
from support.wheels import make_wheel

from wheelslim.verify.request import Claims, LibraryRequest
from wheelslim.verify.same.content import fingerprint

EMPTY_KERNEL = b"_ZN3cub11EmptyKernelIvEEvv"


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
        ("86 89", "sm_89", {}, ""),
        ("80 86 89", "sm_86 sm_89", {}, ""),
        ("86 89", "sm_89", {"require": sm(89), "arch": sm(89), "keep_unreachable": True}, ""),
        ("86 89", "sm_89", {"keep_unreachable": True}, ""),
        ("86 89", "sm_89", {"keep_twins": True}, "L4 .* sm_89"),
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


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_a_cubin_that_differs_is_no_twin(kind):
    other = make_slice("sm_89", cubin_for(89, **DIFFERENCES[kind]))
    fatbins = [twins("86", "89"), make_fatbin([make_slice("sm_86", cubin_for(86)), other])]
    library = make_library(fatbins)
    with refused("L4 .* would not load the sm_89"):
        verify(library, without(library, "sm_89"))


def test_a_twin_of_a_cubin_that_the_gpu_does_not_fall_back_to():
    between = make_slice("sm_86", cubin_for(86, kernel=b"other"))
    held = [make_slice("sm_80", cubin_for(80)), between, make_slice("sm_89", cubin_for(89))]
    library = make_library([make_fatbin(held)])
    with refused("L4"):
        verify(library, without(library, "sm_89"))


def test_the_fallback_needs_no_newer_driver():
    library = make_library([twins("86", "89", codec="zstd")])
    verify(library, without(library, "sm_89"), min_driver=(550,))
    with refused("newer driver"):
        verify(library, without(library, "sm_89"))


def test_a_stray_fatbin_keeps_its_twins():
    fatbin = twins("86", "89")
    with refused("none was to go"):
        verify(fatbin, without(fatbin, "sm_89"))


@pytest.mark.parametrize(("fatbins", "message"), [([0, 1], ""), ([1], ""), ([0], "CUB")])
def test_cubs_empty_kernel_goes_only_with_its_whole_target(fatbins, message):
    library = make_library([twins("86", "89", kernel=EMPTY_KERNEL), twins("86", "89")])
    with refused(message):
        verify(library, without(library, "sm_89", fatbins=fatbins))


@pytest.mark.parametrize("other", [None, LibraryRequest(), LibraryRequest(excluded=True)])
@pytest.mark.parametrize(("target", "message"), [("86", ""), ("89", r"a\.so: .*CUB")])
def test_the_rule_for_cub_spans_the_wheel(other, target, message):
    library = make_library([twins("86", "89", kernel=EMPTY_KERNEL)])
    files = {"a.so": library, "b.so": make_library([twins(target)])}
    old, new = (
        make_wheel("in", files),
        make_wheel("out", files | {"a.so": without(library, "sm_89")}),
    )
    claims = Claims(examined=frozenset({"b.so"} if other else ()))
    with refused(message):
        verify_wheel(old, new, claims, exclude=["b.so"] if other and other.excluded else [])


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
