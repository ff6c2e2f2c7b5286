"""Who can run each library, and the fatbins that some GPUs lack, as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from wheelslim.cli.render.layout import file_names, gpu_runs, line_width, shortened, wrapped
from wheelslim.cli.render.verdicts import is_environment
from wheelslim.reports.base import Gap
from wheelslim.reports.show import LibraryFacts, ShowReport
from wheelslim.support.wording import counted


def who_runs_heading(report: ShowReport) -> str:
    """The heading of the table of GPUs."""
    has_alternatives = any(library.alternatives for library in report.libraries)
    return "Who can run it" + ", with the best of its alternative libraries" * has_alternatives


def library_lines(report: ShowReport) -> Iterator[str]:
    """The libraries where they differ, and outside an environment, each fatbin that GPUs lack."""
    if groups := libraries_apart(report):
        yield "By library"
    for summary, members in groups.items():
        yield from wrapped(f"{file_names(members, len(members))}: {summary}")
    gaps = () if is_environment(report.packages) else report.gaps
    if gaps:
        yield "Fatbins that some GPUs lack"
    for gap in gaps:
        yield from wrapped(gap_text(gap, report))
        for fatbin in gap.fatbins:
            yield f"    {fatbin.member} at {fatbin.offset:#x}"
            yield from (f"      {shortened(name, line_width() - 6)}" for name in fatbin.kernels)


def libraries_apart(report: ShowReport) -> dict[str, list[str]]:
    """The libraries by who can run them. Empty if they do not differ."""
    groups = defaultdict(list)
    for library in report.libraries:
        if library.gpus:
            groups[_summary(library)].append(library.member)
    return groups if len(groups) > 1 else {}


def _summary(library: LibraryFacts) -> str:
    """As in "native 7.0-9.0; JIT 10.0-future; from driver 525"."""
    runs = defaultdict(list)
    for ids, _, verdict in gpu_runs(library.gpus, lambda row: (row.standing.status,), True):
        if verdict != "cannot-run":
            runs[verdict.replace("jit", "JIT")].append(ids)
    parts = [f"{verdict} {', '.join(ids)}" for verdict, ids in runs.items()] or ["no GPU"]
    return "; ".join(parts + [f"driver {library.driver}+"] * bool(library.driver))


def gap_text(gap: Gap, report: ShowReport) -> str:
    """A sentence on which fatbins of which libraries some GPUs lack."""
    objects = sum(fatbin.objects for fatbin in gap.fatbins)
    what = counted(len(gap.fatbins), "fatbin")
    what += f" linked from {counted(objects, 'object')}" if objects else ""
    if len(report.libraries) > 1:
        what += f" in {file_names([fatbin.member for fatbin in gap.fatbins])}"
    one = len(gap.fatbins) == 1
    majors = {gpu.partition(".")[0] for gpu in gap.runs_on}
    if not gap.runs_on:
        return f"{what} {'holds' if one else 'hold'} no code for any GPU"
    if len(majors) == 1 and not majors & {gpu.partition(".")[0] for gpu in gap.missing_on}:
        where = f"{majors.pop()}.x" if "." in gap.runs_on[0] else gap.runs_on[0]
        return f"{what} ({', '.join(gap.targets)}) {'runs' if one else 'run'} only on {where}"
    rows = [row for row in report.gpus if row.gpu in gap.missing_on]
    names = ", ".join(row.names.split(", ")[0] or row.gpu for row in rows)
    text = f"{what} {'does' if one else 'do'} not run on {names}"
    if len(rows) == 1 and rows[0].standing.missing == len(gap.fatbins):
        others = rows[0].standing.native + rows[0].standing.jit
        text += f", which can run nothing but the other {counted(others, 'fatbin')}"
    return text
