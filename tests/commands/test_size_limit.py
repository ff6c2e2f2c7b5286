import random
from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.samples import kept, sample_wheel
from support.wheels import fixture, make_wheel

import wheelslim
from wheelslim.cli import main

ALL = "sm_80 sm_86 sm_90 compute_80"


@pytest.fixture
def wheel():
    """Four slices of 20,000 bytes each."""
    return sample_wheel(names=ALL, size=20_000)


def failure(wheel, **options):
    with pytest.raises(wheelslim.SizeError) as caught:
        wheelslim.repair(wheel, **options)
    assert not list(Path().glob("wheelhouse/*"))
    return caught.value


def assert_remedies_fit(wheel, limit, *flags, **options):
    remedies = failure(wheel, max_size=limit, **options).remedies
    assert remedies
    for remedy in remedies:
        assert remedy.costs
        assert main(["repair", str(wheel), f"--max-size={limit}", *flags, *remedy.flags]) == 0
        assert Path("wheelhouse", wheel.name).stat().st_size == remedy.size <= limit
    return remedies


def test_a_limit_that_is_met_exactly_costs_nothing(wheel):
    size = wheelslim.repair(wheel).size_after
    report = wheelslim.repair(wheel, max_size=size, require="A100")
    assert (report.effort, report.given_up, report.room) == ("default", (), 0)
    assert kept(report.output) == ALL


def test_effort_rises_before_anything_is_given_up():
    wheel = make_wheel(Path("dist"), {"demo/lib.so": fixture("debug.so")})
    size = wheelslim.repair(wheel).size_after
    report = wheelslim.repair(wheel, max_size=size - 1, require="A100")
    assert (report.effort, report.given_up) == ("max", ())
    assert Path(report.output).stat().st_size < size


@pytest.mark.parametrize(
    ("limit", "left", "hopper"),
    [
        (65_000, "sm_80 sm_90 compute_80", "native"),
        (45_000, "sm_80 compute_80", "jit"),
        (25_000, "sm_80", "cannot-run"),
    ],
    ids=["older cubin", "then JIT", "then loss"],
)
def test_require_gives_up_as_little_as_it_can(wheel, limit, left, hopper):
    report = wheelslim.repair(wheel, max_size=limit, require="A100")
    assert Path(report.output).stat().st_size <= limit
    assert kept(report.output) == left
    assert set(report.given_up) == set(ALL.split()) - set(left.split())
    assert {each.gpu: each.after.status for each in report.gpus}["9.0"] == hopper
    assert any("A10" in warning for warning in report.warnings)


def test_a_required_gpu_keeps_the_very_code_it_loads(wheel):
    report = wheelslim.repair(wheel, max_size=45_000, require="A10,H100")
    assert kept(report.output) == "sm_86 sm_90"


@pytest.mark.parametrize("limit", [65_000, 45_000, 25_000])
def test_without_require_it_fails_with_remedies_that_fit(wheel, limit):
    assert "--drop-arch" in assert_remedies_fit(wheel, limit)[0].flags


def test_remedies_build_on_the_flags_that_were_given(wheel):
    assert_remedies_fit(wheel, 45_000, "--drop-arch=sm_86", drop_arch="sm_86")


def test_a_newer_driver_is_offered_and_never_assumed():
    # The repeats lie too far apart for LZ4 and deflate, but not for zstd.
    content = random.Random(0).randbytes(80_000) * 3
    data = make_fatbin([make_slice("sm_80", content, "lz4")])
    wheel = make_wheel(Path("dist"), {"demo/lib.so": make_library([data])})
    remedies = assert_remedies_fit(wheel, 120_000, "--require=A100", require="A100")
    assert [remedy.flags for remedy in remedies] == [("--min-driver", "550")]


@pytest.mark.parametrize("options", [{"max_size": 5000}, {"max_size": 25_000, "require": "80,90"}])
def test_a_limit_that_nothing_meets(wheel, options):
    error = failure(wheel, **options)
    assert error.remedies == ()
    assert "No option makes it fit" in error.hint
