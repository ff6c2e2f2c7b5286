"""Write add-ons: new wheels that hold a host wheel's GPU code and copies of its licence files."""

from __future__ import annotations

import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, replace
from email.parser import BytesHeaderParser
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from wheelslim.packages.base import Content, NewFile, PackedFiles
from wheelslim.packages.wheel import record
from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.deflater import STRONGEST, Deflater
from wheelslim.packages.wheel.metadata import read_metadata
from wheelslim.packages.wheel.names import Tags, escaped
from wheelslim.packages.wheel.zip_writer import (
    padded_against_bomb_rule,
    source_date,
    with_content,
    zip_pieces,
)
from wheelslim.submission import FileKind
from wheelslim.support.spans import total_size
from wheelslim.support.workspace import Workspace

GENERATOR = "Generator: wheelslim"  # this line in a WHEEL file marks the wheel as an add-on
_LIBRARY_MODE = (stat.S_IFREG | 0o755) << 16
_LICENCE = re.compile(r"licenses/.*[^/]|(?:LICEN[CS]E|COPYING|NOTICE|AUTHORS)[^/]*")
_NOT_LICENCES = {"METADATA", "RECORD", "WHEEL"}


class InstalledPath(NamedTuple):
    """The location to which an installer copies a member of a wheel."""

    scheme: str  # such as platlib or purelib
    folder: str  # relative to the scheme's folder; it ends in a slash unless it is empty
    name: str

    @classmethod
    def of(cls, member: str, wheel: Archive) -> InstalledPath:
        """Return where the member of `wheel` with this name is installed."""
        *folders, name = PurePosixPath(member).parts
        if len(folders) > 1 and folders[0].endswith(".data"):
            _, scheme, *folders = folders
        else:
            fields = BytesHeaderParser().parsebytes(wheel.read(wheel.wheel_name))
            is_pure = str(fields["Root-Is-Purelib"]).strip().lower() == "true"
            scheme = "purelib" if is_pure else "platlib"
        return cls(scheme, "".join(f"{folder}/" for folder in folders), name)


Files = Mapping[InstalledPath, Content]


@dataclass(frozen=True)
class AddonWriter:
    """A writer of add-on wheels, all of which get the same wheel tags."""

    host: Archive  # the wheel from which the licence files and the members' date are copied
    tags: Tags
    folder: Path  # the output folder
    level: int  # the deflate level for the GPU code
    deflater: Deflater
    workspace: Workspace

    def pack(self, project: str, version: str, metadata: bytes, files: Files) -> PackedFiles:
        """Pack `files` into an add-on wheel with this project name, version and METADATA."""
        stem = f"{escaped(project)}-{version}"
        roots = {"platlib": "", "purelib": f"{stem}.data/purelib/"}
        libraries = {
            roots[path.scheme] + path.folder + path.name: files[path] for path in sorted(files)
        }
        dist_info = self._dist_info(f"{stem}.dist-info", metadata, libraries)
        streams = self.deflater.deflate(libraries.values(), self.level, self.workspace)
        streams |= self.deflater.deflate(dist_info.values(), STRONGEST, self.workspace)

        members = {}
        for name, content in (libraries | dist_info).items():
            entry = self.host.new_member(name)
            if name in libraries:
                entry = replace(entry, attributes=_LIBRARY_MODE)
            members[name] = with_content(entry, content, streams[content])
        pieces = zip_pieces(padded_against_bomb_rule(members).values(), source_date())
        file = NewFile(self.folder / f"{stem}-{self.tags}.whl", FileKind.DEVICE_WHEEL, pieces)
        installed_size = sum(member.size for member in members.values())
        return PackedFiles(file.path, (file,), total_size(pieces), installed_size)

    def _dist_info(
        self, folder: str, metadata: bytes, libraries: dict[str, Content]
    ) -> dict[str, Content]:
        """Return the files of the add-on's .dist-info `folder` by member name, with RECORD last."""
        texts = {**self._licences(), "METADATA": metadata, "WHEEL": self._wheel_file()}
        files = {f"{folder}/{name}": Content.of(text) for name, text in texts.items()}
        rows = [(name, file.digest, len(file.data)) for name, file in (libraries | files).items()]
        record_name = f"{folder}/RECORD"
        files[record_name] = Content.of(record.write_record(record_name, rows))
        return files

    def _licences(self) -> dict[str, bytes]:
        """Return the host wheel's licence files, by their paths within its .dist-info folder."""
        prefix = f"{self.host.dist_info}/"
        names = (name.removeprefix(prefix) for name in self.host.members if name.startswith(prefix))
        declared = read_metadata(self.host).get("license_files", [])
        # Before metadata 2.4, a License-File is stored directly in .dist-info, often by base name.
        wanted = {*declared, *(PurePosixPath(name).name for name in declared)} - _NOT_LICENCES
        licences = (name for name in names if name in wanted or _LICENCE.fullmatch(name))
        return {name: self.host.read(prefix + name) for name in licences}

    def _wheel_file(self) -> bytes:
        """Return the content of the add-on's WHEEL file."""
        lines = ["Wheel-Version: 1.0", GENERATOR, "Root-Is-Purelib: false"]
        if self.tags.build:
            lines.append(f"Build: {self.tags.build}")
        lines += (f"Tag: {tag}" for tag in self.tags.expanded())
        return "".join(f"{line}\n" for line in lines).encode()
