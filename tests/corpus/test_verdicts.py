"""Which GPUs run real wheels. The large ones are judged only with WHEELSLIM_LARGE=1."""

import os

import pytest
from corpus import fetch

import wheelslim

pytestmark = pytest.mark.corpus
large = pytest.mark.skipif(not os.environ.get("WHEELSLIM_LARGE"), reason="WHEELSLIM_LARGE is unset")

# By wheel, the GPUs that run it and those that do not.
ANSWERS = {
    "torchao": ("H100 B200", "A100"),
    "cache-dit": ("A100", "H100"),
    "openimpala": ("T4", "V100 A100"),
    "lmdeploy": ("V100 T4 A100 H100 B200", "P100"),
    "vllm": ("A100 H100", "V100"),
    "spconv": ("T4 A100", "M60 P100 V100"),
}
SMALL = ("torchao",)


@pytest.mark.parametrize(
    "name", [name if name in SMALL else pytest.param(name, marks=large) for name in ANSWERS]
)
def test_which_gpus_run_it(name):
    running, failing = (gpus.split() for gpus in ANSWERS[name])
    report = wheelslim.check(fetch(name), require=running + failing)
    (package,) = report.packages
    passed = [verdict.gpu in report.passed for verdict in package.gpus]
    assert dict(zip(running + failing, passed, strict=True)) == {
        **dict.fromkeys(running, True),
        **dict.fromkeys(failing, False),
    }
    assert len(report.findings) >= len(failing)
    if name == "openimpala":
        (gap,) = package.gpus[-1].gaps
        assert gap.targets == ("sm_70",)
        assert 0.05 < gap.share < 0.2
