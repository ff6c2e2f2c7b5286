"""Read a wheel's METADATA, and check that its name and version agree with the file name."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from packaging.metadata import RawMetadata, parse_email
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelslim.errors import InputError
from wheelslim.packages.wheel.archive import Archive

# How much of METADATA is searched for a field. The field may come after a whole licence text.
_LONGEST_HEADERS = 4 * 2**20


class NamingFault(NamedTuple):
    """A wrong name or version inside a wheel, which makes PyPI or an installer refuse the wheel."""

    member: str
    message: str


def field_pattern(name: str) -> re.Pattern[bytes]:
    """Return a regex for the METADATA field `name`, whose value must be a single word.

    Its three groups are the text before the value, the value, and the rest of the line.
    """
    return re.compile(rb"(?im)^(%b:[ \t]*)(\S+)([ \t]*\r?)$" % name.encode())


def metadata_field(archive: Archive, name: str) -> str:
    """Return the value of the field "Name" or "Version" in a wheel's METADATA.

    Raise `InputError` if the field is missing or malformed.
    """
    member = archive.metadata_name
    start = bytearray()
    for chunk in archive.chunks(member):
        start += chunk
        if len(start) >= _LONGEST_HEADERS:
            break
    headers = re.split(rb"\r?\n\r?\n", bytes(start), maxsplit=1)[0]
    match = field_pattern(name).search(headers)
    if not match or not re.fullmatch(rb"[\w.!+-]+", match[2]):
        raise InputError(f"the metadata has no valid {name} field", member=member)
    return match[2].decode()


def read_metadata(archive: Archive) -> RawMetadata:
    """Return the fields of a wheel's METADATA, leaving out any that are malformed."""
    return parse_email(archive.read(archive.metadata_name))[0]


def naming_faults(archive: Archive) -> Iterator[NamingFault]:
    """Yield each way in which .dist-info or METADATA disagrees with the wheel's file name."""
    project, version, _ = archive.path.name.split("-", 2)
    # PyPI looks for exactly this spelling. It normalises neither the name nor the version.
    expected = f"{project}-{version}.dist-info"
    if archive.dist_info != expected:
        message = f"PyPI refuses it: this folder must be {expected}, to match the wheel's name"
        yield NamingFault(archive.dist_info, message)
    for folder in archive.dist_info_folders:
        if folder != archive.dist_info:
            yield NamingFault(folder, "pip refuses a wheel with a second .dist-info folder")

    yield from _field_faults(archive, "Name", project, _same_name)
    yield from _field_faults(archive, "Version", version, _same_version)


def _field_faults(
    archive: Archive, field: str, in_file_name: str, agree: Callable[[str, str], bool]
) -> Iterator[NamingFault]:
    """Yield a fault if a field of METADATA is missing, or disagrees with the file name."""
    try:
        stated = metadata_field(archive, field)
    except InputError as error:
        yield NamingFault(archive.metadata_name, f"PyPI refuses it: {error.message}")
        return
    if not agree(stated, in_file_name):
        message = f"its {field} is {stated[:80]}, but the file name says {in_file_name}"
        yield NamingFault(archive.metadata_name, f"PyPI and uv refuse it: {message}")


def _same_name(stated: str, in_file_name: str) -> bool:
    return canonicalize_name(stated) == canonicalize_name(in_file_name)


def _same_version(stated: str, in_file_name: str) -> bool:
    """Return whether the version that METADATA states matches the version in the file name.

    As in uv, the file name may add a local version: 1.0 matches 1.0+cu128.
    """
    try:
        version = Version(in_file_name)
        return Version(stated) in (version, Version(version.public))
    except InvalidVersion:
        return False
