"""Give a wheel a new name or version, in every place that states them."""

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
    """What an output wheel is called, and the metadata that has to follow."""

    file_name: str
    folders: dict[str, str] = field(default_factory=dict)  # top-level folders, old to new
    contents: dict[str, bytes] = field(default_factory=dict)  # by the member's old name

    def path(self, name: str) -> str:
        top, slash, rest = name.partition("/")
        return self.folders.get(top, top) + slash + rest if slash else name


def with_local_version(archive: Archive, label: str) -> Identity:
    old = Version(archive.path.name.split("-")[1])
    version = Version(f"{old}{'.' if old.local else '+'}{label}")
    return _renamed(archive, metadata_field(archive, "Name"), str(version))


def with_name_suffix(archive: Archive, label: str) -> Identity:
    name = f"{metadata_field(archive, 'Name')}-{label}"
    return _renamed(archive, name, str(Version(archive.path.name.split("-")[1])))


def _renamed(archive: Archive, name: str, version: str) -> Identity:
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
            raise InputError(f"it is not JSON: {error}", member=sbom_name) from error
        rename = _SbomRename(metadata_field(archive, "Name"), name, version, file_name)
        contents[sbom_name] = json.dumps(rename.apply(sbom)).encode()
    return Identity(file_name, folders, contents)


@dataclass(frozen=True)
class _SbomRename:
    old_name: str
    name: str
    version: str
    file_name: str

    def apply(self, node: Any) -> Any:
        """Change the wheel's own component and references to it. Grafted libraries keep theirs."""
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

    def _is_wheel_purl(self, text: Any) -> bool:
        match = re.match(r"pkg:pypi/([^@]+)@", text) if isinstance(text, str) else None
        return bool(
            match and canonicalize_name(unquote(match[1])) == canonicalize_name(self.old_name)
        )
