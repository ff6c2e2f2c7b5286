"""Read a zip file from many threads, as strictly as the strictest installer does."""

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

_STEP = 2**16  # zipped bytes fed at a time; small, since zlib copies the unused rest each time


class _SpanFile(io.RawIOBase):
    """A read-only file object over a `Span`, for `zipfile` to read."""

    def __init__(self, data: Span) -> None:
        self._data = data
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: len(self._data)}
        position = origins[whence] + offset
        if position < 0:
            raise OSError("a zip record points before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = self._data.peek(self._position, len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


class Zip:
    """A zip file whose members can be read by several threads at once.

    `zipfile` reads the central directory. Deflated members are inflated here, because `zipfile`
    would not notice a deflate stream that ends early, late or never.
    """

    def __init__(self, data: Span) -> None:
        self.data = data
        self._archive = zipfile.ZipFile(io.BufferedReader(_SpanFile(data)))
        self._lock = threading.Lock()  # threads that share a `ZipFile` corrupt its state
        self.rows = self._archive.infolist()
        self.members = {_name(row): row for row in self.rows}
        # The members read so far whose deflate stream does not end exactly with their bytes.
        self.unended: set[str] = set()

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yield a member's content in chunks. Raises at the end if its size or CRC is wrong."""
        row = self.members[name]
        if row.compress_type == zipfile.ZIP_STORED:
            content = self.zipped(row).chunks()
        elif row.compress_type == zipfile.ZIP_DEFLATED:
            content = self._inflated(name)
        else:
            content = self._unpacked_by_zipfile(row)
        size = crc = 0
        for chunk in content:
            size += len(chunk)
            crc = zlib_ng.crc32(chunk, crc)
            if size > row.file_size:
                break
            yield chunk
        if (size, crc) != (row.file_size, row.CRC):
            message = "this member is damaged in the zip: its size or CRC is wrong"
            raise VerificationError(message, member=name)

    def _inflated(self, name: str) -> Iterator[bytes]:
        """Yield a deflated member's content.

        If the deflate stream does not end exactly where the data ends, add the name to `unended`.
        """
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
        """Return a member's whole content. Use `chunks` for large members."""
        return b"".join(self.chunks(name))

    def zipped(self, row: zipfile.ZipInfo) -> Span:
        """Return a member's bytes as they are stored in the zip, still compressed."""
        header = LocalHeader._make(self.data.unpack(LOCAL, row.header_offset))
        start = row.header_offset + LOCAL.size + header.name_size + header.extra_size
        return self.data.part(start, row.compress_size)


def _name(row: zipfile.ZipInfo) -> str:
    """Return a member's name, decoded as UTF-8 if possible. Some tools omit the UTF-8 flag."""
    encoding = "utf-8" if row.flag_bits & UTF8_FLAG else "cp437"
    with suppress(UnicodeDecodeError):
        return row.orig_filename.encode(encoding).decode()
    return row.orig_filename
