"""A split into add-ons: what it writes, and what loads from that."""

import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.metadata import Metadata
from support.fatbins import slices
from support.images import needs_loader
from support.loader import registered_fatbins, registered_targets
from support.programs import run
from support.releases import ALL, LINUX, release_library, release_wheel, unpack_install
from support.samples import unpack
from support.wheels import DEMO_WHEEL, fixture, members

import wheelslim
from wheelslim import InputError, RequirementError, SizeError, VerificationError
from wheelslim.cli import main
from wheelslim.commands.split import addons, packs
from wheelslim.packages.wheel.addons import AddonProjects
from wheelslim.plan import pack_labels

pytestmark = pytest.mark.usefixtures("shared_lief")


def split(*wheels, **options):
    return wheelslim.split(wheels or [release_wheel()], **options)


def brought(report, host=0):
    """By extra, the places that its install brings."""
    output = report.variants[host].report.output
    return {
        install.extra: " ".join(Path(w).name.split("-")[0][12:] for w in install.device_wheels)
        for install in report.release.installs
        if install.host == output
    }


def metadata_of(wheel):
    (data,) = (data for name, data in members(wheel).items() if name.endswith("/METADATA"))
    return Metadata.from_email(data)


def test_each_capability_has_an_extra_and_each_major_a_project():
    targets = ["sm_75", "sm_86", "sm_89", "sm_90", "compute_90"]
    report = split(
        release_wheel({"demo/a.so": release_library(targets=targets)}), default_gpus="none"
    )
    assert brought(report) == {
        **{None: "", "sm75": "sm70", "sm86": "sm80", "sm89": "sm80", "sm90": "sm90"},
        **dict.fromkeys(("sm100", "sm103", "sm107", "sm120", "sm121"), "ptx100"),
        "all-gpus": "sm70 sm80 sm90 ptx100",
    }
    wanted = metadata_of(report.variants[0].report.output).requires_dist
    assert {str(each.specifier) for each in wanted} == {"==1.0"}


@pytest.mark.parametrize(("default", "places"), [("all", "sm80 sm90 ptx100"), ("A10", "sm80")])
def test_extras_add_to_the_default(default, places):
    installs = brought(split(default_gpus=default))
    assert installs[None] == places
    assert all(set(places.split()) <= set(each.split()) for each in installs.values())
    with pytest.raises(RequirementError, match="V100"):
        split(default_gpus="V100")


@needs_loader
@pytest.mark.parametrize(
    "name",
    ["lz4.so", "gold.so", "lld.so", "mold.so", "relr.so", "patched.so", "rdc.so", "cuda12.so"],
)
def test_with_every_pack_the_fatbins_are_those_of_repair(name):
    wheel = release_wheel({"demo/a.so": fixture(name)})
    repaired = unpack(wheelslim.repair(wheel, wheel_dir="whole").output, Path("repaired"))
    site = unpack_install(split(wheel), None)
    assert registered_fatbins(site / "demo/a.so") == registered_fatbins(repaired / "a.so") != []


@needs_loader
def test_each_slice_is_stored_once_and_the_host_loads_alone():
    report = split(default_gpus="none")
    stored = b"".join(b"".join(members(w).values()) for w in report.release.upload_order)
    assert {stored.count(s.content) for fatbin in slices(release_library()) for s in fatbin} == {1}
    assert registered_targets(unpack_install(report, None) / "demo/a.so") == [[], []]
    assert registered_targets(unpack_install(report, "sm86") / "demo/a.so") == [["sm_80"]] * 2


@needs_loader
def test_plain_bundles_are_taken_apart_and_compressed_ones_stay():
    files = {"demo/a.so": fixture("hip.so"), "demo/b.so": fixture("hip_compressed.so")}
    report = split(release_wheel(files), default_gpus="none")
    (kept,) = report.release.kept_in_host
    reason = "each HIP bundle is compressed as a whole, so it cannot be divided among add-ons"
    assert (kept.member, kept.reason) == ("demo/b.so", reason)
    held = registered_targets(unpack_install(report, "gfx942") / "demo/a.so")
    assert {target for bundle in held for target in bundle if "gfx" in target} == {"gfx942"}


def test_variants_make_other_groups_and_lose_no_gpu():
    report = split(variants={"dc": "A100,H100"}, device_name="demo-gpu", default_gpus="none")
    assert report.release.projects == ("demo-gpu-dc", "demo-gpu-other")
    installs = {install.extra: len(install.device_wheels) for install in report.release.installs}
    assert (installs["dc"], installs["sm120"], installs["all-gpus"]) == (1, 1, 2)
    shared = split(variants={"a": "A100,B200", "b": "A10,12.0"}, wheel_dir="shared")
    assert {"demo-device-sm80-shared", "demo-device-ptx100"} < set(shared.release.projects)


@pytest.mark.parametrize("extra", ["SM90", "all_gpus"])
def test_a_clash_says_how_to_rename_our_extras(extra):
    wheel = release_wheel(fields=f"Provides-Extra: {extra}\n")
    with pytest.raises(InputError, match="already has the extra") as raised:
        split(wheel)
    assert "--extra-prefix" in raised.value.hint
    assert {"gpu-sm90", "gpu-all-gpus"} < brought(split(wheel, extra_prefix="gpu")).keys()
    assert wheelslim.check("wheelhouse", require="H100").ok


@needs_loader
def test_a_large_addon_is_cut_into_parts_that_fit():
    wheels = [
        release_wheel({"demo/a.so": release_library(count=7)}),
        release_wheel({"demo/__init__.py": b""}, platform="any"),
    ]
    report = split(*wheels, max_size=70_000)
    assert max(Path(path).stat().st_size for path in report.release.upload_order) <= 70_000
    assert brought(report, 1)[None].split()[:3] == ["sm80", "sm80_part2", "sm80_part3"]
    assert registered_targets(unpack_install(report, None, host=1) / "demo/a.so") == [ALL] * 7
    with pytest.raises(SizeError, match="largest slice alone"):
        split(*wheels, device_max_size=15_000, wheel_dir="small")


def test_pythons_share_addons_and_other_platforms_get_one_empty_wheel():
    same, other = {"demo/a.so": release_library()}, {"demo/a.so": release_library("other")}
    wheels = [release_wheel(f, f"cp31{n}-cp31{n}") for n, f in enumerate((same, same, other))]
    wheels += [release_wheel({"demo/a.py": b""}, platform=p) for p in ("win_amd64", "any")]
    sm90 = [w for w in split(*wheels).release.device_wheels if w.project.endswith("sm90")]
    holds_code = {
        Path(w.output).stem[21:]: any("libpack" in n for n in members(w.output)) for w in sm90
    }
    assert holds_code == {
        f"py3-none-{LINUX}": True,
        f"cp312-cp312-{LINUX}": True,
        "py3-none-any": False,
    }


DESCRIPTIONS = {
    "markdown": "Description-Content-Type: text/markdown\n\n# Demo\n\ntext",
    "rst": "Description-Content-Type: text/x-rst\n\nDemo\n====\n\ntext\n",
    "field": "Description-Content-Type: text/x-rst\nDescription: a\n        b\nLicense: MIT\n",
    "crlf": "Description-Content-Type: text/plain\r\n\r\ntext\r\n",
}


@pytest.mark.parametrize("kind", DESCRIPTIONS)
def test_the_description_gains_a_table_that_pypi_renders(kind):
    files = split(release_wheel(fields=DESCRIPTIONS[kind])).release.upload_order
    description = metadata_of(files[-1]).description
    assert re.search(r"H100\W+sm90\W+sm90", description) and "pip uninstall" in description
    assert run(sys.executable, "-m", "twine", "check", "--strict", *files).count("PASSED") == 7


def statuses(path):
    return {row.gpu: row.standing.status for row in wheelslim.show(path).gpus}


def test_show_diff_and_check_read_them_side_by_side_and_installed():
    report = split(DEMO_WHEEL, default_gpus="none")
    *addon_wheels, host = report.release.upload_order
    assert statuses(host) == statuses(DEMO_WHEEL)
    assert wheelslim.diff(DEMO_WHEEL, host).gpus == ()
    assert wheelslim.check(host, require="A100,H100", against=DEMO_WHEEL).findings == ()
    assert all(wheelslim.check(path, require="A100").ok for path in addon_wheels)
    assert set(statuses(addon_wheels[0]).values()) == {"unknown"}
    assert set(statuses(shutil.copy(host, Path())).values()) == {"unknown"}
    site = unpack_install(report, "sm90")
    for path in (site, site / "demo", site / "demo/librdc.so"):
        assert [statuses(path)[gpu] for gpu in ("8.0", "9.0")] == ["cannot-run", "native"]
        assert wheelslim.check(path, require="H100").findings == ()
    assert not wheelslim.repair(site, in_place=True, arch="H100").changed
    with pytest.raises(InputError, match="split already"):
        split(host, wheel_dir="again")


def test_the_text_report(capsys):
    assert main(["split", str(DEMO_WHEEL), "--default-gpus", "none"]) == 0
    out = capsys.readouterr().out
    assert 'pip install "demo[sm80]"' in out and "the same with [sm86], [sm89]" in out


def changed_projects(**changes):
    def projects(*given, real=addons.choose_projects):
        found = real(*given)
        return replace(
            found, **{key: change(getattr(found, key)) for key, change in changes.items()}
        )

    return addons, "choose_projects", projects


def stale_joiner(*given, real=packs.HostCode.write):
    written = real(*given)
    return written._replace(members={**written.members, "demo.device/libc.so.6": b""})


BUGS = {
    "an extra lacks a place": (changed_projects(extras=lambda x: x | {"sm86": ["sm90"]}), "A10 "),
    "a GPU has no extra": (
        changed_projects(extras=lambda x: {k: v for k, v in x.items() if k != "sm89"}),
        "L4 .* no extra",
    ),
    "the default is short": (changed_projects(default=lambda places: ["sm80"]), "plain install"),
    "the pin is loose": ((AddonProjects, "_pin", lambda p, at: f"{p.name(at)}>=1.0"), "plain pin"),
    "a stranger in the folder": ((packs.HostCode, "write", stale_joiner), "no library would load"),
    "a GPU is forgotten": (
        (pack_labels.PackLabels, "for_gpus", lambda _, gpus: {"sm80"} if gpus else set()),
        "would not load",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_verifier_checks_every_install(monkeypatch, bug):
    planted, message = BUGS[bug]
    monkeypatch.setattr(*planted)
    with pytest.raises(VerificationError, match=message):
        split(default_gpus="all" if "default" in bug else "none")
    assert list(Path("wheelhouse").iterdir()) == []
