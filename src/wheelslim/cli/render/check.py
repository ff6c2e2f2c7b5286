"""The report of `check`, as text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from wheelslim.cli.render.environment import (
    install_lines,
    is_environment,
    package_summary,
    verdicts_on,
)
from wheelslim.cli.render.layout import STATUSES, wrapped
from wheelslim.cli.render.verdicts import note_lines
from wheelslim.reports.check import CheckReport
from wheelslim.reports.verdicts import Verdict
from wheelslim.support.sizes import exact
from wheelslim.support.wording import counted


def check_lines(report: CheckReport, verbose: bool) -> Iterator[str]:
    """Yield the lines of the report: the result, every finding, and then what passed."""
    result = "ok" if report.ok else counted(len(report.findings), "finding")
    if report.warnings:
        result += f", with {counted(len(report.warnings), 'warning')}"
    yield f"{Path(report.wheel).name}: {result}"
    for finding in report.findings:
        member = f"{finding.member}: " if finding.member else ""
        yield from wrapped(f"[{finding.check}] {member}{finding.message}")
    if is_environment(report.packages):
        yield from _environment_lines(report, verbose)
    else:
        yield from _passed_gpu_lines(report, verbose)
    if report.ok:
        limit = f", within {exact(report.limit)}" if report.limit else ""
        yield f"  {exact(report.size)}{limit}"
        yield (
            f"  {counted(report.members, 'member')}, "
            f"{counted(report.libraries, 'library', 'libraries')}, "
            f"{counted(report.compressed_slices, 'compressed slice')}"
        )
    for other in (report.against, report.baseline):
        if other:
            yield from wrapped(f"compared with {other}")
    for gpu, wheel in report.served_elsewhere.items():
        yield from wrapped(f"{gpu} can use {Path(wheel).name}, another wheel of the same split")


def _passed_gpu_lines(report: CheckReport, verbose: bool) -> Iterator[str]:
    """Yield a line for each GPU that met --require, and notes on any code that those GPUs lack."""
    passed = []
    for package in report.packages:
        passed += [verdict for verdict in package.gpus if verdict.gpu in report.passed]
    for verdict in passed:
        driver = f"; driver {verdict.driver}" if verdict.driver else ""
        yield from wrapped(f"{verdict.names} ({verdict.gpu}): {STATUSES[verdict.status]}{driver}")
    yield from note_lines(passed, verbose)


def _environment_lines(report: CheckReport, verbose: bool) -> Iterator[str]:
    """Yield lines that say which installed packages each GPU of --require can run."""
    packages = report.packages
    for required in packages[0].gpus:  # every package is judged on the same GPUs
        verdicts = verdicts_on(required.gpu, packages)
        summary = package_summary(required.gpu, packages, len(packages))
        if driver := max(verdict.driver or 0 for verdict in verdicts.values()):
            summary += f"; driver {driver}+"
        yield from wrapped(f"{required.names} ({required.gpu}): {summary}")
        yield from _package_lines(verdicts, verbose)
    if report.ok:  # otherwise each finding already gives its install command
        yield from install_lines(packages, verbose)


def _package_lines(verdicts: dict[str, Verdict], verbose: bool) -> Iterator[str]:
    """Yield the packages that one GPU runs, and notes on their kernels.

    `verdicts` maps each package's name to how that package runs on the GPU.
    """
    indent = "    "
    running = [name for name, verdict in verdicts.items() if verdict.runs]
    if len(running) > 1:
        yield from wrapped(f"runs: {', '.join(running)}", indent)
    with_stubs = ", ".join(name for name, verdict in verdicts.items() if verdict.stubs)
    if with_stubs:
        text = f"in {with_stubs}, some kernels only trap or return (-v names those kernels)"
        yield from wrapped(text, indent)
    if not verbose:
        return
    for name, verdict in verdicts.items():
        notes = list(note_lines([verdict], verbose))
        if notes:
            yield from wrapped(f"{name}:", indent)
            yield from (indent + note for note in notes)
