"""ZIP64, tested on archives that are never held in memory or written out."""

import io
import subprocess
import sys
import zipfile
from bisect import bisect_right
from itertools import accumulate

import pytest
from support.synthetic import fatbin_of

from wheelslim.packages.wheel import zip_writer
from wheelslim.packages.wheel.archive import Member
from wheelslim.packages.wheel.zip_writer import zip_pieces
from wheelslim.support.pypi_zip import zip_violations
from wheelslim.support.spans import Span, stream

DATE = (2024, 1, 2, 3, 4, 6)


class Joined:
    """A list of byte pieces that can be read as if it were one file."""

    def __init__(self, pieces):
        self.spans = [p if isinstance(p, Span) else Span.of_bytes(p) for p in pieces]
        self.starts = list(accumulate(map(len, self.spans), initial=0))

    def read(self, offset, size):
        data = b""
        for index in range(bisect_right(self.starts, offset) - 1, len(self.spans)):
            data += self.spans[index].peek(max(0, offset - self.starts[index]), size - len(data))
        return data


class Reader(io.RawIOBase):
    def __init__(self, span):
        self.span, self.position = span, 0

    def seekable(self):
        return True

    def seek(self, offset, whence=0):
        self.position = offset + (0, self.position, len(self.span))[whence]
        return self.position

    def readinto(self, buffer):
        data = self.span.peek(self.position, len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def stored(name, data, crc=0):
    return Member(name, zipfile.ZIP_STORED, crc, len(data), data, DATE)


@pytest.mark.parametrize("size", [2**32 - 100, 2**32 - 2, 2**32 - 1, 2**32, 5 * 2**30])
def test_members_around_and_beyond_4_gib(size):
    small = stored("after", Span.of_bytes(b"x"), zipfile.crc32(b"x"))
    joined = Joined(zip_pieces([stored("large", Span.of_zeros(size)), small], None))
    data = Span(joined, 0, joined.starts[-1])
    assert zip_violations(data) == []
    with zipfile.ZipFile(Reader(data)) as archive:
        large = archive.getinfo("large")
        assert (large.file_size, large.compress_size) == (size, size)
        assert archive.read("after") == b"x"


@pytest.mark.parametrize("count", [65_535, 65_536])
def test_more_members_than_16_bits_count(count):
    empty = Span.of_zeros(0)
    data = b"".join(stream(zip_pieces([stored(str(n), empty) for n in range(count)], None)))
    assert zip_violations(Span.of_bytes(data)) == []
    assert len(zipfile.ZipFile(io.BytesIO(data)).infolist()) == count


def test_uv_installs_zip64_end_records(slim, tmp_path, monkeypatch):
    # A lower threshold gives the same records without unpacking 65,535 files.
    monkeypatch.setattr(zip_writer, "MAX_16", 4)
    wheel = slim({"demo/k.fatbin": fatbin_of("sm_80", "sm_90")}, arch="8.0").output
    assert b"PK\6\6" in wheel.read_bytes()
    install = ["pip", "install", "--offline", "--no-cache", "--python", sys.executable]
    platform = ["--python-platform", "x86_64-unknown-linux-gnu"]
    command = [sys.executable, "-m", "uv", *install, *platform, "--target", "site", wheel]
    subprocess.run(command, check=True, capture_output=True)
    assert (tmp_path / "site" / "demo" / "k.fatbin").is_file()
