"""Folders of wheels, baselines, and the wheels of a split."""

from pathlib import Path

import pytest
from support.fatbins import make_fatbin, make_slice
from support.samples import MEMBER, fatbin, fixture_wheel, sample_wheel
from support.twins import cubin_for
from support.wheels import make_wheel

import wheelslim
from wheelslim.packages.wheel.pairing import partner_of, wheels_in

LINUX, MANY = "cp312-cp312-linux_x86_64", "cp312-cp312-manylinux_2_28_x86_64"
WINDOWS, OTHER_PYTHON = "cp312-cp312-win_amd64", "cp311-cp311-manylinux_2_28_x86_64"


@pytest.mark.parametrize("command", ["show", "check", "repair", "split"])
def test_a_folder_stands_for_its_wheels(cli, command):
    wheels = [sample_wheel(tag=tag) for tag in (LINUX, WINDOWS)]
    reports = cli(command, "dist", "--json", *["--naming=local"] * (command == "split")).document[
        "reports"
    ]
    assert [report["wheel"] for report in reports] == list(map(str, wheels))


@pytest.mark.parametrize("mark", ["pyvenv.cfg", "conda-meta", "pip-25.0.dist-info"])
def test_an_environment_does_not_stand_for_a_wheel_that_lies_in_it(mark):
    assert [sample_wheel()] == wheels_in(Path("dist"))
    Path("dist", mark).touch()
    assert wheels_in(Path("dist")) == []


@pytest.mark.parametrize(
    ("news", "olds", "partner"),
    [
        (f"a-2-{MANY}", f"b-2-{MANY} a-1-{OTHER_PYTHON} a-1-{WINDOWS} A-1-{LINUX}", 3),
        (f"a-2-{MANY}", "a-1-cp312-cp312-manylinux2014_x86_64", 0),
        (f"a-2-{MANY}", "a-1-cp312-cp312-musllinux_1_2_x86_64", None),
        (f"a-2-{MANY}", "a-1-cp312-cp312-manylinux_2_28_aarch64", None),
        (f"a-2-{MANY}", f"a-1.9-{MANY} a-1.10-{MANY}", 1),
        (f"a-2-{MANY}", f"a-2-{MANY} a-3-{MANY}", 0),
        (f"a-2+gabc-{MANY}", f"a-1+gdef-{MANY}", 0),
        (f"a-2+sm90-{MANY} a-2+sm80-{MANY}", f"a-1+sm80-{MANY} a-1+sm90-{MANY}", 1),
        (f"a-2+sm90-{MANY} a-2+sm80-{MANY}", f"a-1+sm80-{MANY}", None),
        (f"a-2+sm90-{MANY} a-2+sm80-{MANY}", f"a-2-{MANY}", 0),
        (f"a-2-{MANY}-sm90 a-2-{MANY}", f"a-1-{MANY} a-1-{MANY}-sm90", 1),
        (f"a-2.post80-{MANY} a-2.post90-{MANY}", f"a-1.post80-{MANY} a-1.post90-{MANY}", 0),
    ],
)
def test_wheels_are_paired_by_project_and_tags(news, olds, partner):
    news, olds = ([Path(f"{name}.whl") for name in names.split()] for names in (news, olds))
    assert partner_of(news[0], news, olds) == (None if partner is None else olds[partner])


@pytest.fixture
def builds():
    """One pair, then a wheel that only the old build has, and one that only the new one has."""
    return (
        sample_wheel("old", tag=LINUX),
        sample_wheel("new", tag=MANY, version="1.1"),
        sample_wheel("old", tag=WINDOWS),
        sample_wheel("new", tag=OTHER_PYTHON, version="1.1"),
    )


def test_diff_pairs_two_folders_and_names_the_rest(cli, builds):
    old, new, *alone = map(str, builds)
    document = cli("diff", "old", "new", "--json").document
    assert [(report["old"], report["new"]) for report in document["reports"]] == [(old, new)]
    assert document["unpaired"] == alone
    text = cli("diff", "old", "new")
    assert text.status == 0 and old in text.out and new in text.out
    assert all(f"{wheel} has no partner" in text.err for wheel in alone)
    assert cli("diff", "old", "new", "--markdown").out.count("has no partner") == 2
    assert cli("diff", "old", alone[1]).status == 2


@pytest.mark.parametrize(("flag", "status"), [("against", 1), ("baseline", 0)])
def test_check_pairs_two_folders_and_names_the_rest(cli, builds, flag, status):
    old, _, gone, _ = map(str, builds)
    result = cli("check", "new", f"--{flag}", "old", "--json")
    added, paired = result.document["reports"]
    assert (result.status, paired["ok"], paired[flag]) == (status, True, old)
    assert "no wheel of the same project" in str(added["findings" if status else "warnings"])
    assert result.document["unpaired"] == [gone]


@pytest.mark.parametrize(
    ("fatbins", "codec", "checks"),
    [
        (["sm_80 sm_90"] * 3, "raw", []),
        (["sm_80 sm_90"], "raw", []),
        (["sm_75 sm_80 sm_86 sm_90 sm_120 compute_120"] * 2, "raw", []),
        (["sm_80"] * 2, "raw", ["gpu"]),
        (["sm_80 compute_80"] * 2, "raw", ["gpu"]),
        (["sm_80 sm_90", "sm_80"], "raw", ["gpu"]),
        (["sm_80 sm_90"] * 2, "zstd", ["driver", "driver", "driver"]),
    ],
)
def test_a_baseline_may_have_other_code_but_no_better_service(fatbins, codec, checks):
    make_wheel(Path("old"), {MEMBER: fatbin("sm_80 sm_90") * 2})
    code = b"".join(fatbin(names, 2400, codec) for names in fatbins)
    report = wheelslim.check(make_wheel(Path("new"), {MEMBER: code}), baseline="old")
    assert [(f.check, f.member) for f in report.findings] == [(check, MEMBER) for check in checks]


def test_a_renamed_or_missing_library_is_judged_with_the_whole_wheel():
    old = sample_wheel("old")
    assert wheelslim.check(make_wheel(Path("a"), {"b.fatbin": fatbin()}), baseline=old).ok
    findings = wheelslim.check(make_wheel(Path("b"), {"b.py": b""}), baseline=old).findings
    assert "H100" in str(findings) and {finding.check for finding in findings} == {"gpu"}


def test_newer_ptx_needs_a_newer_driver():
    def wheel(folder, version):
        ptx = make_slice("compute_80", b"ptx\0", version=version)
        return make_wheel(Path(folder), {MEMBER: make_fatbin([ptx])})

    findings = wheelslim.check(wheel("new", (8, 5)), baseline=wheel("old", (8, 0))).findings
    assert "driver 555 is needed, where 525 was enough" in findings[0].message


def test_growth(cli):
    old, new = sample_wheel("old"), sample_wheel("new", size=2400)
    grown = new.stat().st_size - old.stat().st_size
    statuses = {"5%": 1, "25 %": 0, "0": 1, grown: 0, grown - 1: 1, "2KiB": 0, "much": 2, "5%%": 2}
    for amount, status in statuses.items():
        assert cli("check", new, "--baseline", old, "--max-growth", amount).status == status
    assert wheelslim.check(old, baseline=new, max_growth="0%").ok
    assert "needs --baseline" in cli("check", new, "--max-growth", "5%").err
    Path("pyproject.toml").write_text('[tool.wheelslim]\nmax-growth = "5%"')
    assert cli("check", new).status == 0
    (report,) = cli("check", new, "--baseline", "old", "--json").document["reports"]
    assert [finding["check"] for finding in report["findings"]] == ["growth"]


@pytest.mark.parametrize("naming", ["local", "name", "variant"])
def test_the_wheels_of_a_split_meet_require_together(cli, naming):
    Path("pyproject.toml").write_text(
        f'[tool.wheelslim]\nrequire = ["A100", "H100"]\nnaming = "{naming}"\n'
        'variants = {turing = "T4", ampere = "A100", hopper = "H100"}'
    )
    assert cli("split", sample_wheel()).status == 0
    (ampere,), (hopper,) = (Path("wheelhouse").glob(f"*{word}*") for word in ("ampere", "hopper"))
    assert cli("check", "wheelhouse").status == 0
    (report,) = cli("check", ampere, "--json").document["reports"]
    assert (report["ok"], report["served_elsewhere"]) == (True, {"9.0": str(hopper)})
    assert cli("check", ampere, "--require", "H100").status == 1
    hopper.unlink()
    assert cli("check", "wheelhouse").status == 1


@pytest.mark.parametrize("other", [{"version": "1.0+cu130"}, {"version": "1.1+sm90"}, {}])
def test_other_builds_do_not_stand_in(cli, other):
    sample_wheel(names="sm_80", version="1.0+sm80")
    sample_wheel(names="sm_80 sm_90", **other)
    assert cli("check", "dist", "--require", "H100").status == 1


def test_diff_names_a_change_of_codec(cli):
    old = make_wheel(Path("old"), {MEMBER: fatbin("sm_80 sm_90", codec="lz4")})
    new = make_wheel(Path("new"), {MEMBER: fatbin("sm_80 sm_90 sm_120", codec="zstd")})
    assert "LZ4 -> zstd, in sm_80, sm_90\n" in cli("diff", old, new).out
    assert "LZ4 -> zstd" in cli("diff", old, new, "--markdown").out
    assert cli("diff", old, old, "--json").document["reports"][0]["codecs"] == []


def test_an_older_cubin_is_worse_even_with_the_same_code():
    sm86 = make_slice("sm_86", cubin_for(86))
    sm89 = make_slice("sm_89", cubin_for(89))
    old = make_wheel(Path("old"), {MEMBER: make_fatbin([sm86, sm89])})
    new = make_wheel(Path("new"), {MEMBER: make_fatbin([sm86])})
    assert not wheelslim.check(new, baseline=old).ok
    assert [change.gpu for change in wheelslim.diff(old, new).gpus] == ["8.9"]


def test_require_does_not_apply_to_device_wheels(cli):
    Path("pyproject.toml").write_text('[tool.wheelslim]\nrequire = ["A100", "H100"]')
    assert cli("split", fixture_wheel("dist", "plain.so")).status == 0
    device_wheels = list(Path("wheelhouse").glob("demo_device*"))
    assert len(device_wheels) > 2
    assert cli("check", *device_wheels).status == 0
