"""Host wheels joined to their device wheels give the original's results."""

import importlib.util
import os
import shutil
import statistics
import zipfile
from pathlib import Path

import pytest
from corpus import fetch
from support.wheels import make_wheel

import wheelslim
from wheelslim.commands.split import extras

pytestmark = pytest.mark.gpu

# The workload, and the libraries that have to be detached. Two come from installed packages.
PACKAGES = {
    "xgboost": ("xgboost", "libxgboost.so"),
    "torchvision": ("torchvision", "_C.so"),
    "bitsandbytes": ("bitsandbytes", "libbitsandbytes_cuda130.so"),
    "cupy": ("cupy", "thrust.*.so", "cub.*.so"),
    "torch": ("pytorch", "libtorch_cuda.so"),
}
INSTALLED = {"cupy": ("cupy", "cupy_backends", "cupyx"), "torch": ("torch", "nvidia")}


def installed_packages():
    return Path(importlib.util.find_spec("torch").origin).parents[1]


def original_wheel(name, folder):
    if name not in INSTALLED:
        return fetch(name)
    root = installed_packages()
    paths = [next((root / name).rglob(pattern)) for pattern in PACKAGES[name][1:]]
    return make_wheel(folder, {p.relative_to(root).as_posix(): p.read_bytes() for p in paths})


def install(name, wheels, site):
    """Unpack the wheels, over links to the rest of an installed package."""
    for package in INSTALLED.get(name, ()):
        shutil.copytree(installed_packages() / package, site / package, copy_function=os.symlink)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.namelist():
                if (site / member).is_symlink():
                    (site / member).unlink()  # never write through a link into the original
            archive.extractall(site)
    return site


@pytest.mark.parametrize("name", PACKAGES)
def test_each_install_does_what_the_report_says(tmp_path, workload, monkeypatch, name):
    task, wheel = PACKAGES[name][0], original_wheel(name, tmp_path)

    def run(label, wheels, times=1):
        site = install(name, wheels, tmp_path / label)
        results = [workload("packages", task, site) for _ in range(times)]
        shutil.rmtree(site)
        if times > 1:
            seconds = statistics.median(result.get("import", 0) for result in results)
            print(f"\nimport, {name}, {label}: {seconds * 1000:.0f} ms")
        return results[0]

    def split(label):
        options = {"wheel_dir": tmp_path / label, "cache_dir": tmp_path / "cache"}
        report = wheelslim.split(wheel, naming="extras", **options)
        return {install.extra: install for install in report.release.installs}

    original, whole = run("original", [wheel], 3), split("whole")
    assert "digest" in original, original
    # A limit that cuts the sm90 wheel would be too small for the host.
    monkeypatch.setattr(extras, "cut_to_fit", lambda wheels, _: [own.cut(3) for own in wheels])
    cut = split("cut")
    for label, installs, times in (("whole", whole, 3), ("cut", cut, 1)):
        for extra in (None, "sm90"):
            files = [installs[extra].host, *installs[extra].device_wheels]
            result = run(f"{label}-{extra}", files, times if extra else 1)
            assert result.get("digest") == original["digest"], result
            parts = {own[-1] for own in result["loaded"] if own.startswith("libdevice-")}
            assert parts == {"1"} if label == "whole" else len(parts) > 1, result["loaded"]

    (status,) = (change.after.status for change in whole["sm80"].gpus if change.gpu == "9.0")
    result = run("sm80", [whole["sm80"].host, *whole["sm80"].device_wheels])
    print(f"\n{name}[sm80] on 9.0 is {status}: {result.get('failure', 'it ran')[-150:]}")
    assert ("digest" in result) == (status in ("native", "jit")), result


@pytest.mark.parametrize("name", ["xgboost", "bitsandbytes", "cupy", "torch"])
def test_any_set_of_addons_does_what_the_report_says(tmp_path, workload, monkeypatch, name):
    task, wheel = PACKAGES[name][0], original_wheel(name, tmp_path)
    report = wheelslim.split(wheel, naming="addons", default_gpus="none")
    installs = {each.extra: each for each in report.release.installs}
    assert report.variants[0].report.verified.unjudged == ()

    def with_extras(*chosen):
        wheels = {wheel for extra in chosen for wheel in installs[extra].device_wheels}
        return install(name, [installs[None].host, *wheels], tmp_path / "-".join(chosen))

    original = workload("packages", task, install(name, [wheel], tmp_path / "original"))
    assert "digest" in original, original
    for chosen in (["all-gpus"], ["sm80", "sm90"], ["sm90"]):
        site = with_extras(*chosen)
        for loading in ("LAZY", "EAGER"):
            monkeypatch.setenv("CUDA_MODULE_LOADING", loading)
            result = workload("packages", task, site)
            assert result.get("digest") == original["digest"], (chosen, loading, result)
            assert any(file.startswith("libpack-") for file in result["loaded"])

    monkeypatch.delenv("CUDA_MODULE_LOADING")
    (status,) = (change.after.status for change in installs["sm80"].gpus if change.gpu == "9.0")
    result = workload("packages", task, with_extras("sm80"))
    print(f"\n{name}[sm80] on 9.0 is {status}: {result.get('failure', 'it ran')[-150:]}")
    assert ("digest" in result) == (status in ("native", "jit")), result
    alone = workload("packages", task, install(name, [installs[None].host], tmp_path / "alone"))
    assert "digest" not in alone, alone
