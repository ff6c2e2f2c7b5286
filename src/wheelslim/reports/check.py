"""The report of `check`."""

from __future__ import annotations

from dataclasses import dataclass

from wheelslim.reports.base import Report
from wheelslim.reports.verdicts import PackageVerdicts


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong."""

    # record, zip, index, layout, slice, size, gpu, driver, survival, growth, release or partner
    check: str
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
    warnings: tuple[str, ...]  # what the verdict does not cover
    against: str | None  # the inputs that it was compared with
    baseline: str | None
    # For a required GPU that another wheel of the same split serves, that wheel.
    served_elsewhere: dict[str, str]
    new_projects: tuple[str, ...]  # device projects that the baseline did not have
    packages: tuple[PackageVerdicts, ...]  # on the GPUs of --require
    passed: tuple[str, ...]  # those GPUs that meet it
