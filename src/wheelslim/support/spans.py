"""Bounds-checked views of files, so that no library has to be held in memory."""

from __future__ import annotations

import hashlib
import os
import struct
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeAlias

from blake3 import blake3

from wheelslim.errors import MalformedError

CHUNK = 2**20
_READ_BYTES = os.O_RDONLY | getattr(os, "O_BINARY", 0)  # Windows would read text otherwise
Reader = Callable[[], Iterator[bytes]]  # each call streams the same content again, in chunks


class Readable(Protocol):
    """Anything that a `Span` can read bytes from."""

    def read(self, offset: int, size: int) -> bytes:
        """Return `size` bytes at `offset`, or fewer at the end of the data."""


@dataclass(frozen=True)
class NamedFile:
    """A file that is opened anew for each read, so that it keeps no file descriptor open."""

    path: Path

    def read(self, offset: int, size: int) -> bytes:
        # A file object would make twice as many system calls, and each one gives up the GIL.
        descriptor = os.open(self.path, _READ_BYTES)
        try:
            os.lseek(descriptor, offset, os.SEEK_SET)
            data = os.read(descriptor, size)
            while len(data) < size and (more := os.read(descriptor, size - len(data))):
                data += more
            return data
        finally:
            os.close(descriptor)


class OpenFile:
    """An open file that threads share. It still reads the old content if its path is replaced."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.lock = threading.Lock()

    def read(self, offset: int, size: int) -> bytes:
        with self.lock:
            self.file.seek(offset)
            return self.file.read(size)

    def __reduce__(self) -> tuple[Any, ...]:
        return NamedFile, (Path(self.file.name).absolute(),)  # a worker has to open it itself


@dataclass(frozen=True)
class _Memory:
    data: bytes

    def read(self, offset: int, size: int) -> bytes:
        return self.data[offset : offset + size]


class _Zeros:
    def read(self, offset: int, size: int) -> bytes:
        return bytes(size)


class _Chain:
    """Several spans that read as one, end to end."""

    def __init__(self, parts: Sequence[Span]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]

    def read(self, offset: int, size: int) -> bytes:
        end = offset + size
        first = bisect_right(self._starts, offset) - 1
        last = bisect_left(self._starts, end)
        found = []
        for part, start in zip(self._parts[first:last], self._starts[first:last], strict=True):
            inside = max(offset, start)
            found.append(part.peek(inside - start, end - inside))
        return b"".join(found)


@dataclass(frozen=True, slots=True)
class Span:
    """A range of bytes in a file or in memory, which is read only on demand.

    Positions count from the start of the span. Reading outside it raises MalformedError.
    """

    source: Readable
    offset: int
    size: int

    @classmethod
    def of_file(cls, path: Path) -> Span:
        """Return a span of the whole file at `path`."""
        return cls(NamedFile(path), 0, path.stat().st_size)

    @classmethod
    def of_bytes(cls, data: bytes) -> Span:
        """Return a span of bytes that are in memory."""
        return cls(_Memory(data), 0, len(data))

    @classmethod
    def of_zeros(cls, size: int) -> Span:
        """Return a span of `size` zero bytes, which takes no memory."""
        return cls(_Zeros(), 0, size)

    @classmethod
    def of_parts(cls, parts: Sequence[Span]) -> Span:
        """Return a span that reads as `parts` end to end."""
        return parts[0] if len(parts) == 1 else cls(_Chain(parts), 0, total_size(parts))

    def __len__(self) -> int:
        return self.size

    def __reduce__(self) -> tuple[Any, ...]:
        return Span, (self.source, self.offset, self.size)  # much quicker than a dataclass's own

    def part(self, start: int, size: int | None = None) -> Span:
        """Return the span of `size` bytes at `start`, or of all the rest if `size` is None."""
        size = self.size - start if size is None else size
        if start < 0 or size < 0 or start + size > self.size:
            raise MalformedError(
                f"a range of {abs(size):,} bytes reaches past the end of the data",
                offset=self.offset + start,
            )
        return Span(self.source, self.offset + start, size)

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """Read exactly `size` bytes at `start`, or all the rest if `size` is None."""
        part = self.part(start, size)
        data = self.source.read(part.offset, part.size)
        if len(data) != part.size:
            raise MalformedError("the file ends early", offset=part.offset + len(data))
        return data

    def peek(self, start: int, size: int) -> bytes:
        """Read up to `size` bytes at `start`. The result is shorter if the span ends sooner."""
        return self.read(start, min(size, self.size - start)) if start < self.size else b""

    def unpack(self, layout: struct.Struct, start: int = 0) -> tuple[Any, ...]:
        """Read one record at `start`, and return its fields."""
        return layout.unpack(self.read(start, layout.size))

    def chunks(self, size: int = CHUNK) -> Iterator[bytes]:
        """Yield the content in chunks of at most `size` bytes."""
        for start in range(0, self.size, size):
            yield self.peek(start, size)

    def find_all(self, needle: bytes) -> Iterator[int]:
        """Yield each position at which `needle` occurs."""
        for start in range(0, self.size, CHUNK):
            data = self.peek(start, CHUNK + len(needle) - 1)
            position = data.find(needle)
            while position >= 0:
                yield start + position
                position = data.find(needle, position + 1)

    def skip_zeros(self, start: int = 0) -> int:
        """Return the position of the first non-zero byte from `start` on, or the span's size."""
        step = 4096
        while data := self.peek(start, step):
            if data != bytes(len(data)):
                return start + len(data) - len(data.lstrip(b"\0"))
            start += len(data)
            step = min(step * 4, CHUNK)
        return self.size

    def is_zero(self) -> bool:
        """Return whether every byte is zero."""
        return self.skip_zeros() == self.size

    def digest(self, algorithm: str = "sha256") -> bytes:
        """Return the content's hash by a `hashlib` algorithm, for formats that require one."""
        state = hashlib.new(algorithm, usedforsecurity=False)
        for chunk in self.chunks():
            state.update(chunk)
        return state.digest()

    def fingerprint(self) -> bytes:
        """Return the content's BLAKE3 hash, a fast and safe way to recognise equal content."""
        state = blake3()
        for chunk in self.chunks():
            state.update(chunk)
        return state.digest()

    def equals(self, other: Span) -> bool:
        """Return whether both spans have the same content."""
        pairs = zip(self.chunks(), other.chunks(), strict=True)
        return self.size == other.size and all(mine == theirs for mine, theirs in pairs)


# A file under construction is a list of pieces: new bytes, or views of existing ones.
Piece: TypeAlias = "bytes | Span"


def total_size(pieces: Iterable[Piece]) -> int:
    """Return the number of bytes in all `pieces` together."""
    return sum(map(len, pieces))


def digest_with(job: tuple[Span, str]) -> bytes:
    """Hash a (span, algorithm name) pair. This is `Span.digest` in a form for `Workers.map`."""
    data, algorithm = job
    return data.digest(algorithm)


def joined(pieces: Iterable[Piece]) -> Span:
    """Return one span that reads as `pieces` end to end."""
    return Span.of_parts([p if isinstance(p, Span) else Span.of_bytes(p) for p in pieces])


def stream(pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Yield the bytes of `pieces` in order, reading spans a chunk at a time."""
    for piece in pieces:
        if isinstance(piece, Span):
            yield from piece.chunks()
        else:
            yield piece


def write_file(path: Path, chunks: Iterable[bytes]) -> Span:
    """Write `chunks` to `path`, and return a span of the new file."""
    with path.open("wb") as file:
        file.writelines(chunks)
    return Span.of_file(path)


def align_up(value: int, alignment: int) -> int:
    """Round `value` up to a multiple of `alignment`. An alignment of 0 counts as 1."""
    return value + -value % max(alignment, 1)


def gaps(taken: Iterable[tuple[int, int]], start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the (start, end) ranges between `start` and `end` that no range in `taken` covers."""
    for low, high in sorted(taken):
        if high > low:
            if min(low, end) > start:
                yield start, min(low, end)
            start = max(start, high)
    if start < end:
        yield start, end
