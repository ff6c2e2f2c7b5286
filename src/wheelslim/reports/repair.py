"""The report of `repair`."""

from __future__ import annotations

from dataclasses import dataclass

from wheelslim.reports.base import GpuChange, Report
from wheelslim.reports.verdicts import PackageVerdicts


@dataclass(frozen=True)
class Verification:
    """What was re-read from the finished wheel and found right."""

    members: int
    libraries: int  # members that were edited
    fatbins: int
    slices: int
    compressed_slices: int  # kept slices that were compressed in the input
    unjudged: tuple[str, ...]  # which real consumer could not be asked here, and why


@dataclass(frozen=True)
class LibraryReport:
    """What happened to one library."""

    member: str
    duplicates: tuple[str, ...]
    changed: bool
    size_before: int
    size_after: int
    installed_before: int
    installed_after: int
    slices_before: int
    slices_after: int
    driver_before: int | None
    driver_after: int | None
    notes: tuple[str, ...]


@dataclass(frozen=True)
class RepairReport(Report):
    """One written wheel."""

    wheel: str
    output: str
    dry_run: bool
    changed: bool
    effort: str
    size_before: int
    size_after: int
    installed_before: int
    installed_after: int
    limit: int
    room: int
    savings: dict[str, int]
    zstd_saving: int
    driver_before: int | None
    driver_after: int | None
    gpus: tuple[GpuChange, ...]
    libraries: tuple[LibraryReport, ...]
    left_alone: dict[str, str]
    verified: Verification
    warnings: tuple[str, ...]
    removed: tuple[str, ...]  # members that were left out
    sha256: str | None  # of the output, if it is one file and was written
    packages_before: tuple[PackageVerdicts, ...]
    packages: tuple[PackageVerdicts, ...]
