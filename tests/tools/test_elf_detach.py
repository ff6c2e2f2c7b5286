"""Detached libraries with real linkers, loaders, and the tools that meet them later."""

import itertools
import shutil
from pathlib import Path

import pytest
from support import hosts
from support.detached import SONAME, detach, plan
from support.hosts import lint
from support.loader import registered_targets
from support.programs import run, tool
from support.synthetic import fatbin_of
from support.wheels import FIXTURES, fixture

pytestmark = pytest.mark.tools

SOURCES = FIXTURES.parent / "src"
LIBRARIES = [
    "plain.so",
    "gold.so",
    "lld.so",
    "mold.so",
    "relr.so",
    "patched.so",
    "rdc.so",
    "hip.so",
]
LATER = {
    "strip": ["strip", "--strip-all"],
    "llvm-strip": ["llvm-strip"],
    "patchelf": ["patchelf", "--add-needed", "libdl.so.2", "--set-soname", "long" * 99],
}
OPENER = """
#include <dlfcn.h>
#include <stdio.h>
#include "fatbin.h"

int main(int count, char **words) {
    void *library = dlopen(words[1], RTLD_NOW);
    if (!library) return puts(dlerror()), 1;
    const struct wrapper *(*get)(int) = dlsym(library, "fixture_wrapper");
    for (int index = 0; get(index); ++index)
        printf("%d ", is_sound(get(index)) ? next_slice(get(index)->fatbin, 0)->arch : 0);
}
"""
LINKS = [
    *itertools.product(["gcc"], ["bfd", "gold", "lld", "mold"], ["--hash-style=sysv", "-z,now"]),
    ("gcc", "bfd", "-z,pack-relative-relocs,--hash-style=both"),
    ("gcc", "bfd", "-z,noseparate-code,-rpath,/nowhere,--disable-new-dtags"),
    ("gcc", "bfd", "--default-symver,--spare-dynamic-tags=1"),
    ("gcc", "bfd", "-z,nocombreloc"),
    ("gcc", "lld", "--pack-dyn-relocs=relr,-rpath,/nowhere"),
    ("gcc", "mold", "--pack-dyn-relocs=relr"),
    ("musl-gcc", "bfd", "-z,now"),
    ("musl-gcc", "bfd", "--spare-dynamic-tags=1"),
    ("aarch64-linux-gnu-gcc", "bfd", "-z,now"),
    ("aarch64-linux-gnu-gcc", "bfd", "--spare-dynamic-tags=1,--hash-style=both"),
    ("aarch64-linux-gnu-gcc", "gold", "-z,now"),
]


@pytest.fixture(scope="module")
def host_of():
    return hosts.host_of


def build(compiler, *options):
    """Make a.so with two fatbins, and a program that opens it."""
    for name, target in (("first", "sm_80"), ("second", "sm_90")):
        Path(name).write_bytes(fatbin_of(target, size=100_000))
    words = ["-shared", "-fPIC", "-O2", '-DFIRST="first"', '-DSECOND="second"']
    run(tool(compiler), *words, *options, SOURCES / "embedded.c", "-o", "a.so")
    Path("opener.c").write_text(OPENER)
    run(tool(compiler), f"-I{SOURCES}", "opener.c", "-o", "opener")


def fatbins_first():
    Path("first.ld").write_text("SECTIONS { .nv_fatbin : { *(.nv_fatbin) } } INSERT BEFORE .hash;")
    return ["-Wl,-T,first.ld"]


@pytest.mark.parametrize("name", [*LIBRARIES, "aarch64.so", "musl.so", "program_pie"])
def test_elflint_has_no_new_complaint(host_of, tmp_path, name):
    result = detach(host_of(fixture(name)), tmp_path / "out")
    assert lint(result.path) <= lint(FIXTURES / name)


@pytest.mark.parametrize("later", LATER)
@pytest.mark.parametrize("name", LIBRARIES)
def test_later_tools_keep_it_loading(host_of, tmp_path, name, later):
    result = detach(host_of(fixture(name)), tmp_path / "out")
    program, *words = LATER[later]
    for path in (result.path, result.path.with_name(SONAME)):
        run(tool(program), *words, path)
    assert registered_targets(result.path) == registered_targets(FIXTURES / name)


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize(("compiler", "linker", "flags"), LINKS)
def test_each_linker_and_loader(host_of, tmp_path, compiler, linker, flags, is_patched):
    is_arm = compiler.startswith("aarch64")
    emulator = [tool("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"] if is_arm else []
    build(compiler, f"-fuse-ld={linker}", f"-Wl,{flags}")
    if is_patched:
        run(tool("patchelf"), "--force-rpath", "--set-rpath", "$ORIGIN/../demo.libs", "a.so")
    result = detach(host_of(Path("a.so").read_bytes()), tmp_path / "out")
    result.verify()
    assert run(*emulator, "./opener", result.path) == "80 90 "
    assert result.path.stat().st_size < Path("a.so").stat().st_size - 100_000
    assert lint(result.path) <= lint("a.so")
    run(tool("llvm-strip"), result.path)
    assert run(*emulator, "./opener", result.path) == "80 90 "


@pytest.mark.parametrize("later", LATER)
@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_fatbins_ahead_of_the_tables_make_way(host_of, tmp_path, build_id, later):
    build("gcc", *fatbins_first(), f"-Wl,--build-id={build_id}")
    result = detach(host_of(Path("a.so").read_bytes()), tmp_path / "out")
    result.verify()
    assert result.path.stat().st_size < Path("a.so").stat().st_size - 190_000
    assert lint(result.path) <= lint("a.so")
    run(tool(LATER[later][0]), *LATER[later][1:], result.path)
    assert run("./opener", result.path) == "80 90 "


def test_a_fatbin_that_stays_ahead_of_the_tables_lets_the_others_leave(host_of, tmp_path):
    build("gcc", *fatbins_first())
    result = detach(host_of(Path("a.so").read_bytes()), tmp_path / "out", staying=[0])
    result.verify()
    assert run("./opener", result.path) == "80 90 "


@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc"])
def test_a_neighbour_of_the_host_shadows_nothing(host_of, tmp_path, compiler):
    Path("seek.c").write_text(
        "#include <dlfcn.h>\n#include <stdio.h>\n__attribute__((constructor)) void seek(void) "
        '{ if (dlopen("libneighbour.so", RTLD_NOW)) puts("found"); }'
    )
    build(compiler, "seek.c")
    result = detach(host_of(Path("a.so").read_bytes()), tmp_path / "out", folders=("../device",))
    shutil.copy(tmp_path / "device" / SONAME, result.path.with_name("libneighbour.so"))
    assert run("./opener", result.path) == "80 90 "


def test_a_search_path_that_musl_ignores_cannot_lead_to_a_device_library(host_of):
    build("musl-gcc", "-Wl,-rpath,/opt/$LIB")
    host = host_of(Path("a.so").read_bytes())
    edit, _ = plan(host)
    assert "musl ignores" in host.why_not_detachable(edit.detach, edit.used)


def test_a_program_links_against_a_detached_library(host_of, tmp_path):
    result = detach(host_of(fixture("padded.so")), tmp_path / "out")
    Path("main.c").write_text(
        "int fixture_answer(void); int main() { return fixture_answer() - 42; }"
    )
    run(tool("gcc"), "main.c", result.path, "-o", "main")
    run("./main")
