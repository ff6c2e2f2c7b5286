"""Which releases `split` takes, what it refuses, and what it keeps of each wheel."""

import email
import random
from pathlib import Path

import pytest
from support.elf import make_library
from support.fatbins import targets
from support.images import needs_loader
from support.index import metadata
from support.loader import registered_targets
from support.releases import release_library, release_wheel, unpack_install
from support.samples import unpack
from support.synthetic import code, fatbin_of
from support.wheels import FIXTURES, assert_record_valid, fixture, members

import wheelslim
from wheelslim import InputError, RequirementError, SizeError
from wheelslim.cli import main
from wheelslim.packages.wheel.names import Tags, addon_tags

pytestmark = pytest.mark.usefixtures("shared_lief")


def split(*wheels, **options):
    report = wheelslim.split(wheels or [release_wheel()], **options)
    written = sorted(map(str, Path(options.get("wheel_dir", "wheelhouse")).iterdir()))
    assert written == sorted(report.release.upload_order)
    for path in written:
        assert_record_valid(Path(path))
    return report


def test_the_shortest_command_gives_what_pypi_takes():
    assert main(["split", str(release_wheel()), "--max-size", "pypi"]) == 0
    assert any(Path("wheelhouse").glob("demo_device_sm90-1.0-*"))
    checked = wheelslim.check("wheelhouse", max_size="pypi", require="A100,H100,B200")
    assert (checked.findings, checked.warnings) == ((), ())


@pytest.mark.parametrize("flags", [["--naming", "extras"], []])
def test_the_naming_extras_is_refused_with_the_upgrade_step(flags, capsys):
    if not flags:
        Path("pyproject.toml").write_text('[tool.wheelslim]\nnaming = "extras"')
    assert main(["split", str(release_wheel()), *flags]) == InputError.exit_code
    assert "Remove the option. split then writes add-ons" in " ".join(
        capsys.readouterr().err.split()
    )
    assert not Path("wheelhouse").exists()


@pytest.mark.parametrize("private", ["Private :: Do Not Upload", "private :: ours"])
def test_addons_are_as_private_as_their_host(private):
    fields = f"Classifier: Environment :: GPU\nClassifier: {private}\n"
    empty = release_wheel({}, platform="win_amd64", fields=fields)
    for wheel in split(release_wheel(fields=fields), empty).release.device_wheels:
        found = email.message_from_bytes(metadata(Path(wheel.output)))
        assert found.get_all("Classifier") == [private]


def test_the_report_gives_each_commands_gpus_and_download():
    installs = {each.command: each for each in split(default_gpus="none").release.installs}
    running = {
        command: [change.gpu for change in install.gpus if change.after.targets]
        for command, install in installs.items()
    }
    assert running["pip install demo"] == []
    assert running['pip install "demo[sm80]"'] == ["8.0", "8.6", "8.9"]
    assert running['pip install "demo[sm90]"'] == ["9.0"]
    for install in installs.values():
        files = (install.host, *install.device_wheels)
        assert install.download == sum(Path(path).stat().st_size for path in files)


def test_the_output_is_reproducible_in_any_order():
    wheels = [release_wheel(python=f"cp31{n}-cp31{n}") for n in (1, 2)]
    one, two = split(*wheels, wheel_dir="a", jobs=1), split(*wheels[::-1], wheel_dir="b", jobs=4)
    assert [Path(p).read_bytes() for p in one.release.upload_order] == [
        Path(p).read_bytes() for p in two.release.upload_order
    ]


def test_a_host_that_cannot_fit_is_named_and_nothing_is_written():
    wheel = release_wheel({"demo/a.so": release_library(), "demo/data": code("data", 90_000)})
    with pytest.raises(SizeError, match="host wheel"):
        split(wheel, max_size=70_000, require="A100")
    assert not Path("wheelhouse").exists()


def test_the_limit_costs_an_undetached_wheel_no_gpu():
    windows = release_wheel(
        {"demo/k.fatbin": fatbin_of("sm_80", "sm_90", size=50_000)}, platform="win_amd64"
    )
    with pytest.raises(SizeError, match="win_amd64"):
        split(release_wheel(), windows, max_size=70_000, require="A100")


def test_python_versions_share_equal_device_code():
    wheels = [
        release_wheel(
            {f"demo/a.cpython-31{n}-x86_64-linux-gnu.so": release_library()}, f"cp31{n}-cp31{n}"
        )
        for n in (1, 2)
    ]
    addons = split(*wheels).release.device_wheels
    assert {Tags.of(Path(wheel.output).name).python for wheel in addons} == {"py3"}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("cp31-cp31-A:x cp32-cp32-A:x cp33-cp33-A:y", "py3-none-A py3-none-A cp33-cp33-A"),
        ("cp31-cp31-A:x cp32-cp32-B:x", "py3-none-A.B py3-none-A.B"),
        # Each of these would let an installer prefer the wrong device wheel.
        ("cp31-cp31-A:x cp32-cp32-B:y", "cp31-cp31-A cp32-cp32-B"),
        ("cp31-abi3-A:y cp32-cp32-A:x cp33-cp33-A:x", "cp31-abi3-A cp32-cp32-A cp33-cp33-A"),
        ("cp31-cp31-A:x cp31-cp31-M:y cp31-cp31-R:z", "py3-none-A py3-none-M py3-none-R"),
    ],
)
def test_addon_tags(given, expected):
    platforms = {"A": "manylinux_2_17_x86_64", "B": "manylinux_2_28_x86_64"}
    platforms |= {"M": "musllinux_1_2_x86_64", "R": "manylinux2014_aarch64"}
    given, expected = (
        text.translate(str.maketrans(platforms)).split() for text in (given, expected)
    )
    codes = {Tags.of(f"a-1-{word[:-2]}.whl"): word[-1] for word in given}
    assert list(map(str, addon_tags(codes).values())) == expected


def requirements(wheel):
    return email.message_from_bytes(metadata(Path(wheel))).get_all("Requires-Dist")


def test_metadata_agrees_across_the_release():
    wheels = [
        release_wheel(),
        release_wheel({"demo/a.so": fixture("host.so")}, "cp311-cp311"),
        release_wheel({"demo/a.so": fixture("aarch64.so")}, platform="manylinux_2_28_aarch64"),
        release_wheel({"demo/a.dll": fixture("windows.dll")}, platform="win_amd64"),
        release_wheel({}, platform="macosx_11_0_arm64"),
    ]
    report = split(*wheels)
    outputs = [variant.report.output for variant in report.variants]
    assert sorted(Path(path).name for path in outputs) == sorted(wheel.name for wheel in wheels)
    assert len({tuple(requirements(path)) for path in outputs}) == 1
    assert [kept.member for kept in report.release.kept_in_host][-1] == "demo/a.dll"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("body", [b"", b"\nName: not a header\n"])
def test_the_rest_of_metadata_stays_and_the_licence_goes_along(newline, body):
    head = b"Metadata-Version: 1.2\nName: demo\nVersion: 1.0\nLicense: one\n  tw\xc3\xb6\n"
    files = {"demo/a.so": release_library(), "demo-1.0.dist-info/LICENSE": b"terms"}
    files["demo-1.0.dist-info/METADATA"] = (head + body).replace(b"\n", newline)
    report = split(release_wheel(files))
    written = metadata(Path(report.variants[0].report.output))
    assert written.startswith(head.replace(b"1.2", b"2.1").replace(b"\n", newline))
    assert body.replace(b"\n", newline) in written
    device = Path(report.release.device_wheels[0].output)
    assert b"tw\xc3\xb6" in metadata(device)
    assert b"terms" in members(device).values()


def test_what_is_no_release_is_refused():
    with pytest.raises(InputError, match=r"one release, not demo 1\.0 and demo 2\.0"):
        split(release_wheel(), release_wheel(version="2.0"))
    with pytest.raises(InputError, match="no fatbins"):
        split(release_wheel({}))
    with pytest.raises(RequirementError, match="V100"):
        split(variants={"old": "V100"})
    with pytest.raises(InputError, match="would overwrite"):
        split(wheel_dir="dist")
    with pytest.raises(InputError, match="split already"):
        split(Path(split().variants[0].report.output), wheel_dir="again")


@needs_loader
def test_what_cannot_move_stays_for_all_gpus_with_its_size_and_reason():
    held = [fatbin_of("sm_80", "sm_90", seed=n, size=20_000) for n in range(2)]
    files = {"demo/a.so": make_library(held, unwrapped=[0]), "demo/k.fatbin": held[0]}
    files["demo-1.0.data/scripts/tool"] = release_library()
    report = split(release_wheel(files), default_gpus="none")
    kept = {own.member: (own.installed, own.reason) for own in report.release.kept_in_host}
    assert kept.keys() == files.keys()
    assert kept["demo/a.so"] == (
        len(held[0]),
        "1 fatbin cannot move, since the library's own code or data may refer to such a fatbin "
        "by its address",
    )
    assert "under scripts" in kept["demo-1.0.data/scripts/tool"][1]
    package = unpack_install(report, "sm80") / "demo"
    assert targets((package / "a.so").read_bytes()) == [["sm_80", "sm_90"]]
    assert registered_targets(package / "a.so") == [["sm_80"]]


def test_a_pack_lies_in_each_scheme_of_its_host():
    names = ["demo/a.so", "demo-1.0.data/platlib/other/a.so", "demo-1.0.data/purelib/pure/a.so"]
    report = split(release_wheel(dict.fromkeys(names, release_library())))
    addon = next(wheel for wheel in report.release.device_wheels if wheel.extra == "sm90")
    folders = {name.partition("/packs/")[0] for name in members(addon.output) if "/packs/" in name}
    assert folders == {"demo.device", "demo_device_sm90-1.0.data/purelib/demo.device"}


def test_a_host_searches_only_a_folder_that_holds_nothing_else():
    report = split(release_wheel({"demo/a.so": release_library(), "demo/libcuda.so.1": b"a stub"}))
    assert b"\0$ORIGIN/../demo.device\0" in members(report.variants[0].report.output)["demo/a.so"]
    with pytest.raises(InputError, match=r"called demo\.device, but a split needs that name"):
        split(
            release_wheel({"demo/a.so": release_library(), "demo.device/libcuda.so.1": b"a stub"})
        )


@needs_loader
@pytest.mark.parametrize("name", ["lz4.so", "rdc.so"])
def test_repaired_hosts_and_addons_still_join(name):
    for wheel in split(release_wheel({"demo/a.so": fixture(name)})).release.upload_order:
        again = wheelslim.repair(wheel, wheel_dir="again", strip="all", effort="max")
        package = unpack(again.output, Path("site"))
    assert registered_targets(package / "a.so") == registered_targets(FIXTURES / name)


def test_a_failed_limit_offers_the_split_before_any_loss(capsys):
    wheel = release_wheel({"demo/a.so": release_library(targets=["sm_80", "sm_90"], count=6)})
    assert main(["repair", str(wheel), "--max-size", "135000"]) == 1
    error = capsys.readouterr().err
    assert error.index("wheelslim split") < error.index("--drop-arch")
    split(wheel, max_size=135_000)


def test_what_is_removed_does_not_count_against_the_split():
    data = random.Random(0).randbytes(1_000_000)
    wheel = release_wheel({"demo/a.so": release_library(count=4), "demo/data.bin": data})
    with pytest.raises(SizeError, match="wheelslim split"):
        wheelslim.repair(wheel, max_size=135_000, remove="demo/data.bin")
    split(wheel, max_size=135_000, remove="demo/data.bin")


@pytest.mark.parametrize(("platform", "limit"), [("win_amd64", 100_000), ("linux_x86_64", 1024)])
def test_no_split_is_offered_that_cannot_help(platform, limit):
    with pytest.raises(SizeError) as raised:
        wheelslim.repair(release_wheel(platform=platform), max_size=limit)
    assert "wheelslim split" not in raised.value.message
