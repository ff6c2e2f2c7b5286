"""Prove that PyPI would take a zip. It starts from the directory that `zipfile` has read."""

from __future__ import annotations

import re
import struct
import zipfile
from collections import Counter

from wheelslim.errors import VerificationError
from wheelslim.verify.read.zips import Zip, raw_name

_DIRECTORY_ROW_SIZE = 46
_END = struct.Struct("<4s6xHIIH")  # the directory's count, size and offset, the comment's size
_END64 = struct.Struct("<4sQ20x3Q4s4xQ4x")  # with the locator that follows it
_OVERFLOW = 0xFFFFFFFF
_HAS_DESCRIPTOR = 0x8
_ZIP64, _UNICODE_PATH = 0x0001, 0x7075
_CONTROL = re.compile(rb"[\x00-\x1f\x7f]")


def _refuse(rule: str, row: zipfile.ZipInfo | None = None) -> VerificationError:
    member = row.orig_filename if row else None
    return VerificationError(f"PyPI would refuse it: {rule}", member=member)


def is_bomb(archive: Zip) -> bool:
    """Whether it unpacks to over 64 MiB and over 50 times its size, which PyPI refuses."""
    return sum(row.file_size for row in archive.rows) > max(64 * 2**20, 50 * len(archive.data))


def check_zip(archive: Zip) -> None:
    """Raise unless the records are plain, agree with one another, and fill the file."""
    for name, count in Counter(map(raw_name, archive.rows)).items():
        if count > 1:
            raise _refuse(f"{name.decode(errors='replace')} occurs twice")
    position = 0
    for row in sorted(archive.rows, key=lambda row: row.header_offset):
        if row.header_offset != position:
            raise _refuse("a gap or an overlap lies before it", row)
        position += _check_member(archive, row) + row.compress_size
    size = sum(_DIRECTORY_ROW_SIZE + len(raw_name(row)) + len(row.extra) for row in archive.rows)
    _check_end(archive, position, size)


def _check_member(archive: Zip, row: zipfile.ZipInfo) -> int:
    """Returns the size of its local header."""
    local, name = archive.local_header(row), raw_name(row)
    if local.flags & _HAS_DESCRIPTOR or row.comment:
        raise _refuse("it has a data descriptor or a comment", row)
    if row.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise _refuse("it is neither stored nor deflated", row)
    if _CONTROL.search(name) or name.decode(errors="ignore").encode() != name:
        raise _refuse("its name is not printable UTF-8", row)
    tail_size = local.name_size + local.extra_size
    tail = archive.data.read(row.header_offset + local.length - tail_size, tail_size)
    _wide_numbers(row.extra, row)
    wide = iter(_wide_numbers(tail[local.name_size :], row))
    sizes = [next(wide, None) if n == _OVERFLOW else n for n in (local.size, local.zipped_size)]
    stated = (local.signature, tail[: local.name_size], local.method, local.crc, sizes)
    if stated != (b"PK\3\4", name, row.compress_type, row.CRC, [row.file_size, row.compress_size]):
        raise _refuse("its local header is at odds with the directory", row)
    return local.length


def _wide_numbers(extra: bytes, row: zipfile.ZipInfo) -> tuple[int, ...]:
    """Check a record's extra fields, and return the numbers of the ZIP64 one."""
    fields: dict[int, bytes] = {}
    position = 0
    while position + 4 <= len(extra):
        kind, size = struct.unpack_from("<HH", extra, position)
        if kind in fields and kind in (_ZIP64, _UNICODE_PATH):
            raise _refuse("an extra field occurs twice", row)
        fields[kind] = extra[position + 4 : position + 4 + size]
        position += 4 + size
    wide = fields.get(_ZIP64, b"")
    if position != len(extra) or len(wide) not in (0, 8, 16, 24, 28):
        raise _refuse("an extra field is malformed", row)
    return struct.unpack_from(f"<{len(wide) // 8}Q", wide)


def _check_end(archive: Zip, directory_at: int, directory_size: int) -> None:
    data, position = archive.data, directory_at + directory_size
    wide = None
    if data.peek(position, 4) == b"PK\6\6":
        _, size, *wide, locator, points_at = data.unpack(_END64, position)
        if (size, locator, points_at) != (44, b"PK\6\7", position):
            raise _refuse("its ZIP64 end record is malformed")
        position += _END64.size
    signature, *narrow, comment_size = data.unpack(_END, position)
    if signature != b"PK\5\6" or position + _END.size + comment_size != len(data):
        raise _refuse("bytes lie between or after its last records")
    if (wide or narrow) != [len(archive.rows), directory_size, directory_at]:
        raise _refuse("its end record is at odds with the directory")
