"""A split installs wherever the unsplit wheel did, and its upload steps come in a safe order."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
from packaging.metadata import Metadata
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from support.elf import make_library
from support.environments import snapshot
from support.fatbins import make_fatbin, make_slice
from support.images import needs_loader
from support.index import metadata, serving
from support.installers import Environment, call
from support.loader import registered_targets
from support.programs import tool
from support.releases import LINUX, release_library, release_wheel, unpack_install
from support.synthetic import code
from support.wheels import fixture, members

import wheelslim
from wheelslim import InputError, VerificationError
from wheelslim.cli import main
from wheelslim.commands.split import addon_wheels
from wheelslim.packages.wheel import addons
from wheelslim.packages.wheel.addons import addon_version

pytestmark = pytest.mark.usefixtures("shared_lief")


def split(*wheels, **options):
    return wheelslim.split(wheels or [release_wheel()], **options)


def uploads(report):
    """The files that each upload command sends, with its patterns expanded as twine does."""
    commands = (shlex.split(command)[2:] for command in report.release.upload_commands)
    return [sorted(str(path) for word in words for path in Path().glob(word)) for words in commands]


SDIST = {
    "PKG-INFO": "Metadata-Version: 2.2\nName: demo\nVersion: 1.0\n",
    "pyproject.toml": '[project]\nname = "demo"\nversion = "1.0"\n'
    '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    "backend.py": "import os, shutil\n"
    "def build_wheel(folder, *_, **__):\n"
    "    return os.path.basename(shutil.copy('demo-1.0-py3-none-any.whl', folder))\n",
}
APP = """
[project]
name = "app"
version = "1"
requires-python = ">=3.10"
dependencies = ["demo"]
"""


def write_sdist(folder):
    """An sdist of demo whose build needs nothing, and gives the module `from_sdist`."""
    release_wheel({"from_sdist.py": b""}, platform="any", folder="demo-1.0")
    for name, text in SDIST.items():
        Path("demo-1.0", name).write_text(text)
    shutil.make_archive(f"{folder}/demo-1.0", "gztar", base_dir="demo-1.0")


@needs_loader
@pytest.mark.parametrize("locker", ["uv", pytest.param("poetry", marks=pytest.mark.tools)])
def test_a_machine_whose_glibc_is_too_old_builds_the_sdist(locker):
    split(release_wheel(platform="manylinux_2_99_x86_64"))
    write_sdist("wheelhouse")
    with serving(Path("wheelhouse").absolute()) as index:
        environment = Environment(locker, index, ".venv")
        source = f'source = [{{ name = "loopback", url = "{environment.url}" }}]'
        Path("pyproject.toml").write_text(f"{APP}[tool.poetry]\npackage-mode = false\n{source}\n")
        uv = ["--no-config", "sync", "-p", environment.python, "--default-index", environment.url]
        done = call(tool(locker), "--no-cache", *(uv if locker == "uv" else ["install"]))
    assert done.returncode == 0, done.stdout + done.stderr
    assert (environment.site / "from_sdist.py").exists()
    assert "demo-device-sm90" in environment.versions()


@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "x86_64-manylinux_2_17"])
def test_a_lock_file_serves_machines_that_build_the_sdist(platform):
    split(release_wheel(platform="manylinux_2_28_x86_64"))
    write_sdist("wheelhouse")
    Path("pyproject.toml").write_text(APP)
    uv = tool("uv"), "--no-config", "--no-cache", "--offline", "sync", "--dry-run"
    where = "--no-index", "-f", "wheelhouse", "-p", sys.executable, "--python-platform", platform
    done = call(*uv, *where)
    assert done.returncode == 0, done.stderr
    assert "+ demo-device-sm90==1.0" in done.stderr


def test_a_host_without_code_in_a_group_takes_the_empty_wheel_unless_another_would_win():
    older = {"demo/a.so": release_library(targets=["sm_75", "sm_80"])}
    wheels = [
        release_wheel(older),
        release_wheel(platform="manylinux_2_28_x86_64"),
        release_wheel({"demo/a.so": fixture("aarch64.so")}, platform="manylinux_2_17_aarch64"),
    ]
    sm70 = [w.output for w in split(*wheels).release.device_wheels if w.project.endswith("sm70")]
    holds_code = {
        Path(path).stem.rpartition("-")[2]: any("libpack" in name for name in members(path))
        for path in sm70
    }
    assert holds_code == {LINUX: True, "manylinux_2_28_x86_64": False, "any": False}
    assert wheelslim.check("wheelhouse").findings == ()


BUGS = {
    "an older machine would take the empty wheel": (
        "addon_tags",
        lambda hosts: {tags: tags._replace(platform="manylinux_2_28_x86_64") for tags in hosts},
        "depends on the user's machine",
    ),
    "the empty wheel is for one platform": (
        "universal_tags",
        lambda hosts: next(iter(hosts))._replace(platform="win_amd64"),
        "no empty wheel",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_verifier_proves_who_takes_the_empty_wheel(monkeypatch, bug):
    name, planted, message = BUGS[bug]
    monkeypatch.setattr(addon_wheels, name, planted)
    with pytest.raises(VerificationError, match=message):
        split()


def test_a_missing_wheel_is_noticed_although_the_empty_one_would_install():
    host = split().variants[0].report.output
    next(Path("wheelhouse").glob("*sm90*linux*")).unlink()
    messages = " ".join(finding.message for finding in wheelslim.check("wheelhouse").findings)
    assert "requires demo-device-sm90==1.0" in messages
    assert any("sm90" in text for text in wheelslim.show(host).warnings)


def test_no_pin_admits_the_addons_of_another_build():
    public = ["1.0", "1.0.1", "1.0.post0", "1.0.post1", "1.0rc1", "1.0.dev3", "1!1.0"]
    hosts = [Version(text + local) for text in public for local in ("", "+cu12", "+cu13")]
    for host in hosts:
        pin = SpecifierSet(f"=={addon_version(host)}", prereleases=True)
        assert [other for other in hosts if addon_version(other) in pin] == [host]
        assert addon_version(host).is_prerelease == host.is_prerelease


def test_the_verifier_refuses_addons_at_their_hosts_local_version(monkeypatch):
    wheel = release_wheel(version="1.0+cu13")
    report = split(wheel)
    assert {wheel.version for wheel in report.release.device_wheels} == {"1.0.0.0.0.1+cu13"}
    assert wheelslim.check("wheelhouse", against=wheel, require="H100").findings == ()
    for module in (addons, addon_wheels):
        monkeypatch.setattr(module, "addon_version", lambda version: version)
    with pytest.raises(VerificationError, match="but its host wheel needs"):
        split(wheel, wheel_dir="again")


def test_publishers_and_users_are_told_what_differs():
    report = split()
    description = Metadata.from_email(metadata(Path(report.release.upload_order[-1]))).description
    assert all(words in description for words in ("explicit", "cuobjdump", "wheelslim show"))
    assert "private index, own the names on PyPI too" in report.note


def lopsided(**sizes):
    """A library with so many bytes for each target."""
    slices = [make_slice(target, code(target, size)) for target, size in sizes.items()]
    return make_library([make_fatbin(slices)])


def lopsided_wheel():
    library = lopsided(sm_75=1200, sm_80=70_000, sm_90=70_000)
    return release_wheel({"demo/a.so": library})


@needs_loader
def test_a_group_with_under_one_percent_stays_in_the_host():
    wheel = lopsided_wheel()
    report = split(wheel, default_gpus="none")
    assert report.release.projects == ("demo-device-sm80", "demo-device-sm90")
    (kept,) = report.release.kept_in_host
    assert "under 1%" in kept.reason
    assert registered_targets(unpack_install(report, "sm75") / "demo/a.so") == [["sm_75"]]
    everything = unpack_install(report, "all-gpus", "all")
    assert registered_targets(everything / "demo/a.so") == [["sm_75", "sm_80", "sm_90"]]
    variants = {"sm70": "T4", "sm80": "Ampere,Ada", "sm90": "H100"}
    split(wheel, variants=variants, default_gpus="none", wheel_dir="named")
    assert any(Path("named").glob("demo_device_sm70-*"))
    found = wheelslim.check("wheelhouse", against=wheel, baseline="named", require="T4").findings
    assert ["the extra sm70 is gone" in finding.message for finding in found] == [True]


def test_a_library_with_only_small_groups_gets_no_joiner():
    files = {"demo/a.so": lopsided(sm_80=400_000, sm_90=400_000), "demo/b.so": lopsided(sm_75=6000)}
    report = split(release_wheel(files))
    assert [kept.member for kept in report.release.kept_in_host] == ["demo/b.so"]
    assert not any("libdevice-b" in name for name in members(report.release.upload_order[-1]))


def test_a_small_group_moves_if_the_host_would_be_too_large():
    wheel = release_wheel({"demo/a.so": lopsided(sm_75=6000, sm_80=400_000, sm_90=400_000)})
    size = split(wheel, dry_run=True).variants[0].report.size_after
    report = split(wheel, max_size=size - 1000, device_max_size="1MiB")
    assert "demo-device-sm70" in report.release.projects


def test_the_report_names_the_limit_on_new_projects():
    assert "429" not in split(dry_run=True).note
    library = release_library(targets=["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
    note = split(release_wheel({"demo/a.so": library})).note
    assert "4 projects a day, so 5 new add-ons take 2 days" in note


def test_the_upload_sends_code_then_empty_wheels_then_hosts_then_the_sdist():
    wheels = release_wheel(), release_wheel({"a.py": b""}, platform="any")
    Path("dist/demo-1.0.tar.gz").touch()
    Path("dist/other-1.0.tar.gz").touch()
    report = split(*wheels)
    with_code, empty, hosts, sdists = uploads(report)
    order = report.release.upload_order
    assert [with_code, empty, hosts] == [sorted(order[:3]), sorted(order[3:6]), sorted(order[6:])]
    assert all(any("libpack" in name for name in members(path)) for path in with_code)
    assert sdists == [str(Path("dist/demo-1.0.tar.gz"))]
    assert report.warnings == ()


def test_the_upload_leaves_out_the_addons_of_an_earlier_split():
    for _ in range(2):
        assert split().warnings == ()
    report = split(variants={"sm80": "8.0,9.0"})
    assert any("earlier split" in line and "sm90-" in line for line in report.warnings)
    assert sorted(path for step in uploads(report) for path in step) == sorted(
        report.release.upload_order
    )


def test_a_leftover_that_installers_would_prefer_is_refused():
    wheels = [release_wheel({"demo/a.so": release_library(n)}, f"cp31{n}-cp31{n}") for n in (1, 2)]
    split(*wheels)
    Path("wheelhouse", wheels[1].name).unlink()
    with pytest.raises(InputError, match=r"installers would give .* an earlier split left"):
        split(release_wheel(python="cp311-cp311"))


def test_a_second_run_may_not_add_a_host_with_other_requirements():
    split()
    before = snapshot(Path("wheelhouse"))
    arm = release_wheel({"demo/a.so": fixture("aarch64.so")}, platform="manylinux_2_17_aarch64")
    with pytest.raises(InputError, match="requires other add-ons"):
        split(arm)
    assert snapshot(Path("wheelhouse")) == before


REFUSED_HOSTS = {
    "by a URL": {"fields": "Requires-Dist: secret @ https://example.com/secret.whl\n"},
    "Linux wheels need a manylinux": {"platform": "linux_x86_64"},
}


@pytest.mark.parametrize("reason", REFUSED_HOSTS)
@pytest.mark.parametrize("limit", [None, "100MiB", "pypi"])
def test_the_upload_steps_start_by_saying_that_pypi_will_refuse_the_host(reason, limit):
    wheel = release_wheel(**REFUSED_HOSTS[reason])
    report = split(wheel, max_size=limit)
    assert report.note.startswith(f"PyPI will refuse {wheel.name}: ")
    assert reason in report.note
    assert "Upload no add-on to PyPI until" in report.note
    program, *arguments = shlex.split(report.release.upload_commands[0])
    assert program == ("wheelslim" if limit == "pypi" else "twine")
    if limit == "pypi":
        assert arguments == ["check", "--max-size", "pypi", "wheelhouse"]
        assert main(arguments) == 1


def test_a_host_that_pypi_takes_is_uploaded_without_a_check():
    report = split(max_size="pypi")
    assert "refuse" not in report.note
    assert all(command.startswith("twine upload ") for command in report.release.upload_commands)
