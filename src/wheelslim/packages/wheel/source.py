"""`WheelSource`, which presents a wheel as an input."""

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

_SAMPLE_ONE_IN = 12  # a zipped size is estimated by compressing at most one byte in this many


class WheelSource(Source):
    """A wheel that is read as an input.

    With --auditwheel, `path` is the wheel that the user named, and `archive` is auditwheel's
    output.
    """

    noun = "wheel"

    def __init__(self, path: Path, archive: Archive) -> None:
        self.path = path
        self.location = archive.path
        self.archive = archive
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
        if slash and top in (f"{stem}.dist-info", f"{stem}.data"):
            return f"*{top.removeprefix(stem)}/{rest}"
        return name

    def path_of(self, name: str) -> None:
        return None

    def stored_size(self, parts: Sequence[Span]) -> int:
        # Cached, because the wheels of one split often drop the same byte ranges.
        key = tuple(parts)
        if key not in self._stored_sizes:
            self._stored_sizes[key] = roughly_zipped(parts, _SAMPLE_ONE_IN)
        return self._stored_sizes[key]

    def record_audit(self, digests: Mapping[str, bytes]) -> record.Audit:
        """Return what is wrong with the wheel's RECORD, given the SHA-256 digest of each member."""
        self._audit = self._audit or record.audit(self.archive, digests)
        return self._audit

    def faults(self, digests: Mapping[str, bytes]) -> Iterator[Finding]:
        """Yield each fault for which an installer or PyPI would refuse the wheel.

        This covers RECORD, the project's name and version, and the zip's structure. `digests` holds
        the SHA-256 digest of each member.
        """
        for name, problem in self.record_audit(digests).problems.items():
            yield Finding("record", name, f"RECORD is wrong: this file {problem}")
        for fault in naming_faults(self.archive):
            yield Finding("zip", fault.member, fault.message)
        for member, rule in pypi_zip.zip_violations(self.archive.data):
            yield Finding("zip", member, f"PyPI refuses it: {rule}")
        if pypi_zip.bomb_shortfall(self.size, self.installed_size):
            rule = "the wheel unpacks to over 64 MiB and over 50 times its size, like a zip bomb"
            yield Finding("zip", None, f"PyPI refuses it: {rule}")

    def index_refusals(self) -> Iterator[str]:
        """Yield each reason why PyPI would refuse the wheel, although installers accept it."""
        metadata = self.archive.read(self.archive.metadata_name)
        return pypi_refusals(self.archive, self.location.name, metadata)

    def device_sources(self, sonames: Collection[str], extra: str | None = None) -> Sequence[Path]:
        index = wheels_beside(self.path)
        addons = []
        for host in listed_wheels([self.path]):
            addons += resolve(host, extra or host.every_gpu_extra, index).wheels
        return [addon.path for addon in addons]

    def unmet_requirements(self) -> Iterator[str]:
        """Yield this wheel's requirements on add-ons, if no wheel in the same folder meets them."""
        for host in listed_wheels([self.path]):
            yield from every_install(host, wheels_beside(self.path)).missing


def is_addon(source: Source) -> bool:
    """Return whether the input is an add-on: a wheel that `split` made to hold GPU code."""
    if not isinstance(source, WheelSource):
        return False
    return f"{GENERATOR}\n".encode() in source.archive.read(source.archive.wheel_name)
