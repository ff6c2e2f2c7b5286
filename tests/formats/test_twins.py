"""Two cubins get the same fingerprint only if they are twins: the same code for two targets."""

import pytest
from support.fatbins import slices
from support.synthetic import code, make_cubin, patched
from support.twins import DIFFERENCES, cubin_for
from support.wheels import fixture

from wheelslim.formats.cuda import cubin
from wheelslim.formats.cuda.twins import identify, may_be_twins


@pytest.mark.parametrize("abi", [7, 8])
@pytest.mark.parametrize(("target", "fallback"), [((89,), (86,)), ((90, "a"), (90,))])
def test_twins_have_the_same_code_digest(target, fallback, abi):
    one, other = cubin_for(*target, abi=abi), cubin_for(*fallback, abi=abi)
    assert identify(one).code == identify(other).code
    assert (identify(one) == identify(other)) == (target[0] == fallback[0])
    assert may_be_twins(len(one), len(other))


@pytest.mark.parametrize("kind", DIFFERENCES)
def test_anything_else_is_a_difference(kind):
    assert identify(cubin_for(90, "a", **DIFFERENCES[kind])) != identify(cubin_for(90))


def test_another_major_is_no_fallback():
    assert identify(cubin_for(90)).code != identify(cubin_for(89)).code


@pytest.mark.parametrize(
    "content",
    [b"", code("junk"), make_cubin([]), cubin_for(89)[:-9], patched(cubin_for(89), 18, b"\x3e")],
    ids=["empty", "no ELF file", "unknown ABI", "cut", "host code"],
)
def test_what_is_not_understood_has_no_digest(content):
    assert identify(content) is None


def test_stripping_keeps_the_digest_of_a_real_cubin():
    content = next(s for s in slices(fixture("lineinfo.so"))[0] if s.target[:2] == "sm").content
    stripped = cubin.strip_debug(content, cubin.read_tables(content))
    assert len(stripped) < len(content)
    assert identify(stripped) == identify(content) is not None


def test_cubins_of_very_different_sizes_are_not_twins():
    assert may_be_twins(13_507_936, 13_509_472)
    assert not may_be_twins(1_000_000, 1_020_000)
