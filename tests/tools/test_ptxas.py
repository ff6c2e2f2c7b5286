"""Twins and stripped PTX, against what nvcc and ptxas make."""

import io
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from support.edits import refused, verify, without
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.programs import run, tool

from wheelslim.formats.cuda.ptx import strip_line_info
from wheelslim.formats.cuda.twins import identify
from wheelslim.verify.same.content import lost_only_line_info

pytestmark = pytest.mark.tools

SOURCE = """
__device__ __forceinline__ float square(float x) {
    asm("/* a comment\\n.loc 1 1 1\\n*/ mul.f32 %0, %0, %0;" : "+f"(x));
    return x;
}
__global__ void scale(float *x, int n) {
    for (int i = 0; i < n; i++) x[i] = square(x[i]) * FACTOR;
}
"""


def nvcc(*flags, source=SOURCE, factor="3"):
    Path("k.cu").write_text(source.replace("FACTOR", factor))
    run(tool("nvcc"), *flags, "k.cu", "-o", "k.out")
    return Path("k.out").read_bytes()


def machine_code(ptx, *flags):
    Path("k.ptx").write_bytes(ptx)
    run(Path(tool("nvcc")).with_name("ptxas"), "-arch=sm_90", *flags, "k.ptx", "-o", "k.cubin")
    sections = ELFFile(io.BytesIO(Path("k.cubin").read_bytes())).iter_sections()
    return {s.name: s.data() for s in sections if s.name.startswith((".text", ".nv.constant"))}


@pytest.mark.parametrize("flags", [[], ["--generate-line-info"]])
def test_stripped_ptx_gives_the_same_machine_code(flags):
    ptx = nvcc("-ptx", "-lineinfo", "-arch=sm_80")
    stripped = strip_line_info(ptx)
    assert b"inlined_at" in ptx and b".loc" not in stripped
    assert lost_only_line_info(ptx, stripped)
    assert machine_code(stripped, *flags) == machine_code(ptx, *flags) != {}


def test_ptx_for_the_debugger_stays():
    ptx = nvcc("-ptx", "-G", "-arch=sm_80")
    assert strip_line_info(ptx) is ptx


@pytest.mark.parametrize(("factor", "is_same"), [("3", True), ("__CUDA_ARCH__", False)])
def test_identical_code_is_found_but_may_not_replace_another_capability(factor, is_same):
    cubins = {t: nvcc("-cubin", f"-arch={t}", factor=factor) for t in ("sm_86", "sm_89")}
    assert (identify(cubins["sm_86"]).code == identify(cubins["sm_89"]).code) == is_same
    library = make_library([make_fatbin(make_slice(*pair) for pair in cubins.items())])
    with refused("L4"):
        verify(library, without(library, "sm_89"))


def test_a_suffix_alone_makes_a_twin():
    cubins = {target: nvcc("-cubin", f"-arch={target}") for target in ("sm_90", "sm_90a")}
    assert identify(cubins["sm_90"]) == identify(cubins["sm_90a"]) is not None
    library = make_library([make_fatbin(make_slice(*pair) for pair in cubins.items())])
    assert verify(library, without(library, "sm_90a")).slices == 1
