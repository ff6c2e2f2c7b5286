"""The file name, the .dist-info folder and METADATA have to name the same release."""

from pathlib import Path

import pytest
from support.wheels import make_wheel

import wheelslim
from wheelslim.support import limits

INFO = "demo-1.0.dist-info"
METADATA = f"{INFO}/METADATA"


def faults(stem="demo-1.0", members=None):
    wheel = make_wheel(Path(), members or {})
    renamed = wheel.rename(wheel.name.replace("demo-1.0", stem))
    return [finding.member for finding in wheelslim.check(renamed).findings]


@pytest.mark.parametrize(
    ("stem", "expected"),
    [
        ("demo-1.0", []),
        ("demo-1.0-7", []),
        ("demo-2.0", [INFO, METADATA]),
        ("Demo-1.0", [INFO]),
        ("demo-1.0.0", [INFO]),
        ("demo-1.0+cu12", [INFO]),
    ],
)
def test_the_folder_is_spelt_as_the_file_is(stem, expected):
    assert faults(stem) == expected


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ("Name: DEMO\r\nVersion: 1.0.0\r\n", 0),
        ("Name: other\nVersion: 1.0\n", 1),
        ("Name: demo\nVersion: 1.1\n", 1),
        ("Name: demo\nVersion: one\n", 1),
        ("Name: demo\n\nVersion: 1.0\n", 1),
        ("", 2),
    ],
)
def test_metadata_agrees_once_normalised(fields, count):
    metadata = f"Metadata-Version: 2.1\n{fields}".encode()
    assert faults(members={METADATA: metadata}) == [METADATA] * count


def test_only_a_vendored_dist_info_may_lie_beside_the_wheels_own():
    assert faults(members={"demo/six-1.0.dist-info/METADATA": b""}) == []
    assert faults(members={"six-1.0.dist-info/METADATA": b""}) == ["six-1.0.dist-info"]


@pytest.mark.parametrize("command", [wheelslim.show, wheelslim.check, wheelslim.repair])
@pytest.mark.parametrize("name", ["METADATA", "WHEEL"])
def test_metadata_past_the_limit_is_refused(monkeypatch, command, name):
    monkeypatch.setattr(limits, "MAX_METADATA_BYTES", 1000)
    with pytest.raises(wheelslim.InputError, match="limit of 1,000") as caught:
        command(make_wheel(Path(), {f"{INFO}/{name}": bytes(1001)}))
    assert caught.value.member == f"{INFO}/{name}"
