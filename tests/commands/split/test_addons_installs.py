"""Hosts and add-ons, from a real index on loopback. Each test loads what was installed."""

import hashlib
import shutil
import sys
from pathlib import Path

import pytest
from support.fatbins import make_fatbin, slices
from support.images import needs_loader
from support.index import serving
from support.installers import Environment, call, targets_under_qemu
from support.loader import registered_fatbins
from support.programs import tool
from support.releases import ALL, release_library, release_wheel
from support.samples import unpack
from support.wheels import fixture, make_wheel

import wheelslim

pytestmark = needs_loader
installers = pytest.mark.parametrize("installer", ["pip", "uv"])
# By version: the groups that a plain install brings. 0.7 is not split.
RELEASES = {"0.7": None, "1.0": "all", "2.0": "none"}
RELEASED = Path(__file__).parents[2] / "released"  # 0.8 has extras, and 0.9 has add-ons
LIBRARY = release_library()
INIT = b"import ctypes, os\nlib = ctypes.CDLL(os.path.join(os.path.dirname(__file__), 'a.so'))\n"


@pytest.fixture(scope="module")
def index(tmp_path_factory, shared_lief):
    folder = tmp_path_factory.mktemp("index")
    platforms = {
        "manylinux_2_17_x86_64": {"demo/a.so": LIBRARY, "demo/__init__.py": INIT},
        "manylinux_2_17_aarch64": {"demo/a.so": fixture("aarch64.so")},
        "win_amd64": {"demo/a.dll": fixture("windows.dll")},
        "any": {"demo/__init__.py": b""},
    }
    for version, default in RELEASES.items():
        place = folder / "in" if default else folder
        wheels = [
            release_wheel(f, platform=p, folder=place, version=version)
            for p, f in platforms.items()
        ]
        if default:
            wheelslim.split(wheels, default_gpus=default, wheel_dir=folder)
    for naming in ("extras", "addons"):
        shutil.copytree(RELEASED / naming, folder, dirs_exist_ok=True)
    for name, wanted in {"user": "demo==1.0", "old": "demo[sm80]", "new": "demo[sm90]"}.items():
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\nRequires-Dist: {wanted}\n"
        files = {f"{name}-1.0.dist-info/METADATA": metadata.encode()}
        make_wheel(folder, files, name=name, tag="py3-none-any")
    with serving(folder) as (url, downloads):
        yield url, downloads


def with_only(targets):
    """The digests of the library's fatbins, were they to hold only these targets."""
    kept = ([s.stored for s in fatbin if s.target in targets] for fatbin in slices(LIBRARY))
    return [hashlib.sha256(make_fatbin(stored)).hexdigest() for stored in kept]


def assert_holds(environment, targets):
    assert registered_fatbins(environment.site / "demo/a.so") == with_only(targets)


@installers
@pytest.mark.parametrize(
    ("wanted", "targets"),
    [
        ("demo==1.0", ALL),
        ("user", ALL),
        ("demo[sm80]==1.0", ALL),
        ("demo", []),
        ("demo[sm80,sm90]", ALL[:2]),
        ("old new", ALL[:2]),
        ("demo[all-gpus]", ALL),
    ],
    ids=str,
)
def test_each_install_gets_its_code_and_downloads_no_more(index, installer, wanted, targets):
    environment = Environment(installer, index)
    environment.downloads.clear()
    environment.install(*wanted.split())
    assert_holds(environment, targets)
    for target, place in zip(ALL, ("sm80", "sm90", "ptx100"), strict=True):
        assert any(place in name for name in environment.downloads) == (target in targets)


def test_addons_can_be_excluded(index):
    environment = Environment("uv", index)
    Path("excluded").write_text("demo-device-sm80\ndemo-device-ptx100\n")
    environment.install("demo==1.0", "--excludes", "excluded")
    assert_holds(environment, ["sm_90"])


@installers
def test_uninstalling_an_addon_and_then_the_host(index, installer):
    environment = Environment(installer, index)
    environment.install("demo==1.0")
    assert environment.manage("uninstall", "demo-device-sm90").returncode == 0
    assert_holds(environment, ["sm_80", "compute_90"])
    assert call(environment.python, "-B", "-c", "import demo").returncode == 0
    assert environment.manage("uninstall", "demo").returncode == 0
    assert "ModuleNotFoundError" in call(environment.python, "-c", "import demo").stderr


@installers
@pytest.mark.parametrize("old", ["demo==0.7", "demo[sm80]==0.8", "demo==0.9"])
def test_upgrading_from_a_whole_wheel_and_from_earlier_splits(index, installer, old):
    environment = Environment(installer, index)
    environment.install(old)
    environment.install("-U", "demo<2")
    assert_holds(environment, ALL)
    environment.manage("uninstall", "demo-device")
    assert_holds(environment, ALL)


PROJECT = """
[project]
name = "app"
version = "1"
requires-python = ">=3.10"
dependencies = ["{}"]
optional-dependencies = {{ ci = ["demo[sm80]"] }}

[tool.poetry]
package-mode = false
source = [{{ name = "loopback", url = "{}" }}]
"""


@pytest.mark.parametrize("locker", ["uv", pytest.param("poetry", marks=pytest.mark.tools)])
@pytest.mark.parametrize(("wanted", "least"), [("demo==1.0", ALL), ("demo[sm90]", ["sm_90"])])
def test_an_extra_in_a_ci_group_takes_nothing_from_production(index, locker, wanted, least):
    environment = Environment(locker, index, ".venv")
    Path("pyproject.toml").write_text(PROJECT.format(wanted, environment.url))
    words = ["--no-config", "sync", "-p", environment.python, "--default-index", environment.url]
    done = call(tool(locker), "--no-cache", *(words if locker == "uv" else ["install"]))
    assert done.returncode == 0, done.stdout + done.stderr
    assert registered_fatbins(environment.site / "demo/a.so") in map(
        with_only, (least, {*least, "sm_80"})
    )


@pytest.mark.parametrize("platform", ["manylinux_2_17_x86_64", "win_amd64", "musllinux_1_2_x86_64"])
def test_pip_downloads_for_any_platform(index, platform):
    pip = sys.executable, "-m", "pip", "download", "--no-cache-dir", "--disable-pip-version-check"
    done = call(*pip, "-i", index[0], "--only-binary", ":all:", "--platform", platform, "demo==1.0")
    assert done.returncode == 0, done.stderr
    for wheel in (wheels := list(Path().glob("*.whl"))):
        package = unpack(wheel, Path("site"))
    assert len(wheels) == 5
    if "manylinux" in platform:
        assert registered_fatbins(package / "a.so") == with_only(ALL)
    else:
        assert not list(Path("site").rglob("libpack*"))


def test_uvs_symlink_mode(index):
    environment = Environment("uv", index)
    words = "pip", "install", "-p", environment.python, "-i", index[0], "--link-mode", "symlink"
    assert (
        call(tool("uv"), "--no-config", "--cache-dir", "cache", *words, "demo[sm90]").returncode
        == 0
    )
    assert (environment.site / "demo/a.so").is_symlink()
    assert_holds(environment, ["sm_90"])


def test_packs_are_also_found_on_the_linkers_search_path(index):
    environment = Environment("uv", index)
    environment.install("demo[sm90]")
    packs = shutil.move(environment.site / "demo.device/packs", Path("elsewhere").absolute())
    library = environment.site / "demo/a.so"
    assert registered_fatbins(library) == with_only([])
    assert registered_fatbins(library, LD_LIBRARY_PATH=str(packs)) == with_only(["sm_90"])


FROZEN = """
import ctypes, hashlib, demo
demo.lib.fixture_wrapper.restype = ctypes.c_void_p
for number in range(2):
    start = ctypes.c_uint64.from_address(demo.lib.fixture_wrapper(number) + 8).value
    size = 16 + ctypes.c_uint64.from_address(start + 8).value
    print(hashlib.sha256(ctypes.string_at(start, size)).hexdigest())
"""


@pytest.mark.tools
def test_pyinstaller_takes_the_installed_packs_along(index):
    environment = Environment("uv", index)
    environment.install("demo[sm80,sm90]")
    Path("app.py").write_text(FROZEN)
    library = f"{environment.site / 'demo/a.so'}:demo"
    done = call(tool("pyinstaller"), "-p", environment.site, "--add-binary", library, "app.py")
    assert done.returncode == 0, done.stderr
    shutil.rmtree("venv")
    assert call(Path("dist/app/app").absolute()).stdout.split() == with_only(ALL[:2])


@pytest.mark.tools
@pytest.mark.parametrize(
    ("wanted", "expected"),
    [("demo==1.0", "80 87 89 89 "), ("demo[sm86]", "80 87 89 "), ("demo", "")],
)
def test_aarch64_under_qemu(index, wanted, expected):
    environment = Environment("uv", index)
    platform = "--python-platform", "aarch64-manylinux_2_17"
    assert environment.manage("install", *platform, wanted).returncode == 0
    assert targets_under_qemu(environment.site / "demo/a.so") == f"{expected}\n" * 2


@installers
def test_addons_follow_their_host_to_a_build_without_a_local_version(installer):
    for version, library in (("3.0+cu13", release_library("other")), ("3.0", LIBRARY)):
        wheel = release_wheel({"demo/a.so": library}, version=version)
        wheelslim.split(wheel, wheel_dir=version)
    with serving(Path("3.0+cu13")) as local, serving(Path("3.0")) as plain:
        environment = Environment(installer, local)
        assert environment.install("demo") == ALL
        environment.manage("uninstall", "demo")
        environment.url = plain[0]
        environment.install("demo")
    assert_holds(environment, ALL)


def test_an_upgrade_replaces_every_addon_that_the_last_release_wrote(index):
    environment = Environment("pip", index)
    assert environment.install("demo==0.9") == ALL
    assert wheelslim.check(environment.site, require="A100,H100").findings == ()
    environment.install("-U", "demo<2")
    assert set(environment.versions().values()) == {"1.0"}
    assert wheelslim.check(environment.site, require="A100,H100").findings == ()
