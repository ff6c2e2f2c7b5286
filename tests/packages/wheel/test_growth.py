"""A sound wheel never grows."""

import math
import sys

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice, targets
from support.programs import run, tool
from support.synthetic import code, fatbin_of


def repeating(content, count):
    """Return fatbins whose sm_80 and sm_90 slices are all equal, so that they deflate very well."""
    return [make_fatbin([make_slice("sm_80", content), make_slice("sm_90", content)])] * count


FATBINS = repeating(code("repeat", 20_000), 12)
GROWERS = {
    "unwrapped": make_library(FATBINS, unwrapped=range(1, len(FATBINS))),
    "tiny": b"".join(repeating(b"ab" * 4000, 200)),
}


@pytest.mark.parametrize("kind", GROWERS)
@pytest.mark.parametrize(
    "options", [{"arch": "8.0"}, {"drop_arch": "sm_90", "allow_gpu_loss": True}]
)
def test_an_edit_that_would_grow_the_wheel_is_not_made(slim, kind, options):
    result = slim(
        {"a.so": GROWERS[kind], "b.fatbin": fatbin_of("sm_80", "sm_90", size=64)}, **options
    )
    assert result.report.size_after <= result.report.size_before
    assert not any("correcting faults" in text for text in result.report.warnings)


def test_the_report_says_why_and_other_libraries_still_shrink(slim):
    files = {"a.so": GROWERS["unwrapped"], "b.fatbin": fatbin_of("sm_80", "sm_90")}
    result = slim(files, arch="8.0")
    assert result.after["a.so"] == files["a.so"]
    assert "would make the zipped wheel larger" in str(result.report.to_dict())
    assert targets(result.after["b.fatbin"]) == [["sm_80"]]


@pytest.fixture(scope="module")
def nearly_a_bomb(slim):
    library = make_library([fatbin_of("sm_90", size=2**21), fatbin_of("sm_80")], unwrapped=[1])
    return slim({"a.so": library, "zeros": bytes(63 * 2**20)}, arch="8.0")


def test_a_wheel_is_padded_no_further_than_pypi_demands(nearly_a_bomb):
    needed = math.ceil(sum(map(len, nearly_a_bomb.after.values())) / 50)
    assert needed <= nearly_a_bomb.report.size_after < needed + 5


@pytest.mark.tools
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_installers_read_a_padded_member(nearly_a_bomb, tmp_path, installer):
    uv = [tool("uv"), "--no-cache", "pip", "install", "--python", sys.executable]
    command = uv if installer == "uv" else [sys.executable, "-m", "pip", "install"]
    run(*command, "--no-index", "--target", "site", nearly_a_bomb.output)
    assert (tmp_path / "site/zeros").read_bytes() == nearly_a_bomb.after["zeros"]
