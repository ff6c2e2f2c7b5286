"""Publishing through links, and when it goes wrong."""

import os
from pathlib import Path

import pytest
from support.synthetic import fatbin_of
from support.wheels import make_wheel

import wheelslim
from wheelslim import publish
from wheelslim.packages.wheel import destination
from wheelslim.submission import FileKind

FILES = {"demo/k.fatbin": fatbin_of("sm_80", "sm_90", size=20_000)}


def test_a_linked_wheel_is_replaced_where_it_lies():
    wheel = make_wheel("dist", FILES)
    size = wheel.rename("blob").stat().st_size
    wheel.symlink_to(Path("blob").resolve())
    wheelslim.repair(wheel, in_place=True, arch="A100")
    assert wheel.is_symlink()
    assert Path("blob").stat().st_size < size


def test_a_report_is_written_through_a_link():
    Path("link").symlink_to("page")
    publish.save_report(Path("link"), b"text")
    assert (Path("link").is_symlink(), Path("page").read_bytes()) == (True, b"text")


def test_a_kind_of_file_that_nothing_proves_is_refused(monkeypatch):
    real = destination.NewFile
    monkeypatch.setattr(destination, "NewFile", lambda path, _, x: real(path, FileKind.LIBRARY, x))
    with pytest.raises(
        wheelslim.VerificationError, match="not a kind of file that this command writes"
    ):
        wheelslim.repair(make_wheel("dist", FILES))


def test_an_old_file_that_cannot_be_put_back_is_kept(monkeypatch):
    wheel = make_wheel("dist", FILES)
    wheelslim.split(wheel, naming="local", wheel_dir="out")
    first = min(Path("out").iterdir())
    first.write_bytes(b"old")
    renames = []

    def fails_from_the_second(source, target):
        renames.append(target)
        if renames[1:]:
            raise OSError("the disk has gone")
        os.replace(source, target)  # noqa: PTH105

    monkeypatch.setattr(Path, "replace", fails_from_the_second)
    with pytest.raises(wheelslim.MachineError, match="could not be undone"):
        wheelslim.split(wheel, naming="local", wheel_dir="out")
    assert b"old" in [path.read_bytes() for path in Path("out").glob("*.old")]
