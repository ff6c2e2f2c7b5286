"""Write device libraries, and the wheels that hold nothing else."""

from __future__ import annotations

import re
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import NamedTuple

from wheelslim.formats.elf.device_library import Exported, device_library
from wheelslim.formats.host import Host
from wheelslim.packages.wheel import record
from wheelslim.packages.wheel.archive import Archive, Member
from wheelslim.packages.wheel.deflater import STRONGEST, Deflater
from wheelslim.packages.wheel.names import Tags, escaped
from wheelslim.packages.wheel.release import DeviceProject, wheel_file
from wheelslim.packages.wheel.zip_writer import (
    padded_against_bomb_rule,
    source_date,
    with_content,
    zipped,
)
from wheelslim.packing.model import Content
from wheelslim.plan.detaching import part_soname
from wheelslim.support.spans import Piece, Span, stream, total_size, write_file
from wheelslim.support.workspace import Workspace

_LIBRARY_MODE = (stat.S_IFREG | 0o755) << 16
_LICENCE = re.compile(r"licenses/.*[^/]|(?:LICEN[CS]E|COPYING|NOTICE|AUTHORS)[^/]*")


class Folder(NamedTuple):
    """Where a library is installed."""

    scheme: str  # platlib or purelib
    path: str

    @classmethod
    def of(cls, member: str, root_is_purelib: bool) -> Folder:
        """The folder of a wheel's member."""
        top, *below = PurePosixPath(member).parts
        if top.endswith(".data") and below:
            return cls(below[0], "".join(f"{part}/" for part in below[1:-1]))
        return cls("purelib" if root_is_purelib else "platlib", member[: member.rfind("/") + 1])


@dataclass(frozen=True, eq=False)
class DeviceLibrary:
    """The containers that left one host library, with the slices of one extra."""

    member: str  # the host library
    host: Host
    soname: str
    folders: tuple[Folder, ...]  # several if the host has copies
    containers: tuple[Exported, ...]


# The files of one device wheel, by folder and name.
Files = Mapping[tuple[Folder, str], Content]


class DeviceWheelFile(NamedTuple):
    """A device wheel, as pieces that have yet to be written to a file."""

    project: str
    version: str
    extra: str | None
    file_name: str
    pieces: tuple[Piece, ...]
    installed_size: int

    @property
    def size(self) -> int:
        """The size of its file."""
        return total_size(self.pieces)


def write_parts(
    libraries: Sequence[DeviceLibrary], part_of: Mapping[str, int], count: int, workspace: Workspace
) -> list[Files]:
    """The files of each part. `part_of` gives a container's part by symbol, and is 1 by default.

    A host needs only its first part, which needs the others. So one host suits every cut.
    """
    jobs = []
    for library in libraries:
        used = sorted({1, *(part_of.get(own.symbol, 1) for own in library.containers)})
        for part in used:
            held = [own for own in library.containers if part_of.get(own.symbol, 1) == part]
            needed = [part_soname(library.soname, n) for n in used[1:] if part == 1]
            soname = part_soname(library.soname, part)
            jobs.append((library, part, device_library(library.host, soname, held, needed)))
    contents = workspace.workers.map(
        "rewrite",
        lambda pieces: Content.of(write_file(workspace.new_path(), stream(pieces))),
        [pieces for _, _, pieces in jobs],
        lambda pieces: total_size(pieces) // 1024,
    )
    parts: list[dict[tuple[Folder, str], Content]] = [{} for _ in range(count)]
    for (library, part, _), content in zip(jobs, contents, strict=True):
        for folder in library.folders:
            parts[part - 1][folder, part_soname(library.soname, part)] = content
    return list(parts)


@dataclass(frozen=True)
class DeviceWheelPacker:
    """Packs the device wheels of one project and one set of tags."""

    project: DeviceProject
    tags: Tags
    host: Archive  # gives the licence and the date
    workspace: Workspace
    deflater: Deflater
    level: int

    def pack(self, extra: str | None, parts: Sequence[Files]) -> list[DeviceWheelFile]:
        """A wheel for each part."""
        streams = self.deflater.deflate([c for files in parts for c in files.values()], self.level)
        return [
            self._pack(extra, number, len(parts), files, streams)
            for number, files in enumerate(parts, 1)
        ]

    def _pack(
        self,
        extra: str | None,
        part: int,
        parts: int,
        files: Files,
        streams: Mapping[Content, Span],
    ) -> DeviceWheelFile:
        name, version = self.project.part_name(part), self.project.version(extra)
        stem = f"{escaped(name)}-{version}"
        roots = {"platlib": "", "purelib": f"{stem}.data/purelib/"}
        contents = {
            roots[folder.scheme] + folder.path + soname: files[folder, soname]
            for folder, soname in sorted(files)
        }
        libraries, record_name = set(contents), f"{stem}.dist-info/RECORD"
        for base, data in self._dist_info(extra, part, parts).items():
            contents[f"{stem}.dist-info/{base}"] = Content.of(Span.of_bytes(data))
        rows = [(member, new.digest, len(new.data)) for member, new in contents.items()]
        contents[record_name] = Content.of(Span.of_bytes(record.write_record(record_name, rows)))
        small = [new for member, new in contents.items() if member not in libraries]
        streams = {**streams, **self.deflater.deflate(small, STRONGEST)}
        date_time = self.host.members[f"{self.host.dist_info}/WHEEL"].date_time
        members = {}
        for member, new in contents.items():
            entry = Member(member, 0, 0, 0, Span.of_zeros(0), date_time)
            entry = replace(entry, attributes=_LIBRARY_MODE) if member in libraries else entry
            members[member] = with_content(entry, new, streams[new])
        pieces = zipped(padded_against_bomb_rule(members), source_date())
        installed = sum(len(new.data) for new in contents.values())
        return DeviceWheelFile(name, version, extra, f"{stem}-{self.tags}.whl", pieces, installed)

    def _dist_info(self, extra: str | None, part: int, parts: int) -> dict[str, bytes]:
        prefix = f"{self.host.dist_info}/"
        own = (name.removeprefix(prefix) for name in self.host.members if name.startswith(prefix))
        host_metadata = self.host.read(f"{prefix}METADATA")
        return {
            **{name: self.host.read(prefix + name) for name in own if _LICENCE.fullmatch(name)},
            "METADATA": self.project.device_metadata(host_metadata, extra, part, parts),
            "WHEEL": wheel_file(self.tags.expanded(), self.tags.build),
        }
