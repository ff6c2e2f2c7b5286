"""`WheelVerifier` is given output wheels that the tests build by hand."""

import struct
import threading
import time
import zipfile
from pathlib import Path

import pytest
from support.edits import without
from support.synthetic import code, fatbin_of, flipped, patched
from support.verifying import verify_wheel
from support.wheels import make_wheel

from wheelslim import VerificationError
from wheelslim.support.spans import Span, write_file
from wheelslim.support.workers import Pool, Workers
from wheelslim.verify.read.zips import Zip

FATBIN = fatbin_of("sm_75", "sm_80")
FILES = {"demo/a.fatbin": FATBIN, "demo/a.py": b"a = 1\n"}


def verify(files, *given, **options):
    return verify_wheel(make_wheel("in", FILES), make_wheel("out", files), *given, **options)


def test_members_come_and_go_only_as_they_may():
    files = {"demo/a.fatbin": FATBIN}
    assert verify(files, remove="a.py").members == 4
    for added, options, message in (
        ({}, {}, r"a\.py: .*missing"),
        ({}, {"remove": "a.py", "exclude": "*.py"}, r"a\.py: .*missing"),
        ({"new.txt": b"new"}, {"remove": "a.py"}, r"new\.txt: .*not in the input"),
    ):
        with pytest.raises(VerificationError, match=message):
            verify(files | added, **options)
    with pytest.raises(VerificationError, match="matches --remove, but is still"):
        verify(FILES, remove="a.py")


def test_only_libraries_change_and_only_as_the_options_say():
    files = FILES | {"demo/a.fatbin": without(FATBIN, "sm_75")}
    proof = verify(files, arch="8.0")
    assert (proof.libraries, proof.fatbins, proof.slices) == (1, 1, 1)
    with pytest.raises(VerificationError, match=r"7\.5"):
        verify(files)
    with pytest.raises(VerificationError, match="matches --exclude"):
        verify(files, arch="8.0", exclude="a.fatbin")
    with pytest.raises(VerificationError, match="content changed"):
        verify(FILES | {"demo/a.py": b""})


def test_an_unpacked_original_is_checked_against_the_input():
    other = flipped(FATBIN, len(FATBIN) - 1)
    unpacked = {"demo/a.fatbin": write_file(Path("unpacked"), [other])}
    with pytest.raises(VerificationError, match="not what the input wheel holds"):
        verify(FILES | {"demo/a.fatbin": other}, None, unpacked)


@pytest.mark.parametrize("name", ["demo-1.0-py3-none-any.whl", "demo-1.0.whl"])
def test_the_file_name_keeps_its_tags(name):
    wheel = make_wheel("in", FILES)
    with pytest.raises(VerificationError, match=r"file name is .*, but should be"):
        verify_wheel(wheel, wheel, name=name)


ZIP_DAMAGE = {
    "bytes before": lambda data: b"junk" + data,
    "bytes after": lambda data: data + b"junk",
    "data descriptor": lambda data: patched(data, 6, b"\x08"),
    "local CRC": lambda data: flipped(data, 14),
    "local size": lambda data: flipped(data, 22),
    "local name": lambda data: flipped(data, 31),
    "count": lambda data: patched(data, len(data) - 12, struct.pack("<H", 9)),
}


@pytest.mark.parametrize("kind", ZIP_DAMAGE)
def test_zips_that_pypi_refuses(kind):
    wheel = make_wheel("in", FILES)
    Path("out").write_bytes(ZIP_DAMAGE[kind](wheel.read_bytes()))
    with pytest.raises(VerificationError, match="PyPI would refuse"):
        verify_wheel(wheel, Path("out"), name=wheel.name)


def test_no_two_threads_read_through_one_zipfile(monkeypatch):
    """Only members that are neither stored nor deflated go through `zipfile` at all."""
    with zipfile.ZipFile("a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        for number in range(4):
            archive.writestr(str(number), code(number))
    wheel, busy, real = Zip(Span.of_file(Path("a.zip"))), threading.Lock(), zipfile.ZipExtFile.read

    def read_alone(member, size):
        assert busy.acquire(blocking=False)
        time.sleep(0.01)
        busy.release()
        return real(member, size)

    monkeypatch.setattr(zipfile.ZipExtFile, "read", read_alone)
    assert Workers(Pool(4)).map("", wheel.read, [*"0123"], len) == [*map(code, range(4))]
