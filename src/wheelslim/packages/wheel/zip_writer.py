"""Write a zip file from members that are already compressed. Equal input gives equal bytes."""

from __future__ import annotations

import os
import struct
import time
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from wheelslim.errors import InputError
from wheelslim.packages.base import Content
from wheelslim.packages.wheel.archive import Member
from wheelslim.packages.wheel.deflater import padded
from wheelslim.support import pypi_zip
from wheelslim.support.spans import Piece, Span, total_size
from wheelslim.support.zip_records import (
    CENTRAL,
    END,
    END64,
    END64_LOCATOR,
    LOCAL,
    MAX_16,
    MAX_32,
    UTF8_FLAG,
    ZIP64_EXTRA,
)

DateTime = tuple[int, int, int, int, int, int]
# A zip file can hold dates from 1980 to 2107. These are the two ends, as Unix times.
_FIRST_SECOND = 315532800
_LAST_SECOND = 4354819198
# The version of the zip format that a reader needs: 2.0 for deflate, and 4.5 for ZIP64.
_DEFLATE_VERSION = 20
_ZIP64_VERSION = 45
_END64_SIZE = 44  # the size that the ZIP64 end record states, which omits its first two fields


def source_date() -> DateTime | None:
    """Return the date in SOURCE_DATE_EPOCH, clamped to what a zip can hold, or None if unset."""
    text = os.environ.get("SOURCE_DATE_EPOCH", "").strip()
    if not text:
        return None
    try:
        seconds = int(text)
    except ValueError as error:
        raise InputError(
            f"SOURCE_DATE_EPOCH is {text!r}, but must be a whole number of seconds since 1970"
        ) from error
    return time.gmtime(min(max(seconds, _FIRST_SECOND), _LAST_SECOND))[:6]


def zip_pieces(members: Collection[Member], date_time: DateTime | None = None) -> list[Piece]:
    """Return the bytes of a zip file with these members, as a list of pieces to write in order.

    `date_time`, if given, replaces the date of every member.
    """
    pieces: list[Piece] = []
    rows = []
    position = 0
    for member in members:
        local_header, row = _headers(member, position, date_time or member.date_time)
        pieces += (local_header, member.data)
        rows.append(row)
        position += len(local_header) + len(member.data)
    directory = b"".join(rows)
    return [*pieces, directory, *_end_records(len(members), position, len(directory))]


def _headers(member: Member, offset: int, date_time: DateTime) -> tuple[bytes, bytes]:
    """Return the local header and the central directory entry of a member written at `offset`."""
    name = member.name.encode()
    # A value that does not fit its 32-bit field goes into a ZIP64 extra field instead.
    if max(member.size, len(member.data)) >= MAX_32:
        sizes = (MAX_32, MAX_32)
        zip64_values = [member.size, len(member.data)]
    else:
        sizes = (len(member.data), member.size)
        zip64_values = []
    local_extra = _zip64_extra(zip64_values)
    if offset >= MAX_32:
        zip64_values.append(offset)
    central_extra = _zip64_extra(zip64_values)

    version = _ZIP64_VERSION if zip64_values else _DEFLATE_VERSION
    flags = 0 if name.isascii() else UTF8_FLAG
    dos_time, dos_date = _dos_time_and_date(date_time)
    common = (version, flags, member.method, dos_time, dos_date, member.crc, *sizes, len(name))
    local = LOCAL.pack(b"PK\3\4", *common, len(local_extra))
    central = CENTRAL.pack(
        b"PK\1\2",
        member.system << 8 | version,
        *common,
        len(central_extra),
        0,  # the length of the comment
        0,  # the disk number
        0,  # the internal attributes
        member.attributes,
        min(offset, MAX_32),
    )
    return local + name + local_extra, central + name + central_extra


def _zip64_extra(values: Sequence[int]) -> bytes:
    """Return a ZIP64 extra field that holds these 64-bit values, or b"" if there are none."""
    if not values:
        return b""
    return struct.pack(f"<HH{len(values)}Q", ZIP64_EXTRA, 8 * len(values), *values)


def _dos_time_and_date(date_time: DateTime) -> tuple[int, int]:
    year, month, day, hour, minute, second = date_time
    return hour << 11 | minute << 5 | second // 2, (year - 1980) << 9 | month << 5 | day


def _end_records(count: int, offset: int, size: int) -> Iterator[bytes]:
    """Yield the records that end a zip. The arguments all refer to its central directory."""
    if count >= MAX_16 or max(offset, size) >= MAX_32:
        versions = (_ZIP64_VERSION, _ZIP64_VERSION)
        yield END64.pack(b"PK\6\6", _END64_SIZE, *versions, 0, 0, count, count, size, offset)
        yield END64_LOCATOR.pack(b"PK\6\7", 0, offset + size, 1)
    count = min(count, MAX_16)
    yield END.pack(b"PK\5\6", 0, 0, count, count, min(size, MAX_32), min(offset, MAX_32), 0)


def with_content(member: Member, content: Content, deflated: Span) -> Member:
    """Return a copy of a zip entry that holds `content`, whose deflate stream is `deflated`.

    The content is stored uncompressed unless the deflate stream is smaller.
    """
    stored = len(content.data) <= len(deflated)
    return replace(
        member,
        method=zipfile.ZIP_STORED if stored else zipfile.ZIP_DEFLATED,
        crc=content.crc,
        size=len(content.data),
        data=content.data if stored else deflated,
    )


def padded_against_bomb_rule(members: Mapping[str, Member]) -> dict[str, Member]:
    """Return the members, padding the largest one if PyPI would refuse the wheel as a zip bomb.

    PyPI refuses a large wheel that compresses too well. A slimmed wheel can do so if its dropped
    GPU code had to be overwritten with zeros instead of being cut out.
    """
    result = dict(members)
    zipped_size = total_size(zip_pieces(members.values()))
    unpacked_size = sum(member.size for member in members.values())
    shortfall = pypi_zip.bomb_shortfall(zipped_size, unpacked_size)
    if shortfall:
        deflated = (name for name in members if members[name].method == zipfile.ZIP_DEFLATED)
        largest = max(deflated, key=lambda name: members[name].size)
        result[largest] = replace(members[largest], data=padded(members[largest].data, shortfall))
    return result
