"""Check a wheel against PyPI's rules for zip files, by reading its records directly."""

from __future__ import annotations

import re
import struct
from collections.abc import Generator, Iterator
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.support.spans import Span
from wheelslim.support.zip_records import (
    CENTRAL,
    DESCRIPTOR_FLAG,
    END,
    END64,
    END64_LOCATOR,
    LOCAL,
    MAX_32,
    ZIP64_EXTRA,
    DirectoryRow,
    LocalHeader,
)

# PyPI takes a wheel for a zip bomb if it unpacks to more than this size, at more than this ratio.
_BOMB_SIZE = 64 * 2**20
_BOMB_RATIO = 50
_STORED, _DEFLATED = 0, 8
_END64_REST = END64.size - 12  # the size that the record states leaves out its first two fields
_ZIP64_EXTRA_SIZES = (0, 8, 16, 24, 28)
_UNICODE_PATH_EXTRA = 0x7075
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f\x7f]")


class Violation(NamedTuple):
    """One of PyPI's zip rules that a wheel breaks."""

    member: str | None  # None if the fault is in the archive as a whole
    rule: str  # what is wrong, as in "it has a comment"


class _Entry(NamedTuple):
    """The fields on which a member's local header and its central directory row must agree."""

    method: int
    crc: int
    size: int
    zipped: int
    offset: int


class _Directory(NamedTuple):
    """The central directory's row count, size and offset, ordered as in a zip's end records."""

    row_count: int
    size: int
    offset: int


def bomb_shortfall(zipped: int, unpacked: int) -> int:
    """Return how many bytes a wheel must grow so that PyPI does not refuse it as a zip bomb.

    The result is 0 if PyPI accepts this ratio of unpacked to zipped size.
    """
    if unpacked <= _BOMB_SIZE:
        return 0
    smallest_accepted = (unpacked + _BOMB_RATIO - 1) // _BOMB_RATIO
    return max(0, smallest_accepted - zipped)


def zip_violations(data: Span) -> list[Violation]:
    """Return each of PyPI's rules that this zip file breaks. An empty list means none."""
    found: list[Violation] = []
    try:
        found.extend(_walk(data))
    except (MalformedError, struct.error):
        found.append(Violation(None, "a zip record is cut short"))
    return found


def _walk(data: Span) -> Iterator[Violation]:
    """Check the members, the central directory and the end records, in the file's order."""
    entries: dict[bytes, _Entry] = {}
    directory_start = yield from _check_members(data, entries)
    if directory_start is not None:
        directory = yield from _check_directory(data, directory_start, entries)
        yield from _check_end(data, directory)


def _check_members(
    data: Span, entries: dict[bytes, _Entry]
) -> Generator[Violation, None, int | None]:
    """Check each local header, and add it to `entries`.

    Returns the offset after the last member, or None if a member's size cannot be read.
    """
    position = 0
    while data.peek(position, 4) == b"PK\3\4":
        header = LocalHeader._make(data.unpack(LOCAL, position))
        tail = data.read(position + LOCAL.size, header.name_size + header.extra_size)
        raw_name = tail[: header.name_size]
        name = raw_name.decode("utf-8", "replace")
        if header.flags & DESCRIPTOR_FLAG:
            yield Violation(name, "it has a data descriptor")
            return None
        if name.encode() != raw_name or _CONTROL_CHARACTER.search(raw_name):
            yield Violation(name, "its name is not UTF-8, or holds a control character")
        if header.method not in (_STORED, _DEFLATED):
            yield Violation(name, "it is neither stored nor deflated")
        if raw_name in entries:
            yield Violation(name, "its name occurs twice")
        sizes = _widened(tail[header.name_size :], header.size, header.zipped_size)
        if sizes is None:
            yield Violation(name, "the extra fields in its zip header are malformed or repeated")
            return None
        size, zipped_size = sizes
        entries[raw_name] = _Entry(header.method, header.crc, size, zipped_size, position)
        position += LOCAL.size + len(tail) + zipped_size
    return position


def _check_directory(
    data: Span, start: int, entries: dict[bytes, _Entry]
) -> Generator[Violation, None, _Directory]:
    """Check that the central directory lists exactly `entries`, and return its extent."""
    position = start
    count = 0
    while data.peek(position, 4) == b"PK\1\2":
        row = DirectoryRow._make(data.unpack(CENTRAL, position))
        tail = data.read(position + CENTRAL.size, row.name_size + row.extra_size)
        raw_name = tail[: row.name_size]
        name = raw_name.decode("utf-8", "replace")
        if row.comment_size:
            yield Violation(name, "it has a comment")
        wide = _widened(tail[row.name_size :], row.size, row.zipped_size, row.offset)
        if not wide or entries.pop(raw_name, None) != (row.method, row.crc, *wide):
            yield Violation(name, "its local and central headers disagree")
        position += CENTRAL.size + len(tail) + row.comment_size
        count += 1
    if count and entries:
        yield Violation(None, "a member is missing from the central directory")
    return _Directory(count, position - start, start)


def _check_end(data: Span, directory: _Directory) -> Iterator[Violation]:
    """Check the zip's end records.

    They must come directly after the central directory, and state its row count, size and offset
    correctly. No bytes may come after them.
    """
    position = directory.offset + directory.size
    claimed = None
    if data.peek(position, 4) == b"PK\6\6":
        _, size, *fields = data.unpack(END64, position)
        signature, _, points_at, _ = data.unpack(END64_LOCATOR, position + END64.size)
        if (size, signature, points_at) != (_END64_REST, b"PK\6\7", position):
            yield Violation(None, "its ZIP64 end records are malformed")
        claimed = tuple(fields[-3:])
        position += END64.size + END64_LOCATOR.size
    if data.peek(position, 4) != b"PK\5\6":
        yield Violation(None, "it has extra bytes before or between its zip records")
        return
    *_, on_this_disk, count, size, offset, comment_size = data.unpack(END, position)
    if (claimed or (count, size, offset)) != directory or on_this_disk != count:
        yield Violation(None, "its end record disagrees with its central directory")
    if position + END.size + comment_size != len(data):
        yield Violation(None, "bytes follow its last zip record")


def _widened(extra: bytes, *values: int) -> tuple[int, ...] | None:
    """Return `values`, with each 0xFFFFFFFF replaced by its 64-bit value from the ZIP64 field.

    `extra` is the header's block of extra fields. Returns None if that block is malformed.
    """
    if not extra and MAX_32 not in values:
        return values
    fields: dict[int, bytes] = {}
    while extra:
        kind, size = struct.unpack("<HH", extra[:4].ljust(4, b"\xff"))
        if len(extra) < 4 + size or (kind in fields and kind in (ZIP64_EXTRA, _UNICODE_PATH_EXTRA)):
            return None
        fields[kind] = extra[4 : 4 + size]
        extra = extra[4 + size :]
    wide = fields.get(ZIP64_EXTRA, b"")
    if len(wide) not in _ZIP64_EXTRA_SIZES or len(wide) < 8 * values.count(MAX_32):
        return None
    numbers = iter(struct.unpack_from(f"<{len(wide) // 8}Q", wide))
    return tuple(next(numbers) if value == MAX_32 else value for value in values)
