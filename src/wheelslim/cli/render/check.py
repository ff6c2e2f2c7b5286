"""The report of `check`, as text."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from wheelslim.cli.render.layout import wrapped
from wheelslim.cli.terminal import printable
from wheelslim.reports.check import CheckReport
from wheelslim.support.sizes import exact
from wheelslim.support.wording import counted


def check_lines(report: CheckReport) -> Iterator[str]:
    verdict = "ok" if report.ok else counted(len(report.findings), "finding")
    verdict += f", with {counted(len(report.warnings), 'warning')}" if report.warnings else ""
    yield f"{Path(report.wheel).name}: {verdict}"
    for finding in report.findings:
        member = f"{finding.member}: " if finding.member else ""
        yield from wrapped(printable(f"[{finding.check}] {member}{finding.message}"))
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
