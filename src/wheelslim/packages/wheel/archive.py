"""Read a wheel's zip, trusting none of its size fields."""

from __future__ import annotations

import hashlib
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
_SMALLEST_DIRECTORY_ROW = 46


@dataclass(frozen=True, slots=True)
class Member:
    """A zip entry: its name and attributes, and its compressed bytes."""

    name: str
    method: int
    crc: int
    size: int
    data: Span
    date_time: tuple[int, int, int, int, int, int]
    system: int = 3
    attributes: int = (stat.S_IFREG | 0o644) << 16

    @property
    def is_directory(self) -> bool:
        return self.name.endswith("/")

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.attributes >> 16)

    @property
    def pypi_takes_method(self) -> bool:
        return self.method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class Archive:
    def __init__(self, path: Path, file: OpenFile, size: int) -> None:
        self.path = path
        self.data = Span(file, 0, size)
        if path.suffix != ".whl":
            raise InputError("not a wheel: its name does not end in .whl")
        _check_claimed_count(self.data)
        try:
            self._zip = zipfile.ZipFile(file.file)
        except (*_ZIP_FAULTS, OSError, OverflowError) as error:
            raise InputError(f"not a wheel: it is not a whole zip file ({error})") from error
        rows = self._zip.infolist()
        _check_limits(len(rows), sum(row.file_size for row in rows))
        self.members: dict[str, Member] = {}
        self._rows = {}
        for row in rows:
            name = _name_of(row)
            with in_member(name):
                if _UNSAFE_NAME.search(name):
                    raise InputError("the name is empty, escapes the wheel or holds a control code")
                if name in self.members:
                    raise InputError("the name occurs twice")
                self.members[name], self._rows[name] = self._member(name, row), row
        self.names_are_flagged = all(row.orig_filename == name for name, row in self._rows.items())
        self._check_no_overlap()
        tops = {name.partition("/")[0] for name in self.members if "/" in name}
        self.dist_info_folders = sorted(top for top in tops if top.endswith(".dist-info"))
        self.dist_info = self._find_dist_info()
        self.metadata_name = f"{self.dist_info}/METADATA"
        self.record_name = f"{self.dist_info}/RECORD"
        self.wheel_name = f"{self.dist_info}/WHEEL"
        for name in (self.metadata_name, self.wheel_name, self.record_name):
            if name in self.members:
                _check_metadata_size(self.members[name])

    def _member(self, name: str, row: zipfile.ZipInfo) -> Member:
        if row.flag_bits & 1:
            raise InputError("it is encrypted")
        signature, *_, name_size, extra_size = self.data.unpack(LOCAL, row.header_offset)
        start = row.header_offset + LOCAL.size
        if signature != b"PK\3\4" or self.data.read(start, name_size) != _raw_name(row):
            raise InputError("its local header is corrupt or bears another name")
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
                raise InputError("it overlaps another member", member=member.name)
            end = member.data.offset + len(member.data)

    def _find_dist_info(self) -> str:
        try:
            project, *_ = parse_wheel_filename(without_variant_label(self.path.name))
        except (InvalidWheelFilename, InvalidVersion) as error:
            raise InputError(f"not a wheel: {error}") from error
        folders = self.dist_info_folders
        matching = [
            folder
            for folder in folders
            if canonicalize_name(folder.removesuffix(".dist-info").rpartition("-")[0]) == project
        ]
        if len(matching) != 1:
            found = ", ".join(folders) or "none"
            raise InputError(f"not a wheel: it needs one .dist-info of {project}; found {found}")
        if matching[0].removesuffix(".dist-info").count("-") != 1:
            raise InputError("a hyphen in its name or version must be _", member=matching[0])
        for required in (f"{matching[0]}/WHEEL", f"{matching[0]}/METADATA"):
            if required not in self.members:
                raise InputError("not a wheel: this member is missing", member=required)
        return matching[0]

    def reader(self, name: str) -> Reader:
        """A plain function that gives a member's content."""
        return partial(_checked_content, self.members[name], self.path, self._rows[name])

    def chunks(self, name: str) -> Iterator[bytes]:
        """A member's content. Its size and CRC are checked by the time this ends."""
        return self.reader(name)()

    def new_member(self, name: str) -> Member:
        """An empty entry, which is dated as the WHEEL file is."""
        return Member(name, 0, 0, 0, Span.of_zeros(0), self.members[self.wheel_name].date_time)

    def read(self, name: str) -> bytes:
        """The whole of a member that is no larger than the limit for metadata."""
        _check_metadata_size(self.members[name])
        return b"".join(self.chunks(name))

    def digest(self, name: str, algorithm: str) -> bytes:
        state = hashlib.new(algorithm)
        for chunk in self.chunks(name):
            state.update(chunk)
        return state.digest()


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    with open_input(path) as (file, size):
        yield Archive(path, file, size)


@contextmanager
def open_input(path: Path) -> Iterator[tuple[OpenFile, int]]:
    if path.is_dir():
        raise InputError("it is a folder", hint=f"Name the wheels in it: {path / '*.whl'}")
    if not path.is_file():
        raise InputError("it is not a file" if path.exists() else "no such file")
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from error
    with file:
        yield OpenFile(file), file.seek(0, 2)


def _checked_content(member: Member, wheel: Path, row: zipfile.ZipInfo) -> Iterator[bytes]:
    crc = size = 0
    try:
        for chunk in _decompress(member, wheel, row):
            crc, size = zlib_ng.crc32(chunk, crc), size + len(chunk)
            if size > member.size:
                break
            yield chunk
    except _STREAM_FAULTS as error:
        raise InputError(f"it does not decompress ({error})", member=member.name) from error
    if size != member.size:
        raise InputError(
            f"it does not hold the {member.size:,} bytes it claims", member=member.name
        )
    if crc != member.crc:
        raise InputError("its CRC check fails", member=member.name)


def _decompress(member: Member, wheel: Path, row: zipfile.ZipInfo) -> Iterator[bytes]:
    if member.method == zipfile.ZIP_STORED:
        yield from member.data.chunks()
    elif member.method == zipfile.ZIP_DEFLATED:
        inflater = zlib_ng.decompressobj(-15)
        for data in member.data.chunks(CHUNK // 4):
            while chunk := inflater.decompress(data, CHUNK):
                yield chunk
                data = inflater.unconsumed_tail
        if not inflater.eof or inflater.unused_data:
            raise EOFError("the deflate stream does not end where the member does")
    else:
        try:
            with zipfile.ZipFile(wheel) as zip_, zip_.open(row) as file:
                yield from iter(lambda: file.read(4096), b"")
        except MemoryError:
            raise
        except Exception as error:  # each method that zipfile learns has errors of its own
            raise zipfile.BadZipFile(error) from error


def _raw_name(row: zipfile.ZipInfo) -> bytes:
    return row.orig_filename.encode("utf-8" if row.flag_bits & UTF8_FLAG else "cp437")


def _name_of(row: zipfile.ZipInfo) -> str:
    """Some tools write UTF-8 without its flag."""
    try:
        return _raw_name(row).decode()
    except UnicodeDecodeError:
        return row.orig_filename


def _check_claimed_count(data: Span) -> None:
    """Refuse too many members before their directory is loaded."""
    tail = data.peek(max(0, len(data) - 2**16 - 128), 2**16 + 128)
    start = tail.rfind(b"PK\5\6") - END64_LOCATOR.size - END64.size
    if start >= 0 and tail.startswith(b"PK\6\6", start) and len(tail) - start >= END.size:
        *_, count, directory_size, _ = END64.unpack_from(tail, start)
        # A row is rarely over 400 bytes, so a vast directory belies a small count.
        _check_limits(max(count, directory_size // (_SMALLEST_DIRECTORY_ROW * 10)), 0)


def _check_metadata_size(member: Member) -> None:
    if member.size > limits.MAX_METADATA_BYTES:
        limit = f"{limits.MAX_METADATA_BYTES:,}"
        raise InputError(f"it is over the limit of {limit} bytes for metadata", member=member.name)


def _check_limits(count: int, unpacked: int) -> None:
    if count > limits.MAX_MEMBERS:
        raise InputError(f"it has more than the limit of {limits.MAX_MEMBERS:,} members")
    if unpacked > limits.MAX_UNPACKED_BYTES:
        raise InputError(
            f"it unpacks to {unpacked:,} bytes, over the limit of {limits.MAX_UNPACKED_BYTES:,}"
        )
