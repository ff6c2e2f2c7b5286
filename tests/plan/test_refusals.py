"""Plans that are refused or warned of, and the status that each GPU gets."""

import pytest
from support.elf import make_library
from support.fatbins import targets
from support.samples import fatbin
from support.wheels import fixture

from wheelslim import RequirementError

JIT = {"a.so": fixture("jit.so")}


def test_a_t4_cannot_jit_newer_ptx(slim):
    with pytest.raises(RequirementError, match=r"T4.*compute_90 is PTX for newer") as caught:
        slim(JIT, drop_arch="75")
    assert caught.value.exit_code == 1
    assert "--allow-gpu-loss" in caught.value.hint


def test_gpu_loss_can_be_allowed(slim):
    result = slim(JIT, drop_arch="75", allow_gpu_loss=True)
    assert "sm_75" not in targets(result.after["a.so"])[0]
    t4 = result.gpu("7.5")
    assert (t4.before.status, t4.after.status) == ("native", "cannot-run")
    assert any("stops running: T4" in text for text in result.report.warnings)


@pytest.mark.parametrize(
    ("library", "target", "warning"),
    [
        (fixture("plain.so"), "sm_90", "moves to JIT: H100"),
        (make_library([fatbin("sm_80 sm_86")]), "86", "loads older code: A10"),
    ],
    ids=["to PTX", "to an older cubin"],
)
def test_a_change_of_code_is_allowed_with_a_warning(slim, library, target, warning):
    warnings = slim({"a.so": library}, drop_arch=target).report.warnings
    assert any(warning in text for text in warnings)


def test_dropping_the_last_ptx_loses_future_gpus(slim):
    with pytest.raises(RequirementError, match="future"):
        slim({"a.so": fixture("plain.so")}, drop_arch="compute_90")


@pytest.mark.parametrize(("name", "gpu"), [("only90a.so", "12.0"), ("jit.so", "V100")])
def test_naming_a_gpu_that_is_not_served(slim, name, gpu):
    with pytest.raises(RequirementError, match=f"{gpu}.* cannot run"):
        slim({name: fixture(name)}, arch=gpu)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"arch": "8.0+PTX"}, "no PTX that runs on 8.0"),
        ({"drop_arch": "70"}, "--drop-arch 70 matches nothing"),
        ({"exclude": "*.dll"}, "--exclude *.dll matches no member"),
    ],
)
def test_options_without_effect_are_warned_of(slim, options, warning):
    assert any(warning in text for text in slim(JIT, **options).report.warnings)


@pytest.mark.parametrize(
    ("name", "gpu", "status"),
    [
        ("only90a.so", "9.0", "native"),
        ("only90a.so", "12.0", "cannot-run"),
        ("jit.so", "9.0", "jit"),
        ("partial.so", "9.0", "partial"),
        ("rdc.so", "9.0", "native"),
        ("rdc_relink.so", "9.0", "jit"),
        ("rdc_ptx.so", "8.0", "jit"),
    ],
)
def test_standing(slim, name, gpu, status):
    change = slim({name: fixture(name)}).gpu(gpu)
    assert change.before.status == change.after.status == status
