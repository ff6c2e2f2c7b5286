"""Whatever stops a run on a folder, each file is whole, and a second run finishes the job."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.environments import assert_record_true, install, needs_links, snapshot
from support.samples import fatbin
from support.synthetic import flipped
from support.wheels import fixture

import wheelslim
from wheelslim import publish
from wheelslim.packing import builder
from wheelslim.support.spans import NamedFile
from wheelslim.verify import libraries

pytestmark = pytest.mark.usefixtures("shared_lief")
SITE = Path("site")
FILES = {f"demo/{size}.bin": fatbin(size=size) for size in (4000, 3000, 2000)}
DYING = """
import os, sys, wheelslim
left = int(sys.argv[1])
def watch(event, arguments):
    global left
    if event in ("os.rename", "os.link", "os.remove") and "site" in str(arguments[0]):
        left -= 1
        if left < 0:
            os._exit(9)
sys.addaudithook(watch)
wheelslim.repair("site", in_place=True, arch="H100", remove="*.h")
"""


def slim(**options):
    return wheelslim.repair(SITE, in_place=True, arch="H100", **options)


@needs_links
def test_a_kill_at_any_step():
    def lay_out():
        shutil.rmtree(SITE, ignore_errors=True)
        record = install(SITE, {"a.bin": fatbin(), "x.h": b"x"})
        os.link(SITE / "a.bin", SITE / "b.bin")
        return record, snapshot(SITE)

    record, old = lay_out()
    slim(remove="*.h")
    new = snapshot(SITE)
    assert_record_true(record)
    for step in itertools.count():
        lay_out()
        scratch = {**os.environ, "TMPDIR": str(Path.cwd())}
        if not subprocess.run([sys.executable, "-c", DYING, str(step)], env=scratch).returncode:
            break
        now = snapshot(SITE)
        assert all(
            now.get(name) in (old[name], new.get(name)) for name in ("a.bin", "b.bin", "x.h")
        )
        slim(remove="*.h")
        assert snapshot(SITE) == new and (SITE / "a.bin").samefile(SITE / "b.bin")
    assert step >= 5


def test_a_record_that_was_left_behind_is_mended_with_a_warning():
    record = install(SITE, FILES)
    stale = record.read_bytes()
    slim()
    record.write_bytes(stale)
    (warning,) = slim().warnings
    assert "corrected: demo/4000.bin" in warning
    assert_record_true(record)


def test_a_library_that_fails_verification_stays_and_record_is_right(monkeypatch):
    record, real = install(SITE, FILES), publish._write_durably

    def damaging(path, chunks, mode):
        data = b"".join(chunks)
        real(path, [flipped(data, 1500) if 3000 < len(data) < 4000 else data], mode)

    monkeypatch.setattr(publish, "_write_durably", damaging)
    with pytest.raises(wheelslim.VerificationError, match=r"3000\.bin"):
        slim(jobs=1)
    now = snapshot(SITE)
    assert [now[name] == data for name, data in FILES.items()] == [True, True, False]
    assert not any("partial" in name for name in now)
    assert_record_true(record)


def test_a_file_that_changes_meanwhile_is_not_replaced(monkeypatch):
    install(SITE, FILES)
    real = publish.Staging.publish

    def commit(*given):
        (SITE / "demo/2000.bin").write_bytes(b"upgraded")
        real(*given)

    monkeypatch.setattr(publish.Staging, "publish", commit)
    with pytest.raises(wheelslim.MachineError, match="changed by another program"):
        slim()
    assert (SITE / "demo/2000.bin").read_bytes() == b"upgraded"


@pytest.mark.parametrize(("jobs", "free", "at_once"), [(1, 2**40, 1), (3, 2**40, 3), (3, 10**6, 1)])
def test_scratch_space_holds_a_library_for_each_job(monkeypatch, tmp_path, jobs, free, at_once):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    install(SITE, {f"{n}.bin": fatbin("sm_80 sm_90", 50_000 + n) for n in range(6)})
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    used, real = [], libraries.LibraryVerifier.verify

    def verify(*arguments):
        paths = [*scratch.rglob("*"), *SITE.glob(".wheelslim*")]
        used.append(sum(path.stat().st_size for path in paths if path.is_file()))
        return real(*arguments)

    monkeypatch.setattr(libraries.LibraryVerifier, "verify", verify)
    slim(jobs=jobs)
    assert 160_000 * (at_once - 1) / 2 < max(used) < 160_000 * at_once
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    "options", [{}, {"drop_arch": "sm_90"}, {"arch": "8.6,compute_90"}], ids=str
)
def test_no_library_is_read_after_it_was_replaced(monkeypatch, options):
    install(SITE, {name: fixture(name) for name in ("debug.so", "rdc.so", "mixed.so")})
    inodes, real = {p.resolve(): p.stat().st_ino for p in SITE.glob("*.so")}, NamedFile.read

    def read(file, offset, size):
        assert inodes.get(file.path) in (None, file.path.stat().st_ino)
        return real(file, offset, size)

    monkeypatch.setattr(NamedFile, "read", read)
    assert wheelslim.repair(SITE, in_place=True, **options).changed


def test_a_library_that_defeats_its_build_is_left_alone(monkeypatch):
    install(SITE, {"a.so": fixture("debug.so"), "b.so": fixture("host.so")})
    real = builder.rewrite

    def rewrite(plan, *rest):
        if plan.name == "a.so":
            raise wheelslim.errors.MalformedError("planted")
        return real(plan, *rest)

    monkeypatch.setattr(builder, "rewrite", rewrite)
    report = wheelslim.repair(SITE, in_place=True)
    assert report.left_alone == {"a.so": "it is malformed: planted"}
    assert [library.changed for library in report.libraries] == [False, True]
    with pytest.raises(wheelslim.InputError, match="cannot edit this file"):
        slim()
    assert (SITE / "a.so").read_bytes() == fixture("debug.so")
