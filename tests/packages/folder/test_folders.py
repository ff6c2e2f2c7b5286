"""Slimming an installed environment, or one library, where it lies."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.environments import assert_record_true, install, needs_links, row_for, snapshot
from support.fatbins import targets
from support.images import needs_loader
from support.loader import registered_targets
from support.samples import fatbin, has_debug_info
from support.wheels import fixture

import wheelslim
from wheelslim.cli import main

pytestmark = pytest.mark.usefixtures("shared_lief")
SITE = Path("venv/lib/site")
KERNELS = SITE / "demo/kernels.bin"


def for_h100(path=Path("venv"), **options):
    return wheelslim.repair(path, in_place=True, arch="H100", **options)


@pytest.fixture
def record():
    return install(SITE, {"demo/__init__.py": b"", "demo/kernels.bin": fatbin()})


@needs_loader
def test_an_environment_is_slimmed_and_still_loads():
    files = {"demo/gpu": "debug.so", "demo/host.so": "host.so", "demo/a.dll": "windows.dll"}
    record = install(SITE, {name: fixture(built) for name, built in files.items()})
    before = snapshot(SITE)
    report = for_h100()
    after = snapshot(SITE)
    assert after.keys() == before.keys() and report.warnings == ()
    assert [len(own) for own in registered_targets((SITE / "demo/gpu").absolute())] == [1, 1]
    assert targets(after["demo/a.dll"]) == [["sm_90"]] * 2
    assert not has_debug_info(after["demo/host.so"])
    assert_record_true(record)
    saved = sum(len(before[name]) - len(after[name]) for name in files)
    assert report.size_before - report.size_after == saved == sum(report.savings.values())
    assert (report.savings["repacking"], report.verified.libraries) == (0, 3)
    assert not for_h100().changed and snapshot(SITE) == after


def test_without_arch_host_libraries_are_stripped_and_gpus_kept():
    install(SITE, {"a.so": fixture("host.so"), "b.so": fixture("raw.so")})
    wheelslim.repair(SITE, in_place=True, debug_dir="debug")
    assert not has_debug_info((SITE / "a.so").read_bytes())
    assert targets((SITE / "b.so").read_bytes()) == targets(fixture("raw.so"))
    assert (SITE / "b.so").stat().st_size < len(fixture("raw.so"))
    assert list(map(has_debug_info, snapshot(Path("debug")).values())) == [True]


@pytest.mark.parametrize("tool", [["pip", "--python"], ["uv", "pip"]], ids=["pip", "uv"])
def test_installers_uninstall_it_cleanly(tool):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    (site,) = Path("venv").glob("[Ll]ib/**/site-packages")
    install(site, {"demo/k.bin": fatbin(), "demo/deep/er/x.h": b"x", "demo/__init__.py": b""})
    assert for_h100(remove="*.h").changed
    words = {
        "pip": ["--python", "venv", "uninstall", "-y"],
        "uv": ["pip", "uninstall", "--no-cache", "--python", "venv"],
    }[tool[0]]
    subprocess.run([sys.executable, "-m", tool[0], *words, "demo"], check=True, capture_output=True)
    assert list(site.iterdir()) == []


def test_archives_are_edited_only_for_chosen_gpus():
    record = install(SITE, {"rdc.a": fixture("rdc.a")})
    assert not wheelslim.repair(SITE, in_place=True).changed
    assert for_h100().changed
    assert {own for held in targets((SITE / "rdc.a").read_bytes()) for own in held} == {"sm_90"}
    assert_record_true(record)


def test_a_library_for_other_gpus_is_left_with_a_note(record, capsys):
    install(SITE, {"old.bin": fatbin("sm_75 sm_80")}, "old")
    assert main(["repair", "--in-place", "--arch", "H100", "venv"]) == 0
    out, err = capsys.readouterr()
    assert "old.bin is left alone: it has no code for H100" in out and "warning" not in err
    assert out.startswith("Slimmed venv") and "limit" not in out
    assert (SITE / "old.bin").read_bytes() == fatbin("sm_75 sm_80")
    assert targets(KERNELS.read_bytes()) == [["sm_90"]]


@pytest.mark.parametrize("content", [fatbin("sm_80"), fixture("host.so")], ids=["other", "none"])
def test_a_folder_with_nothing_for_the_gpus_is_refused(content):
    install(SITE, {"a.so": content, "b.so": fixture("host_zdebug.so")})
    before = snapshot(SITE)
    with pytest.raises(wheelslim.RequirementError, match="cannot run this folder"):
        for_h100()
    assert snapshot(SITE) == before


def test_a_dry_run_tells_the_size_and_writes_nothing(record):
    before = snapshot(Path())
    predicted = wheelslim.repair("venv", arch="H100", dry_run=True, remove="*.py", debug_dir="d")
    assert snapshot(Path()) == before
    assert predicted.size_after == for_h100(remove="*.py").size_after < predicted.size_before


@pytest.mark.parametrize("options", [{"max_size": "1MB"}, {"auditwheel": True}], ids=str)
@pytest.mark.parametrize("path", [SITE, KERNELS], ids=["folder", "file"])
def test_options_for_wheels_are_refused(record, path, options):
    with pytest.raises(wheelslim.InputError, match="works only on wheels"):
        for_h100(path, **options)


def test_a_checksum_anywhere_in_the_tree_is_honoured(record):
    install(SITE, {"other/sums.json": hashlib.sha256(fatbin()).hexdigest().encode()}, "other")
    assert "holds its digest" in for_h100().left_alone["lib/site/demo/kernels.bin"]
    assert KERNELS.read_bytes() == fatbin()


@pytest.mark.parametrize("path", [KERNELS, KERNELS.parent], ids=["file", "package"])
def test_the_record_above_the_input_follows(record, path):
    assert for_h100(path).changed
    assert_record_true(record)


def test_a_single_library_goes_to_the_wheel_dir(record):
    KERNELS.chmod(0o750)
    before = snapshot(SITE)
    report = wheelslim.repair(KERNELS, wheel_dir="out", arch="H100")
    assert targets(Path(report.output).read_bytes()) == [["sm_90"]] and snapshot(SITE) == before
    assert Path("out/kernels.bin").stat().st_mode == KERNELS.stat().st_mode
    assert not wheelslim.repair(report.output, wheel_dir="again", arch="H100").changed
    assert snapshot(Path("again")) == snapshot(Path("out"))
    with pytest.raises(wheelslim.InputError, match="overwrite"):
        wheelslim.repair(KERNELS, wheel_dir=KERNELS.parent)
    with pytest.raises(wheelslim.RequirementError, match="cannot run this library"):
        wheelslim.repair(KERNELS, arch="V100")


def test_other_rows_of_record_keep_their_bytes(record):
    rows = ['"a,b.py",md5=x,1', "", "../../bin/tool,,", ",".join(row_for("demo\\kernels.bin", b""))]
    record.write_bytes("\r\n".join(rows).encode() + b"\r\n\xff.py,,")
    for_h100()
    rows[-1] = ",".join(row_for("demo\\kernels.bin", KERNELS.read_bytes()))
    assert record.read_bytes() == "\r\n".join(rows).encode() + b"\r\n\xff.py,,"


def test_condas_list_follows_and_does_not_vouch(record):
    old, paths = hashlib.sha256(fatbin()).hexdigest(), ["lib/site/demo/kernels.bin", "lib/x.a"]
    entries = [{"_path": path, "sha256": old, "sha256_in_prefix": old} for path in paths]
    meta = Path("venv/conda-meta/demo-1.0-0.json")
    meta.parent.mkdir()
    meta.write_text(json.dumps({"files": paths, "paths_data": {"paths": entries}}))
    meta.with_name("broken.json").write_text("[")
    Path("venv/lib/x.a").write_bytes(b"x")
    (warning,) = for_h100(remove="*.a").warnings
    new = {"sha256_in_prefix": hashlib.sha256(KERNELS.read_bytes()).hexdigest()}
    entry = entries[0] | new | {"size_in_bytes": KERNELS.stat().st_size}
    assert json.loads(meta.read_text()) == {"files": paths[:1], "paths_data": {"paths": [entry]}}
    assert "broken.json cannot be read" in warning and entry["sha256_in_prefix"] != old


@needs_links
def test_mode_owner_time_and_attributes_stay(record):
    if os.geteuid() == 0:
        os.chown(KERNELS, 1234, 5678)
    KERNELS.chmod(0o4551)
    os.utime(KERNELS, ns=(1, 1_234_567_891_234))
    before = KERNELS.stat()
    with KERNELS.open("rb") as running:
        for_h100()
        assert running.read() == fatbin()
    for field in ("st_mode", "st_uid", "st_gid", "st_mtime_ns"):
        assert getattr(KERNELS.stat(), field) == getattr(before, field)
    assert KERNELS.stat().st_size < before.st_size


def test_extended_attributes_stay(record):
    try:
        os.setxattr(KERNELS, "user.origin", b"here")
    except (AttributeError, OSError):
        pytest.skip("needs extended attributes")
    assert for_h100().changed and os.getxattr(KERNELS, "user.origin") == b"here"


@needs_links
def test_hard_links_stay_links_and_are_not_written_through(record):
    os.link(KERNELS, "cached"), os.link(record, "cached-record"), os.link(KERNELS, SITE / "link")
    (SITE / "copy").write_bytes(fatbin())
    old_record = record.read_bytes()
    for_h100()
    assert Path("cached").read_bytes() == fatbin() != KERNELS.read_bytes()
    assert Path("cached-record").read_bytes() == old_record != record.read_bytes()
    assert KERNELS.samefile(SITE / "link") and KERNELS.stat().st_nlink == 2
    assert (SITE / "copy").read_bytes() == KERNELS.read_bytes()


@needs_links
def test_links_that_cannot_be_edited_alike_both_stay(record):
    os.link(KERNELS, SITE / "link")
    assert "hard link" in for_h100(exclude="link").left_alone["lib/site/demo/kernels.bin"]
    assert KERNELS.samefile(SITE / "link") and KERNELS.read_bytes() == fatbin()


@needs_links
def test_symbolic_links_and_special_files_are_not_followed(record):
    install(Path("outside/site"), {"k.bin": fatbin()})
    outside = snapshot(Path("outside"))
    links = {"lib64": "lib", "out": "../outside", "python": "../outside/site/k.bin", "loop": "loop"}
    links |= {"gone": "nowhere", "lib/site/alias": "demo/kernels.bin"}
    for name, target in links.items():
        Path("venv", name).symlink_to(target)
    os.mkfifo("venv/pipe")
    rows = [row_for(name, fatbin()) for name in ("../../lib64/site/demo/kernels.bin", "alias")]
    record.write_text("".join(",".join(row) + "\n" for row in rows))
    Path("entrance").symlink_to("venv")
    assert for_h100("entrance").verified.libraries == 1
    assert {name: str(Path("venv", name).readlink()) for name in links} == links
    assert snapshot(Path("outside")) == outside
    assert_record_true(record)


@needs_links
def test_a_link_to_a_single_library_stays_a_link(record):
    Path("alias").symlink_to(KERNELS)
    for_h100("alias")
    assert Path("alias").is_symlink() and targets(KERNELS.read_bytes()) == [["sm_90"]]


@pytest.mark.skipif(sys.platform != "linux", reason="needs names of any bytes")
def test_what_cannot_be_read_is_skipped_with_a_warning(record, monkeypatch):
    (SITE / "secret").touch(), (SITE / "caf\udce9").touch()
    real = Path.open

    def guarded(path, *arguments, **more):
        if path.name == "secret":
            raise PermissionError(13, "Permission denied")
        return real(path, *arguments, **more)

    monkeypatch.setattr(Path, "open", guarded)
    report = for_h100()
    assert report.changed and [" was skipped" in text for text in report.warnings] == [True] * 2


def test_show_diff_and_check_take_a_folder(record):
    install(Path("old/lib/site"), {"demo/__init__.py": b"", "demo/kernels.bin": fatbin()})
    for_h100()
    assert [cost.target for cost in wheelslim.show("venv").targets] == ["sm_90"]
    assert wheelslim.check("venv", require="H100").ok
    assert not wheelslim.check("venv", require="A100").ok
    assert "8.0" in [change.gpu for change in wheelslim.diff("old", "venv").gpus]
