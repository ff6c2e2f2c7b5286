"""--naming extras: what is written, and what is refused."""

import email
import shutil
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from support.elf import make_library
from support.fatbins import slices, targets
from support.images import needs_loader
from support.index import metadata
from support.loader import registered_targets
from support.samples import unpack
from support.synthetic import code, fatbin_of
from support.wheels import DEMO_WHEEL, FIXTURES, assert_record_valid, fixture, make_wheel, members

import wheelslim
from wheelslim import InputError, RequirementError, SizeError, VerificationError
from wheelslim.cli import main
from wheelslim.commands.split import extras
from wheelslim.packages.wheel import extras as release
from wheelslim.packages.wheel.device_wheel import InstalledPath
from wheelslim.packages.wheel.names import Tags, device_tags

pytestmark = pytest.mark.usefixtures("shared_lief")

LINUX = "manylinux_2_28_x86_64"


def library(seed="", count=3, size=20_000):
    held = ("sm_80", "sm_90", "compute_90")
    return make_library([fatbin_of(*held, seed=(seed, n), size=size) for n in range(count)])


def wheel_of(files=None, python="cp312-cp312", platform=LINUX, **more):
    files = {"demo/a.so": library()} if files is None else files
    return make_wheel(Path("dist"), files, tag=f"{python}-{platform}", **more)


def split(*wheels, **options):
    report = wheelslim.split(wheels or [wheel_of()], naming="extras", **options)
    written = sorted(map(str, Path(options.get("wheel_dir", "wheelhouse")).iterdir()))
    assert written == sorted(report.release.upload_order)
    for path in written:
        assert_record_valid(Path(path))
    return report


def install(report, extra, host=0):
    """Unpack what the report says that this extra installs."""
    output = report.variants[host].report.output
    (found,) = (i for i in report.release.installs if (i.host, i.extra) == (output, extra))
    assert found.download == sum(Path(p).stat().st_size for p in (output, *found.device_wheels))
    for wheel in (output, *found.device_wheels):
        package = unpack(wheel, Path(f"site-{host}-{extra}"))
    return package


@needs_loader
@pytest.mark.parametrize(
    "name",
    ["lz4.so", "gold.so", "lld.so", "mold.so", "relr.so", "patched.so", "rdc.so", "cuda12.so"],
)
def test_each_extra_registers_its_own_code(name):
    report = split(wheel_of({"demo/a.so": fixture(name)}))
    everything = registered_targets(FIXTURES / name)
    assert registered_targets(install(report, None) / "a.so") == everything
    assert registered_targets(install(report, "sm80") / "a.so") == [["sm_80"]] * len(everything)
    assert registered_targets(install(report, "cpu") / "a.so") == [[]] * len(everything)
    assert targets(members(report.variants[0].report.output)["demo/a.so"]) == []


@needs_loader
@pytest.mark.parametrize("name", ["hip.so", "hip_compressed.so"])
def test_hip_bundles(name):
    report = split(wheel_of({"demo/a.so": fixture(name)}), variants={"mi300": "MI300X"})
    assert registered_targets(install(report, None) / "a.so") == registered_targets(FIXTURES / name)
    assert registered_targets(install(report, "mi300") / "a.so") == [["gfx942"]] * 2
    assert registered_targets(install(report, "cpu") / "a.so") == [[]] * 2
    assert "gfx90a" in report.warnings[0]  # it is in no group


def test_the_report_gives_each_commands_gpus():
    installs = {install.command: install for install in split().release.installs}
    assert list(installs) == ["pip install demo"] + [
        f'pip install "demo[{extra}]"' for extra in ("sm80", "sm90", "cpu")
    ]
    running = [[g.gpu for g in i.gpus if g.after.targets][:4] for i in installs.values()]
    assert running == [
        ["8.0", "8.6", "8.9", "9.0"],
        ["8.0", "8.6", "8.9"],
        ["9.0", "10.0", "10.3", "10.7"],
        [],
    ]


def test_the_output_is_reproducible_in_any_order():
    wheels = [wheel_of(python=f"cp31{n}-cp31{n}") for n in (1, 2)]
    one, two = split(*wheels, wheel_dir="a", jobs=1), split(*wheels[::-1], wheel_dir="b", jobs=4)
    assert [Path(p).read_bytes() for p in one.release.upload_order] == [
        Path(p).read_bytes() for p in two.release.upload_order
    ]


@needs_loader
def test_a_large_device_wheel_is_cut_into_as_few_parts_as_fit():
    wheel = wheel_of({"demo/a.so": library(count=6)})
    report = split(wheel, max_size=135_000)
    assert all(Path(path).stat().st_size <= 135_000 for path in report.release.upload_order)
    parts = {install.extra: len(install.device_wheels) for install in report.release.installs}
    assert parts == {None: 3, "sm80": 1, "sm90": 2, "cpu": 1}
    assert report.release.projects == ("demo-device", "demo-device-2", "demo-device-3")
    assert registered_targets(install(report, "sm90") / "a.so") == [["sm_90", "compute_90"]] * 6
    packed = [
        s.content
        for path in install(report, None).parent.glob("*/libdevice*")
        for f in slices(path.read_bytes())
        for s in f
    ]
    assert sorted(packed) == sorted(s.content for f in slices(library(count=6)) for s in f)
    order = [Path(path).name.partition("-")[0] for path in report.release.upload_order]
    assert order == [*order[:3], *["demo_device"] * 4, "demo"]


def test_all_platforms_get_the_same_number_of_parts():
    wheels = wheel_of(), wheel_of({"demo/a.so": library("less", 1)}, "cp311-cp311")
    report = split(*wheels, max_size=135_000)
    assert [len(i.device_wheels) for i in report.release.installs if i.extra is None] == [2, 2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"demo/a.so": library(), "demo/data": code("data", 90_000)}, "the host wheel takes"),
        ({"demo/a.so": library(count=1, size=40_000)}, r"demo/a\.so: one of its fatbins alone"),
    ],
    ids=["host", "fatbin"],
)
def test_what_cannot_fit_is_named_and_nothing_is_written(files, message):
    with pytest.raises(SizeError, match=message):
        split(wheel_of(files), max_size=70_000, require="A100")
    assert not Path("wheelhouse").exists()


def test_the_limit_costs_an_undetached_wheel_no_gpu():
    windows = wheel_of(
        {"demo/k.fatbin": fatbin_of("sm_80", "sm_90", size=50_000)}, platform="win_amd64"
    )
    with pytest.raises(SizeError, match="win_amd64"):
        split(wheel_of(), windows, max_size=70_000, require="A100")


def device_names(report):
    return [Path(w.output).name for w in report.release.device_wheels if w.extra == "sm90"]


def test_python_versions_share_equal_device_code():
    wheels = [
        wheel_of({f"demo/a.cpython-31{n}-x86_64-linux-gnu.so": library()}, f"cp31{n}-cp31{n}")
        for n in (1, 2)
    ]
    assert device_names(split(*wheels)) == [f"demo_device-1.0.post90-py3-none-{LINUX}.whl"]


@needs_loader
def test_other_code_gets_its_own_and_fails_to_load_with_anothers():
    report = split(*(wheel_of({"demo/a.so": library(n)}, f"cp31{n}-cp31{n}") for n in (1, 2)))
    assert sorted(device_names(report)) == [
        f"demo_device-1.0.post90-cp31{n}-cp31{n}-{LINUX}.whl" for n in (1, 2)
    ]
    first, second = (install(report, "sm90", host) for host in (0, 1))
    assert registered_targets(second / "a.so") == [["sm_90", "compute_90"]] * 3
    (own,), (other,) = (package.parent.glob("*/libdevice*") for package in (first, second))
    shutil.copyfile(other, own)  # even under the right name
    with pytest.raises(AssertionError, match="undefined symbol"):
        registered_targets(first / "a.so")
    own.unlink()
    with pytest.raises(AssertionError, match=own.name):
        registered_targets(first / "a.so")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("cp1-cp1-A:x cp2-cp2-A:x cp3-cp3-A:y", "py3-none-A py3-none-A cp3-cp3-A"),
        ("cp1-cp1-A:x cp2-cp2-B:x", "py3-none-A.B py3-none-A.B"),
        # Each of these would let an installer prefer the wrong device wheel.
        ("cp1-cp1-A:x cp2-cp2-B:y", "cp1-cp1-A cp2-cp2-B"),
        ("cp1-abi3-A:y cp2-cp2-A:x cp3-cp3-A:x", "cp1-abi3-A cp2-cp2-A cp3-cp3-A"),
        ("cp1-cp1-A:x cp1-cp1-M:y cp1-cp1-R:z", "py3-none-A py3-none-M py3-none-R"),
    ],
)
def test_device_tags(given, expected):
    platforms = {"A": "manylinux_2_17_x86_64", "B": "manylinux_2_28_x86_64"}
    platforms |= {"M": "musllinux_1_2_x86_64", "R": "manylinux2014_aarch64"}
    given, expected = (
        text.translate(str.maketrans(platforms)).split() for text in (given, expected)
    )
    codes = {Tags.of(f"a-1-{word[:-2]}.whl"): word[-1] for word in given}
    assert list(map(str, device_tags(codes).values())) == expected


def requirements(wheel):
    return email.message_from_bytes(metadata(Path(wheel))).get_all("Requires-Dist")


def test_metadata_agrees_across_the_release():
    wheels = [
        wheel_of(),
        wheel_of({"demo/a.so": fixture("host.so")}, "cp311-cp311"),
        wheel_of({"demo/a.so": fixture("aarch64.so")}, platform="manylinux_2_28_aarch64"),
        wheel_of({"demo/a.dll": fixture("windows.dll")}, platform="win_amd64"),
        wheel_of({}, platform="macosx_11_0_arm64"),
    ]
    report = split(*wheels)
    outputs = [variant.report.output for variant in report.variants]
    assert sorted(Path(path).name for path in outputs) == sorted(wheel.name for wheel in wheels)
    assert len({tuple(requirements(path)) for path in outputs}) == 1
    marker = Requirement(requirements(outputs[0])[-1]).marker
    assert [
        marker.evaluate({"sys_platform": system, "platform_machine": machine})
        for system, machine in [("linux", "aarch64"), ("linux", "ppc64le"), ("darwin", "x86_64")]
    ] == [True, False, False]
    needing = {Path(i.host).name for i in report.release.installs if i.device_wheels}
    assert needing == {wheel.name for wheel in wheels[:3]}
    assert [kept.member for kept in report.release.kept_in_host][-1] == "demo/a.dll"


def test_each_version_has_a_range_of_final_versions_to_itself():
    ranges = {}
    for version in ("1.0", "1.0rc1", "1.0.post1", "1.0.dev3", "1.0+cu12", "1.0rc1.dev2", "1!1.0"):
        report = split(wheel_of(version=version), wheel_dir=version)
        own = {wheel.extra: Version(wheel.version) for wheel in report.release.device_wheels}
        assert not any(number.is_prerelease or number.local for number in own.values())
        assert max(own, key=own.get) is None
        ranges[Requirement(requirements(report.variants[0].report.output)[-1]).specifier] = own
    for allowed, own in ranges.items():
        found = [n for other in ranges.values() for n in other.values() if n in allowed]
        assert found == list(own.values())


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("body", [b"", b"\nName: not a header\n"])
def test_the_rest_of_metadata_stays_and_the_licence_goes_along(newline, body):
    head = b"Metadata-Version: 1.2\nName: demo\nVersion: 1.0\nLicense: one\n  tw\xc3\xb6\n"
    files = {"demo/a.so": library(), "demo-1.0.dist-info/LICENSE": b"terms"}
    files["demo-1.0.dist-info/METADATA"] = (head + body).replace(b"\n", newline)
    report = split(wheel_of(files))
    written = metadata(Path(report.variants[0].report.output))
    assert written.startswith(head.replace(b"1.2", b"2.1").replace(b"\n", newline))
    assert written.endswith(body.replace(b"\n", newline))
    device = Path(report.release.device_wheels[0].output)
    assert b"tw\xc3\xb6" in metadata(device)
    assert b"terms" in members(device).values()


def with_extra(name):
    text = f"Metadata-Version: 2.1\nName: demo\nVersion: 1.0\nProvides-Extra: {name}\n"
    return wheel_of({"demo/a.so": library(), "demo-1.0.dist-info/METADATA": text.encode()})


@pytest.mark.parametrize(
    ("taken", "flag", "renamed"),
    [
        ("SM90", "--variant", {"variants": {"hopper": "H100"}}),
        ("cpu", "--cpu-extra", {"cpu_extra": "no_gpu"}),
    ],
)
def test_a_clash_says_how_to_rename(taken, flag, renamed):
    with pytest.raises(InputError, match=f"already has the extra {taken.lower()}") as caught:
        split(with_extra(taken))
    assert flag in caught.value.hint
    assert split(with_extra(taken), device_name="demo.gpu", **renamed).release.projects == (
        "demo.gpu",
    )


def test_what_is_no_release_is_refused():
    with pytest.raises(InputError, match=r"one release, not demo 1\.0 and demo 2\.0"):
        split(wheel_of(), wheel_of(version="2.0"))
    with pytest.raises(InputError, match="no fatbins"):
        split(wheel_of({}))
    with pytest.raises(RequirementError, match="V100"):
        split(variants={"old": "V100"})
    with pytest.raises(InputError, match="would overwrite"):
        split(wheel_dir="dist")
    with pytest.raises(InputError, match="split already"):
        split(Path(split().variants[0].report.output), wheel_dir="again")


def test_an_sdist_is_warned_of():
    wheel = wheel_of()
    Path("dist/demo-1.0.tar.gz").touch()
    for given in ([wheel], list(Path("dist").iterdir())):
        (warning,) = split(*given).warnings
        assert warning.startswith("demo-1.0.tar.gz does not require the device wheels")


@needs_loader
def test_what_cannot_move_stays_for_all_gpus_with_its_size_and_reason():
    held = [fatbin_of("sm_80", "sm_90", seed=n, size=20_000) for n in range(2)]
    files = {"demo/a.so": make_library(held, unwrapped=[0]), "demo/k.fatbin": held[0]}
    files["demo-1.0.data/scripts/tool"] = library()
    report = split(wheel_of(files))
    kept = {own.member: (own.installed, own.reason) for own in report.release.kept_in_host}
    assert kept.keys() == files.keys()
    assert kept["demo/a.so"] == (len(held[0]), "something besides a wrapper may point at 1 fatbin")
    assert "under scripts" in kept["demo-1.0.data/scripts/tool"][1]
    package = install(report, "sm80")
    assert targets((package / "a.so").read_bytes()) == [["sm_80", "sm_90"]]
    assert registered_targets(package / "a.so") == [["sm_80"]]


def test_a_device_library_lies_in_each_scheme_of_its_host():
    names = ["demo/a.so", "demo-1.0.data/platlib/other/a.so", "demo-1.0.data/purelib/pure/a.so"]
    report = split(wheel_of(dict.fromkeys(names, library())))
    device = next(wheel for wheel in report.release.device_wheels if wheel.extra is None)
    folders = {name.rpartition("/")[0] for name in members(device.output) if "libdevice" in name}
    assert folders == {"demo.device-code", "demo_device-1.0.post9999.data/purelib/demo.device-code"}


def swapped_fatbins(real):
    def share_of(*given):
        share = real(*given)
        (held,) = share.libraries
        one, two, *rest = held.containers
        swapped = (one._replace(pieces=two.pieces), two._replace(pieces=one.pieces), *rest)
        return share._replace(libraries=(held._replace(containers=swapped),))

    return share_of


BUGS = {
    "swapped fatbins": (extras, "_share", swapped_fatbins, "slice changed"),
    "wrong folder": (
        InstalledPath,
        "of",
        lambda real: lambda *a: real(*a)._replace(scheme="purelib"),
        "symbol",
    ),
    "wrong pin": (
        release,
        "with_headers",
        lambda real: lambda text, lines: real(text, [x.replace("post80", "post90") for x in lines]),
        "A100.* would not load",
    ),
    "plain install": (
        release,
        "with_headers",
        lambda real: (
            lambda text, lines: real(text, [x.replace("post9999", "post90") for x in lines])
        ),
        "A100.* would not load",
    ),
    "lost header": (
        release,
        "with_headers",
        lambda real: lambda text, lines: real(text.replace(b"Summary", b"Sum"), lines),
        "lost or changed",
    ),
    "parts not required": (
        release.DeviceProject,
        "device_metadata",
        lambda real: lambda own, host, extra, part, parts: real(own, host, extra, part, 1),
        "would not be found",
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_verifier_checks_the_set(monkeypatch, bug):
    owner, name, plant, message = BUGS[bug]
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    with pytest.raises(VerificationError, match=message):
        split(max_size=135_000)
    assert list(Path("wheelhouse").iterdir()) == []


def test_the_text_report(capsys):
    assert main(["split", str(DEMO_WHEEL), "--naming", "extras", "--dry-run"]) == 0
    out = capsys.readouterr().out
    assert 'pip install "demo[sm80]"' in out
    assert "A100 (8.0), A10 (8.6), L4 (8.9)" in out
    assert "own demo-device on the index" in out
    assert not Path("wheelhouse").exists()
