"""PyPI's rules for a wheel's zip."""

import io
import zipfile

import pytest
from support.synthetic import flipped, patched

from wheelslim.support.pypi_zip import bomb_shortfall, zip_violations
from wheelslim.support.spans import Span

MIB = 2**20


def zipped(name="a", method=zipfile.ZIP_DEFLATED, **attributes):
    row, buffer = zipfile.ZipInfo(name), io.BytesIO()
    for key, value in attributes.items():
        setattr(row, key, value)
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(row, b"content", method)
        archive.writestr("other", b"content")
    return buffer.getvalue()


GOOD = zipped()
BROKEN = {
    "data descriptor": patched(GOOD, 6, b"\x08"),
    "comment": zipped(comment=b"x"),
    "neither stored nor deflated": zipped(method=zipfile.ZIP_BZIP2),
    "control character": zipped("a\tb"),
    "not UTF-8": zipped("QQ").replace(b"QQ", b"\xff\xfe"),
    "twice": zipped("OTHER").replace(b"OTHER", b"other"),
    "headers disagree": flipped(GOOD, 14),
    "extra fields": zipped(extra=b"\x75\x70\x00\x00" * 2),
    "before or between": b"#!/bin/sh\n" + GOOD,
    "bytes follow": GOOD + b"x",
    "cut short": GOOD[:-5],
    "end record": flipped(GOOD, len(GOOD) - 12),
}


def test_a_plain_zip_passes():
    assert zip_violations(Span.of_bytes(GOOD)) == []


@pytest.mark.parametrize("rule", BROKEN)
def test_each_rule(rule):
    assert any(rule in each.rule for each in zip_violations(Span.of_bytes(BROKEN[rule])))


@pytest.mark.parametrize(
    ("size", "unpacked", "missing"),
    [(1, 64 * MIB, 0), (2 * MIB, 100 * MIB, 0), (2 * MIB, 100 * MIB + 1, 1), (MIB, 100 * MIB, MIB)],
)
def test_a_bomb_is_both_large_and_too_well_compressed(size, unpacked, missing):
    assert bomb_shortfall(size, unpacked) == missing
