"""No edit gives eu-elflint more to complain of, whichever tools have been at the file before."""

import shutil

import pytest
from support.hosts import lint
from support.images import notes
from support.loader import registered_targets
from support.programs import run, tool
from support.wheels import FIXTURES, fixture, make_wheel

pytestmark = pytest.mark.tools

LIBRARIES = ["plain.so", "gold.so", "lld.so", "mold.so", "relr.so", "patched.so", "rdc.so"]
OTHERS = ["program", "program_pie", "aarch64.so", "musl.so", "hip.so", "padded.so"]
PATCHES = [["--set-rpath", "$ORIGIN/" + "long/" * 60], ["--add-needed", "libdl.so.2"]]


@pytest.mark.parametrize("patches", [0, 1, 2])
@pytest.mark.parametrize("name", LIBRARIES + OTHERS)
def test_an_edit_adds_no_complaint_and_loses_no_note(slim, tmp_path, name, patches):
    path = tmp_path / name
    shutil.copy(FIXTURES / name, path)
    for words in PATCHES[:patches]:
        run(tool("patchelf"), *words, path)
    tag = "py3-none-linux_" + ("aarch64" if name == "aarch64.so" else "x86_64")
    arch = "gfx942" if name == "hip.so" else "8.0"
    result = slim(make_wheel(tmp_path, {name: path.read_bytes()}, tag=tag), arch=arch)
    assert len(result.after[name]) < path.stat().st_size - 30_000
    assert lint(result.extract(name)) <= lint(path)
    assert notes(result.after[name]) == notes(path.read_bytes())
    again = slim(result.output, arch=arch)
    assert (again.after, again.report.left_alone) == (result.after, {})


@pytest.mark.parametrize("order", [("strip", "patchelf"), ("patchelf", "patchelf")])
@pytest.mark.parametrize("name", LIBRARIES)
def test_later_tools_keep_it_loading(slim, name, order):
    path = slim({name: fixture(name)}, arch="8.0").extract(name)
    expected = registered_targets(path)
    for program, words in zip(order, PATCHES, strict=True):
        run(tool(program), *(words if program == "patchelf" else ["--strip-all"]), path)
        assert registered_targets(path) == expected
