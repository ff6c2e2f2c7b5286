"""The report of `check`, as text."""

from __future__ import annotations

from collections.abc import Iterator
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
from wheelslim.support.sizes import exact
from wheelslim.support.wording import counted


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
    passed = [v for package in report.packages for v in package.gpus if v.gpu in report.passed]
    for verdict in passed:
        driver = f"; driver {verdict.driver}" if verdict.driver else ""
        yield from wrapped(f"{verdict.names} ({verdict.gpu}): {STATUSES[verdict.status]}{driver}")
    yield from note_lines(passed, verbose)


def _environment_lines(report: CheckReport, verbose: bool) -> Iterator[str]:
    packages = report.packages
    for sample in packages[0].gpus:
        verdicts = verdicts_on(sample.gpu, packages)
        summary = package_summary(sample.gpu, packages, len(packages))
        driver = max(verdict.driver or 0 for verdict in verdicts.values())
        yield from wrapped(
            f"{sample.names} ({sample.gpu}): {summary}" + f"; driver {driver}+" * bool(driver)
        )
        if len(running := [name for name, verdict in verdicts.items() if verdict.runs]) > 1:
            yield from wrapped(f"runs: {', '.join(running)}", "    ")
        if stubbed := [name for name, verdict in verdicts.items() if verdict.stubs]:
            text = f"some kernels only trap or return, which -v names, in: {', '.join(stubbed)}"
            yield from wrapped(text, "    ")
        for name, verdict in verdicts.items() if verbose else ():
            if notes := list(note_lines([verdict], verbose)):
                yield from (*wrapped(f"{name}:", "    "), *(f"    {note}" for note in notes))
    if report.ok:  # a finding has its command
        yield from install_lines(packages, verbose)
