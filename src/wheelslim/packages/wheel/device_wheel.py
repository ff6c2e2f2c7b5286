"""A new wheel that holds nothing but device code, under the licence of its host."""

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

GENERATOR = "Generator: wheelslim"  # the line of WHEEL by which a device wheel is known
_LIBRARY_MODE = (stat.S_IFREG | 0o755) << 16
_LICENCE = re.compile(r"licenses/.*[^/]|(?:LICEN[CS]E|COPYING|NOTICE|AUTHORS)[^/]*")
_NOT_LICENCES = {"METADATA", "RECORD", "WHEEL"}


class InstalledPath(NamedTuple):
    """Where a wheel's member is installed."""

    scheme: str  # such as platlib or purelib
    folder: str  # with a slash at its end, unless it is empty
    name: str

    @classmethod
    def of(cls, member: str, wheel: Archive) -> InstalledPath:
        """The place of a member of this wheel."""
        *folders, name = PurePosixPath(member).parts
        if folders[1:] and folders[0].endswith(".data"):
            _, scheme, *folders = folders
        else:
            fields = BytesHeaderParser().parsebytes(wheel.read(wheel.wheel_name))
            is_pure = str(fields["Root-Is-Purelib"]).strip().lower() == "true"
            scheme = "purelib" if is_pure else "platlib"
        return cls(scheme, "".join(f"{folder}/" for folder in folders), name)


Files = Mapping[InstalledPath, Content]


@dataclass(frozen=True)
class DeviceWheelWriter:
    """Packs the device wheels that have one set of tags."""

    host: Archive  # gives the licence and the date
    tags: Tags
    folder: Path
    level: int
    deflater: Deflater
    workspace: Workspace

    def pack(self, project: str, version: str, metadata: bytes, files: Files) -> PackedFiles:
        """The wheel that installs these libraries."""
        stem = f"{escaped(project)}-{version}"
        roots = {"platlib": "", "purelib": f"{stem}.data/purelib/"}
        libraries = {roots[at.scheme] + at.folder + at.name: files[at] for at in sorted(files)}
        dist_info = {**self._licences(), "METADATA": metadata, "WHEEL": self._wheel_file()}
        texts = {f"{stem}.dist-info/{name}": Content.of(data) for name, data in dist_info.items()}
        rows = [(name, new.digest, len(new.data)) for name, new in (libraries | texts).items()]
        record_name = f"{stem}.dist-info/RECORD"
        texts[record_name] = Content.of(record.write_record(record_name, rows))
        streams = self.deflater.deflate(libraries.values(), self.level, self.workspace)
        streams |= self.deflater.deflate(texts.values(), STRONGEST, self.workspace)
        members = {}
        for name, new in (libraries | texts).items():
            entry = self.host.new_member(name)
            entry = replace(entry, attributes=_LIBRARY_MODE) if name in libraries else entry
            members[name] = with_content(entry, new, streams[new])
        pieces = zip_pieces(padded_against_bomb_rule(members).values(), source_date())
        file = NewFile(self.folder / f"{stem}-{self.tags}.whl", FileKind.DEVICE_WHEEL, pieces)
        return PackedFiles(
            file.path, (file,), total_size(pieces), sum(m.size for m in members.values())
        )

    def _licences(self) -> dict[str, bytes]:
        prefix = f"{self.host.dist_info}/"
        names = (name.removeprefix(prefix) for name in self.host.members if name.startswith(prefix))
        declared = read_metadata(self.host).get("license_files", [])
        # Before metadata 2.4, a declared file lies in .dist-info itself, often without its folder.
        wanted = {*declared, *(PurePosixPath(name).name for name in declared)} - _NOT_LICENCES
        licences = (name for name in names if name in wanted or _LICENCE.fullmatch(name))
        return {name: self.host.read(prefix + name) for name in licences}

    def _wheel_file(self) -> bytes:
        lines = ["Wheel-Version: 1.0", GENERATOR, "Root-Is-Purelib: false"]
        lines += [f"Build: {self.tags.build}"] if self.tags.build else []
        lines += (f"Tag: {tag}" for tag in self.tags.expanded())
        return "".join(f"{line}\n" for line in lines).encode()
