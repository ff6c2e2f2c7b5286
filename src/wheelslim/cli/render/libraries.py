"""Two sections of `show -v`: the GPUs that run each library, and the gaps in GPU support.

A gap is a set of fatbins that have no code for certain GPUs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from wheelslim.cli.render.environment import is_environment
from wheelslim.cli.render.kernels import abbreviated
from wheelslim.cli.render.layout import (
    VERBOSE_NAMES,
    VERBOSE_ROWS,
    file_names,
    first_name,
    gpu_rows,
    line_width,
    more_rows,
    wrapped,
    wrapped_rows,
)
from wheelslim.reports.base import Gap
from wheelslim.reports.show import LibraryFacts, ShowReport
from wheelslim.support.wording import counted

_FATBINS_PER_GAP = 3


def who_runs_heading(report: ShowReport) -> str:
    """Return the heading for the table of GPUs."""
    if any(library.alternatives for library in report.libraries):
        return "Who can run it, if the package loads each GPU's best build of a library"
    return "Who can run it"


def library_lines(report: ShowReport) -> Iterator[str]:
    """Yield the GPUs that run each library, and then the fatbins with no code for some GPUs.

    The first part is left out if all the libraries have the same GPU support.
    """
    groups = list(libraries_by_support(report).items())
    if groups:
        yield "By library"
    rows = [f"{file_names(members, VERBOSE_NAMES)}: {summary}" for summary, members in groups]
    yield from wrapped_rows(rows, VERBOSE_ROWS, verbose=True)
    if report.gaps and not is_environment(report.packages):
        yield "Fatbins with no code for some GPUs"
        for gap in report.gaps[:VERBOSE_NAMES]:
            yield from _gap_lines(gap, report)
        yield from more_rows(len(report.gaps), VERBOSE_NAMES, verbose=True)


def _gap_lines(gap: Gap, report: ShowReport) -> Iterator[str]:
    """Yield a sentence on a set of fatbins that some GPUs cannot run.

    Then yield the location of the first few fatbins, and the names of their kernels.
    """
    yield from wrapped(gap_text(gap, report))
    indent = "      "
    for fatbin in gap.fatbins[:_FATBINS_PER_GAP]:
        yield f"    {fatbin.member} at {fatbin.offset:#x}"
        for name in abbreviated(fatbin.kernels[:VERBOSE_NAMES], line_width() - len(indent)):
            yield indent + name
        yield from more_rows(len(fatbin.kernels), VERBOSE_NAMES, verbose=True, indent=indent)
    yield from more_rows(len(gap.fatbins), _FATBINS_PER_GAP, verbose=True, indent="    ")


def libraries_by_support(report: ShowReport) -> dict[str, list[str]]:
    """Map each summary of GPU support, such as "native 7.0-9.0", to the paths of its libraries.

    Return {} if all libraries have the same summary.
    """
    groups = defaultdict(list)
    for library in report.libraries:
        if library.gpus:
            groups[_support_summary(library)].append(library.member)
    return groups if len(groups) > 1 else {}


def _support_summary(library: LibraryFacts) -> str:
    """Return a phrase such as "native 7.0-9.0; JIT 10.0-future; driver 525+"."""
    ranges_by_status = defaultdict(list)
    for ids, _, status in gpu_rows(library.gpus, lambda row: (row.standing.status,), merge=True):
        if status != "cannot-run":
            ranges_by_status[status.replace("jit", "JIT")].append(ids)
    parts = [f"{status} {', '.join(ranges)}" for status, ranges in ranges_by_status.items()]
    summary = "; ".join(parts) or "no GPU"
    if library.driver:
        summary += f"; driver {library.driver}+"
    return summary


def gap_text(gap: Gap, report: ShowReport) -> str:
    """Return a sentence that describes the fatbins of `gap`, and the GPUs that cannot run them."""
    subject = _describe_fatbins(gap, report)
    is_single = len(gap.fatbins) == 1
    if not gap.runs_on:
        return f"{subject} {'holds' if is_single else 'hold'} no code for any GPU"
    if architecture := _only_architecture(gap):
        verb = "runs" if is_single else "run"
        return f"{subject} ({', '.join(gap.targets)}) {verb} only on {architecture}"
    lacking = [row for row in report.gpus if row.gpu in gap.missing_on]
    names = ", ".join(first_name(row.names) or row.gpu for row in lacking)
    text = f"{subject} {'does' if is_single else 'do'} not run on {names}"
    if len(lacking) == 1 and lacking[0].standing.missing == len(gap.fatbins):
        standing = lacking[0].standing
        text += f", which runs only the other {counted(standing.native + standing.jit, 'fatbin')}"
    return text


def _describe_fatbins(gap: Gap, report: ShowReport) -> str:
    """Return a phrase such as "1 fatbin linked from 2 objects in librdc.so"."""
    text = counted(len(gap.fatbins), "fatbin")
    if objects := sum(fatbin.objects for fatbin in gap.fatbins):
        text += f" linked from {counted(objects, 'object')}"
    if len(report.libraries) > 1:
        text += f" in {file_names([fatbin.member for fatbin in gap.fatbins])}"
    return text


def _only_architecture(gap: Gap) -> str | None:
    """Return the one major architecture that runs the fatbins of `gap`, as "8.x" or "gfx942".

    Return None if several architectures run them, or if only some GPUs of that architecture do.
    """
    running = {gpu.partition(".")[0] for gpu in gap.runs_on}
    lacking = {gpu.partition(".")[0] for gpu in gap.missing_on}
    if len(running) != 1 or running & lacking:
        return None
    major = running.pop()
    return f"{major}.x" if "." in gap.runs_on[0] else major
