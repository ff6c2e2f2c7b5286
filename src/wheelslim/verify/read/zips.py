"""A zip file that many threads can read, through the standard library."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING

from wheelslim.support.spans import CHUNK, Span
from wheelslim.support.zip_records import LOCAL, UTF8_FLAG, LocalHeader

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class _SpanFile(io.RawIOBase):
    """A span as a file with a position of its own."""

    def __init__(self, data: Span) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("a seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self._data.peek(self._position, len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


class Zip:
    """Threads that share a `ZipFile` corrupt its state, so each read borrows one for itself."""

    def __init__(self, data: Span) -> None:
        self.data = data
        first = self._open()
        self.rows = first.infolist()
        self.members = {_name(row): row for row in self.rows}
        self._idle = [first]

    def _open(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(io.BufferedReader(_SpanFile(self.data)))

    @contextmanager
    def _member(self, name: str) -> Iterator[IO[bytes]]:
        try:
            archive = self._idle.pop()
        except IndexError:
            archive = self._open()
        with archive.open(self.members[name]) as member:
            yield member
        self._idle.append(archive)

    def chunks(self, name: str) -> Iterator[bytes]:
        """A member's content. Its CRC is checked by the time this ends."""
        with self._member(name) as member:
            while chunk := member.read(CHUNK):
                yield chunk

    def head(self, name: str) -> bytes:
        """A member's first bytes."""
        with self._member(name) as member:
            return member.read(16)

    def read(self, name: str) -> bytes:
        """A small member's content."""
        return b"".join(self.chunks(name))

    def zipped(self, row: zipfile.ZipInfo) -> Span:
        """A member's bytes as they lie in the zip."""
        header = LocalHeader._make(self.data.unpack(LOCAL, row.header_offset))
        start = row.header_offset + LOCAL.size + header.name_size + header.extra_size
        return self.data.part(start, row.compress_size)


def _name(row: zipfile.ZipInfo) -> str:
    """Some tools write UTF-8 without saying so."""
    encoding = "utf-8" if row.flag_bits & UTF8_FLAG else "cp437"
    with suppress(UnicodeDecodeError):
        return row.orig_filename.encode(encoding).decode()
    return row.orig_filename
