"""A wheel as an input."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from wheelslim.formats.zipped import roughly_zipped
from wheelslim.packages.base import Source, StoredFile
from wheelslim.packages.wheel import record
from wheelslim.packages.wheel.archive import Archive
from wheelslim.packages.wheel.device_wheel import GENERATOR
from wheelslim.packages.wheel.metadata import naming_faults
from wheelslim.packages.wheel.names import platform_tags
from wheelslim.packages.wheel.pypi_rules import pypi_refusals
from wheelslim.packages.wheel.releases import every_install, listed_wheels, resolve, wheels_beside
from wheelslim.reports.check import Finding
from wheelslim.support import pypi_zip
from wheelslim.support.spans import Reader, Span


class WheelSource(Source):
    """A wheel. With --auditwheel, `archive` is what auditwheel made of the one at `path`."""

    noun = "wheel"

    def __init__(self, path: Path, archive: Archive) -> None:
        self.path, self.location, self.archive = path, archive.path, archive
        self.size = len(archive.data)
        self.files = {
            name: StoredFile(member.size, len(member.data), member.is_link)
            for name, member in archive.members.items()
            if not member.is_directory
        }
        self.header_size = self.size - sum(len(m.data) for m in archive.members.values())
        self.platform = platform_tags(archive.path.name)
        self.records = frozenset({archive.record_name, *record.signatures(archive.dist_info)})
        self._audit: record.Audit | None = None
        self._stored_sizes: dict[tuple[Span, ...], int] = {}

    def reader(self, name: str) -> Reader:
        return self.archive.reader(name)

    def unversioned(self, name: str) -> str:
        top, slash, rest = name.partition("/")
        stem = self.archive.dist_info.removesuffix(".dist-info")
        is_versioned = slash and top in (f"{stem}.dist-info", f"{stem}.data")
        return f"*{top.removeprefix(stem)}/{rest}" if is_versioned else name

    def path_of(self, name: str) -> None:
        return None

    def stored_size(self, parts: Sequence[Span]) -> int:
        # Remembered, since the wheels of a split drop much the same.
        if (key := tuple(parts)) not in self._stored_sizes:
            self._stored_sizes[key] = roughly_zipped(parts, share=12)
        return self._stored_sizes[key]

    def record_audit(self, digests: Mapping[str, bytes]) -> record.Audit:
        """What is wrong with RECORD, given the members' SHA-256 digests."""
        self._audit = self._audit or record.audit(self.archive, digests)
        return self._audit

    def faults(self, digests: Mapping[str, bytes]) -> Iterator[Finding]:
        """Yield what an installer or an index would refuse, given the members' SHA-256 digests."""
        for name, problem in self.record_audit(digests).problems.items():
            yield Finding("record", name, f"in RECORD, it {problem}")
        for fault in naming_faults(self.archive):
            yield Finding("zip", fault.member, fault.message)
        for member, rule in pypi_zip.zip_violations(self.archive.data):
            yield Finding("zip", member, f"PyPI refuses it: {rule}")
        if pypi_zip.bomb_shortfall(self.size, self.installed_size):
            rule = "it unpacks to over 64 MiB and 50 times its size"
            yield Finding("zip", None, f"PyPI refuses it: {rule}")

    def index_refusals(self) -> Iterator[str]:
        """Yield what only PyPI would refuse. Other indexes and all installers accept these."""
        metadata = self.archive.read(self.archive.metadata_name)
        return pypi_refusals(self.archive, self.location.name, metadata)

    def device_sources(self, sonames: Collection[str], extra: str | None = None) -> Sequence[Path]:
        index = wheels_beside(self.path)
        return [
            wheel.path
            for host in listed_wheels([self.path])
            for wheel in resolve(host, extra or host.every_gpu_extra, index).wheels
        ]

    def unmet_requirements(self) -> Iterator[str]:
        """Yield the add-ons that this wheel can depend on, and that its folder lacks."""
        for host in listed_wheels([self.path]):
            yield from every_install(host, wheels_beside(self.path)).missing


def is_addon(source: Source) -> bool:
    """Whether the input is a wheel that a split made, to hold the GPU code of a host wheel."""
    if not isinstance(source, WheelSource):
        return False
    return f"{GENERATOR}\n".encode() in source.archive.read(source.archive.wheel_name)
