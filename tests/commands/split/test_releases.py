"""What it takes to get a split release onto PyPI."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
from support.environments import snapshot
from support.releases import LINUX, release_library, release_wheel, unpack_install
from support.synthetic import code
from support.wheels import members

import wheelslim
from wheelslim import InputError
from wheelslim.cli import main
from wheelslim.commands.split import release

pytestmark = pytest.mark.usefixtures("shared_lief")
FOLDER = Path("wheelhouse")


def split(*wheels, **options):
    return wheelslim.split(wheels or [release_wheel()], **options)


def findings(path=FOLDER, **options):
    return " | ".join(finding.message for finding in wheelslim.check(path, **options).findings)


def for_sm90(report):
    return next(Path(w.output) for w in report.release.device_wheels if w.extra == "sm90")


def test_a_folder_fails_if_a_required_wheel_is_absent():
    report = split()
    assert findings() == "" and main(["check", "wheelhouse"]) == 0
    for_sm90(report).unlink()
    assert "requires demo-device" in findings()
    assert main(["check", "wheelhouse"]) == main(["check", "wheelhouse/*.whl"]) == 1
    assert main(["check", report.variants[0].report.output]) == 0


def test_a_folder_fails_if_a_wheel_is_from_another_build():
    other = split(release_wheel({"demo/a.so": release_library("other")}), wheel_dir="other")
    shutil.copy(for_sm90(other), for_sm90(split()))
    assert f"{for_sm90(other).name} is from another build" in findings()


def test_a_folder_fails_if_its_wheels_disagree():
    split()
    release_wheel({"demo/a.py": b""}, platform="win_amd64", folder=FOLDER)
    assert "Requires-Dist differs from that of demo-1.0-py3-none-win_amd64.whl" in findings()


def test_a_pure_fallback_still_installs_and_check_knows_when_it_would_not():
    split(release_wheel(), release_wheel({"demo/a.py": b""}, platform="any"))
    assert findings() == ""
    for wheel in FOLDER.glob("demo_device*-any.whl"):
        wheel.unlink()
    assert "has no such wheel for any" in findings()


def test_an_environment_fails_if_a_host_cannot_load():
    site = unpack_install(split(), None)
    assert findings(site) == ""
    next(site.glob("demo.device*/libdevice*")).unlink()
    assert "cannot load" in findings(site)


def test_an_environment_fails_for_a_pack_that_is_cut_short_or_stale():
    report = wheelslim.split([release_wheel()])
    site = unpack_install(report, None)
    pack = next(site.glob("demo.device/packs/*sm90*"))
    pack.write_bytes(pack.read_bytes()[:9000])
    assert pack.name in findings(site)
    pack.rename(pack.with_name(f"{pack.name.partition('.')[0]}.0123456789abcdef.so.1"))
    assert "another build" in findings(site)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"name": "Demo"}, "has to start with demo"),
        ({"platform": "linux_x86_64"}, "is linux_x86_64, but Linux wheels need a manylinux"),
        ({"version": "1.0+cu12"}, "local version"),
        ({"fields": "Requires-Dist: numpy >>= 2\n"}, "METADATA is invalid"),
        ({"fields": "License-Expression: MIT\n"}, "METADATA is invalid"),
        ({"fields": "Requires-Dist: x @ https://example.com/x.whl\n"}, "by a URL"),
    ],
    ids=str,
)
def test_the_limit_of_pypi_brings_its_other_rules(given, reason):
    wheel = release_wheel(**given)
    assert wheelslim.repair(wheel).warnings == wheelslim.check(wheel).warnings == ()
    checked = wheelslim.check(wheel, max_size="pypi")
    host = wheelslim.split([wheel], max_size="pypi").variants[0].report
    for report in (wheelslim.repair(wheel, max_size="pypi"), host):
        assert [reason in text for text in report.warnings] == [True]
    assert [reason in finding.message for finding in checked.findings] == [True]


def test_local_versions_point_to_addons():
    assert "--naming addons" in " ".join(split(naming="local", max_size="pypi").warnings)


def test_new_projects_have_a_limit_of_their_own(monkeypatch):
    monkeypatch.setattr(release, "PYPI_LIMIT", 70_000)
    wheel = release_wheel(
        {"demo/a.so": release_library(count=5), "demo/data": code("data", 90_000)}
    )
    (warning,) = split(wheel, max_size="1MiB", dry_run=True).warnings
    assert "--device-max-size" in warning
    report = split(wheel, max_size="1MiB", device_max_size=70_000)
    assert report.warnings == () and report.variants[0].report.size_after > 70_000


def test_storage_and_digests_are_those_of_the_files():
    report = split(wheel := release_wheel())
    files = [*report.release.device_wheels, report.variants[0].report]
    assert [f.sha256 for f in files] == [
        hashlib.sha256(Path(f.output).read_bytes()).hexdigest() for f in files
    ]
    assert report.release.unsplit_size == wheel.stat().st_size
    assert [row.project for row in report.release.storage] == ["demo", *report.release.projects]
    for row in report.release.storage:
        size = sum(
            path.stat().st_size for path in FOLDER.glob(f"{row.project.replace('-', '_')}-*")
        )
        assert (row.size, row.releases_that_fit) == (size, 10 * 2**30 // size)


def test_a_second_run_never_breaks_the_first():
    split(release_wheel(python="cp311-cp311"))
    before = snapshot(FOLDER)
    with pytest.raises(InputError, match=r"from an earlier split, and .*cp311.* still needs"):
        split(release_wheel({"demo/a.so": release_library("other")}, "cp313-cp313"))
    assert snapshot(FOLDER) == before
    split(release_wheel(python="cp313-cp313"))
    assert findings() == ""


def test_a_baseline_shows_new_projects_and_extras_that_are_gone():
    def wheel(version, *targets):
        return release_wheel({"demo/a.so": release_library(targets=targets)}, version=version)

    old = split(wheel("1.0", "sm_75", "sm_80"), wheel_dir="old").release
    new = split(wheel("2.0", "sm_86", "sm_90")).release
    report = wheelslim.check(new.upload_order[-1], baseline="old")
    assert set(report.new_projects) == set(new.projects) - set(old.projects)
    assert "the extra sm75 is gone; it served T4" in findings(baseline="old")
    assert findings("old", baseline="old") == ""


def test_a_baseline_shows_an_extra_that_serves_fewer_gpus():
    split(variants={"dc": "A100,H100"}, wheel_dir="old", default_gpus="none")
    split(variants={"dc": "A100"}, default_gpus="none")
    assert "the extra dc no longer serves H100" in findings(baseline="old")


def test_device_wheels_have_the_licence_files_that_they_declare():
    files = {"demo/a.so": release_library(), "demo-1.0.dist-info/EULA.txt": b"terms"}
    for wheel in split(
        release_wheel(files, fields="License-File: EULA.txt\n")
    ).release.device_wheels:
        assert b"terms" in members(wheel.output).values()


def test_progress_and_warnings_name_the_right_wheel(capsys):
    release_wheel(python="cp311-cp311")
    release_wheel(python="cp312-cp312", record=lambda text: text.replace("sha256=", "sha256=x", 1))
    assert main(["split", "dist"]) == 0
    err = capsys.readouterr().err
    assert f"warning: demo-1.0-cp312-cp312-{LINUX}.whl: RECORD" in err and "cp311" not in err


def test_diff_reads_device_wheels_with_their_host(capsys):
    split()
    assert main(["diff", "dist", "wheelhouse", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["unpaired"] == []


@pytest.mark.parametrize(
    "copy", ["demo/tests/a.so", "a.so", "demo-1.0.data/scripts/a.so", "demo-1.0.data/platlib/a.so"]
)
def test_a_removed_copy_has_no_say_in_where_the_code_goes(copy):
    files = dict.fromkeys(sorted(["demo/b.so", copy]), release_library())
    report = split(release_wheel(files), remove=[copy])
    assert not report.release.kept_in_host and findings() == ""
    assert not any(".data/" in name for wheel in FOLDER.glob("*.whl") for name in members(wheel))


def test_a_removed_library_brings_no_gpus():
    old = release_library("old", ["sm_70"])
    wheel = release_wheel({"demo/a.so": release_library(), "demo/old.so": old})
    removed, plain = split(wheel, remove=["demo/old.so"]), split(wheel_dir="plain")
    assert removed.release.projects == plain.release.projects
    assert [i.extra for i in removed.release.installs] == [i.extra for i in plain.release.installs]
    assert removed.variants[0].gpus == plain.variants[0].gpus
    assert findings() == ""


def test_a_release_with_every_library_removed_is_refused():
    with pytest.raises(InputError, match="no fatbins"):
        split(remove=["*.so"])


def test_a_local_version_may_be_in_the_file_name_alone():
    metadata = {
        "demo-1.0+cu12.dist-info/METADATA": b"Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n"
    }
    report = split(release_wheel({"demo/a.so": release_library(), **metadata}, version="1.0+cu12"))
    stated = split(release_wheel(version="1.0+cu12"), wheel_dir="stated")
    assert for_sm90(report).name == for_sm90(stated).name
    assert findings() == ""


OWN_EXTRA = 'Provides-Extra: all-gpus\nRequires-Dist: other==1.0; extra == "all-gpus"\n'
OWN_GPU_EXTRA = 'Provides-Extra: sm90\nRequires-Dist: other==1.0; extra == "sm90"\n'


@pytest.mark.parametrize("fields", [OWN_EXTRA, f"{OWN_GPU_EXTRA}{OWN_EXTRA}\nA description.\n"])
def test_a_project_may_have_its_own_extra_for_all_gpus(fields):
    wheel = release_wheel(fields=fields)
    assert findings(wheel.parent) == ""
    report = wheelslim.split(wheel, extra_prefix="gpu")
    assert findings(against=wheel) == ""
    Path(report.release.device_wheels[0].output).unlink()
    assert "requires demo-device" in findings()


def test_a_release_that_is_cut_into_parts_passes():
    wheel = release_wheel({"demo/a.so": release_library(count=6)})
    largest = max(w.size for w in split(wheel, dry_run=True).release.device_wheels)
    report = split(wheel, device_max_size=largest * 2 // 3)
    assert any(project.endswith("2") for project in report.release.projects)
    assert findings() == ""


@pytest.mark.parametrize("flag", ["against", "baseline"])
@pytest.mark.parametrize("as_folder", [False, True])
def test_a_release_compares_with_its_original_through_the_host(flag, as_folder):
    wheel = release_wheel()
    report, options = split(wheel), {flag: wheel.parent if as_folder else wheel}
    assert findings(**options) == ""
    alone = wheelslim.check(for_sm90(report), **options)
    assert alone.ok and any("was not compared" in text for text in alone.warnings)
    split(wheel, arch="H100", wheel_dir="narrow")
    assert "A100" in findings("narrow", **options)


def test_device_wheels_get_no_doubt_about_a_verdict():
    split()
    report = wheelslim.check(FOLDER, require="A100")
    assert report.ok and not any("verdict" in text for text in report.warnings)
