"""Host and device wheels, from a real index on loopback, with real installers and lockers."""

import sys
from pathlib import Path

import pytest
from support.elf import make_library
from support.images import needs_loader
from support.index import serving
from support.installers import Environment, call, targets_under_qemu
from support.programs import run, tool
from support.synthetic import fatbin_of
from support.wheels import fixture, make_wheel

import wheelslim

pytestmark = needs_loader
installers = pytest.mark.parametrize("installer", ["pip", "uv"])

ALL = ["sm_80", "sm_90", "compute_90"]
TAG = "py3-none-manylinux_2_17_x86_64"


@pytest.fixture(scope="module")
def index(tmp_path_factory, shared_lief):
    """Releases 1.0 and 2.0rc1, in which the device wheel for every GPU has two parts."""
    folder = tmp_path_factory.mktemp("index")
    for version in ("1.0", "2.0rc1"):
        library = make_library([fatbin_of(*ALL, seed=(version, n), size=20_000) for n in (1, 2)])
        wheels = [
            make_wheel(folder / "in", files, version=version, tag=tag)
            for tag, files in (
                (TAG, {"demo/a.so": library}),
                ("py3-none-manylinux_2_17_aarch64", {"demo/a.so": fixture("aarch64.so")}),
                ("py3-none-win_amd64", {"demo/a.dll": fixture("windows.dll")}),
            )
        ]
        wheelslim.split(wheels, naming="extras", max_size=100_000, wheel_dir=folder)
    needs_demo = b"Metadata-Version: 2.1\nName: user\nVersion: 1.0\nRequires-Dist: demo<2.0a0\n"
    make_wheel(folder, {"user-1.0.dist-info/METADATA": needs_demo}, name="user", tag="py3-none-any")
    with serving(folder) as (url, downloads):
        yield url, downloads


@installers
@pytest.mark.parametrize(
    ("wanted", "expected", "device_wheels"),
    [
        (["demo==1.0"], ALL, 2),
        (["user"], ALL, 2),
        (["demo[sm80]==1.0"], ["sm_80"], 1),
        (["user", "demo[sm90]"], ["sm_90", "compute_90"], 1),
        (["demo[cpu]==1.0"], [], 1),
    ],
    ids=str,
)
def test_each_install_gets_its_code_and_downloads_no_more(
    index, installer, wanted, expected, device_wheels
):
    environment = Environment(installer, index)
    environment.downloads.clear()
    assert environment.install(*wanted) == expected
    assert len({name for name in environment.downloads if "device" in name}) == device_wheels


@installers
def test_two_groups_conflict(index, installer):
    environment = Environment(installer, index)
    done = environment.manage("install", "demo[sm80,sm90]==1.0")
    assert done.returncode
    assert "==1.0.post80" in done.stdout + done.stderr
    assert environment.versions() == {}


@installers
def test_changing_the_extra_upgrading_and_uninstalling(index, installer):
    environment = Environment(installer, index)
    assert environment.install("demo==1.0") == ALL
    assert environment.install("demo[sm80]==1.0") == ["sm_80"]
    assert environment.install("demo[sm90]==2.0rc1") == ["sm_90", "compute_90"]
    assert environment.versions()["demo"] == "2.0rc1"
    assert environment.manage("uninstall", *environment.versions()).returncode == 0
    assert list(environment.site.iterdir()) == []


PROJECT = """
[project]
name = "app"
version = "1"
requires-python = ">=3.10"
dependencies = ["{}==1.0"]

[tool.poetry]
package-mode = false
source = [{{ name = "own", url = "{}" }}]
"""


@pytest.mark.parametrize("locker", ["uv", pytest.param("poetry", marks=pytest.mark.tools)])
@pytest.mark.parametrize(("wanted", "expected"), [("demo", ALL), ("demo[sm80]", ["sm_80"])])
def test_a_lock_file_installs_the_right_code(index, locker, wanted, expected):
    environment = Environment(locker, index, ".venv")
    Path("pyproject.toml").write_text(PROJECT.format(wanted, environment.url))
    uv = "--no-config", "--no-cache"
    steps = {
        "uv": [
            [*uv, "lock", "-p", environment.python, "--default-index", environment.url],
            [*uv, "sync", "--frozen"],
        ],
        "poetry": [["--no-cache", "lock"], ["--no-cache", "install"]],
    }
    for words in steps[locker]:
        done = call(tool(locker), *words)
        assert done.returncode == 0, done.stdout + done.stderr
    assert environment.registered() == expected


def test_twine_and_pypis_rules_accept_every_file():
    wheel = make_wheel(Path("dist"), {"demo/a.so": fixture("lz4.so")}, tag=TAG)
    files = wheelslim.split(wheel, naming="extras").release.upload_order
    assert run(sys.executable, "-m", "twine", "check", "--strict", *files).count("PASSED") == 6
    assert [wheelslim.check(path, max_size="pypi").findings for path in files] == [()] * 6


@pytest.mark.tools
@pytest.mark.parametrize(("wanted", "expected"), [("demo", "80 87 89 89 "), ("demo[cpu]", "")])
def test_aarch64_under_qemu(index, wanted, expected):
    environment = Environment("uv", index)
    platform = "--python-platform", "aarch64-manylinux_2_17"
    assert environment.manage("install", *platform, f"{wanted}==1.0").returncode == 0
    assert targets_under_qemu(environment.site / "demo/a.so") == f"{expected}\n" * 2
