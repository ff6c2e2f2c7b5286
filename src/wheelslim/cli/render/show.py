"""The report of `show`, as text."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from wheelslim.cli.render.advice import advice_lines, unreachable_lines
from wheelslim.cli.render.gpus import gpu_lines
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
from wheelslim.reports.show import KernelTable, ShowReport
from wheelslim.support.sizes import MIB, human
from wheelslim.support.wording import counted

_PLACES = {"embedded": "embedded in host data", "archive": "in archives", "file": "loose files"}
_PART_ROWS, _LIST_ROWS = 16, 10
_QUALIFIER = re.compile(r"^void |(?:\w+|\(anonymous namespace\))::")
_TOKEN = re.compile(r"\w+|\W")
_GAP = "..."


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


def kernel_lines(kernels: KernelTable, most: int | None) -> Iterator[str]:
    """The largest templates, kernels and duplicates: `most` of each, or all with whole names."""

    def rows_of(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
        *figures, names = zip(head, *rows, strict=True)
        room = line_width() - sum(2 + max(map(len, column)) for column in figures) - 2
        brief = (shortened(names[0], room), *told_apart(names[1:], room)) if most else names
        return table(list(zip(*figures, brief, strict=True)), ">" * len(figures) + "<")

    if not kernels.kernels:
        yield "No kernels"
        return
    yield f"Largest of {counted(len(kernels.templates), 'template')} (code for all targets)"
    yield from rows_of(
        ("uncompressed", "zipped", "count", "template"),
        [
            (human(t.size), f"~{human(t.zipped)}", str(t.instantiations), t.name)
            for t in kernels.templates[:most]
        ],
    )
    yield f"Largest of {counted(len(kernels.kernels), 'kernel')}"
    yield from rows_of(
        ("uncompressed", "zipped", "kernel"),
        [(human(k.size), f"~{human(k.zipped)}", k.name) for k in kernels.kernels[:most]],
    )
    if not kernels.duplicates:
        return
    wasted = human(sum(duplicate.wasted for duplicate in kernels.duplicates))
    zipped = human(sum(duplicate.wasted_zipped for duplicate in kernels.duplicates))
    repeated = counted(len(kernels.duplicates), "kernel")
    yield f"Extra copies of {repeated} take {wasted} uncompressed, ~{zipped} zipped"
    shown = kernels.duplicates[:most]
    for member in dict.fromkeys(duplicate.member for duplicate in shown):
        yield from rows_of(
            ("uncompressed", "zipped", "copies", f"kernel in {member}"),
            [
                (human(d.wasted), f"~{human(d.wasted_zipped)}", str(d.copies), d.name)
                for d in shown
                if d.member == member
            ],
        )


def told_apart(names: Sequence[str], width: int) -> list[str]:
    """Names that fit `width`. A long one loses its namespaces, then what others have too."""
    names = list(map(printable, names))
    bare = {name: _QUALIFIER.sub("", name) for name in names}
    if len(set(bare.values())) < len(bare):  # some differ only in their namespaces
        bare = {name: name.removeprefix("void ") for name in names}
    alike = defaultdict(list)
    for text in dict.fromkeys(bare.values()):
        alike[text.partition("<")[0].partition("(")[0][:width]].append(text)
    brief = {
        text: _fitted(text, [other for other in texts if other != text], width)
        for texts in alike.values()
        for text in texts
    }
    return [name if len(name) <= width else brief[bare[name]] for name in names]


def _fitted(name: str, others: Sequence[str], width: int) -> str:
    """Its start, and the words at which it first departs from each of the others."""
    if len(name) <= width:
        return name
    starts = [token.start() for token in _TOKEN.finditer(name)]
    forks = {len(os.path.commonprefix([name, other])) for other in others}  # noqa: RUF071
    forks = {min(fork, len(name) - 1) for fork in forks}
    text = ""
    for head in range(width - len(_GAP), 3, -1):
        pieces = [name[:head]]
        for fork in sorted(fork for fork in forks if fork >= head):
            start = max(fork - 12, *(start for start in starts if start <= fork))
            word = _TOKEN.match(name, fork)
            pieces.append(name[start : min(word.end() if word else fork + 1, fork + 12)])
        if len(text := _GAP.join(pieces) + _GAP) <= width:
            break
    return shortened(text, width)
