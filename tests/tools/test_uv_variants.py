"""uv picks a variant by GPU. NVIDIA's provider is built into it, so this needs no index."""

import sys
from pathlib import Path

import pytest
from support.fatbins import targets
from support.programs import run, tool
from support.samples import MEMBER, sample_wheel

import wheelslim

pytestmark = pytest.mark.tools

FAT = "sm_80 sm_86 sm_90 compute_90"


@pytest.mark.parametrize(
    ("gpu", "preview", "expected"),
    [
        ("8.0", True, "sm_80"),
        ("8.6", True, "sm_86"),
        ("9.0", True, "sm_90"),
        ("12.0", True, FAT),
        ("9.0", False, FAT),
    ],
)
def test_uv_installs_the_variant_for_the_gpu(gpu, preview, expected):
    variants = {"sm80": "A100", "sm86": "A10", "sm90": "H100"}
    wheel = sample_wheel(names=FAT, tag="py3-none-any")
    wheelslim.split(wheel, naming="variant", variants=variants)
    run(
        *[tool("uv"), "pip", "install", "--python", sys.executable, "--target", "site"],
        *["--preview-features", "wheel-variants"] * preview,
        *[
            "--cache-dir",
            "cache",
            "--no-index",
            "--find-links",
            "wheelhouse",
            "demo",
        ],
        NV_VARIANT_PROVIDER_FORCE_SM_ARCH=gpu,
        NV_VARIANT_PROVIDER_FORCE_CUDA_DRIVER_VERSION="12.8",
    )
    assert targets(Path("site", MEMBER).read_bytes()) == [expected.split()]
