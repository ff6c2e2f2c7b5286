"""One self-contained page for `show --html`. It has no script, and every name is escaped.

The tiles of its treemap are <details> elements, so they open without a script.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from wheelslim.cli.render import advice
from wheelslim.cli.render.gpus import gap_text, libraries_apart, who_runs_heading
from wheelslim.cli.render.layout import CODECS, PARTS, against_limit, shortened, status
from wheelslim.cli.terminal import printable
from wheelslim.reports.show import ShowReport, Tile
from wheelslim.support.sizes import human

_ROWS = 25
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body{font:15px/1.45 system-ui,sans-serif;max-width:64rem;margin:2rem auto;padding:0 1rem;
color:#1c2128;background:#fff}
h1{font-size:1.25rem;overflow-wrap:anywhere}h2{font-size:1.05rem;margin-top:2rem}
table{border-collapse:collapse;width:100%}
th,td{text-align:left;padding:.25rem .6rem;border-bottom:1px solid #d8dee4;vertical-align:top}
td{overflow-wrap:anywhere;min-width:4rem;max-width:36rem}td.whole{white-space:nowrap}
.native{background:#e2f5e8}.jit{background:#e4effb}.partial{background:#fdf3d4}
.cannot-run{background:#fde4e4}
"""
_WIDTH, _HEIGHT = 100.0, 50.0
_KEY = (
    '<p class="key"><span class="library">library</span> '
    '<span class="cubin">GPU machine code</span> '
    '<span class="ptx">PTX</span> <span class="unreachable">debug info and unreachable code</span> '
    "<span>everything else</span></p>"
)
# An open tile becomes a bar across its level, and the next level covers the rest.
TREEMAP_STYLE = """
.map{position:relative;aspect-ratio:2/1;margin-bottom:1rem;font-size:13px}
.level{position:absolute;inset:0;background:#fff}
.level .level{top:1.8rem;z-index:1}
.tile{position:absolute;left:var(--left);top:var(--top);width:var(--width);height:var(--height);
box-sizing:border-box;border:1px solid #fff;overflow:hidden;display:block}
.tile span{display:block;padding:.15rem .35rem;overflow-wrap:anywhere}
.tile b{display:block}.tile.small span{display:none}
summary.tile{cursor:zoom-in}summary.tile:hover{filter:brightness(.93)}
summary.tile b::before{content:"\\25b8\\a0"}
[open]>summary.tile{inset:0;width:100%;height:1.8rem;z-index:1;cursor:zoom-out}
[open]>summary.tile span{display:block;white-space:nowrap}
[open]>summary.tile b{display:inline}[open]>summary.tile b::before{content:"\\25be  "}
.key span{padding:.1rem .5rem;margin-right:.4rem;font-size:13px;white-space:nowrap}
.tile,.key span{background:#d8dee4}
:is(.map,.key) .library{background:#d5cdf2}
:is(.map,.key) .cubin{background:#a5cdf5}:is(.map,.key) .ptx{background:#a8e0c5}
:is(.map,.key) :is(.unreachable,.device_debug,.host_debug){background:#f7cd9c}
"""


def _cell(value: object) -> str:
    text = as_text(value)
    # A size or a command reads badly when it is broken across lines.
    whole = len(text) < 64 and (text.endswith((" B", "iB")) or text.startswith("wheelslim "))
    return f'<td class="whole">{text}</td>' if whole else f"<td>{text}</td>"


def _table(
    title: str,
    heading: Sequence[str],
    rows: Iterable[Sequence[object]],
    classes: Sequence[str] = (),
) -> str:
    body = "".join(
        (f'<tr class="{classes[number]}">' if classes else "<tr>")
        + "".join(map(_cell, row))
        + "</tr>"
        for number, row in enumerate(rows)
    )
    head = "".join(f"<th>{cell}</th>" for cell in heading)
    return f"<h2>{title}</h2><table><tr>{head}</tr>{body}</table>" if body else ""


def _advice(report: ShowReport) -> Iterator[str]:
    yield _table(
        advice.NEXT_STEPS,
        ("command", "result", "cost"),
        (
            (
                advice.command_of(step, report),
                advice.outcome_of(step, report),
                ". ".join(step.costs) or "none",
            )
            for step in report.suggestions
        ),
    )
    yield _table(
        advice.SPARE_MEMBERS,
        ("change", "members", "saves", "cost"),
        (
            (spare.change, ", ".join(spare.members[:_ROWS]), human(spare.saving), spare.cost)
            for spare in report.spare_members
        ),
    )
    yield _table(
        advice.NEXT_BUILD,
        ("change", "saves", "cost", "CMake", "PyTorch", "nvcc"),
        (
            (c.change, f"~{human(c.saving)}", c.note, c.cmake or "", c.pytorch or "", c.nvcc or "")
            for c in report.build_changes
            if c.helps
        ),
    )
    yield _table(
        "What would not help the next build",
        ("change", "why"),
        ((change.change, change.note) for change in report.build_changes if not change.helps),
    )
    yield _table(
        "Why code is unreachable",
        ("library", "target", "zipped", "why"),
        (
            (code.member, code.target, f"~{human(code.zipped)}", advice.why_unreachable(code))
            for code in report.unreachable[:_ROWS]
        ),
    )


def render_page(report: ShowReport) -> str:
    """The whole page."""
    name = as_text(Path(report.wheel).name)
    limit = as_text(against_limit(report.size, report.limit, "PyPI's limit"))
    gpus = (
        (g.gpu, g.names, status(g.standing), ", ".join(g.standing.targets), g.standing.driver or "")
        for g in report.gpus
    )
    parts = (
        (p.target or PARTS[p.kind], "~" * p.estimated + human(p.zipped), human(p.installed))
        for p in sorted(report.parts, key=lambda part: -part.zipped)
    )
    templates = report.kernels.templates[:_ROWS] if report.kernels else ()
    sections = [
        f"<h1>{name}</h1>",
        f"<p>{human(report.size)} zipped, {human(report.installed)} installed; {limit}.</p>",
        *(f"<p><b>Warning:</b> {as_text(warning)}</p>" for warning in report.warnings),
        "<h2>Where the zipped bytes are (~ marks an estimate)</h2>",
        "<p>Click a library or a target to open it, and its bar to close it.</p>",
        treemap(report.tiles),
        _table(
            who_runs_heading(report),
            ("GPU", "names", "standing", "loads", "driver"),
            gpus,
            [g.standing.status for g in report.gpus],
        ),
        *(f"<p>{as_text(gap_text(gap, report))}.</p>" for gap in report.gaps),
        _table(
            "By library",
            ("libraries", "who can run them"),
            ((", ".join(members), summary) for summary, members in libraries_apart(report).items()),
        ),
        *_advice(report),
        _table("Parts", ("part", "zipped", "installed"), parts),
        _table(
            "Largest members",
            ("member", "zipped", "installed"),
            ((m.member, human(m.zipped), human(m.installed)) for m in report.members[:_ROWS]),
        ),
        _table(
            "Compression",
            ("encoding", "slices", "stored", "content"),
            (
                (CODECS[u.codec], u.slices, human(u.stored), human(u.content))
                for u in report.compression
                if u.slices
            ),
        ),
        _table(
            "Largest kernel templates",
            ("template", "instantiations", "code"),
            ((shortened(t.name, 200), t.instantiations, human(t.size)) for t in templates),
        ),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{name}</title><style>{_STYLE}{TREEMAP_STYLE}</style></head><body>\n"
        + "\n".join(filter(None, sections))
        + "\n</body></html>\n"
    )


class Box(NamedTuple):
    """A rectangle."""

    left: float
    top: float
    width: float
    height: float


def squarify(sizes: Sequence[float], box: Box) -> Iterator[Box]:
    """Tile `box` with one rectangle for each size, largest first, keeping them near square."""
    scale = box.width * box.height / (sum(sizes) or 1)
    areas = [size * scale for size in sizes]
    while areas:
        side = max(min(box.width, box.height), 1e-9)

        def worst(row: list[float], side: float = side) -> float:
            thickness = sum(row) / side
            return max(max(area / thickness**2, thickness**2 / area) for area in row)

        count = 1
        while count < len(areas) and worst(areas[: count + 1]) <= worst(areas[:count]):
            count += 1
        row, areas = areas[:count], areas[count:]
        thickness, along = sum(row) / side, 0.0
        upright = box.width >= box.height
        for length in (area / thickness for area in row):
            if upright:
                yield Box(box.left, box.top + along, thickness, length)
            else:
                yield Box(box.left + along, box.top, length, thickness)
            along += length
        if upright:
            box = box._replace(left=box.left + thickness, width=box.width - thickness)
        else:
            box = box._replace(top=box.top + thickness, height=box.height - thickness)


def as_text(value: object) -> str:
    """A value as HTML in which nothing is markup."""
    return escape(printable(str(value)))


def treemap(tiles: Sequence[Tile]) -> str:
    """The map and its key."""
    return f'<div class="map" id="treemap">{_level(tiles)}</div>{_KEY}'


def _level(tiles: Sequence[Tile]) -> str:
    boxes = squarify([tile.zipped for tile in tiles], Box(0, 0, _WIDTH, _HEIGHT))
    # A library that is nearly all of the wheel starts open.
    total = sum(tile.zipped for tile in tiles)
    starts_open = (tile.kind == "library" and tile.zipped > 0.9 * total for tile in tiles)
    return f'<div class="level">{"".join(map(_tile, tiles, boxes, starts_open))}</div>'


def _tile(tile: Tile, box: Box, is_open: bool) -> str:
    name, size = as_text(tile.name), f"~{human(tile.zipped)}"
    place = (
        f"--left:{box.left / _WIDTH:.3%};--top:{box.top / _HEIGHT:.3%};"
        f"--width:{box.width / _WIDTH:.3%};--height:{box.height / _HEIGHT:.3%}"
    )
    small = " small" * (box.width < 7 or box.height < 3.5)
    attributes = f'class="tile {tile.kind}{small}" style="{place}" title="{name}: {size}"'
    brief = as_text(tile.name.rpartition("/")[2]) if tile.kind == "library" else name
    label = f"<span><b>{brief}</b> {size}</span>"
    if not tile.tiles:
        return f"<div {attributes}>{label}</div>"
    summary = f"<summary {attributes}>{label}</summary>"
    return f"<details{' open' * is_open}>{summary}{_level(tile.tiles)}</details>"
