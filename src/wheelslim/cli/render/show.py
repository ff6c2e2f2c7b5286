"""The report of `show`, as text."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from wheelslim.cli.render.layout import (
    CODECS,
    PARTS,
    against_limit,
    clipped,
    gpu_runs,
    gpu_table,
    line_width,
    shortened,
    status,
    table,
    wrapped,
)
from wheelslim.reports.gpus import Gap, GpuStanding
from wheelslim.reports.kernels import KernelTable
from wheelslim.reports.show import ShowReport, Suggestion
from wheelslim.support.sizes import MIB, human
from wheelslim.support.wording import counted

_PLACES = {"embedded": "embedded in host data", "archive": "in archives", "file": "loose files"}
_QUALIFIER = re.compile(r"^void |(?:\w+|\(anonymous namespace\))::")
_PART_ROWS, _LIST_ROWS, _NAME_WIDTH = 16, 10, 46


def show_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    yield shortened(Path(report.wheel).name, line_width())
    limit = against_limit(report.size, report.limit, "PyPI's limit")
    yield f"  {human(report.size)} zipped, {human(report.installed)} installed; {limit}"
    if report.kernels:
        yield from _kernel_lines(report.kernels, None if verbose else _LIST_ROWS)
        return
    yield from _byte_lines(report, verbose)
    if not report.gpus:
        yield "No GPU code"
    else:
        yield "Who can run it"
        yield from gpu_table(list(gpu_runs(report.gpus, _standing, not verbose)))
        for gap in report.gaps if verbose else report.gaps[:2]:
            yield from wrapped(gap_text(gap, report))
            kernels = [name for fatbin in gap.fatbins for name in fatbin.kernels]
            if verbose:
                for fatbin in gap.fatbins:
                    yield f"    {fatbin.member} at {fatbin.offset:#x}"
                    yield from (
                        f"      {shortened(name, line_width() - 6)}" for name in fatbin.kernels
                    )
            elif kernels:
                yield shortened(
                    f"    {counted(len(kernels), 'kernel')}, such as {min(kernels, key=len)}",
                    line_width(),
                )
        if len(report.gaps) > 2 and not verbose:
            yield f"  and {counted(len(report.gaps) - 2, 'more such group')}, which -v shows"
        uses = (f"{u.slices:,} {CODECS[u.codec]} ({human(u.stored)})" for u in report.compression)
        yield f"Slices: {', '.join(uses)}"
    if report.unmanaged:
        yield "Code outside fatbins, which the package picks from by itself"
        yield from table(list(_unmanaged_rows(report)), "<<>>")
    if report.suggestions:
        yield "What to do next (estimated; each saving after the first comes on top of it)"
        for suggestion in report.suggestions if verbose else _best(report.suggestions):
            command = suggestion.command.removesuffix(f" {shlex.quote(report.wheel)}")
            yield f"  {command}  saves {human(suggestion.saving)}"
            harmless = f"keeps every GPU and driver, and leaves {human(suggestion.size)}"
            costs = " | ".join(suggestion.costs) or harmless
            brief = f"    {clipped(costs.split('; '), '; ', line_width() - 4)}"
            yield from wrapped(costs, "    ") if verbose else [brief]


def _unmanaged_rows(report: ShowReport) -> Iterator[tuple[str, ...]]:
    groups = defaultdict(list)
    for code in report.unmanaged:
        groups[code.target, code.place].append(code)
    for (target, place), codes in sorted(groups.items()):
        count = counted(sum(code.count for code in codes), "object")
        yield target, _PLACES[place], count, human(sum(code.installed for code in codes))


def _best(suggestions: Sequence[Suggestion]) -> list[Suggestion]:
    """The largest savings, and among them one at least that loses no GPU."""
    shown = list(suggestions[:4])
    safe = next(
        (other for other in suggestions[1:] if "--allow-gpu-loss" not in other.command), None
    )
    if safe and safe not in shown:
        shown[-1] = safe
    return shown


def _standing(row: GpuStanding) -> tuple[str, str]:
    return status(row.standing), f"driver {row.standing.driver}" if row.standing.driver else ""


def _byte_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    parts = sorted(report.parts, key=lambda part: -part.zipped)
    rows = [(p.target or PARTS[p.kind], p.zipped, p.installed, p.estimated) for p in parts]
    if len(rows) > _PART_ROWS and not verbose:
        rows, rest = rows[: _PART_ROWS - 1], rows[_PART_ROWS - 1 :]
        rows.append((f"{len(rest)} more", sum(r[1] for r in rest), sum(r[2] for r in rest), True))
    unit, scale = ("MiB", MIB) if report.size >= 4 * MIB else ("KiB", 1024)
    cells = [
        (name, f"{'~' * estimated}{zipped / scale:.1f}", f"{installed / scale:.1f}")
        for name, zipped, installed, estimated in rows
    ]
    half, head = (len(cells) + 1) // 2, ("", "zipped", "installed")
    pairs = zip_longest([head, *cells[:half]], [head, *cells[half:]], fillvalue=("", "", ""))
    yield f"Where the bytes are, in {unit} (~ marks an estimate)"
    yield from table([(*left, *right) for left, right in pairs], "<>><>>")
    members = (
        report.members
        if verbose
        else [m for m in report.members[:3] if m.zipped * 20 > report.size]
    )
    if len(report.members) > 1 and members:
        yield from table(
            [(m.member, human(m.zipped), human(m.installed)) for m in members], "<>>", 0
        )


def gap_text(gap: Gap, report: ShowReport) -> str:
    objects = sum(fatbin.objects for fatbin in gap.fatbins)
    what = counted(len(gap.fatbins), "fatbin")
    what += f" linked from {counted(objects, 'object')}" if objects else ""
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


def _kernel_lines(kernels: KernelTable, most: int | None) -> Iterator[str]:
    def brief(name: str) -> str:
        """A long name loses its namespaces, and then its end."""
        if not most or len(name) <= _NAME_WIDTH:
            return name
        bare = _QUALIFIER.sub("", name)
        return bare if len(bare) <= _NAME_WIDTH else f"{bare[: _NAME_WIDTH - 3]}..."

    if not kernels.kernels:
        yield "No kernels"
        return
    yield f"Largest of {counted(len(kernels.templates), 'template')} (code for all targets)"
    rows = [
        (human(t.size), f"~{human(t.zipped)}", str(t.instantiations), t.name)
        for t in kernels.templates[:most]
    ]
    yield from table([("code", "zipped", "count", "template"), *rows], ">>><", 3 if most else None)
    yield f"Largest of {counted(len(kernels.kernels), 'kernel')}"
    largest = [
        (human(k.size), f"~{human(k.zipped)}", brief(k.name)) for k in kernels.kernels[:most]
    ]
    yield from table([("code", "zipped", "kernel"), *largest], ">><", 2 if most else None)
    if kernels.duplicates:
        wasted = human(sum(duplicate.wasted for duplicate in kernels.duplicates))
        repeated = counted(len(kernels.duplicates), "kernel")
        yield f"{repeated} duplicated across objects, wasting {wasted}"
        shown = kernels.duplicates[:most]
        for member in dict.fromkeys(duplicate.member for duplicate in shown):
            rows = [
                (human(d.wasted), f"~{human(d.wasted_zipped)}", str(d.copies), brief(d.name))
                for d in shown
                if d.member == member
            ]
            head = ("wasted", "zipped", "copies", f"kernel in {member}")
            yield from table([head, *rows], ">>><", 3 if most else None)
