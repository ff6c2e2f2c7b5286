"""The sections of `show` that say what takes up an input's size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from wheelslim.cli.render.layout import (
    CODECS,
    SIZE_LABELS,
    VERBOSE_ROWS,
    against_limit,
    line_width,
    more_rows,
    table,
    wrapped,
)
from wheelslim.reports.show import MemberSize, MemberSum, Part, ShowReport, SumKind
from wheelslim.support.sizes import MIB, human
from wheelslim.support.wording import and_more, counted, listed

_LOCATIONS = {"embedded": "embedded in host data", "archive": "in archives", "file": "loose files"}
_SUM_HEADINGS: dict[SumKind, str] = {
    "package": "By package",
    "folder": "Other files by folder",
    "extension": "Other files by extension",
    "target": "Other files, grouped by the GPU in their names",
}
_LARGEST = 3  # items that the brief report names in one line
_NOTABLE_SHARE = 0.1  # the brief report mentions a group of files above this share of the input


def size_line(report: ShowReport) -> str:
    """Return the input's total size, and for a wheel, how that compares with PyPI's limit."""
    if report.on_disk:
        return f"{human(report.size)} on disk"
    totals = f"{human(report.size)} zipped, {human(report.installed)} installed"
    if not report.wheel.endswith(".whl"):
        return totals
    room = against_limit(report.size, report.limit, "PyPI's limit")
    return f"{totals}; {room}"


def largest_parts(report: ShowReport) -> list[Part]:
    """Return the kinds of content, such as debug info or sm_90 code, largest zipped size first."""
    return sorted(report.parts, key=lambda part: -part.zipped)


def part_label(part: Part) -> str:
    """Return the name for a kind of content, such as "sm_90" or "host debug info"."""
    return part.target or SIZE_LABELS[part.kind]


def estimate_mark(part: Part) -> str:
    """Return "~" if the part's zipped size is an estimate, and otherwise ""."""
    return "~" if part.estimated else ""


def largest_lines(report: ShowReport) -> Iterator[str]:
    """Yield the lines of `show` without -v that name the largest parts of the input.

    They also name a folder or a type of file that makes up much of the input's size.
    """
    packages = _sums_by(report, "package")
    if len(packages) > 1:
        largest = _names_and_sizes(packages)
    else:
        largest = [
            f"{part_label(part)} {estimate_mark(part)}{human(part.zipped)}"
            for part in largest_parts(report)
        ]
    if report.size:
        yield from wrapped(f"Largest: {', '.join(largest[:_LARGEST])}")
    notable_size = _NOTABLE_SHARE * report.size
    largest_groups = _sums_by(report, "folder")[:1] + _sums_by(report, "extension")[:1]
    notable = [
        f"{group.name} {human(group.zipped)} in {counted(group.members, 'file')}"
        for group in largest_groups
        if group.zipped > notable_size and group.name != "*.py"
    ]
    if notable:
        yield from wrapped(f"Other files: {'; '.join(notable)}")
    by_target = _sums_by(report, "target")
    if len(by_target) > 1 and sum(group.zipped for group in by_target) > notable_size:
        targets = listed(_names_and_sizes(by_target), _LARGEST)
        yield from wrapped(f"Files named for a GPU, which --remove can leave out: {targets}")


def _sums_by(report: ShowReport, kind: SumKind) -> list[MemberSum]:
    return [group for group in report.sums if group.kind == kind]


def _names_and_sizes(groups: Sequence[MemberSum]) -> list[str]:
    return [f"{group.name} {human(group.zipped)}" for group in groups]


def size_tables(report: ShowReport) -> Iterator[str]:
    """Yield the size tables of `show -v`: by kind of content, by group of files, and by file."""
    yield from _part_lines(report)
    yield from _sum_lines(report)
    yield from _member_lines(report)
    if report.gpus:
        uses = [
            f"{use.slices:,} {CODECS[use.codec]} ({human(use.stored)})"
            for use in report.compression
        ]
        yield from wrapped(f"Slices: {', '.join(uses)}", indent="")
    if unmanaged := list(_unmanaged_rows(report)):
        yield "GPU code outside fatbins, which the package itself selects and loads"
        yield from table(unmanaged, "<<>>")


def _part_lines(report: ShowReport) -> Iterator[str]:
    """Yield the table of sizes by kind of content, in two columns if the terminal allows."""
    if report.size >= 4 * MIB:
        unit, scale = "MiB", MIB
    else:
        unit, scale = "KiB", 1024
    rows: list[tuple[str, ...]] = []
    for part in largest_parts(report):
        label = part_label(part)
        zipped = f"{estimate_mark(part)}{part.zipped / scale:.1f}"
        installed = f"{part.installed / scale:.1f}"
        rows.append((label, installed) if report.on_disk else (label, zipped, installed))
    if report.on_disk:
        yield f"Where the bytes are, in {unit}"
        yield from _side_by_side(("", "on disk"), rows, "<>")
    else:
        yield f"Where the bytes are, in {unit} (~ marks an estimate)"
        yield from _side_by_side(("", "zipped", "installed"), rows, "<>>")


def _side_by_side(heading: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """Return a table cut into two halves that stand side by side.

    If that would be too wide for the terminal, return the table in one piece.
    """
    half = (len(rows) + 1) // 2
    blank_row = [""] * len(heading)
    pairs = zip_longest([heading, *rows[:half]], [heading, *rows[half:]], fillvalue=blank_row)
    lines = table([(*left, *right) for left, right in pairs], align * 2)
    if all(len(line) <= line_width() for line in lines):
        return lines
    return table([heading, *rows], align)


def _sum_lines(report: ShowReport) -> Iterator[str]:
    """Yield a table for each way of grouping files: by package, folder, extension and target."""
    align = "<>>" if report.on_disk else "<>>>"
    for kind, heading in _SUM_HEADINGS.items():
        groups = _sums_by(report, kind)
        rows = [
            (group.name, counted(group.members, "file"), *_size_cells(group, report))
            for group in groups[:VERBOSE_ROWS]
        ]
        if rows:
            yield heading
            yield from table(rows, align, flexible=0)
            yield from more_rows(len(groups), VERBOSE_ROWS, verbose=True)


def _member_lines(report: ShowReport) -> Iterator[str]:
    """Yield the table of the largest files, and a line that sums up the rest."""
    if len(report.members) < 2:
        return
    rows = [(row.member, *_size_cells(row, report)) for row in report.members[:VERBOSE_ROWS]]
    yield "Members"
    yield from table(rows, "<>" if report.on_disk else "<>>", flexible=0)
    if rest := report.members[VERBOSE_ROWS:]:
        total = human(sum(row.zipped for row in rest))
        yield f"  {and_more(len(rest))} ({total} in all), which --json lists"


def _size_cells(row: MemberSize | MemberSum, report: ShowReport) -> list[str]:
    if report.on_disk:
        return [human(row.installed)]
    return [human(row.zipped), human(row.installed)]


def _unmanaged_rows(report: ShowReport) -> Iterator[tuple[str, ...]]:
    """Yield table rows on the GPU code outside fatbins, one for each target and kind of place."""
    groups = defaultdict(list)
    for code in report.unmanaged:
        if code.place in _LOCATIONS:
            groups[code.target, code.place].append(code)
    for (target, location), codes in sorted(groups.items()):
        count = counted(sum(code.count for code in codes), "object")
        yield target, _LOCATIONS[location], count, human(sum(code.installed for code in codes))
