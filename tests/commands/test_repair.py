"""Where repair writes, what it leaves alone, and that its output installs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.images import needs_loader
from support.loader import registered_targets
from support.programs import run
from support.wheels import DEMO_WHEEL, fixture, members

import wheelslim
from wheelslim.packing import builder

pytestmark = pytest.mark.usefixtures("shared_lief")


@pytest.fixture
def wheel(tmp_path):
    return shutil.copyfile(DEMO_WHEEL, tmp_path / DEMO_WHEEL.name)


@pytest.fixture(scope="module")
def demo(slim):
    return slim(DEMO_WHEEL)


def test_the_output_goes_to_wheelhouse(wheel, demo, tmp_path):
    wheelslim.repair(wheel)
    assert (tmp_path / "wheelhouse" / wheel.name).read_bytes() == demo.output.read_bytes()


@pytest.mark.parametrize("effort", ["fast", "default", "max"])
def test_the_output_does_not_depend_on_jobs_and_is_final(slim, effort):
    one, many = (slim(DEMO_WHEEL, jobs=jobs, effort=effort).output for jobs in (1, 7))
    assert one.read_bytes() == many.read_bytes() == slim(one, effort=effort).output.read_bytes()


def test_a_dry_run_reports_the_real_size_and_writes_nothing(wheel, demo, tmp_path):
    for in_place in (False, True):
        report = wheelslim.repair(wheel, dry_run=True, in_place=in_place, debug_dir="debug")
        assert (report.size_after, report.verified) == (
            demo.report.size_after,
            demo.report.verified,
        )
    assert list(tmp_path.iterdir()) == [wheel]
    assert wheel.read_bytes() == DEMO_WHEEL.read_bytes()


def test_a_dry_run_overwrites_nothing_and_so_is_not_refused(wheel):
    assert wheelslim.repair(wheel, wheel_dir=".", dry_run=True).changed
    assert wheel.read_bytes() == DEMO_WHEEL.read_bytes()


def test_in_place_replaces_the_input_and_keeps_its_mode(wheel, demo, tmp_path):
    wheel.chmod(0o640)
    mode = wheel.stat().st_mode
    wheelslim.repair(wheel, in_place=True)
    assert list(tmp_path.iterdir()) == [wheel]
    assert (wheel.read_bytes(), wheel.stat().st_mode) == (demo.output.read_bytes(), mode)


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
@pytest.mark.parametrize("folder", [".", "link", "missing/.."])
def test_the_input_is_not_overwritten_unasked(wheel, tmp_path, folder):
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(wheelslim.InputError, match="overwrite") as caught:
        wheelslim.repair(wheel, wheel_dir=folder)
    assert "--in-place" in caught.value.hint
    assert wheel.read_bytes() == DEMO_WHEEL.read_bytes()


@pytest.mark.parametrize("pattern", ["demo/librdc.so", "librdc.so", "*rdc*"])
def test_an_excluded_member_is_left_alone(slim, pattern):
    result = slim(DEMO_WHEEL, exclude=pattern, arch="A100")
    assert result.after["demo/librdc.so"] == result.before["demo/librdc.so"]
    assert result.after["demo/libdemo.so"] != result.before["demo/libdemo.so"]
    assert result.report.left_alone == {"demo/librdc.so": "it is excluded"}


def test_a_wheel_with_nothing_to_slim_is_passed_through(slim):
    result = slim({"demo/__init__.py": b"", "demo/MZ.txt": b"MZ is not always a program"})
    assert result.output.read_bytes() == result.source.read_bytes()
    assert (result.report.changed, result.report.warnings) == (False, ())


def test_identical_copies_are_processed_once(slim, monkeypatch):
    calls, real = [], builder.rewrite
    monkeypatch.setattr(builder, "rewrite", lambda *given: calls.append(given) or real(*given))
    names = ("libx.so", "libx.so.1", "libx.so.1.0")
    result = slim(dict.fromkeys(names, fixture("debug.so")))
    assert len(calls) == len({result.after[name] for name in names}) == 1
    assert result.after["libx.so"] != result.before["libx.so"]
    assert result.library("libx.so").duplicates == names[1:]


def test_one_copy_can_be_excluded(slim):
    result = slim(dict.fromkeys(("a.so", "b.so"), fixture("debug.so")), exclude="a.so")
    assert result.after["a.so"] == fixture("debug.so") != result.after["b.so"]


@needs_loader
@pytest.mark.parametrize(
    "installer",
    [
        ["pip", "install", "--disable-pip-version-check", "--no-cache-dir"],
        ["uv", "pip", "install", "--offline", "--no-cache", "--python", sys.executable],
    ],
    ids=["pip", "uv"],
)
def test_the_slimmed_demo_installs_and_loads(demo, tmp_path, installer):
    command = [sys.executable, "-m", *installer, "--no-index", "--target", "site", demo.output]
    subprocess.run(command, check=True, capture_output=True)
    library = tmp_path / "site" / "demo" / "libdemo.so"
    assert library.read_bytes() == members(demo.output)["demo/libdemo.so"]
    assert [len(each) for each in registered_targets(library)] == [4, 4]


def test_the_output_does_not_depend_on_the_hash_seed():
    for seed in "0145":
        run(
            sys.executable, "-m", "wheelslim", "repair", DEMO_WHEEL, "-w", seed, PYTHONHASHSEED=seed
        )
    assert len({Path(seed, DEMO_WHEEL.name).read_bytes() for seed in "0145"}) == 1
