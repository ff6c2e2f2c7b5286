"""The report of `check`."""

from __future__ import annotations

from dataclasses import dataclass

from wheelslim.reports.base import Report


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong."""

    check: str  # record, zip, layout, slice, size, gpu, driver or survival
    member: str | None
    message: str


@dataclass(frozen=True)
class CheckReport(Report):
    """The verdict on one input."""

    wheel: str
    ok: bool
    size: int
    limit: int | None
    members: int
    libraries: int
    compressed_slices: int
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...] = ()  # what the verdict does not cover
