"""The report of `show`, as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from wheelslim.cli.render.advice import advice_lines, unreachable_lines
from wheelslim.cli.render.gpus import gpu_lines
from wheelslim.cli.render.kernels import kernel_lines
from wheelslim.cli.render.layout import (
    CODECS,
    PARTS,
    against_limit,
    line_width,
    shortened,
    table,
    wrapped,
)
from wheelslim.cli.terminal import printable
from wheelslim.reports.show import ShowReport
from wheelslim.support.sizes import MIB, human
from wheelslim.support.wording import counted

_PLACES = {"embedded": "embedded in host data", "archive": "in archives", "file": "loose files"}
_PART_ROWS, _LIST_ROWS = 16, 10


def show_lines(report: ShowReport, verbose: bool) -> Iterator[str]:
    """About a screen of text, or with `verbose`, everything."""
    yield shortened(Path(report.wheel).name, line_width())
    limit = against_limit(report.size, report.limit, "PyPI's limit")
    totals = f"{human(report.size)} zipped, {human(report.installed)} installed"
    yield from wrapped(f"{totals}; {limit}" if report.wheel.endswith(".whl") else totals)
    if report.kernels:
        yield from kernel_lines(report.kernels, None if verbose else _LIST_ROWS)
        return
    yield from _byte_lines(report, verbose)
    yield from unreachable_lines(report, verbose)
    for path in report.device_files:
        yield from wrapped(f"Device code is read from {printable(Path(path).name)}")
    if not report.gpus:
        yield "No GPU code"
    else:
        yield from gpu_lines(report, verbose)
        uses = (f"{u.slices:,} {CODECS[u.codec]} ({human(u.stored)})" for u in report.compression)
        yield from wrapped(f"Slices: {', '.join(uses)}", "")
    if rows := list(_unmanaged_rows(report)):
        yield "Code outside fatbins, which the package picks from by itself"
        yield from table(rows, "<<>>")
    yield from advice_lines(report, verbose)


def _unmanaged_rows(report: ShowReport) -> Iterator[tuple[str, ...]]:
    groups = defaultdict(list)
    for code in report.unmanaged:
        if code.place in _PLACES:
            groups[code.target, code.place].append(code)
    for (target, place), codes in sorted(groups.items()):
        count = counted(sum(code.count for code in codes), "object")
        yield target, _PLACES[place], count, human(sum(code.installed for code in codes))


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
    lines = table([(*left, *right) for left, right in pairs], "<>><>>")
    yield from lines if max(map(len, lines)) <= line_width() else table([head, *cells], "<>>")
    members = (
        report.members
        if verbose
        else [m for m in report.members[:3] if m.zipped * 20 > report.size]
    )
    if len(report.members) > 1 and members:
        yield from table(
            [(m.member, human(m.zipped), human(m.installed)) for m in members], "<>>", 0
        )
