"""Several splits into one folder share its index."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from support.synthetic import fatbin_of
from support.wheels import make_wheel

import wheelslim
from wheelslim import publish
from wheelslim.support import locks

INDEX = Path("wheelhouse/demo-1.0-variants.json")


@pytest.fixture
def split():
    wheel = make_wheel(Path("dist"), {"k.fatbin": fatbin_of("sm_80", "sm_90")})
    return lambda label: wheelslim.split(wheel, naming="variant", variants={label: label})


def test_no_label_is_lost_and_no_lock_is_left(split, monkeypatch):
    both_have_read, commit = threading.Barrier(2), publish.Staging.publish

    def commit_together(*given):
        with suppress(threading.BrokenBarrierError):
            both_have_read.wait(timeout=1)
        commit(*given)

    monkeypatch.setattr(publish.Staging, "publish", commit_together)
    with ThreadPoolExecutor() as pool:
        list(pool.map(split, ["sm80", "sm90"]))
    assert set(json.loads(INDEX.read_text())["variants"]) == {"sm80", "sm90"}
    assert [path for path in INDEX.parent.iterdir() if path.suffix != ".whl"] == [INDEX]


def test_a_lock_that_is_never_released_is_an_error(split, monkeypatch):
    monkeypatch.setattr(locks, "_TIMEOUT", 0)
    INDEX.parent.mkdir()
    with (
        locks.locked(INDEX.parent, print),
        pytest.raises(wheelslim.WheelslimError, match="another run"),
    ):
        split("sm80")
    assert not list(INDEX.parent.iterdir())
