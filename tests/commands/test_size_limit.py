import random
from contextlib import nullcontext
from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import make_fatbin, make_slice
from support.samples import kept, sample_wheel
from support.wheels import DEMO_WHEEL, fixture, make_wheel

import wheelslim
from wheelslim.cli import main
from wheelslim.cli.render.layout import error_lines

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
    assert (report.effort, report.room) == ("default", 0)
    assert kept(report.output) == ALL


def test_effort_rises_to_meet_a_limit():
    wheel = make_wheel(Path("dist"), {"demo/lib.so": fixture("debug.so")})
    size = wheelslim.repair(wheel).size_after
    report = wheelslim.repair(wheel, max_size=size - 1, require="A100")
    assert report.effort == "max"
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
def test_a_limit_drops_nothing_and_its_remedy_drops_little(wheel, limit, left, hopper):
    (remedy,) = assert_remedies_fit(wheel, limit, "--require=A100", require="A100")
    output = Path("wheelhouse", wheel.name)
    assert kept(output) == left
    assert {each.gpu: each.standing.status for each in wheelslim.show(output).gpus}["9.0"] == hopper
    assert any("A10" in cost for cost in remedy.costs)


def test_remedies_spare_the_very_code_that_a_required_gpu_loads(wheel):
    (remedy,) = failure(wheel, max_size=45_000, require="A10,H100").remedies
    assert remedy.flags == ("--drop-arch", "sm_80,compute_80", "--allow-gpu-loss")


@pytest.mark.parametrize("libraries", [1, 3])
def test_a_split_is_offered_only_if_its_host_fits(libraries):
    files = {
        f"demo/lib{number}.so": fixture("cuda12.so") + bytes(number) for number in range(libraries)
    }
    wheel = make_wheel(Path("dist"), files)
    wheelslim.split(wheel, wheel_dir="release")
    host_size = Path("release", wheel.name).stat().st_size
    assert "wheelslim split" not in failure(wheel, max_size=host_size - 1).message
    assert "wheelslim split" in failure(wheel, max_size=int(host_size * 1.15)).message


def test_the_error_offers_the_split_first():
    text = "\n".join(error_lines(failure(DEMO_WHEEL, max_size=35_000, require="A100")))
    assert 0 < text.index("wheelslim split --max-size 35000") < text.index("--drop-arch")


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({"drop_arch": "sm_90"}, True),
        ({"arch": "8.0+PTX"}, True),
        ({"arch": "8.0"}, False),
        ({"drop_arch": "sm_90,compute_80", "allow_gpu_loss": True}, False),
    ],
)
def test_require_means_the_same_to_repair_as_to_check(wheel, options, runs):
    assert wheelslim.check(wheelslim.repair(wheel, **options).output, require="H100").ok == runs
    refusal = pytest.raises(wheelslim.RequirementError, match=r"H100.* is required")
    with nullcontext() if runs else refusal:
        wheelslim.repair(wheel, require="H100", **options)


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
