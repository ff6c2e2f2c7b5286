"""RECORD is read forgivingly and written strictly."""

import base64
import hashlib
import re
import tracemalloc

import pytest
from support.synthetic import fatbin_of
from support.wheels import make_wheel, members

import wheelslim
from wheelslim.packages.wheel import record
from wheelslim.packages.wheel.archive import Archive, open_archive

RECORD = "demo-1.0.dist-info/RECORD"
TEXT = {"demo/a.py": b"a = 1\n"}
SLIMMABLE = {**TEXT, "demo/k.fatbin": fatbin_of("sm_80", "sm_90")}


def with_row(row):
    return lambda text: re.sub(r"demo/a\.py,.*\n", row, text)


def hashed(algorithm):
    digest = base64.urlsafe_b64encode(hashlib.new(algorithm, b"a = 1\n").digest())
    return f"{algorithm}={digest.decode().rstrip('=')}"


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.rstrip(),
        lambda text: text.replace(f"{RECORD},,\n", ""),
        with_row(f"demo/a.py,{hashed('sha256')}=,6\n"),
        with_row(f"demo/a.py, {hashed('sha256')} , 6\n"),
        with_row(f"demo/a.py,{hashed('sha512')},6\n"),
        lambda text: text.replace("/", "\\"),
    ],
    ids=[
        "crlf",
        "blank lines",
        "bom",
        "unended",
        "no own row",
        "padded",
        "spaced",
        "sha512",
        "backslashes",
    ],
)
def test_an_untidy_record_is_read_as_the_clean_one(slim, tmp_path, edit):
    wheel = make_wheel(tmp_path, SLIMMABLE, record=edit)
    assert not any("RECORD" in text for text in slim(wheel).report.warnings)
    result = slim(wheel, arch="8.0")
    assert result.report.warnings == ()
    assert result.after == slim(SLIMMABLE, arch="8.0").after


@pytest.mark.parametrize(
    ("edit", "warning"),
    [
        (with_row("demo/a.py,sha256=AAAA,6\n"), "demo/a.py has a wrong hash"),
        (with_row(f"demo/a.py,{hashed('sha256')},7\n"), "demo/a.py has a wrong size"),
        (with_row(f"demo/a.py,{hashed('md5')},6\n"), "demo/a.py has no strong hash"),
        (with_row("demo/a.py,,\n"), "demo/a.py has no strong hash"),
        (with_row("demo/a.py\n"), "demo/a.py has a malformed row"),
        (with_row(""), "demo/a.py is not listed"),
        (with_row(r"\g<0>\g<0>"), "demo/a.py is listed twice"),
        (lambda text: text + "gone.py,sha256=AAAA,1\n", "gone.py is listed but absent"),
        (lambda text: text + "demo/,,\n", "demo/ is a listed folder"),
        (lambda text: "", "demo/a.py is not listed"),
    ],
)
def test_a_stale_record_is_mended_though_nothing_else_changes(slim, tmp_path, edit, warning):
    result = slim(make_wheel(tmp_path, TEXT, record=edit))
    assert any(warning in text for text in result.report.warnings)
    assert result.after == slim(TEXT).after


def test_directory_entries_stay_but_are_not_listed(slim):
    result = slim({"demo/": b"", "demo/empty/": b"", **SLIMMABLE}, arch="8.0")
    assert list(result.after) == list(result.before)
    assert b"/," not in result.after[RECORD]


@pytest.mark.parametrize("suffix", [".jws", ".p7s"])
def test_a_signature_is_dropped_only_if_something_changed(slim, tmp_path, suffix):
    name = RECORD + suffix
    wheel = make_wheel(
        tmp_path, {**SLIMMABLE, name: b"{}"}, record=lambda text: re.sub(f"{name},.*\n", "", text)
    )
    assert slim(wheel).output.read_bytes() == wheel.read_bytes()
    result = slim(wheel, arch="8.0")
    assert name not in result.after
    assert any(f"{name} was dropped" in text for text in result.report.warnings)


def audited(wheel):
    digests = {name: hashlib.sha256(data).digest() for name, data in members(wheel).items()}
    with open_archive(wheel) as archive:
        tracemalloc.start()
        try:
            return record.audit(archive, digests), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def test_backslashes_pass_the_check(tmp_path):
    assert wheelslim.check(make_wheel(tmp_path, TEXT, record=lambda t: t.replace("/", "\\"))).ok


@pytest.mark.parametrize(
    ("unit", "problem"),
    [
        ("\n", ""),
        (" \r\n", ""),
        ("x", "longer"),
        (",", "longer"),
        ("gone,,\n", "more rows"),
        ('"\n",', "more rows"),
    ],
)
def test_a_vast_record_is_never_held_whole(tmp_path, unit, problem):
    size = 32 * 2**20
    wheel = make_wheel(tmp_path, TEXT, record=lambda text: text + unit * (size // len(unit)))
    audit, peak = audited(wheel)
    assert list(audit.problems) == [RECORD] * bool(problem)
    assert problem in audit.problems.get(RECORD, "")
    assert peak < size


def test_lines_may_end_anywhere_in_a_chunk(tmp_path, monkeypatch):
    wheel = make_wheel(tmp_path, {"é.py": b""}, record=lambda text: text.replace("\n", "\r\n"))
    content = members(wheel)[RECORD]
    monkeypatch.setattr(Archive, "chunks", lambda *_: (bytes([byte]) for byte in content))
    assert audited(wheel)[0] == ({}, False)
