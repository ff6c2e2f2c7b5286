"""The default steps that change what a Hopper GPU loads, each against the original's result."""

import importlib.util
import zipfile
from pathlib import Path

import pytest
from support.fatbins import slices
from support.programs import run, tool
from support.wheels import FIXTURES, make_wheel

import wheelslim

pytestmark = pytest.mark.gpu

SOURCE = """
__device__ unsigned long long total;

__device__ __forceinline__ unsigned mix(unsigned value) { return value * 2654435761u >> 7; }

template <int Rounds> __global__ void add() {
    unsigned value = threadIdx.x;
#pragma unroll
    for (int round = 0; round < Rounds; round++) value = mix(value) + round;
    atomicAdd(&total, value);
}

extern "C" int fixture_run(unsigned long long *result) {
    add<50><<<1, 64>>>();
    add<90><<<1, 64>>>();
    cudaError_t error = cudaGetLastError();
    return error ? error : cudaMemcpyFromSymbol(result, total, sizeof total);
}
"""
SM_90 = "-gencode=arch=compute_90,code=sm_90"


@pytest.fixture(scope="module")
def launch(workload):
    roots = [Path(tool("nvcc")).resolve().parents[1]]
    roots += map(Path, importlib.util.find_spec("nvidia").submodule_search_locations)
    runtime = next(path for root in roots for path in root.rglob("libcudart.so.13"))
    return lambda library: workload("fixture", runtime, library)


def compiled(*flags):
    Path("lib.cu").write_text(SOURCE)
    shared = ["-shared", "-Xcompiler=-fPIC", "-cudart=none", "-nodlink"]
    run(tool("nvcc"), *shared, *flags, "-o", "lib.so", "lib.cu")
    return Path("lib.so").resolve()


def slimmed(library):
    report = wheelslim.repair(make_wheel(Path("dist"), {"demo/lib.so": library.read_bytes()}))
    with zipfile.ZipFile(report.output) as archive:
        return Path(archive.extract("demo/lib.so", "site")).resolve()


def held(library):
    return [slice_ for fatbin in slices(library.read_bytes()) for slice_ in fatbin]


def assert_same_result(launch, original, edited):
    expected = launch(original)
    assert expected["error"] == 0 and expected["checksum"]
    assert launch(edited) == expected


@pytest.mark.parametrize("loads", ["cubin", "ptx"])
def test_a_fatbin_with_mixed_codecs(launch, monkeypatch, loads):
    """CUDA 12 built it, so its cubins stay readable by driver 525, and its newer PTX need not."""
    original = FIXTURES / "cuda12.so"
    edited = slimmed(original)
    for fatbin in slices(edited.read_bytes()):
        codecs = {slice_.target: slice_.codec for slice_ in fatbin}
        assert (codecs["sm_90"], codecs["compute_90"]) == ("lz4", "zstd")
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    monkeypatch.setenv("CUDA_FORCE_PTX_JIT" if loads == "ptx" else "CUDA_DISABLE_PTX_JIT", "1")
    assert_same_result(launch, original, edited)


def test_stripped_ptx_through_the_jit(launch, monkeypatch):
    original = compiled("-lineinfo", "-gencode=arch=compute_80,code=compute_80")
    edited = slimmed(original)
    (before,), (after,) = held(original), held(edited)
    assert before.target == after.target == "compute_80"
    for mark in (b".loc\t", b".file", b"inlined_at", b".debug_str"):
        assert mark in before.content and mark not in after.content
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    assert_same_result(launch, original, edited)


def test_sm_90_stands_in_for_its_twin(launch):
    original = compiled("-gencode=arch=compute_90a,code=sm_90a", SM_90)
    edited = slimmed(original)
    assert sorted(slice_.target for slice_ in held(original)) == ["sm_90", "sm_90a"]
    assert [slice_.target for slice_ in held(edited)] == ["sm_90"]
    assert_same_result(launch, original, edited)
