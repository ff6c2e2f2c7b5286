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
Reader = Callable[[], Iterator[bytes]]  # gives some content from its start, in chunks


class Readable(Protocol):
    def read(self, offset: int, size: int) -> bytes: ...


@dataclass(frozen=True)
class NamedFile:
    """Opened for each read, so a wheel's thousands of libraries cost no descriptors."""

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
    """One handle that threads share. It stays the same file if its name is taken over."""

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
    """Spans that follow one another."""

    def __init__(self, parts: Sequence[Span]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(map(len, parts))]

    def read(self, offset: int, size: int) -> bytes:
        found, end = [], offset + size
        first, last = bisect_right(self._starts, offset) - 1, bisect_left(self._starts, end)
        for part, start in zip(self._parts[first:last], self._starts[first:last], strict=True):
            inside = max(offset, start)
            found.append(part.peek(inside - start, end - inside))
        return b"".join(found)


@dataclass(frozen=True, slots=True)
class Span:
    source: Readable
    offset: int
    size: int

    @classmethod
    def of_file(cls, path: Path) -> Span:
        return cls(NamedFile(path), 0, path.stat().st_size)

    @classmethod
    def of_bytes(cls, data: bytes) -> Span:
        return cls(_Memory(data), 0, len(data))

    @classmethod
    def of_zeros(cls, size: int) -> Span:
        return cls(_Zeros(), 0, size)

    @classmethod
    def of_parts(cls, parts: Sequence[Span]) -> Span:
        return parts[0] if len(parts) == 1 else cls(_Chain(parts), 0, total_size(parts))

    def __len__(self) -> int:
        return self.size

    def __reduce__(self) -> tuple[Any, ...]:
        return Span, (self.source, self.offset, self.size)  # much quicker than a dataclass's own

    def part(self, start: int, size: int | None = None) -> Span:
        size = self.size - start if size is None else size
        if start < 0 or size < 0 or start + size > self.size:
            raise MalformedError(
                f"{abs(size):,} bytes are claimed past the end of the data",
                offset=self.offset + start,
            )
        return Span(self.source, self.offset + start, size)

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        part = self.part(start, size)
        data = self.source.read(part.offset, part.size)
        if len(data) != part.size:
            raise MalformedError("the file ends early", offset=part.offset + len(data))
        return data

    def peek(self, start: int, size: int) -> bytes:
        """Read up to `size` bytes."""
        return self.read(start, min(size, self.size - start)) if start < self.size else b""

    def unpack(self, layout: struct.Struct, start: int = 0) -> tuple[Any, ...]:
        return layout.unpack(self.read(start, layout.size))

    def chunks(self, size: int = CHUNK) -> Iterator[bytes]:
        for start in range(0, self.size, size):
            yield self.peek(start, size)

    def find_all(self, needle: bytes) -> Iterator[int]:
        for start in range(0, self.size, CHUNK):
            data = self.peek(start, CHUNK + len(needle) - 1)
            position = data.find(needle)
            while position >= 0:
                yield start + position
                position = data.find(needle, position + 1)

    def skip_zeros(self, start: int = 0) -> int:
        """The position of the first byte from `start` that is not zero, or the size."""
        step = 4096
        while data := self.peek(start, step):
            if data != bytes(len(data)):
                return start + len(data) - len(data.lstrip(b"\0"))
            start += len(data)
            step = min(step * 4, CHUNK)
        return self.size

    def is_zero(self) -> bool:
        return self.skip_zeros() == self.size

    def digest(self, algorithm: str = "sha256") -> bytes:
        """Hash the bytes with the algorithm that some format or record asks for."""
        state = hashlib.new(algorithm, usedforsecurity=False)
        for chunk in self.chunks():
            state.update(chunk)
        return state.digest()

    def fingerprint(self) -> bytes:
        """Hash the bytes to tell equal ones. BLAKE3 is as safe as SHA-256, and much faster."""
        state = blake3()
        for chunk in self.chunks():
            state.update(chunk)
        return state.digest()

    def equals(self, other: Span) -> bool:
        pairs = zip(self.chunks(), other.chunks(), strict=True)
        return self.size == other.size and all(mine == theirs for mine, theirs in pairs)


# A file under construction is a list of pieces: new bytes, or views of existing ones.
Piece: TypeAlias = "bytes | Span"


def total_size(pieces: Iterable[Piece]) -> int:
    return sum(map(len, pieces))


def digest_with(job: tuple[Span, str]) -> bytes:
    """The digest of some bytes by the named algorithm, as a task for a worker."""
    data, algorithm = job
    return data.digest(algorithm)


def joined(pieces: Iterable[Piece]) -> Span:
    return Span.of_parts([p if isinstance(p, Span) else Span.of_bytes(p) for p in pieces])


def stream(pieces: Iterable[Piece]) -> Iterator[bytes]:
    for piece in pieces:
        if isinstance(piece, Span):
            yield from piece.chunks()
        else:
            yield piece


def write_file(path: Path, chunks: Iterable[bytes]) -> Span:
    with path.open("wb") as file:
        file.writelines(chunks)
    return Span.of_file(path)


def align_up(value: int, alignment: int) -> int:
    return value + -value % max(alignment, 1)


def gaps(taken: Iterable[tuple[int, int]], start: int, end: int) -> Iterator[tuple[int, int]]:
    """The (start, end) ranges within `start` to `end` that none of `taken` covers."""
    for low, high in sorted(taken):
        if high > low:
            if min(low, end) > start:
                yield start, min(low, end)
            start = max(start, high)
    if start < end:
        yield start, end
