"""A wheel's METADATA, and whether it names the release that the file name does."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from packaging.metadata import RawMetadata, parse_email
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelslim.errors import InputError
from wheelslim.packages.wheel.archive import Archive

_LONGEST_HEADERS = 4 * 2**20  # searched for a field, which may follow a whole licence


class NamingFault(NamedTuple):
    """A name inside a wheel for which an index or an installer refuses it."""

    member: str
    message: str


def field_pattern(name: str) -> re.Pattern[bytes]:
    """Matches a one-word field: its start, its value, and the end of its line."""
    return re.compile(rb"(?im)^(%b:[ \t]*)(\S+)([ \t]*\r?)$" % name.encode())


def metadata_field(archive: Archive, name: str) -> str:
    """The Name or Version that METADATA states."""
    member = archive.metadata_name
    start = bytearray()
    for chunk in archive.chunks(member):
        start += chunk
        if len(start) >= _LONGEST_HEADERS:
            break
    headers = re.split(rb"\r?\n\r?\n", bytes(start), maxsplit=1)[0]
    match = field_pattern(name).search(headers)
    if not match or not re.fullmatch(rb"[\w.!+-]+", match[2]):
        raise InputError(f"it has no valid {name} field", member=member)
    return match[2].decode()


def read_metadata(archive: Archive) -> RawMetadata:
    """The fields of a wheel's METADATA that can be read."""
    return parse_email(archive.read(archive.metadata_name))[0]


def naming_faults(archive: Archive) -> Iterator[NamingFault]:
    """Each place where the wheel's contents disagree with its file name."""
    project, version, _ = archive.path.name.split("-", 2)
    # PyPI looks for this very spelling, and normalises neither part.
    expected = f"{project}-{version}.dist-info"
    if archive.dist_info != expected:
        message = f"PyPI refuses it: by the file name, this folder must be {expected}"
        yield NamingFault(archive.dist_info, message)
    for folder in archive.dist_info_folders:
        if folder != archive.dist_info:
            yield NamingFault(folder, "pip refuses it: this is a second .dist-info folder")

    metadata = archive.metadata_name
    for key, named, agrees in (("Name", project, _same_name), ("Version", version, _same_version)):
        try:
            stated = metadata_field(archive, key)
        except InputError as error:
            yield NamingFault(metadata, f"PyPI refuses it: {error.message}")
            continue
        if not agrees(stated, named):
            message = f"its {key} is {stated[:80]}, but the file name says {named}"
            yield NamingFault(metadata, f"PyPI and uv refuse it: {message}")


def _same_name(stated: str, named: str) -> bool:
    return canonicalize_name(stated) == canonicalize_name(named)


def _same_version(stated: str, named: str) -> bool:
    """uv lets a file name add a local version to the one that METADATA states."""
    try:
        return Version(stated) in (Version(named), Version(Version(named).public))
    except InvalidVersion:
        return False
