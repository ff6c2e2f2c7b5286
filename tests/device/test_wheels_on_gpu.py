import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from corpus import fetch
from support.wheels import make_wheel

import wheelslim

pytestmark = pytest.mark.gpu

LIBRARIES = {
    "nvjpeg11": ("nvjpeg", "libnvjpeg.so.11"),
    "nvjpeg12": ("nvjpeg", "libnvjpeg.so.12"),
    "torchvision": ("torchvision", "_C.so"),
    "bitsandbytes": ("bitsandbytes", "libbitsandbytes_cuda130.so"),
    "xgboost": ("xgboost", "libxgboost.so"),
}
TORCH_LIBRARIES = ("libtorch_cuda.so", "libcublasLt.so.13", "libcufft.so.12")


def unpack(wheel, site):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    return site


def print_latency(name, before, after):
    for step in before[0]["first_use"]:
        old, new = (
            statistics.median(r["first_use"][step] for r in runs) for runs in (before, after)
        )
        print(f"\nfirst use, {name}, {step}: {old * 1000:.1f} ms -> {new * 1000:.1f} ms")


@pytest.mark.parametrize("options", [{}, {"arch": "H100", "min_driver": 550}], ids=str)
@pytest.mark.parametrize("name", LIBRARIES)
def test_slimmed_wheel_gives_the_same_results(tmp_path, workload, name, options):
    task, library = LIBRARIES[name]
    report = wheelslim.repair(fetch(name), wheel_dir=tmp_path, **options)
    sites = unpack(fetch(name), tmp_path / "old"), unpack(report.output, tmp_path / "new")
    before, after = ([workload("packages", task, site) for _ in range(3)] for site in sites)
    assert any(each.changed and each.member.endswith(library) for each in report.libraries)
    assert all(library in run.get("loaded", ()) for run in before + after), before + after
    assert len({run["digest"] for run in before + after}) == 1
    print_latency(f"{name} {options}", before, after)


def test_control_slimmed_to_sm_80_fails(tmp_path, workload):
    report = wheelslim.repair(fetch("torchvision"), wheel_dir=tmp_path, arch="sm_80")
    result = workload("packages", "torchvision", unpack(report.output, tmp_path / "new"))
    assert "no kernel image" in result["failure"]


def test_pytorch_slimmed_for_sm_90_gives_the_same_results(tmp_path, workload):
    installed = Path(importlib.util.find_spec("torch").origin).parents[1]
    site = tmp_path / "site"
    for package in ("torch", "nvidia"):
        shutil.copytree(installed / package, site / package, copy_function=os.symlink)
    paths = [next(site.rglob(name)) for name in TORCH_LIBRARIES]
    contents = {path.relative_to(site).as_posix(): path.read_bytes() for path in paths}

    def run_with(wheel):
        for path in paths:
            path.unlink()  # never write through a link into the installed PyTorch
        unpack(wheel, site)
        return [workload("packages", "pytorch", site) for _ in range(3)]

    wheel = make_wheel(tmp_path, contents)
    report = wheelslim.repair(wheel, wheel_dir=tmp_path / "out", arch="sm_90")
    before, after = run_with(wheel), run_with(report.output)
    for each in report.libraries:
        print(f"\n{each.member}: {each.size_before:,} -> {each.size_after:,} zipped", each.notes)
        assert each.slices_after < each.slices_before
    assert all(set(TORCH_LIBRARIES) <= set(run.get("loaded", ())) for run in before + after), after
    assert len({run["digest"] for run in before + after}) == 1
    print_latency("PyTorch", before, after)


def test_each_variant_of_the_example_does_what_its_report_says(tmp_path):
    project = shutil.copytree(Path(__file__).parents[2] / "examples/cuda-extension", tmp_path / "p")
    subprocess.run([sys.executable, "-m", "build", "-wn"], cwd=project, check=True)
    (wheel,) = (project / "dist").glob("*.whl")
    outcomes = {}
    for variant in wheelslim.split(
        wheel, naming="local", wheel_dir=tmp_path, auditwheel=True
    ).variants:
        (status,) = (row.after.status for row in variant.report.gpus if row.gpu == "9.0")
        done = subprocess.run(
            [sys.executable, "-c", "import saxpy; print(saxpy.run())"],
            cwd=unpack(variant.report.output, tmp_path / variant.label),
            capture_output=True,
            text=True,
        )
        outcomes[variant.label] = status, done.stdout.strip(), "CUDA error 209" in done.stderr
    assert outcomes == {
        "sm80": ("cannot-run", "", True),
        "sm90": ("native", "[0.0, 12.0, 24.0, 36.0]", False),
    }
