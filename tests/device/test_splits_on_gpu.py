"""Host wheels joined to their add-ons give the original's results."""

import importlib.util
import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from corpus import fetch
from support.wheels import make_wheel

import wheelslim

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
def test_any_set_of_addons_does_what_the_report_says(tmp_path, workload, monkeypatch, name):
    task, wheel = PACKAGES[name][0], original_wheel(name, tmp_path)
    report = wheelslim.split(wheel, default_gpus="none")
    installs = {each.extra: each for each in report.release.installs}
    assert report.variants[0].report.verified.unjudged == ()

    def with_extras(*chosen):
        wheels = {wheel for extra in chosen for wheel in installs[extra].device_wheels}
        return install(name, [installs[None].host, *wheels], tmp_path / "-".join(chosen))

    def with_a_folder_each(extra):
        """Return the host's folder, and those of the add-ons, which lie out of the linker's way."""
        site = install(name, [installs[None].host], tmp_path / f"{extra}-apart")
        folders = []
        for addon in installs[extra].device_wheels:
            folders.append(site / "store" / Path(addon).name)
            with zipfile.ZipFile(addon) as archive:
                archive.extractall(folders[-1])
        return [site, *folders]

    def run_all(paths):
        """Run the workload with each of these lists of folders on sys.path, all at once."""
        with ThreadPoolExecutor() as pool:
            results = pool.map(lambda path: workload("packages", task, *path), paths.values())
            return dict(zip(paths, results, strict=True))

    choices = ("all-gpus", "sm80 sm90", "sm90")
    beside = {chosen: [with_extras(*chosen.split())] for chosen in choices}
    apart = {f"{extra}, apart": with_a_folder_each(extra) for extra in ("all-gpus", "sm90")}
    controls = {
        "original": [install(name, [wheel], tmp_path / "original")],
        "another GPU's": [with_extras("sm80")],
        "out of sight": apart["all-gpus, apart"][:1],
    }
    monkeypatch.setenv("CUDA_MODULE_LOADING", "LAZY")
    lazy = run_all(beside | apart | controls)
    assert "digest" in lazy["original"], lazy["original"]
    monkeypatch.setenv("CUDA_MODULE_LOADING", "EAGER")
    eager = run_all(beside | apart)
    for case in beside | apart:
        for result in (lazy[case], eager[case]):
            assert result.get("digest") == lazy["original"]["digest"], (case, result)
    for case in beside:
        assert any(file.startswith("libpack-") for file in lazy[case]["loaded"])

    # The same files give no result when Python cannot see the add-ons.
    print(f"\n{name} with its add-ons out of sight: {lazy['out of sight']}")
    assert "digest" not in lazy["out of sight"]
    (status,) = (change.after.status for change in installs["sm80"].gpus if change.gpu == "9.0")
    result = lazy["another GPU's"]
    print(f"{name}[sm80] on 9.0 is {status}: {result.get('failure', 'it ran')[-150:]}")
    assert ("digest" in result) == (status in ("native", "jit")), result
