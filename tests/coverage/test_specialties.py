"""The rule for gaps and specialties, in the shapes that real wheels have."""

from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.synthetic import fatbin_of
from support.wheels import fixture, make_wheel

import wheelslim
from wheelslim.cli import main

pytestmark = pytest.mark.usefixtures("shared_lief")
ALL = "sm_75 sm_80 sm_90 sm_100"


def wheel_of(**libraries):
    """Each library maps the targets of a fatbin to the weight of its code."""
    files = {}
    for name, fatbins in libraries.items():
        files[f"demo/{name}.so"] = make_library(
            [fatbin_of(*text.split(), seed=name, size=64 * size) for text, size in fatbins.items()]
        )
    return make_wheel(Path("dist"), files)


def verdict_on(wheel, gpu):
    report = wheelslim.check(wheel, require=gpu)
    ((verdict,),) = (package.gpus for package in report.packages)
    assert report.ok == (verdict.status in ("native", "jit"))
    return verdict


CASES = {
    "a target with a suffix": ("H100", "native", {"core": {ALL: 1}, "fp4": {"sm_100a": 1}}),
    "a Jetson's target": ("H100", "native", {"core": {ALL: 1, "sm_87": 9}}),
    "a suffix beside a plain target": ("H100", "partial", {"core": {ALL: 9, "sm_80 sm_120a": 1}}),
    "a fifth for newer GPUs": ("A100", "native", {"core": {ALL: 16, "sm_90 sm_100": 4}}),
    "more than a fifth": ("A100", "partial", {"core": {ALL: 15, "sm_90 sm_100": 4}}),
    "extras add up": ("A100", "partial", {"core": {ALL: 16, "sm_90": 3, "sm_100": 3}}),
    "a library for newer GPUs": ("T4", "partial", {"core": {ALL: 99}, "blas": {"sm_80": 1}}),
    "a little for older GPUs": ("H100", "partial", {"core": {ALL: 99, "sm_75": 1}}),
    "variants": ("H100", "native", {"core": {ALL: 1, "sm_75": 9, "sm_80": 9, "sm_90a": 1}}),
    "too small a variant": ("H100", "partial", {"core": {ALL: 9, "sm_75": 11, "sm_90a": 1}}),
    "variants beside PTX": ("H100", "jit", {"fft": {"compute_75": 9, "sm_80": 1, "sm_90": 1}}),
    "a variant elsewhere": ("H100", "native", {"a": {ALL: 1, "sm_75": 2}, "b": {"sm_90a": 1}}),
    "a library for each": ("H100", "native", {"a": {"sm_90a": 6}, "b": {"sm_100": 5}}),
    "more for the newer": ("H100", "partial", {"a": {"sm_90a": 6}, "b": {"sm_100": 7}}),
    "a stale library": ("H100", "partial", {"core": {"sm_90a": 9}, "old": {"sm_75 sm_80": 1}}),
    "a T4 runs both, older": ("V100", "partial", {"core": {"sm_70": 9, "sm_75 sm_80": 9}}),
    "a T4 runs both, newer": ("A100", "partial", {"core": {"sm_70": 1, "sm_75 sm_80": 9}}),
    "nothing in common, older": ("V100", "partial", {"core": {"sm_70": 1, "sm_80": 1}}),
    "nothing in common, newer": ("A100", "partial", {"core": {"sm_70": 1, "sm_80": 1}}),
    "a third": ("A100", "native", {"helper": {ALL: 1}, "main": {"sm_90a": 2}}),
    "under a third": ("A100", "partial", {"helper": {ALL: 4}, "main": {"sm_90a": 9}}),
    "a tenth, with its own": ("A100", "native", {"a": {ALL: 1, "sm_80": 1, "sm_90a": 19}}),
    "under a tenth": ("A100", "partial", {"a": {ALL: 1, "sm_80": 1, "sm_90a": 20}}),
    "PTX kept for another": ("A100", "partial", {"a": {"compute_80": 9, "sm_90a": 1, "": 0}}),
    "what it was kept for": ("H100", "jit", {"a": {"compute_80": 9, "sm_90a": 1, "": 0}}),
    "nothing": ("H100", "cannot-run", {"core": {"sm_80 sm_89 sm_120a": 1}}),
}


@pytest.mark.parametrize(("gpu", "status", "libraries"), CASES.values(), ids=CASES)
def test_missing_code_is_a_gap_or_a_specialty(gpu, status, libraries):
    assert verdict_on(wheel_of(**libraries), gpu).status == status


def test_one_large_fatbin_outweighs_many_small_ones():
    small = [fatbin_of("sm_80", "sm_90", seed=number, size=64) for number in range(30)]
    library = make_library([*small, fatbin_of("sm_90", size=64 * 70)])
    verdict = verdict_on(make_wheel(Path("dist"), {"demo/a.so": library}), "A100")
    assert (verdict.status, [gap.share for gap in verdict.gaps]) == ("partial", [0.7])


def test_the_text_names_what_is_missing_and_its_share(capsys):
    wheel = wheel_of(core={"sm_70": 1, "sm_75 sm_80": 3})
    (finding,) = wheelslim.check(wheel, require="V100").findings
    assert "lacks 75% of the GPU code, since kernels of core.so are for Turing" in finding.message
    main(["show", str(wheel)])
    assert "Gap on V100 (75% of the GPU code)" in capsys.readouterr().out


def test_debug_info_and_compression_weigh_nothing():
    files = {"demo/a.so": fixture("lineinfo.so"), "demo/b.fatbin": fatbin_of("sm_50")}
    wheel = make_wheel(Path("dist"), files)
    report = wheelslim.repair(wheel)
    assert report.savings["device_debug"] > 0
    (before,), (after,) = (verdict_on(each, "H100").gaps for each in (wheel, report.output))
    assert 0 < before.share == after.share < 1


def test_a_verdict_does_not_depend_on_the_other_gpus_that_are_asked_about():
    wheel = wheel_of(core={"sm_80": 9, "sm_90": 9, "sm_87": 9})
    together = wheelslim.check(wheel, require="H100,Orin,K80").packages[0].gpus[0]
    assert together == verdict_on(wheel, "H100")


def test_a_fatbin_that_is_not_understood_is_not_reported_as_working():
    unknown = bytearray(make_fatbin([make_slice("sm_90", bytes(64))]))
    unknown[16:18] = b"\x00\x40"  # a kind of slice that no toolkit writes
    library = make_library([fatbin_of("sm_90"), bytes(unknown)])
    verdict = verdict_on(make_wheel(Path("dist"), {"demo/a.so": library}), "H100")
    assert (verdict.status, [gap.cause for gap in verdict.gaps]) == ("partial", ["not_understood"])


def test_a_specialty_is_named_and_there_is_one_status():
    report = wheelslim.show(wheel_of(core={ALL: 3}, fp4={"sm_100a": 1}))
    (standing,) = (row.standing for row in report.gpus if row.gpu == "9.0")
    assert (standing.status, standing.missing) == ("native", 1)
    (verdict,) = (verdict for verdict in report.packages[0].gpus if verdict.gpu == "9.0")
    (specialty,) = verdict.specialties
    assert (specialty.member, specialty.targets, specialty.share) == (
        "demo/fp4.so",
        ("sm_100a",),
        0.25,
    )


@pytest.mark.parametrize(("gpus", "share"), [("H100", "25%"), ("H100,A100", "up to 50%")])
def test_check_gives_the_share_of_the_specialties_that_it_accepts(capsys, gpus, share):
    wheel = wheel_of(core={ALL: 2}, fp4={"sm_100a": 1}, fp8={"sm_90a": 1})
    assert main(["check", str(wheel), "--require", gpus]) == 0
    assert f"Specialties ({share} of the GPU code)" in capsys.readouterr().out


def test_to_drop_a_specialty_is_still_a_loss():
    wheel = wheel_of(core={ALL: 1, "sm_90a": 1})
    with pytest.raises(wheelslim.RequirementError):
        wheelslim.repair(wheel, drop_arch="sm_90a")
    report = wheelslim.repair(wheel, drop_arch="sm_90a", allow_gpu_loss=True)
    (change,) = (change for change in report.gpus if change.gpu == "9.0")
    assert (change.before.status, change.after.status) == ("native", "partial")


def test_repair_requires_what_check_requires():
    wheel = wheel_of(core={"sm_70": 1, "sm_75 sm_80 sm_90": 9, "sm_100a": 1})
    (finding,) = wheelslim.check(wheel, require="A100").findings
    with pytest.raises(wheelslim.RequirementError) as error:
        wheelslim.repair(wheel, require="A100")
    assert error.value.message == finding.message
    assert wheelslim.repair(wheel, require="A100", allow_partial=True).warnings == ()
    assert wheelslim.repair(wheel, require="T4").warnings == ()
