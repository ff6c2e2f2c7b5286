"""The report of `check`."""

from __future__ import annotations

from dataclasses import dataclass

from wheelslim.reports.base import Report
from wheelslim.reports.verdicts import PackageVerdicts


@dataclass(frozen=True)
class Finding:
    """One problem that `check` found."""

    # The check that failed: record, zip, index, layout, slice, size, gpu, driver, survival,
    # growth, release or partner.
    check: str
    member: str | None  # None if the problem is not in one file
    message: str


@dataclass(frozen=True)
class CheckReport(Report):
    """The result of `check`: whether an input passed, and each problem that was found."""

    wheel: str
    ok: bool  # True if there are no findings
    size: int
    limit: int | None  # the value of --max-size
    members: int
    libraries: int
    compressed_slices: int
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]  # doubts and skipped checks, which do not affect `ok`
    against: str | None  # the original that the input was compared with
    baseline: str | None  # the earlier build that the input was compared with
    # Maps the id of a required GPU to the other wheel of the same split that serves it.
    served_elsewhere: dict[str, str]
    new_projects: tuple[str, ...]  # add-on projects that the baseline did not have
    packages: tuple[PackageVerdicts, ...]  # whether each package runs on the GPUs of --require
    passed: tuple[str, ...]  # the ids of the required GPUs that passed
