"""Merge the `check` reports for the wheels of a folder into one report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wheelslim.options.model import CheckOptions
from wheelslim.reports.check import CheckReport, Finding
from wheelslim.reports.verdicts import PackageVerdicts


def folder_report(
    folder: Path, reports: Sequence[CheckReport], options: CheckOptions
) -> CheckReport:
    """Return one report for a folder, given the report on each of its wheels.

    Each finding and warning starts with its wheel's name. The size is that of the largest wheel,
    because size limits apply to single files.
    """
    findings: list[Finding] = []
    warnings: list[str] = []
    packages: list[PackageVerdicts] = []
    served_elsewhere: dict[str, str] = {}
    for report in reports:
        name = Path(report.wheel).name
        findings += (replace(each, message=f"{name}: {each.message}") for each in report.findings)
        warnings += (f"{name}: {warning}" for warning in report.warnings)
        packages += (replace(package, name=name) for package in report.packages)
        served_elsewhere |= report.served_elsewhere
    return CheckReport(
        wheel=str(folder),
        ok=all(report.ok for report in reports),
        size=max(report.size for report in reports),
        limit=reports[0].limit,
        members=sum(report.members for report in reports),
        libraries=sum(report.libraries for report in reports),
        compressed_slices=sum(report.compressed_slices for report in reports),
        findings=tuple(findings),
        warnings=tuple(warnings),
        new_projects=tuple(sorted({name for report in reports for name in report.new_projects})),
        against=str(options.against) if any(report.against for report in reports) else None,
        baseline=str(options.baseline) if any(report.baseline for report in reports) else None,
        served_elsewhere=served_elsewhere,
        packages=tuple(packages),
        passed=_passed_in_all(reports),
    )


def _passed_in_all(reports: Sequence[CheckReport]) -> tuple[str, ...]:
    """Return the required GPUs that pass for at least one wheel and fail for none.

    A GPU that cannot run one wheel has not failed if it can run another wheel of the same split.
    """
    failed = set[str]()
    for report in reports:
        required = {verdict.gpu for package in report.packages for verdict in package.gpus}
        failed |= required.difference(report.passed, report.served_elsewhere)
    passed = dict.fromkeys(gpu for report in reports for gpu in report.passed)
    return tuple(gpu for gpu in passed if gpu not in failed)
