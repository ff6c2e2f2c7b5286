"""NVIDIA's own reader agrees with what wheelslim writes and reports."""

import re
from collections import Counter
from pathlib import Path

import pytest
from support.programs import run, tool
from support.samples import fixture_wheel, unpack
from support.wheels import FIXTURES

import wheelslim

pytestmark = pytest.mark.tools


def listed(library):
    out = run(tool("cuobjdump"), "-all", "-lelf", "-lptx", library)
    found = re.findall(r"sm_(\w+)\.(cubin|ptx)$", out, re.MULTILINE)
    return Counter(f"{'sm' if kind == 'cubin' else 'compute'}_{arch}" for arch, kind in found)


def kernels(library):
    out = run(tool("cuobjdump"), "-all", "-ltext", library)
    return set(re.findall(r"-(_Z\w+)\.(sm_\w+)\.elf", out))


def extracted(library, folder):
    Path(folder).mkdir()
    run(tool("cuobjdump"), "-xelf", "all", library, cwd=folder)
    return sorted(path.read_bytes() for path in Path(folder).glob("*.sm_90.cubin"))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("plain.so", {}, {"sm_75": 2, "sm_80": 2, "sm_90": 2, "compute_90": 2}),
        ("lz4.so", {"arch": "A10"}, {"sm_80": 2}),
        ("zstd.so", {"arch": "90"}, {"sm_90": 2, "compute_90": 2}),
        ("raw.so", {"drop_arch": "sm_90"}, {"sm_75": 2, "sm_80": 2, "compute_90": 2}),
        ("mixed.so", {"arch": "8.6"}, {"sm_80": 1, "sm_86": 1}),
        ("jit.so", {"arch": "H100"}, {"compute_90": 2}),
        ("suffixed.so", {"arch": "H100"}, {"sm_90a": 2}),
        ("lineinfo.so", {"arch": "H100"}, {"sm_90": 2}),
        ("rdc.so", {}, {"sm_80": 1, "sm_90": 1, "compute_80": 2}),
        ("cuda12.so", {"arch": "V100", "min_driver": 550}, {"sm_70": 2}),
        ("kernels.fatbin", {"arch": "A100"}, {"sm_80": 1}),
    ],
)
def test_it_lists_the_expected_slices(tmp_path, name, options, expected):
    output = wheelslim.repair(fixture_wheel("dist", name), **options).output
    library = unpack(output, tmp_path) / name
    assert listed(library) == expected
    if any(target.startswith("sm_") for target in expected):
        before, after = kernels(FIXTURES / name), kernels(library)
        assert after <= before
        assert {kernel for kernel, _ in after} == {kernel for kernel, _ in before} != set()


@pytest.mark.parametrize("name", ["lz4.so", "zstd.so"])
def test_it_decompresses_the_same_cubins(tmp_path, name):
    output = wheelslim.repair(fixture_wheel("dist", name), effort="max", strip="none").output
    before = extracted(FIXTURES / name, "before")
    assert len(before) == 2
    assert extracted(unpack(output, tmp_path) / name, "after") == before


@pytest.mark.parametrize("name", ["plain.so", "zstd.so", "mixed.so", "rdc.so", "cuda12.so"])
def test_show_finds_the_same_slices_and_kernels(name):
    report = wheelslim.show(FIXTURES / name, kernels=True)
    assert {each.target: each.slices for each in report.targets} == listed(FIXTURES / name)
    ours = {(k.mangled, t) for k in report.kernels.kernels for t in k.targets if "sm_" in t}
    # cuobjdump also lists the device function that the -rdc kernel calls.
    assert ours == {each for each in kernels(FIXTURES / name) if "twist" not in each[0]} != set()
