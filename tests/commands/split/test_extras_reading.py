"""What `show`, `diff`, `check` and `repair` make of host wheels and device wheels."""

import random
import shutil
from pathlib import Path

import pytest
from support.elf import make_library
from support.images import needs_loader
from support.loader import registered_targets
from support.samples import unpack
from support.synthetic import fatbin_of
from support.wheels import FIXTURES, fixture, make_wheel, members

import wheelslim
from wheelslim import InputError, SizeError
from wheelslim.cli import main

pytestmark = pytest.mark.usefixtures("shared_lief")


def wheel_of(library=None, platform="manylinux_2_28_x86_64", **others):
    fatbins = [fatbin_of("sm_80", "sm_90", seed=n, size=20_000) for n in range(6)]
    files = {"demo/a.so": library or make_library(fatbins), **others}
    return make_wheel(Path("dist"), files, tag=f"cp312-cp312-{platform}")


def split(wheel, **options):
    """The host wheel, and the device wheels of each extra."""
    report = wheelslim.split([wheel], naming="extras", **options)
    return report.variants[0].report.output, {
        install.extra: install.device_wheels for install in report.release.installs
    }


def apart(*wheels):
    Path("apart").mkdir()
    copies = [shutil.copy(wheel, "apart") for wheel in wheels]
    return copies[0]


def statuses(path):
    return {gpu.gpu: gpu.standing.status for gpu in wheelslim.show(path).gpus}


@pytest.mark.parametrize("name", [None, "rdc.so", "hip.so"])
def test_a_host_is_read_with_the_device_wheels_beside_it(name):
    original = wheel_of(name and fixture(name))
    host, devices = split(original)
    report = wheelslim.show(host)
    assert report.device_files == devices[None]
    assert (report.size, report.warnings) == (Path(host).stat().st_size, ())
    assert statuses(host) == statuses(original)
    assert wheelslim.diff(original, host).gpus == ()
    assert wheelslim.check(host, against=original).findings == ()


def test_the_parts_of_a_device_wheel_are_read_too():
    original = wheel_of()
    host, devices = split(original, max_size=135_000)
    assert len(devices[None]) > 1
    assert set(wheelslim.show(host).device_files) == set(devices[None])
    assert wheelslim.check(host, against=original, require="sm_80,sm_90").ok


def test_a_host_beside_one_groups_wheel_serves_that_group():
    original = wheel_of()
    host, devices = split(original)
    host = apart(host, *devices["sm90"])
    assert [statuses(host)[gpu] for gpu in ("8.0", "9.0")] == ["cannot-run", "native"]
    assert not wheelslim.check(host, against=original).ok


def test_a_host_alone_says_where_its_code_is(capsys):
    host = apart(split(wheel_of())[0])
    assert set(statuses(host).values()) == {"unknown"}
    assert main(["show", host]) == 0
    assert "demo/a.so finds 6 fatbins in a device wheel" in capsys.readouterr().err
    (finding,) = wheelslim.check(host, require="sm_90").findings
    assert "in device wheels" in finding.message


def test_a_host_library_is_read_with_the_device_library_beside_it():
    host, devices = split(wheel_of())
    for wheel in (host, *devices["sm90"]):
        package = unpack(wheel, Path("site"))
    for path in (package / "a.so", package):
        assert [statuses(path)[gpu] for gpu in ("8.0", "9.0")] == ["cannot-run", "native"]


def test_every_file_of_a_split_passes_check():
    split(wheel_of(), max_size=135_000)
    assert main(["check", "--require", "sm_80,sm_90", *map(str, Path("wheelhouse").iterdir())]) == 0


@needs_loader
@pytest.mark.parametrize("name", ["lz4.so", "rdc.so"])
def test_repaired_hosts_and_device_wheels_still_join(name):
    host, devices = split(wheel_of(fixture(name)))
    for wheel in (host, *devices[None]):
        again = wheelslim.repair(wheel, wheel_dir="again", strip="all", effort="max")
        package = unpack(again.output, Path("site"))
    assert registered_targets(package / "a.so") == registered_targets(FIXTURES / name)


def test_arch_on_a_host_says_that_it_chose_nothing():
    report = wheelslim.repair(split(wheel_of())[0], wheel_dir="again", arch="sm_90")
    assert any("not chosen" in line and "in device wheels" in line for line in report.warnings)


def test_a_failed_limit_offers_the_split_before_any_loss(capsys):
    wheel = wheel_of()
    assert main(["repair", str(wheel), "--max-size", "135000"]) == 1
    error = capsys.readouterr().err
    assert error.index("split --naming addons --max-size 135000") < error.index("--drop-arch")
    wheelslim.split(wheel, naming="addons", max_size=135_000)


def test_what_is_removed_does_not_count_against_the_split():
    wheel = wheel_of(**{"demo/data.bin": random.Random(0).randbytes(1_000_000)})
    with pytest.raises(SizeError, match="split --naming addons"):
        wheelslim.repair(wheel, max_size=135_000, remove="demo/data.bin")
    wheelslim.split(wheel, naming="addons", max_size=135_000, remove="demo/data.bin")


@pytest.mark.parametrize(("platform", "limit"), [("win_amd64", 135_000), ("linux_x86_64", 1024)])
def test_no_split_is_offered_that_cannot_help(platform, limit):
    with pytest.raises(SizeError) as raised:
        wheelslim.repair(wheel_of(platform=platform), max_size=limit)
    assert "split" not in raised.value.message


def test_a_host_searches_only_a_folder_that_holds_nothing_else():
    host, _ = split(wheel_of(**{"demo/libcuda.so.1": b"a stub"}))
    assert b"\0$ORIGIN/../demo.device-code\0" in members(host)["demo/a.so"]
    with pytest.raises(InputError, match=r"needs demo\.device-code for itself"):
        split(wheel_of(**{"demo.device-code/libcuda.so.1": b"a stub"}))


def test_check_names_a_device_wheel_that_is_missing():
    host, devices = split(wheel_of())
    assert wheelslim.check(host).warnings == ()
    Path(devices["sm90"][0]).unlink()
    (warning,) = wheelslim.check(host).warnings
    assert "demo-device==1.0.post90" in warning


def test_device_wheels_of_an_earlier_split_are_named():
    wheel = wheel_of()
    for _ in range(2):
        assert wheelslim.split([wheel], naming="extras").warnings == ()
    report = wheelslim.split([wheel], naming="extras", variants={"sm80": "8.0,9.0"})
    assert any("earlier split" in line and "post90-" in line for line in report.warnings)


def test_an_installed_device_library_is_left_alone():
    host, devices = split(wheel_of())
    for wheel in (host, *devices[None]):
        package = unpack(wheel, Path("site"))
    report = wheelslim.repair(package.parent, in_place=True, arch="H100")
    assert not report.changed
    assert any("with an extra" in reason for reason in report.left_alone.values())
