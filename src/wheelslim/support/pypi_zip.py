"""What PyPI demands of a wheel's zip, checked on the bytes and without a zip library."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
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

_BOMB_SIZE, _BOMB_RATIO = 64 * 2**20, 50
_UNICODE_PATH_EXTRA = 0x7075
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x1f\x7f]")


class Violation(NamedTuple):
    member: str | None
    rule: str


class _Entry(NamedTuple):
    method: int
    crc: int
    size: int
    zipped: int
    offset: int


def bomb_shortfall(zipped: int, unpacked: int) -> int:
    """By how many bytes a wheel is too small for PyPI to believe what it unpacks to."""
    return max(0, -(-unpacked // _BOMB_RATIO) - zipped) if unpacked > _BOMB_SIZE else 0


def zip_violations(data: Span) -> list[Violation]:
    """Each rule that a zip file breaks."""
    found: list[Violation] = []
    try:
        found.extend(_walk(data))
    except (MalformedError, struct.error):
        found.append(Violation(None, "a zip record is cut short"))
    return found


def _walk(data: Span) -> Iterator[Violation]:
    position, entries = 0, {}
    while data.peek(position, 4) == b"PK\3\4":
        header = LocalHeader._make(data.unpack(LOCAL, position))
        tail = data.read(position + LOCAL.size, header.name_size + header.extra_size)
        raw_name = tail[: header.name_size]
        name = raw_name.decode("utf-8", "replace")
        if header.flags & DESCRIPTOR_FLAG:
            yield Violation(name, "it has a data descriptor")
            return
        if name.encode() != raw_name or _CONTROL_CHARACTER.search(raw_name):
            yield Violation(name, "its name is not UTF-8, or holds a control character")
        if header.method not in (0, 8):
            yield Violation(name, "it is neither stored nor deflated")
        if raw_name in entries:
            yield Violation(name, "its name occurs twice")
        if (sizes := _widened(tail[header.name_size :], header.size, header.zipped_size)) is None:
            yield Violation(name, "its extra fields are malformed or repeated")
            return
        entries[raw_name] = _Entry(header.method, header.crc, sizes[0], sizes[1], position)
        position += LOCAL.size + len(tail) + sizes[1]

    start, count = position, 0
    while data.peek(position, 4) == b"PK\1\2":
        row = DirectoryRow._make(data.unpack(CENTRAL, position))
        tail = data.read(position + CENTRAL.size, row.name_size + row.extra_size)
        raw_name, extra = tail[: row.name_size], tail[row.name_size :]
        name = raw_name.decode("utf-8", "replace")
        if row.comment_size:
            yield Violation(name, "it has a comment")
        wide = _widened(extra, row.size, row.zipped_size, row.offset)
        if not wide or entries.pop(raw_name, None) != (row.method, row.crc, *wide):
            yield Violation(name, "its local and central headers disagree")
        position += CENTRAL.size + len(tail) + row.comment_size
        count += 1
    if count and entries:
        yield Violation(None, "a member is missing from the central directory")
    yield from _check_end(data, position, (count, position - start, start))


def _check_end(data: Span, position: int, directory: tuple[int, int, int]) -> Iterator[Violation]:
    claimed = None
    if data.peek(position, 4) == b"PK\6\6":
        _, size, *fields = data.unpack(END64, position)
        signature, _, points_at, _ = data.unpack(END64_LOCATOR, position + END64.size)
        if (size, signature, points_at) != (44, b"PK\6\7", position):
            yield Violation(None, "its ZIP64 end records are malformed")
        claimed = tuple(fields[-3:])
        position += END64.size + END64_LOCATOR.size
    if data.peek(position, 4) != b"PK\5\6":
        yield Violation(None, "bytes lie before or between its zip records")
        return
    *_, on_this_disk, count, size, offset, comment_size = data.unpack(END, position)
    if (claimed or (count, size, offset)) != directory or on_this_disk != count:
        yield Violation(None, "its end record disagrees with its central directory")
    if position + END.size + comment_size != len(data):
        yield Violation(None, "bytes follow its last zip record")


def _widened(extra: bytes, *values: int) -> tuple[int, ...] | None:
    """Replace the values that overflowed with those of the ZIP64 extra. None if malformed."""
    if not extra and MAX_32 not in values:
        return values
    fields: dict[int, bytes] = {}
    while extra:
        kind, size = struct.unpack("<HH", extra[:4].ljust(4, b"\xff"))
        if len(extra) < 4 + size or (kind in fields and kind in (ZIP64_EXTRA, _UNICODE_PATH_EXTRA)):
            return None
        fields[kind], extra = extra[4 : 4 + size], extra[4 + size :]
    wide = fields.get(ZIP64_EXTRA, b"")
    if len(wide) not in (0, 8, 16, 24, 28) or len(wide) < 8 * values.count(MAX_32):
        return None
    numbers = iter(struct.unpack_from(f"<{len(wide) // 8}Q", wide))
    return tuple(next(numbers) if value == MAX_32 else value for value in values)
