"""What `split` and `show` say when add-ons cannot bring a wheel under its limit."""

import shlex
from pathlib import Path

import pytest
from support.releases import release_library, release_wheel
from support.samples import sample_wheel
from support.synthetic import code

import wheelslim
from wheelslim.cli import main

pytestmark = pytest.mark.usefixtures("shared_lief")
LIMIT = 100_000


def large_host():
    return release_wheel({"demo/a.so": release_library(), "demo/table": code("table", 200_000)})


def large_windows_wheel():
    return release_wheel({"demo/a.dll": code("dll", 200_000)}, platform="win_amd64")


def failure(*wheels, **options):
    with pytest.raises(wheelslim.SizeError) as caught:
        wheelslim.split(wheels, max_size=LIMIT, **options)
    return caught.value


def test_a_large_host_names_its_members_and_the_data_that_could_go():
    message = failure(large_host()).message
    assert "demo/table; --remove would cut the wheel to" in message
    assert message.endswith("demo/a.so")


def test_the_main_library_is_never_offered_for_removal():
    wheel = release_wheel({"demo/a.so": release_library(), "demo/b.so": release_library(count=3)})
    message = failure(wheel, exclude="b.so").message
    assert "GPU code stays in it: it is excluded" in message
    assert "--remove" not in message


def test_a_windows_wheel_is_told_why_and_offered_no_groups():
    error = failure(release_wheel(), large_windows_wheel())
    assert error.wheel.endswith("win_amd64.whl")
    assert "only wheels for Linux" in error.message
    assert "--variant" not in f"{error.message} {error.hint}"


@pytest.mark.parametrize("kind", ["host", "windows"])
def test_the_flags_and_the_override_both_work(kind):
    wheels = [large_host()] if kind == "host" else [release_wheel(), large_windows_wheel()]
    error = failure(*wheels)
    assert main(["split", "dist", *error.remedies[0].flags, "-w", "by-flags"]) == 0

    override = error.hint.partition("\n")[2]
    Path("pyproject.toml").write_text(f"[tool.wheelslim]\nmax-size = {LIMIT}\n{override}")
    assert main(["split", "dist", "-w", "by-override"]) == 0
    assert main(["check", "by-override"]) == 0
    assert all(wheel.stat().st_size <= LIMIT for wheel in Path().glob("by-*/demo_device*"))


@pytest.mark.parametrize(
    ("make", "fits"),
    [
        (release_wheel, True),
        (large_host, False),
        (lambda: sample_wheel(size=40_000, tag="py3-none-win_amd64"), True),
        (lambda: sample_wheel(size=60_000, tag="py3-none-win_amd64"), False),
    ],
    ids=["add-ons", "a large host", "whole wheels", "large whole wheels"],
)
def test_show_advises_a_split_only_if_it_fits(capsys, make, fits):
    wheel = str(make())
    Path("pyproject.toml").write_text(f"[tool.wheelslim]\nmax-size = {LIMIT}\n")
    assert main(["show", wheel]) == 0
    advice = [line for line in capsys.readouterr().out.splitlines() if "wheelslim split" in line]
    assert len(advice) == fits
    for line in advice:
        command = shlex.split(line.strip().partition("  ")[0])
        assert main([*command[1:], wheel]) == 0
