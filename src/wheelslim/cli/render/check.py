"""The report of `check`, as text."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from wheelslim.cli.render.layout import STATUSES, wrapped
from wheelslim.cli.render.verdicts import (
    install_lines,
    is_environment,
    note_lines,
    package_summary,
    verdicts_on,
)
from wheelslim.cli.terminal import printable
from wheelslim.reports.check import CheckReport
from wheelslim.reports.phrases import describe_shortfall
from wheelslim.support.sizes import exact
from wheelslim.support.wording import counted, listed


def check_lines(report: CheckReport, verbose: bool) -> Iterator[str]:
    """The findings, and then what passed."""
    verdict = "ok" if report.ok else counted(len(report.findings), "finding")
    verdict += f", with {counted(len(report.warnings), 'warning')}" if report.warnings else ""
    yield f"{Path(report.wheel).name}: {verdict}"
    for finding in report.findings:
        member = f"{finding.member}: " if finding.member else ""
        yield from wrapped(printable(f"[{finding.check}] {member}{finding.message}"))
    if is_environment(report.packages):
        yield from _environment_lines(report, verbose)
    else:
        yield from _passed_lines(report, verbose)
    if report.ok:
        limit = f", within {exact(report.limit)}" if report.limit else ""
        yield f"  {exact(report.size)}{limit}"
        yield (
            f"  {counted(report.members, 'member')}, "
            f"{counted(report.libraries, 'library', 'libraries')}, "
            f"{counted(report.compressed_slices, 'compressed slice')}"
        )
    for other in filter(None, (report.against, report.baseline)):
        yield from wrapped(printable(f"compared with {other}"))
    for gpu, wheel in report.served_elsewhere.items():
        yield from wrapped(printable(f"{gpu} is served by {Path(wheel).name}, of the same split"))


def _passed_lines(report: CheckReport, verbose: bool) -> Iterator[str]:
    for verdict in (
        v for package in report.packages for v in package.gpus if v.gpu in report.passed
    ):
        parts = [STATUSES[verdict.status], *[f"driver {verdict.driver}"] * bool(verdict.driver)]
        parts += map(describe_shortfall, () if verbose else verdict.specialties[:2])
        more = len(verdict.specialties) > 2 and not verbose
        parts += ["-v lists more specialties"] * more
        yield from wrapped(f"{verdict.names} ({verdict.gpu}): {'; '.join(parts)}")
        yield from note_lines([verdict if verbose else replace(verdict, specialties=())], verbose)


def _environment_lines(report: CheckReport, verbose: bool) -> Iterator[str]:
    packages = report.packages
    for sample in packages[0].gpus:
        verdicts = verdicts_on(sample.gpu, packages)
        summary = package_summary(sample.gpu, packages, len(packages))
        driver = max(verdict.driver or 0 for verdict in verdicts.values())
        yield from wrapped(
            f"{sample.names} ({sample.gpu}): {summary}" + f"; driver {driver}" * bool(driver)
        )
        for heading, names in (
            ("run", [name for name, verdict in verdicts.items() if verdict.runs]),
            (
                "with kernels that only trap or return there",
                [n for n, v in verdicts.items() if v.stubs],
            ),
        ):
            if names and (heading != "run" or names[1:]):
                yield from wrapped(
                    f"{heading}: {listed(names, len(names) if verbose else 20)}", "    "
                )
        for name, verdict in verdicts.items() if verbose else ():
            if notes := list(note_lines([verdict], verbose)):
                yield from (*wrapped(name, ""), *notes)
    if report.ok:  # a finding has its command
        yield from install_lines(packages, verbose)
