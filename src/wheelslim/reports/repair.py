"""The report of `repair`."""

from __future__ import annotations

from dataclasses import dataclass

from wheelslim.reports.base import GpuChange, Report
from wheelslim.reports.verdicts import PackageVerdicts


@dataclass(frozen=True)
class Verification:
    """Counts of what the verifier read back from the output and found correct."""

    members: int
    libraries: int  # members that were edited
    fatbins: int
    slices: int
    compressed_slices: int  # kept slices that were compressed in the input
    unjudged: tuple[str, ...]  # checks that could not run on this machine, each with the reason


@dataclass(frozen=True)
class LibraryReport:
    """One library's size, number of slices and oldest driver, before and after a repair."""

    member: str
    duplicates: tuple[str, ...]  # other members with identical content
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
    """The result of `repair` for one input: what was saved, kept and verified."""

    wheel: str
    output: str
    dry_run: bool
    changed: bool
    effort: str
    size_before: int
    size_after: int
    installed_before: int
    installed_after: int
    limit: int  # --max-size, or else PyPI's limit; 0 if the input is not a wheel
    room: int  # bytes left under the limit; negative if the output is over it
    savings: dict[str, int]  # the estimated bytes that each step saved
    zstd_saving: int  # an estimate of what --min-driver 550 would save in addition
    driver_before: int | None
    driver_after: int | None
    gpus: tuple[GpuChange, ...]
    libraries: tuple[LibraryReport, ...]
    left_alone: dict[str, str]  # members that were not edited, each with the reason
    verified: Verification
    warnings: tuple[str, ...]
    removed: tuple[str, ...]  # members that were left out of the output
    sha256: str | None  # of the output, if it is one file and was written
    packages_before: tuple[PackageVerdicts, ...]
    packages: tuple[PackageVerdicts, ...]
