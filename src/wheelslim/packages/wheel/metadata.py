"""Whether a wheel's file name, its .dist-info folder and its METADATA name the same release."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from wheelslim.errors import InputError
from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.identity import metadata_field


class NamingFault(NamedTuple):
    """A name inside a wheel for which an index or an installer refuses it."""

    member: str
    message: str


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

    metadata = f"{archive.dist_info}/METADATA"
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
