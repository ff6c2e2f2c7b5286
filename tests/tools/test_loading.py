"""Slimmed libraries go on working with the loaders and tools that meet them later."""

import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support.loader import registered_targets
from support.programs import run, tool
from support.samples import fixture_wheel, unpack
from support.wheels import FIXTURES, fixture, make_wheel

import wheelslim

pytestmark = pytest.mark.tools

LIBRARIES = ["gold.so", "lld.so", "mold.so", "relr.so", "patched.so", "padded.so"]
PROGRAMS = ["program", "program_pie"]
EDITS = {
    "untouched": [],
    "patchelf": [
        ["patchelf", "--set-rpath", "$ORIGIN/" + "long/" * 60],
        ["patchelf", "--add-needed", "libdl.so.2"],
    ],
    "strip": [["strip", "--strip-all"]],
}
OPENER = """
#include <dlfcn.h>
#include <stdio.h>
#include "fatbin.h"

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW);
    if (!library) return puts(dlerror()), 1;
    int (*answer)(void) = dlsym(library, "fixture_answer");
    const struct wrapper *(*get)(int) = dlsym(library, "fixture_wrapper");
    printf("%d", answer());
    for (int index = 0; get(index); ++index) {
        if (!is_sound(get(index))) return 1;
        int slices = 0;
        for (const struct slice *at = 0; (at = next_slice(get(index)->fatbin, at));) ++slices;
        printf(" %d", slices);
    }
}
"""


class Slimmed(NamedTuple):
    original: Path
    wheel: str
    file: Path


@pytest.fixture(scope="module", params=LIBRARIES + PROGRAMS)
def slimmed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading")
    wheel = fixture_wheel(folder, request.param)
    report = wheelslim.repair(wheel, arch="A100", wheel_dir=folder / "out")
    # Code has the address of padded.so's first fatbin, so all of its old length stays loaded.
    staying = len(fixture("kernels.fatbin")) if request.param == "padded.so" else 0
    assert report.installed_after - staying < (report.installed_before - staying) / 2
    return Slimmed(wheel, report.output, unpack(report.output, folder) / request.param)


@pytest.mark.parametrize("edit", EDITS)
def test_it_still_loads_or_runs(slimmed, edit):
    path = Path(shutil.copy(slimmed.file, ".")).resolve()
    for program, *words in EDITS[edit]:
        run(tool(program), *words, path)
    if path.name in PROGRAMS:
        assert run(path) == "fatbin 0: 1 slices\nfatbin 1: 1 slices\n"
    else:
        assert registered_targets(path) == [["sm_80"], ["sm_80"]]


def test_auditwheel_gives_the_same_verdict(slimmed):
    def verdict(wheel):
        out = run(sys.executable, "-m", "auditwheel", "show", wheel)
        return re.findall(r"manylinux_\w+|GLIBC_[\w.]+", out)

    assert sorted(verdict(slimmed.wheel)) == sorted(verdict(slimmed.original)) != []


def test_musl_loads_it(tmp_path):
    Path("opener.c").write_text(OPENER)
    run(tool("musl-gcc"), f"-I{FIXTURES.parent / 'src'}", "opener.c", "-o", "opener")
    output = wheelslim.repair(fixture_wheel("dist", "musl.so"), arch="A100").output
    assert run("./opener", FIXTURES / "musl.so") == "42 3 3"
    assert run("./opener", unpack(output, tmp_path) / "musl.so") == "42 1 1"


@pytest.mark.parametrize("name", ["debug.so", "patched.so", "host_zdebug.so"])
def test_gdb_finds_the_saved_debug_info_by_build_id(tmp_path, name):
    output = wheelslim.repair(fixture_wheel("dist", name), debug_dir="debug").output
    library = unpack(output, tmp_path) / name

    def line_of(path, folder):
        setting = f"set debug-file-directory {tmp_path / folder}"
        words = ["-nx", "-batch", "-iex", setting, "-ex", "info line fixture_answer", path]
        return run(tool("gdb"), *words, DEBUGINFOD_URLS="")

    assert "No line number" in line_of(library, "elsewhere")
    assert line_of(library, "debug") == line_of(FIXTURES / name, "elsewhere")
    assert line_of(library, "debug").startswith("Line ")


def test_wine_loads_a_slimmed_dll(tmp_path):
    # With a debug link behind it, the DWARF is not last.
    link = f"--add-gnu-debuglink={FIXTURES / 'host.so'}"
    run(tool("x86_64-w64-mingw32-objcopy"), link, FIXTURES / "windows_debug.dll", "linked.dll")
    stripped = {
        "last.dll": fixture("windows_debug.dll"),
        "amid.dll": Path("linked.dll").read_bytes(),
    }
    files = {f"demo/{n}": data for n, data in {**stripped, "a.dll": fixture("windows.dll")}.items()}
    wheel = make_wheel(Path("dist"), files, tag="py3-none-win_amd64")
    folder = unpack(wheelslim.repair(wheel, arch="90").output, tmp_path)
    settings = {
        "WINEPREFIX": str(tmp_path / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",  # no downloads, no menu entries
    }
    out = run(tool("wine"), FIXTURES / "windows_loader.exe", folder / "a.dll", **settings)
    assert re.findall(r"fatbin \d: (.*)", out) == ["compute_90 sm_90"] * 2
    for name in stripped:
        assert ".debug_" not in run(tool("x86_64-w64-mingw32-objdump"), "-h", folder / name)
        assert "fixture_answer" in run(tool("x86_64-w64-mingw32-nm"), folder / name)
        out = run(tool("wine"), FIXTURES / "windows_loader.exe", folder / name, **settings)
        assert re.findall(r"fatbin \d: (.*)", out) == ["sm_90"] * 2
    shutil.rmtree(tmp_path / "wine", ignore_errors=True)  # it is large
