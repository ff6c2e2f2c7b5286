"""The libraries of real wheels stay well-formed. The large ones run only with WHEELSLIM_LARGE=1."""

import os
import zipfile

import pytest
from corpus import fetch
from support.hosts import lint
from support.images import notes

import wheelslim

pytestmark = pytest.mark.corpus
large = pytest.mark.skipif(not os.environ.get("WHEELSLIM_LARGE"), reason="WHEELSLIM_LARGE is unset")

SMALL = ["torchvision", "torchvision-old", "nvjpeg11", "nvjpeg12", "nvjpeg12-aarch64", "jax-rocm"]
SMALL += ["psycopg2-aarch64", "pyyaml"]
LARGE = ["openimpala", "bitsandbytes", "xgboost", "cupy12", "cupy-rocm", "catboost", "faiss"]
LARGE += ["flash-attn-jax", "libcuml", "spconv", "vllm"]


@pytest.mark.parametrize("name", [*SMALL, *(pytest.param(name, marks=large) for name in LARGE)])
def test_no_library_loses_a_note_or_gains_a_lint_error(tmp_path, name):
    report = wheelslim.repair(fetch(name), wheel_dir=tmp_path, strip="all")
    assert not [reason for reason in report.left_alone.values() if "ELF structure" in reason]
    with zipfile.ZipFile(fetch(name)) as before, zipfile.ZipFile(report.output) as after:
        changed = [
            member.filename
            for member in after.infolist()
            if member.CRC != before.getinfo(member.filename).CRC
            and ".dist-info/" not in member.filename
        ]
        assert changed or name == "psycopg2-aarch64"  # it has nothing to strip
        for member in changed:
            old, new = before.extract(member, "old"), after.extract(member, "new")
            assert lint(new) <= lint(old), member
            assert notes(after.read(member)) == notes(before.read(member)), member
