"""Read the zip file of a wheel, and check every size that it states instead of trusting it."""

from __future__ import annotations

import hashlib
import os
import re
import stat
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion
from zlib_ng import zlib_ng

from wheelslim.errors import InputError, in_member
from wheelslim.packages.wheel.names import without_variant_label
from wheelslim.support import limits
from wheelslim.support.spans import CHUNK, OpenFile, Reader, Span
from wheelslim.support.zip_records import END, END64, END64_LOCATOR, LOCAL, UTF8_FLAG

_UNSAFE_NAME = re.compile(r"^[/\\]|^[A-Za-z]:|(^|[/\\])\.\.([/\\]|$)|[\x00-\x1f\x7f]|^$")
_ZIP_FAULTS = (zipfile.BadZipFile, NotImplementedError, ValueError, EOFError, struct.error)
_STREAM_FAULTS: tuple[Any, ...] = (zlib_ng.error, *_ZIP_FAULTS)
_LONG_DIRECTORY_ROW = 460  # bytes; an entry of the central directory is rarely longer
_END_RECORDS_REACH = 2**16 + 128  # the end records, and the longest comment that may follow them
_ENCRYPTED_FLAG = 1
_UNIX = 3  # the zip format's number for the system that created an entry


@dataclass(frozen=True, slots=True)
class Member:
    """A zip entry: its name, its attributes and its compressed bytes."""

    name: str
    method: int  # the compression method, such as `zipfile.ZIP_DEFLATED`
    crc: int
    size: int  # uncompressed
    data: Span  # compressed
    date_time: tuple[int, int, int, int, int, int]
    system: int = _UNIX
    attributes: int = (stat.S_IFREG | 0o644) << 16  # the high 16 bits hold the Unix file mode

    @property
    def is_directory(self) -> bool:
        """Whether the entry is a folder."""
        return self.name.endswith("/")

    @property
    def is_link(self) -> bool:
        """Whether the entry is a symbolic link."""
        return stat.S_ISLNK(self.attributes >> 16)

    @property
    def pypi_takes_method(self) -> bool:
        """Whether PyPI accepts the entry's compression method: only stored and deflate pass."""
        return self.method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class Archive:
    """An open wheel. Opening raises `InputError` if the file is malformed or is not a wheel."""

    def __init__(self, path: Path, file: OpenFile, size: int) -> None:
        self.path = path
        self.data = Span(file, 0, size)
        if path.suffix != ".whl":
            raise InputError("not a wheel: the file name does not end in .whl")
        self.members: dict[str, Member] = {}
        self._rows: dict[str, zipfile.ZipInfo] = {}
        for row in self._read_directory(file):
            self._add_member(row)
        self._check_no_overlap()
        # False if some name is in UTF-8 but lacks the flag that says so.
        self.names_are_flagged = all(row.orig_filename == name for name, row in self._rows.items())

        top_folders = {name.partition("/")[0] for name in self.members if "/" in name}
        self.dist_info_folders = sorted(top for top in top_folders if top.endswith(".dist-info"))
        self.dist_info = self._find_dist_info()
        self.metadata_name = f"{self.dist_info}/METADATA"
        self.record_name = f"{self.dist_info}/RECORD"
        self.wheel_name = f"{self.dist_info}/WHEEL"
        for name in (self.metadata_name, self.wheel_name, self.record_name):
            if name in self.members:
                _check_metadata_size(self.members[name])

    def _read_directory(self, file: OpenFile) -> list[zipfile.ZipInfo]:
        """Return the entries of the zip's central directory.

        Raise `InputError` if the zip is unreadable, has too many members or unpacks to too much.
        """
        _check_claimed_count(self.data)
        try:
            self._zip = zipfile.ZipFile(file.file)
        except (*_ZIP_FAULTS, OSError, OverflowError) as error:
            raise InputError(f"not a wheel: the file is not a whole zip file ({error})") from error
        rows = self._zip.infolist()
        _check_member_count(len(rows))
        _check_unpacked_size(sum(row.file_size for row in rows))
        return rows

    def _add_member(self, row: zipfile.ZipInfo) -> None:
        name = _name_of(row)
        with in_member(name):
            if _UNSAFE_NAME.search(name):
                raise InputError(
                    "the member's name is empty, holds a control character, "
                    "or is a path that escapes the wheel"
                )
            if name in self.members:
                raise InputError("the name occurs twice in the zip file")
            self.members[name] = self._member(name, row)
        self._rows[name] = row

    def _member(self, name: str, row: zipfile.ZipInfo) -> Member:
        """Return the member for `row` of the central directory, after checking its local header."""
        if row.flag_bits & _ENCRYPTED_FLAG:
            raise InputError("the member is encrypted")
        signature, *_, name_size, extra_size = self.data.unpack(LOCAL, row.header_offset)
        start = row.header_offset + LOCAL.size
        if signature != b"PK\3\4" or self.data.read(start, name_size) != _raw_name(row):
            raise InputError(
                "the member's local header in the zip is corrupt, or names a different file than "
                "the zip directory does"
            )
        data = self.data.part(start + name_size + extra_size, row.compress_size)
        return Member(
            name,
            row.compress_type,
            row.CRC,
            row.file_size,
            data,
            row.date_time,
            row.create_system,
            row.external_attr,
        )

    def _check_no_overlap(self) -> None:
        end = 0
        for member in sorted(self.members.values(), key=lambda member: member.data.offset):
            if self._rows[member.name].header_offset < end:
                raise InputError(
                    "the member overlaps another one in the zip file", member=member.name
                )
            end = member.data.offset + len(member.data)

    def _find_dist_info(self) -> str:
        """Return the wheel's .dist-info folder. Its project must match the wheel's file name."""
        try:
            project, *_ = parse_wheel_filename(without_variant_label(self.path.name))
        except (InvalidWheelFilename, InvalidVersion) as error:
            raise InputError(f"not a wheel: {error}") from error
        matching = [
            folder
            for folder in self.dist_info_folders
            if canonicalize_name(folder.removesuffix(".dist-info").rpartition("-")[0]) == project
        ]
        if len(matching) != 1:
            found = ", ".join(self.dist_info_folders) or "none"
            raise InputError(
                f"not a wheel: expected exactly one .dist-info folder for {project}; found {found}"
            )
        (dist_info,) = matching
        if dist_info.removesuffix(".dist-info").count("-") != 1:
            raise InputError(
                "the folder must be named NAME-VERSION.dist-info, "
                "with _ in place of each hyphen within NAME or VERSION",
                member=dist_info,
            )
        for required in (f"{dist_info}/WHEEL", f"{dist_info}/METADATA"):
            if required not in self.members:
                raise InputError("not a wheel: this required file is missing", member=required)
        return dist_info

    def reader(self, name: str) -> Reader:
        """Return a picklable function that yields a member's uncompressed content in chunks."""
        return partial(_checked_content, self.members[name], self.path, self._rows[name])

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yield a member's content in chunks. Raise `InputError` if its size or CRC is wrong."""
        return self.reader(name)()

    def new_member(self, name: str) -> Member:
        """Return an empty zip entry with this name, and with the date of the wheel's WHEEL file."""
        return Member(name, 0, 0, 0, Span.of_zeros(0), self.members[self.wheel_name].date_time)

    def read(self, name: str) -> bytes:
        """Return a whole metadata file, such as WHEEL. Raise `InputError` if it is too large."""
        _check_metadata_size(self.members[name])
        return b"".join(self.chunks(name))

    def digest(self, name: str, algorithm: str) -> bytes:
        """Return the hash of a member's content, using the `hashlib` algorithm of that name."""
        state = hashlib.new(algorithm)
        for chunk in self.chunks(name):
            state.update(chunk)
        return state.digest()


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Open the wheel at `path` for the duration of a `with` block."""
    with open_input(path) as (file, size):
        yield Archive(path, file, size)


@contextmanager
def open_input(path: Path) -> Iterator[tuple[OpenFile, int]]:
    """Open a file for a `with` block, and yield (file, size). Raise `InputError` on failure."""
    if path.is_dir():
        raise InputError(
            "it is a folder, but a file is needed here",
            hint=f"Name the wheels in the folder instead: {path / '*.whl'}",
        )
    if not path.is_file():
        raise InputError("it is not a regular file" if path.exists() else "no such file")
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"the file cannot be read: {error.strerror}") from error
    with file:
        yield OpenFile(file), file.seek(0, os.SEEK_END)


def _checked_content(member: Member, wheel: Path, row: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield a member's content, and raise `InputError` unless its size and CRC match the zip's."""
    crc = size = 0
    try:
        for chunk in _decompress(member, wheel, row):
            crc = zlib_ng.crc32(chunk, crc)
            size += len(chunk)
            if size > member.size:
                break
            yield chunk
    except _STREAM_FAULTS as error:
        raise InputError(f"the member does not decompress ({error})", member=member.name) from error
    if size != member.size:
        raise InputError(
            f"the member does not hold the {member.size:,} bytes that the zip directory states",
            member=member.name,
        )
    if crc != member.crc:
        raise InputError("the member is corrupt: its CRC check fails", member=member.name)


def _decompress(member: Member, wheel: Path, row: zipfile.ZipInfo) -> Iterator[bytes]:
    if member.method == zipfile.ZIP_STORED:
        return member.data.chunks()
    if member.method == zipfile.ZIP_DEFLATED:
        return _inflate(member.data)
    return _decompress_with_zipfile(wheel, row)


def _inflate(stream: Span) -> Iterator[bytes]:
    """Yield the content of a raw deflate stream, in chunks of a bounded size."""
    inflater = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    for data in stream.chunks(CHUNK // 4):
        while chunk := inflater.decompress(data, CHUNK):
            yield chunk
            data = inflater.unconsumed_tail
    if not inflater.eof or inflater.unused_data:
        raise EOFError("the deflate stream does not end where the member does")


def _decompress_with_zipfile(wheel: Path, row: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield the content of a member that uses a rare compression method, such as bzip2 or LZMA."""
    try:
        with zipfile.ZipFile(wheel) as zip_, zip_.open(row) as file:
            while chunk := file.read(4096):
                yield chunk
    except MemoryError:
        raise
    except Exception as error:  # every compression method raises its own types of exception
        raise zipfile.BadZipFile(error) from error


def _raw_name(row: zipfile.ZipInfo) -> bytes:
    return row.orig_filename.encode("utf-8" if row.flag_bits & UTF8_FLAG else "cp437")


def _name_of(row: zipfile.ZipInfo) -> str:
    """Return an entry's name, read as UTF-8 if possible, since some tools omit the UTF-8 flag."""
    try:
        return _raw_name(row).decode()
    except UnicodeDecodeError:
        return row.orig_filename


def _check_claimed_count(data: Span) -> None:
    """Raise `InputError` if the ZIP64 end record announces too many members.

    This runs before `zipfile` loads the whole central directory into memory.
    """
    tail = data.peek(max(0, len(data) - _END_RECORDS_REACH), _END_RECORDS_REACH)
    start = tail.rfind(b"PK\5\6") - END64_LOCATOR.size - END64.size
    if start >= 0 and tail.startswith(b"PK\6\6", start) and len(tail) - start >= END.size:
        *_, count, directory_size, _ = END64.unpack_from(tail, start)
        # The count may be false, so also derive one from the size of the directory.
        _check_member_count(max(count, directory_size // _LONG_DIRECTORY_ROW))


def _check_metadata_size(member: Member) -> None:
    if member.size > limits.MAX_METADATA_BYTES:
        limit = f"{limits.MAX_METADATA_BYTES:,}"
        raise InputError(
            f"the file is over wheelslim's limit of {limit} bytes for metadata", member=member.name
        )


def _check_member_count(count: int) -> None:
    if count > limits.MAX_MEMBERS:
        raise InputError(f"the wheel is over wheelslim's limit of {limits.MAX_MEMBERS:,} members")


def _check_unpacked_size(size: int) -> None:
    if size > limits.MAX_UNPACKED_BYTES:
        raise InputError(
            f"the wheel unpacks to {size:,} bytes, "
            f"which is over wheelslim's limit of {limits.MAX_UNPACKED_BYTES:,}"
        )
