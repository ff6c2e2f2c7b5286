"""Gaps and specialties, in the shapes that real wheels have."""

from pathlib import Path

import pytest
from support.elf import make_library
from support.synthetic import fatbin_of
from support.wheels import make_wheel

import wheelslim

pytestmark = pytest.mark.usefixtures("shared_lief")
GENERAL = "sm_75 sm_80 sm_90 sm_100"


def wheel_of(**libraries):
    """Each library is a list of fatbins, and each of those a list of targets."""
    files = {
        f"demo/{name}.so": make_library(
            [fatbin_of(*text.split(), seed=(name, n), size=64) for n, text in enumerate(fatbins)]
        )
        for name, fatbins in libraries.items()
    }
    return make_wheel(Path("dist"), files)


@pytest.mark.parametrize(
    ("gpu", "status", "libraries"),
    [
        ("H100", "native", {"core": [GENERAL], "fp4": ["sm_100a"]}),
        ("H100", "native", {"cutlass": ["sm_90a"], "mxfp8": ["sm_100 compute_120"]}),
        ("H100", "native", {"core": [GENERAL, "sm_90a", "sm_75", "sm_80 sm_100a"]}),
        ("H100", "jit", {"fft": ["compute_75", "sm_80", "sm_90"]}),
        ("A100", "jit", {"fft": ["compute_75", "sm_80", "sm_86", "sm_87", "sm_110"]}),
        ("H100", "native", {"cnn": [GENERAL, GENERAL, "sm_75"], "engines": ["sm_90a"]}),
        ("A100", "native", {"solver": [GENERAL, GENERAL, "sm_90 sm_100"]}),
        ("A100", "native", {"core": [GENERAL], "attention_sm89": ["sm_89"]}),
        ("H100", "partial", {"core": [GENERAL, GENERAL, "sm_75"]}),
        ("H100", "partial", {"core": [GENERAL, "sm_90a"], "stale": ["sm_75 sm_80"]}),
        ("H100", "partial", {"core": [GENERAL], "hole": ["sm_80 sm_120a"]}),
        ("T4", "partial", {"core": [GENERAL, GENERAL], "linalg": ["sm_80 sm_90"]}),
        ("V100", "partial", {"core": ["sm_70", "sm_80 compute_80"]}),
        ("A100", "partial", {"attention": [GENERAL, *["sm_90a"] * 30]}),
        ("A100", "partial", {"slimmed": ["compute_80", "compute_80", "sm_90a", ""]}),
        ("H100", "jit", {"slimmed": ["compute_80", "sm_90a", ""]}),
        ("H100", "cannot-run", {"core": ["sm_80 sm_89 sm_120a"]}),
    ],
)
def test_the_rule(gpu, status, libraries):
    report = wheelslim.check(wheel_of(**libraries), require=gpu)
    ((verdict,),) = (package.gpus for package in report.packages)
    assert (verdict.status, report.ok) == (status, status in ("native", "jit"))


def test_a_specialty_is_named_and_the_counts_keep_their_meaning():
    report = wheelslim.show(wheel_of(core=[GENERAL], fp4=["sm_100a"]))
    (standing,) = (row.standing for row in report.gpus if row.gpu == "9.0")
    assert (standing.status, standing.missing, standing.verdict) == ("partial", 1, "native")
    (verdict,) = (verdict for verdict in report.packages[0].gpus if verdict.gpu == "9.0")
    assert [(s.member, s.targets) for s in verdict.specialties] == [("demo/fp4.so", ("sm_100a",))]


def test_to_drop_a_specialty_is_still_a_loss():
    wheel = wheel_of(core=[GENERAL, "sm_90a"])
    with pytest.raises(wheelslim.RequirementError):
        wheelslim.repair(wheel, drop_arch="sm_90a")
    report = wheelslim.repair(wheel, drop_arch="sm_90a", allow_gpu_loss=True)
    (change,) = (change for change in report.gpus if change.gpu == "9.0")
    assert (change.before.verdict, change.after.verdict) == ("native", "partial")
