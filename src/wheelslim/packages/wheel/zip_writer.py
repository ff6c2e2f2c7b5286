"""The one zip writer. It takes members that are already compressed, and is deterministic."""

from __future__ import annotations

import os
import struct
import time
import zipfile
from collections.abc import Collection, Mapping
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
_FIRST_SECOND, _LAST_SECOND = 315532800, 4354819198  # a zip's dates span 1980 to 2107


def source_date() -> DateTime | None:
    if not (text := os.environ.get("SOURCE_DATE_EPOCH", "").strip()):
        return None
    try:
        return time.gmtime(min(max(int(text), _FIRST_SECOND), _LAST_SECOND))[:6]
    except ValueError as error:
        raise InputError(f"SOURCE_DATE_EPOCH is {text!r}, not a number of seconds") from error


def _extra(*values: int) -> bytes:
    return (
        struct.pack(f"<HH{len(values)}Q", ZIP64_EXTRA, 8 * len(values), *values) if values else b""
    )


def zip_pieces(members: Collection[Member], date_time: DateTime | None = None) -> list[Piece]:
    """The zip file that holds these entries, dated as they are unless `date_time` is given."""
    pieces: list[Piece] = []
    directory, position = [], 0
    for member in members:
        name = member.name.encode()
        year, month, day, hour, minute, second = date_time or member.date_time
        large = max(member.size, len(member.data)) >= MAX_32
        sizes = (member.size, len(member.data)) if large else ()
        far = (position,) if position >= MAX_32 else ()
        version = 45 if large or far else 20
        shared = (
            version,
            0 if name.isascii() else UTF8_FLAG,
            member.method,
            hour << 11 | minute << 5 | second // 2,
            (year - 1980) << 9 | month << 5 | day,
            member.crc,
            *((MAX_32, MAX_32) if large else (len(member.data), member.size)),
            len(name),
        )
        local = LOCAL.pack(b"PK\3\4", *shared, len(_extra(*sizes))) + name + _extra(*sizes)
        extra = _extra(*sizes, *far)
        rest = (len(extra), 0, 0, 0, member.attributes, min(position, MAX_32))
        row = CENTRAL.pack(b"PK\1\2", member.system << 8 | version, *shared, *rest)
        directory.append(row + name + extra)
        pieces += (local, member.data)
        position += len(local) + len(member.data)
    table, count = b"".join(directory), len(members)
    pieces.append(table)
    if count >= MAX_16 or max(position, len(table)) >= MAX_32:
        pieces.append(END64.pack(b"PK\6\6", 44, 45, 45, 0, 0, count, count, len(table), position))
        pieces.append(END64_LOCATOR.pack(b"PK\6\7", 0, position + len(table), 1))
    count = min(count, MAX_16)
    size, offset = min(len(table), MAX_32), min(position, MAX_32)
    return [*pieces, END.pack(b"PK\5\6", 0, 0, count, count, size, offset, 0)]


def with_content(member: Member, content: Content, deflated: Span) -> Member:
    """The entry with other bytes, stored if deflating does not shrink them."""
    stored = len(content.data) <= len(deflated)
    return replace(
        member,
        method=zipfile.ZIP_STORED if stored else zipfile.ZIP_DEFLATED,
        crc=content.crc,
        size=len(content.data),
        data=content.data if stored else deflated,
    )


def padded_against_bomb_rule(members: Mapping[str, Member]) -> dict[str, Member]:
    """Zeros that could not be cut out may deflate too well for PyPI, so pad one member."""
    unpacked = sum(member.size for member in members.values())
    if not (
        shortfall := pypi_zip.bomb_shortfall(total_size(zip_pieces(members.values())), unpacked)
    ):
        return dict(members)
    deflated = (name for name in members if members[name].method == zipfile.ZIP_DEFLATED)
    name = max(deflated, key=lambda name: members[name].size)
    return {
        **members,
        name: replace(members[name], data=padded(members[name].data, shortfall)),
    }
