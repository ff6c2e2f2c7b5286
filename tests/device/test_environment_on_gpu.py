"""One command slims a copy of the installed PyTorch, NVIDIA and CuPy packages."""

import importlib.util
import json
import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import wheelslim

pytestmark = pytest.mark.gpu

PACKAGES = ("torch", "torch-*", "nvidia", "nvidia_*", "cupy", "cupyx", "cupy_*")
USED = ("torch_cuda", "cudnn", "cublas", "cublasLt", "cufft", "cusolver", "cusparse", "curand")
MIB, GIB = 2**20, 2**30


def slim(site, arch):
    """The report, and the peak memory of the command with its workers."""
    command = [sys.executable, "-m", "wheelslim", "repair", "--in-place", "--json", site]
    output, peak, started = site.with_name("report.json"), 0, time.monotonic()
    with output.open("w") as file:
        # By default the peak grows with the machine's cores, so no one bound would hold.
        process = psutil.Popen([*command, "-j", "2", "--arch", arch], stdout=file)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = (process, *process.children(recursive=True))
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.05)
    document = json.loads(output.read_text())
    assert not document["errors"], document["errors"]
    print(f"\n--arch {arch}: {time.monotonic() - started:.0f} s, peak {peak / MIB:,.0f} MiB")
    return document["reports"][0], peak


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    installed = Path(importlib.util.find_spec("torch").origin).parents[1]
    copy = tmp_path_factory.mktemp("environment") / "site"
    for folder in (folder for glob in PACKAGES for folder in installed.glob(glob)):
        shutil.copytree(folder, copy / folder.name, symlinks=True)
    return copy


def test_an_h100_runs_every_package(site):
    report = wheelslim.check(site, require="H100")
    statuses = {p.name: v.status for p in report.packages for v in p.gpus if v.decides}
    assert {"torch", "nvidia-cublas", "nvidia-cufft", "nvidia-cusparse"} <= statuses.keys()
    assert {name for name in statuses if statuses[name] not in ("native", "jit")} == set()
    assert report.passed == ("9.0",)


def test_control_slimmed_for_another_gpu_fails(site, workload, tmp_path):
    control = shutil.copytree(site, tmp_path / "site", symlinks=True, copy_function=os.link)
    slim(control / "torch/lib/libtorch_cuda.so", "sm_80")
    assert "no kernel image" in workload("environment", control)["failure"]


def test_the_environment_shrinks_and_computes_the_same(site, workload):
    before = workload("environment", site)
    assert "failure" not in before, before["failure"]
    report, peak = slim(site, "native")
    libraries = sorted(report["libraries"], key=lambda library: -library["size_before"])
    old, new = (sum(own[side] for own in libraries) for side in ("size_before", "size_after"))
    for own in libraries:
        if own["size_before"] > 8 * MIB:
            sizes = f"{own['size_before'] / MIB:.1f} -> {own['size_after'] / MIB:.1f} MiB"
            zeroed = [note for note in own["notes"] if "zeroed" in note]
            print(own["member"], sizes, *zeroed, report["left_alone"].get(own["member"], ""))
    print(f"libraries: {old / MIB:,.0f} -> {new / MIB:,.0f} MiB, {new / old:.3f}")
    print(f"folder: {report['size_before'] / MIB:,.0f} -> {report['size_after'] / MIB:,.0f} MiB")
    print(*report["warnings"], sep="\n")
    after = workload("environment", site)
    assert after.get("digests") == before["digests"], after.get("failure")
    ours = [Path(path).name for path in after["loaded"] if path.startswith(str(site))]
    assert [name for name in USED if not any(own.startswith(f"lib{name}.so") for own in ours)] == []
    assert new <= 0.64 * old
    assert peak <= 1.5 * libraries[0]["size_before"] + GIB
