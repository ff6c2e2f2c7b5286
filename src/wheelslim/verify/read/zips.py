"""A zip file that many threads can read, as strictly as the strictest installer does."""

from __future__ import annotations

import io
import threading
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from zlib_ng import zlib_ng

from wheelslim.errors import VerificationError
from wheelslim.support.spans import CHUNK, Span
from wheelslim.support.zip_records import LOCAL, UTF8_FLAG, LocalHeader

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_STEP = 2**16  # of zipped bytes; what is left of them is copied after each chunk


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
    """`zipfile` reads the directory. It would not notice a deflate stream that never ends."""

    def __init__(self, data: Span) -> None:
        self.data = data
        self._archive = zipfile.ZipFile(io.BufferedReader(_SpanFile(data)))
        self._lock = threading.Lock()  # threads that share a `ZipFile` corrupt its state
        self.rows = self._archive.infolist()
        self.members = {_name(row): row for row in self.rows}
        self.unended: set[str] = set()  # members read so far whose stream ends early, late or never

    def chunks(self, name: str) -> Iterator[bytes]:
        """A member's content. Its size and CRC are checked by the time this ends."""
        row, size, crc = self.members[name], 0, 0
        if row.compress_type == zipfile.ZIP_STORED:
            content = self.zipped(row).chunks()
        elif row.compress_type == zipfile.ZIP_DEFLATED:
            content = self._inflated(name)
        else:
            content = self._unpacked_by_zipfile(row)
        for chunk in content:
            size, crc = size + len(chunk), zlib_ng.crc32(chunk, crc)
            if size > row.file_size:
                break
            yield chunk
        if (size, crc) != (row.file_size, row.CRC):
            raise VerificationError("it does not read back: its size or CRC is wrong", member=name)

    def _inflated(self, name: str) -> Iterator[bytes]:
        inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
        for pending in self.zipped(self.members[name]).chunks(_STEP):
            if inflater.eof:
                self.unended.add(name)
                return
            while chunk := inflater.decompress(pending, CHUNK):
                yield chunk
                if inflater.eof:
                    break
                pending = inflater.unconsumed_tail
        if inflater.unused_data or not inflater.eof:
            self.unended.add(name)

    def _unpacked_by_zipfile(self, row: zipfile.ZipInfo) -> Iterator[bytes]:
        with self._lock:
            member = self._archive.open(row)
        while True:
            with self._lock:
                if not (chunk := member.read(CHUNK)):
                    member.close()
                    return
            yield chunk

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
