"""Where the bytes of an input are, as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from wheelslim.cli.render.layout import (
    CODECS,
    PARTS,
    against_limit,
    line_width,
    table,
    wrapped,
)
from wheelslim.reports.show import MemberSum, ShowReport, SumKind
from wheelslim.support.sizes import MIB, human
from wheelslim.support.wording import and_more, counted, listed

_PLACES = {"embedded": "embedded in host data", "archive": "in archives", "file": "loose files"}
_SUMS: dict[SumKind, str] = {
    "package": "By package",
    "folder": "Other files by folder",
    "extension": "Other files by extension",
    "target": "Other files by the GPU in their names",
}
_LARGEST, _FOLDER_ROWS, _NOTABLE_SHARE = 3, 30, 0.1


def size_line(report: ShowReport) -> str:
    """The size of the whole."""
    if report.on_disk:
        return f"{human(report.size)} on disk"
    totals = f"{human(report.size)} zipped, {human(report.installed)} installed"
    limit = against_limit(report.size, report.limit, "PyPI's limit")
    return f"{totals}; {limit}" if report.wheel.endswith(".whl") else totals


def largest_lines(report: ShowReport) -> Iterator[str]:
    """A line on the largest packages or parts, and one on scattered files that add up."""
    sums = {kind: [row for row in report.sums if row.kind == kind] for kind in _SUMS}
    parts = sorted(report.parts, key=lambda part: -part.zipped)
    largest = [f"{p.target or PARTS[p.kind]} {'~' * p.estimated}{human(p.zipped)}" for p in parts]
    largest = _spelt(sums["package"]) if sums["package"][1:] else largest
    if report.size:
        yield from wrapped(f"Largest: {', '.join(largest[:_LARGEST])}")
    notable = [
        row
        for kind in ("folder", "extension")
        for row in sums[kind][:1]
        if row.zipped > _NOTABLE_SHARE * report.size and row.name != "*.py"
    ]
    if notable:
        rows = (f"{r.name} {human(r.zipped)} in {counted(r.members, 'file')}" for r in notable)
        yield from wrapped(f"Other files: {'; '.join(rows)}")
    if (
        sums["target"][1:]
        and sum(row.zipped for row in sums["target"]) > _NOTABLE_SHARE * report.size
    ):
        targets = listed(_spelt(sums["target"]), _LARGEST)
        yield from wrapped(f"Files named for a GPU, which --remove can leave out: {targets}")


def _spelt(sums: Sequence[MemberSum]) -> list[str]:
    return [f"{row.name} {human(row.zipped)}" for row in sums]


def size_tables(report: ShowReport) -> Iterator[str]:
    """Every part, sum and member, the codecs, and the code outside fatbins."""
    yield from _part_lines(report)

    def sizes(zipped: int, installed: int) -> list[str]:
        return [human(installed)] if report.on_disk else [human(zipped), human(installed)]

    figures = ">" * len(sizes(0, 0))
    for kind, heading in _SUMS.items():
        sums = [row for row in report.sums if row.kind == kind]
        if rows := [
            (r.name, counted(r.members, "file"), *sizes(r.zipped, r.installed)) for r in sums
        ]:
            yield heading
            yield from table(rows, f"<>{figures}", 0)
    members = report.members[: _FOLDER_ROWS if report.on_disk else None]
    if members[1:]:
        yield "Members"
        yield from table(
            [(m.member, *sizes(m.zipped, m.installed)) for m in members], f"<{figures}", 0
        )
    if rest := len(report.members) - len(members):
        yield f"  {and_more(rest)}, which --json lists"
    if report.gpus:
        uses = (f"{u.slices:,} {CODECS[u.codec]} ({human(u.stored)})" for u in report.compression)
        yield from wrapped(f"Slices: {', '.join(uses)}", "")
    if unmanaged := list(_unmanaged_rows(report)):
        yield "Code outside fatbins, which the package picks from by itself"
        yield from table(unmanaged, "<<>>")


def _part_lines(report: ShowReport) -> Iterator[str]:
    unit, scale = ("MiB", MIB) if report.size >= 4 * MIB else ("KiB", 1024)
    cells: list[tuple[str, ...]] = [
        (
            part.target or PARTS[part.kind],
            *[f"{'~' * part.estimated}{part.zipped / scale:.1f}"] * (not report.on_disk),
            f"{part.installed / scale:.1f}",
        )
        for part in sorted(report.parts, key=lambda part: -part.zipped)
    ]
    head = ("", "on disk") if report.on_disk else ("", "zipped", "installed")
    half, align = (len(cells) + 1) // 2, "<>>"[: len(head)]
    pairs = zip_longest([head, *cells[:half]], [head, *cells[half:]], fillvalue=("",) * len(head))
    yield f"Where the bytes are, in {unit}{' (~ marks an estimate)' * (not report.on_disk)}"
    lines = table([(*left, *right) for left, right in pairs], align * 2)
    yield from lines if max(map(len, lines)) <= line_width() else table([head, *cells], align)


def _unmanaged_rows(report: ShowReport) -> Iterator[tuple[str, ...]]:
    groups = defaultdict(list)
    for code in report.unmanaged:
        if code.place in _PLACES:
            groups[code.target, code.place].append(code)
    for (target, place), codes in sorted(groups.items()):
        count = counted(sum(code.count for code in codes), "object")
        yield target, _PLACES[place], count, human(sum(code.installed for code in codes))
