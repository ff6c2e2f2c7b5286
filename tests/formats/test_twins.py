"""Twins share a digest, and nothing else does."""

import pytest
from support.fatbins import slices
from support.synthetic import code, make_cubin, patched
from support.twins import DIFFERENCES, cubin_for
from support.wheels import fixture

from wheelslim.formats.cuda import cubin
from wheelslim.formats.cuda.twins import has_empty_kernel, may_be_twins, twin_digest


@pytest.mark.parametrize("abi", [7, 8])
@pytest.mark.parametrize(("target", "fallback"), [((89,), (86,)), ((90, "a"), (90,))])
def test_twins(target, fallback, abi):
    one, other = cubin_for(*target, abi=abi), cubin_for(*fallback, abi=abi)
    assert twin_digest(one) == twin_digest(other) is not None
    assert may_be_twins(len(one), len(other))


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_anything_else_is_a_difference(kind):
    assert twin_digest(cubin_for(89, **DIFFERENCES[kind])) != twin_digest(cubin_for(86))


def test_another_major_is_no_fallback():
    assert twin_digest(cubin_for(90)) != twin_digest(cubin_for(89))


@pytest.mark.parametrize(
    "content",
    [b"", code("junk"), make_cubin([]), cubin_for(89)[:-9], patched(cubin_for(89), 18, b"\x3e")],
    ids=["empty", "no ELF file", "unknown ABI", "cut", "host code"],
)
def test_what_is_not_understood_has_no_digest(content):
    assert twin_digest(content) is None


def test_stripping_keeps_the_digest_of_a_real_cubin():
    content = next(s for s in slices(fixture("lineinfo.so"))[0] if s.target[:2] == "sm").content
    stripped = cubin.strip_debug(content, cubin.read_tables(content))
    assert len(stripped) < len(content)
    assert twin_digest(stripped) == twin_digest(content) is not None


def test_sizes_rule_some_out():
    assert may_be_twins(13_507_936, 13_509_472)
    assert not may_be_twins(1_000_000, 1_020_000)


@pytest.mark.parametrize(
    ("kernel", "found"),
    [
        (b"_ZN3cub11EmptyKernelIvEEvv", True),
        (b"_ZN3cub17CUB_300001_SM_8906detail11EmptyKernelIvEEvv", True),
        (b"_Z16voxel_empty_fillPf", False),
    ],
)
def test_cubs_empty_kernel(kernel, found):
    assert has_empty_kernel(cubin_for(89, kernel=kernel)) == found
