"""Replacing installed files: overlapping runs, attributes, links, and what cannot be replaced."""

import hashlib
import json
import os
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.environments import assert_record_true, install, snapshot
from support.samples import fatbin

import wheelslim
from wheelslim import publish
from wheelslim.cli import main
from wheelslim.packages.folder import destination, records, replacing
from wheelslim.support import locks

pytestmark = [
    pytest.mark.usefixtures("shared_lief"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs links, locks and attributes"),
]
SITE = Path("env/site")
A, B = SITE / "demo/a.bin", SITE / "demo/b.bin"


@pytest.fixture
def record():
    return install(SITE, {"demo/a.bin": fatbin(size=4000), "demo/b.bin": fatbin(size=3000)})


def slim(path=SITE, **options):
    return wheelslim.repair(path, in_place=True, arch="H100", **options)


@pytest.mark.parametrize(("first", "second"), [(SITE, SITE), (A, B), (A, "env"), ("env", A.parent)])
def test_a_run_waits_for_one_that_it_overlaps(record, monkeypatch, first, second):
    staged, waited = threading.Event(), threading.Event()
    real_publish, real_sleep = publish.Staging.publish, locks.time.sleep

    def publish_late(*given):
        staged.set()
        assert waited.wait(30)
        real_publish(*given)

    monkeypatch.setattr(publish.Staging, "publish", publish_late)
    monkeypatch.setattr(locks.time, "sleep", lambda seconds: (waited.set(), real_sleep(seconds)))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(slim, first)
        assert staged.wait(30)
        slim(second)
        assert running.result().changed
    assert_record_true(record)
    assert not any("partial" in name for name in snapshot(SITE))


def test_runs_on_unrelated_folders_do_not_wait(record, monkeypatch):
    monkeypatch.setattr(locks, "_TIMEOUT", 0)
    Path("other").mkdir()
    with locks.locked(Path("other"), print):
        assert slim().changed


def test_an_output_that_another_run_is_writing_is_not_deleted(record):
    foreign = replacing.temporary_name(SITE / "x.whl", under_lock=False)
    foreign.write_bytes(fatbin())
    assert len(slim().libraries) == 2
    assert foreign.read_bytes() == fatbin()


def acl_for(user):
    entries = [(1, 7, -1), (2, 7, user), (4, 5, -1), (16, 7, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def attributes(path):
    return path.stat().st_mode, {name: os.getxattr(path, name) for name in os.listxattr(path)}


def test_a_default_acl_is_not_inherited_and_a_files_own_is_kept(record):
    try:
        os.setxattr(B, "system.posix_acl_access", acl_for(1234))
    except OSError:
        pytest.skip("needs ACLs")
    for folder in (A.parent, record.parent):
        os.setxattr(folder, "system.posix_acl_default", acl_for(5678))
    before = list(map(attributes, (A, B, record)))
    assert slim().verified.libraries == 2
    assert list(map(attributes, (A, B, record))) == before


@pytest.mark.parametrize("inputs", [[A, "copy/link"], [SITE, "copy"], ["copy/link", SITE]], ids=str)
def test_hard_links_stay_one_file_however_they_are_named(record, inputs):
    Path("copy").mkdir()
    os.link(A, "copy/link")
    assert main(["repair", "--in-place", "--arch", "H100", *map(str, inputs)]) == 0
    assert A.samefile("copy/link") and A.stat().st_size < len(fatbin(size=4000))
    assert_record_true(record)


def test_a_named_link_that_is_excluded_keeps_the_other_name_as_it_is(record):
    os.link(A, "link")
    assert (
        main(["repair", "--in-place", "--arch", "H100", "--exclude", "link", str(A), "link"]) == 0
    )
    assert A.samefile("link") and A.read_bytes() == fatbin(size=4000)


def refuse_attributes(old, new, real=replacing.copy_attributes):
    if old.name == A.name:
        raise PermissionError
    real(old, new)


OBSTACLES = {
    "mount point": (destination, "mount_points", lambda: {A.resolve()}),
    "immutable": (replacing, "_flags", lambda path: 0x10 * (path.name == A.name)),
    "its owner": (replacing, "copy_attributes", refuse_attributes),
}


@pytest.mark.parametrize("options", [{}, {"remove": "a.bin"}], ids=["edit", "remove"])
@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_cannot_be_replaced_is_skipped_by_name(record, monkeypatch, reason, options):
    monkeypatch.setattr(*OBSTACLES[reason])
    (warning,) = slim(**options).warnings
    assert warning.startswith("demo/a.bin was skipped") and reason in warning
    assert A.read_bytes() == fatbin(size=4000) and B.read_bytes() != fatbin(size=3000)
    assert_record_true(record)


def test_a_library_stays_if_its_record_cannot_follow(record, monkeypatch):
    other = install(SITE, {"c.bin": fatbin()}, "other")
    real = os.access
    monkeypatch.setattr(
        os, "access", lambda p, mode: p != record.parent.resolve() and real(p, mode)
    )
    report = slim()
    assert [library.member for library in report.libraries if library.changed] == ["c.bin"]
    assert all(
        "RECORD, which cannot be updated" in text and "read-only" in text
        for text in report.warnings
    )
    assert len(report.warnings) == 2
    assert_record_true(record), assert_record_true(other)


def test_mount_points_are_read_from_the_system():
    assert Path("/") in replacing.mount_points()
    assert Path.cwd() not in replacing.mount_points()


@pytest.fixture
def conda_list(record):
    paths = {path.relative_to("env").as_posix(): path for path in (A, record)}
    entries = [{"_path": name, "sha256": sha256(path)} for name, path in paths.items()]
    listing = Path("env/conda-meta/demo-1.0-0.json")
    listing.parent.mkdir()
    listing.write_text(json.dumps({"files": list(paths), "paths_data": {"paths": entries}}))
    return listing


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("given", ["env", SITE, A], ids=str)
def test_conda_learns_the_new_hash_of_record(record, conda_list, given):
    slim(given)
    entries = json.loads(conda_list.read_text())["paths_data"]["paths"]
    assert [entry["sha256_in_prefix"] for entry in entries] == [sha256(A), sha256(record)]


BUGS = {
    "RECORD is not written": (destination, "listed_paths", lambda record: [], "not match the file"),
    "wrong hash": (records, "hash_field", lambda digest: "sha256=x", "not match the file"),
    "conda is not told": (
        records,
        "_update_conda_meta",
        lambda c, _: (c, []),
        "not match the file",
    ),
    "the mode is lost": (publish, "copy_attributes", lambda old, new: None, "mode changed"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_records_and_modes_are_verified_before_anything_changes(conda_list, monkeypatch, bug):
    *planted, message = BUGS[bug]
    monkeypatch.setattr(*planted)
    before = snapshot(Path("env"))
    with pytest.raises(wheelslim.VerificationError, match=message):
        slim("env")
    assert snapshot(Path("env")) == before
