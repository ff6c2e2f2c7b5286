"""Give a wheel a new name or version, in its file name, its folders, METADATA and its SBOM."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

from packaging.utils import canonicalize_name
from packaging.version import Version

from wheelslim.errors import InputError
from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.metadata import field_pattern, metadata_field
from wheelslim.packages.wheel.names import escaped


@dataclass(frozen=True)
class Identity:
    """A wheel's output file name, with the folder renames and metadata edits that match it."""

    file_name: str
    folders: dict[str, str] = field(default_factory=dict)  # new names of top-level folders, by old
    contents: dict[str, bytes] = field(default_factory=dict)  # new or changed files, by old name

    def path(self, name: str) -> str:
        """Translate a member's name in the input wheel to its name in the output wheel."""
        top, slash, rest = name.partition("/")
        if not slash:
            return name
        return f"{self.folders.get(top, top)}/{rest}"


def with_local_version(archive: Archive, label: str) -> Identity:
    """Return the wheel's identity with `label` added to its local version, as in 1.0+sm90."""
    old = _version_of(archive)
    separator = "." if old.local else "+"
    version = Version(f"{old}{separator}{label}")
    return _renamed(archive, metadata_field(archive, "Name"), str(version))


def with_name_suffix(archive: Archive, label: str) -> Identity:
    """Return the wheel's identity with `label` added to its project name, as in demo-sm90."""
    name = f"{metadata_field(archive, 'Name')}-{label}"
    return _renamed(archive, name, str(_version_of(archive)))


def _version_of(archive: Archive) -> Version:
    return Version(archive.path.name.split("-")[1])


def _renamed(archive: Archive, name: str, version: str) -> Identity:
    """Return the identity that gives a wheel this project name and version."""
    stem = f"{escaped(name)}-{version}"
    file_name = "-".join([stem, *archive.path.name.split("-")[2:]])
    old_stem = archive.dist_info.removesuffix(".dist-info")
    folders = {archive.dist_info: f"{stem}.dist-info"}
    for top in {member.partition("/")[0] for member in archive.members}:
        if top.endswith(".data") and escaped(top.removesuffix(".data")) == escaped(old_stem):
            folders[top] = f"{stem}.data"

    metadata = archive.read(archive.metadata_name)
    for key, value in (("Name", name), ("Version", version)):
        metadata = field_pattern(key).sub(rb"\g<1>%b\g<3>" % value.encode(), metadata, count=1)
    contents = {archive.metadata_name: metadata}

    sbom_name = f"{archive.dist_info}/sboms/auditwheel.cdx.json"
    if sbom_name in archive.members:
        try:
            sbom = json.loads(archive.read(sbom_name))
        except ValueError as error:
            raise InputError(f"the SBOM is not valid JSON: {error}", member=sbom_name) from error
        rename = _SbomRename(metadata_field(archive, "Name"), name, version, file_name)
        contents[sbom_name] = json.dumps(rename.apply(sbom)).encode()
    return Identity(file_name, folders, contents)


@dataclass(frozen=True)
class _SbomRename:
    """A wheel's new name and version, to apply to auditwheel's SBOM (list of bundled software)."""

    old_name: str
    name: str
    version: str
    file_name: str

    def apply(self, node: Any) -> Any:
        """Return a copy of a JSON value of the SBOM, with every mention of the wheel renamed.

        The entries for libraries that auditwheel copied into the wheel are not changed.
        """
        if isinstance(node, list):
            return [self.apply(item) for item in node]
        if isinstance(node, dict):
            result = {key: self.apply(value) for key, value in node.items()}
            if self._is_wheel_purl(node.get("purl")):
                result |= {"name": escaped(self.name), "version": self.version}
            return result
        if self._is_wheel_purl(node):
            purl = f"pkg:pypi/{escaped(self.name)}@{quote(self.version)}"
            return f"{purl}?file_name={self.file_name}"
        return node

    def _is_wheel_purl(self, value: Any) -> bool:
        """Return whether a JSON value is a package URL (purl) for the wheel's old project name."""
        if not isinstance(value, str):
            return False
        match = re.match(r"pkg:pypi/([^@]+)@", value)
        if not match:
            return False
        return canonicalize_name(unquote(match[1])) == canonicalize_name(self.old_name)
