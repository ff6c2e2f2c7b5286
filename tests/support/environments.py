"""Installed environments, made of wheels."""

import base64
import csv
import hashlib
import os
from pathlib import Path

import pytest

from support.samples import unpack
from support.wheels import make_wheel

needs_links = pytest.mark.skipif(os.name != "posix", reason="needs links and modes")


def install(site: Path, files, name: str = "demo") -> Path:
    """Lay out a distribution that holds `files`. Returns its RECORD."""
    wheel = make_wheel(site.absolute().with_name("wheels"), files, name)
    unpack(wheel, site)
    wheel.unlink()
    wheel.parent.rmdir()
    return site / f"{name}-1.0.dist-info" / "RECORD"


def snapshot(folder: Path) -> dict[str, bytes]:
    """Every regular file's bytes."""
    paths = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def row_for(spelt: str, data: bytes) -> list[str]:
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return [spelt, f"sha256={digest}", str(len(data))]


def assert_record_true(record: Path) -> None:
    rows = [row for row in csv.reader(record.read_text().splitlines()) if row[1]]
    assert rows == [row_for(row[0], (record.parents[1] / row[0]).read_bytes()) for row in rows]
