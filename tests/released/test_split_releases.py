"""Releases that dc2f15a split are still read. It made them from the wheels in `unsplit`."""

import shutil
from pathlib import Path

import pytest
from support.samples import unpack

import wheelslim
from wheelslim.cli import main

HERE = Path(__file__).parent
pytestmark = pytest.mark.usefixtures("shared_lief")
# By naming: the end of the names of the device wheels that hold the code for an H100.
FOR_H100 = {"extras": "*.post90-*", "addons": "*_sm90-*"}


@pytest.fixture(params=FOR_H100)
def release(request):
    """A copy of one release, in a folder that is called after its naming."""
    return Path(shutil.copytree(HERE / request.param, request.param))


def host_in(folder):
    (host,) = folder.glob("demo-*.whl")
    return host


def statuses(path):
    return {row.gpu: row.standing.status for row in wheelslim.show(path).gpus}


def test_show_diff_and_check_read_the_whole_release(release):
    host = host_in(release)
    original = HERE / "unsplit" / host.name
    assert statuses(host) == statuses(original)
    assert wheelslim.show(host).warnings == ()
    assert wheelslim.diff(original, host).gpus == ()
    assert wheelslim.check(release, against=original, require="A100,H100").findings == ()
    assert main(["check", "--require", "A100,H100", *map(str, release.iterdir())]) == 0


def test_check_names_a_device_wheel_that_is_missing(release):
    next(release.glob(FOR_H100[release.name])).unlink()
    (finding,) = wheelslim.check(release).findings
    assert "requires demo-device" in finding.message and "90" in finding.message
    assert any("demo-device" in text for text in wheelslim.check(host_in(release)).warnings)


def test_a_host_alone_says_where_its_code_is(release, capsys):
    host = shutil.copy(host_in(release), Path())
    assert set(statuses(host).values()) == {"unknown"}
    assert main(["show", str(host)]) == 0
    assert "demo/a.so loads 2 fatbins" in capsys.readouterr().err
    assert not wheelslim.check(host, require="H100").ok
    report = wheelslim.repair(host, wheel_dir="again", arch="H100")
    assert any("cannot edit this code" in line for line in report.warnings)


def test_an_environment_says_what_to_install_and_is_left_alone(release):
    host = host_in(release)
    for wheel in (host, *release.glob(FOR_H100[release.name])):
        package = unpack(wheel, Path("site"))
    for path in (package / "a.so", package, package.parent):
        assert [statuses(path)[gpu] for gpu in ("8.0", "9.0")] == ["cannot-run", "native"]
    (finding,) = wheelslim.check("site", require="A100,H100").findings
    assert f'pip install "demo[sm80]=={host.name.split("-")[1]}"' in finding.message
    assert not wheelslim.repair("site", in_place=True, arch="H100").changed


def test_a_new_release_compares_with_it(release):
    wheelslim.split(HERE / "unsplit" / host_in(release).name)
    assert wheelslim.check("wheelhouse", baseline=release).findings == ()
