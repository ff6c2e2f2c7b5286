"""Compilers and linkers reach a fatbin in many ways, and each has to find it after a repair."""

import itertools
from pathlib import Path

import pytest
from support.fatbins import targets
from support.programs import run, tool
from support.synthetic import fatbin_of
from support.wheels import make_wheel

pytestmark = pytest.mark.tools

SOURCE = r"""
#define EMBED(name) \
    __asm__(".pushsection .nv_fatbin,\"a\"\n.balign 8\n.globl " #name "\n.hidden " #name "\n" \
            #name ":\n.incbin \"" #name ".fatbin\"\n.popsection"); \
    extern const unsigned long long name[] VISIBILITY; \
    static const struct { unsigned magic, version; const void *data, *more; } wrap_##name \
        __attribute__((section(".nvFatBinSegment"), used)) = {0x466243B1, 1, name, 0}
EMBED(a); EMBED(b); EMBED(c); EMBED(d); EMBED(e); EMBED(f); EMBED(g);

__attribute__((noinline)) const unsigned long long *address(void) { return c; }
__attribute__((noinline)) int is_sound(void) { return *(const unsigned *)e == 0xBA55ED50; }
int answer(void) { return (unsigned)*address() == 0xBA55ED50 && is_sound(); }
"""
MAIN = "int answer(void); int main(void) { return !answer(); }"
HIDDEN = '-DVISIBILITY=__attribute__((visibility("hidden")))'
KINDS = {"library": "-shared -fPIC", "pie": "-pie -fPIE", "fixed": "-no-pie -fno-pie"}
BUILDS = [
    *itertools.product(["x86_64", "aarch64"], KINDS, ["-O0", "-O3", "-O2 -DVISIBILITY="]),
    *itertools.product(["x86_64"], KINDS, ["-O2 -mcmodel=large"]),
    *itertools.product(
        ["x86_64"], ["library"], [f"-O1 -fuse-ld={n}" for n in ("gold", "lld", "mold")]
    ),
    ("aarch64", "fixed", "-O2 -mcmodel=large"),
    ("aarch64", "library", "-O2 -mcmodel=tiny"),
]


@pytest.mark.parametrize(("machine", "kind", "flags"), BUILDS)
def test_code_finds_its_fatbins_and_the_rest_is_cut(slim, tmp_path, machine, kind, flags):
    compiler = tool("gcc" if machine == "x86_64" else "aarch64-linux-gnu-gcc")
    emulator = [] if machine == "x86_64" else [tool("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"]
    for name in "abcdefg":
        Path(f"{name}.fatbin").write_bytes(fatbin_of("sm_80", "sm_90", seed=name, size=40_000))
    Path("unit.c").write_text(SOURCE)
    Path("main.c").write_text(MAIN)
    words = [*KINDS[kind].split(), *flags.split(), *[HIDDEN] * ("VISIBILITY" not in flags)]
    built = Path("libunit.so" if kind == "library" else "program").resolve()
    run(compiler, *words, "unit.c", *["main.c"] * (kind != "library"), "-o", built)
    if kind == "library":
        run(compiler, "main.c", built, "-o", "program")
    before = built.read_bytes()
    wheel = make_wheel(tmp_path / "in", {"unit": before}, tag=f"py3-none-linux_{machine}")
    after = slim(wheel, arch="8.0").after["unit"]
    built.write_bytes(after)
    run(*emulator, tmp_path / "program")
    assert targets(after) == [["sm_80"]] * 7
    assert len(after) < len(before) - 60_000


def test_a_switch_that_clang_turns_into_a_table_of_distances(slim):
    source = ""
    for name in "abcd":
        content = ",".join(map(str, fatbin_of("sm_80", "sm_90", seed=name, size=5000)))
        source += f"""
            static const unsigned char {name}[] __attribute__((section(".nv_fatbin"), aligned(8)))
                = {{{content}}};
            static const struct {{ unsigned magic, version; const void *data, *more; }} wrap_{name}
                __attribute__((section(".nvFatBinSegment"), used)) = {{0x466243B1, 1, {name}, 0}};
        """
    source += """
        __attribute__((noinline)) const unsigned char *pick(int n) {
            switch (n) { case 0: return a; case 1: return b; case 2: return c; case 3: return d; }
            return a;
        }
        int main(int n, char **words) { return *pick(n) != 0x50 || *pick(n + 2) != 0x50; }
    """
    Path("unit.c").write_text(source)
    run(tool("clang-19", "clang"), "-O2", "-fPIC", "-pie", "unit.c", "-o", "program")
    result = slim({"program": Path("program").read_bytes()}, arch="8.0")
    assert targets(result.after["program"]) == [["sm_80"]] * 4
    run(result.extract("program"))
