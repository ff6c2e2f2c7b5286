"""One self-contained page for `show --html`. It has no script, and every name is escaped."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

from wheelslim.cli.render.layout import CODECS, PARTS, against_limit, shortened, status
from wheelslim.cli.render.show import gap_text
from wheelslim.cli.terminal import printable
from wheelslim.reports.show import ShowReport
from wheelslim.support.sizes import human

_WIDTH, _HEIGHT = 100.0, 42.0
_ROWS = 25
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_KEY = (
    '<p class="key"><span class="cubin">GPU machine code</span> <span class="ptx">PTX</span> '
    '<span class="unreachable">debug info and unreachable code</span> '
    '<span class="host_code">everything else</span></p>'
)
_STYLE = """
body{font:15px/1.45 system-ui,sans-serif;max-width:64rem;margin:2rem auto;padding:0 1rem;
color:#1c2128;background:#fff}
h1{font-size:1.25rem;overflow-wrap:anywhere}h2{font-size:1.05rem;margin-top:2rem}
table{border-collapse:collapse;width:100%}
th,td{text-align:left;padding:.25rem .6rem;border-bottom:1px solid #d8dee4;vertical-align:top}
td{overflow-wrap:break-word;max-width:36rem}td.whole{white-space:nowrap}
.key span{padding:.1rem .5rem;margin-right:.4rem;font-size:13px;white-space:nowrap}
.map{position:relative;aspect-ratio:100/42;margin-bottom:1rem}
.map div{position:absolute;box-sizing:border-box;border:1px solid #fff;overflow:hidden;
font-size:13px;background:#d8dee4}
.map span{display:block;padding:.15rem .35rem;white-space:nowrap}
:is(.map,.key) .cubin{background:#a5cdf5}:is(.map,.key) .ptx{background:#a8e0c5}
:is(.map,.key) :is(.unreachable,.device_debug,.host_debug){background:#f7cd9c}
.key .host_code{background:#d8dee4}
.native{background:#e2f5e8}.jit{background:#e4effb}.partial{background:#fdf3d4}
.cannot-run{background:#fde4e4}
"""


class Box(NamedTuple):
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


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _treemap(report: ShowReport) -> str:
    parts = sorted(
        (part for part in report.parts if part.zipped > 0), key=lambda part: -part.zipped
    )
    tiles = []
    for part, box in zip(
        parts, squarify([p.zipped for p in parts], Box(0, 0, _WIDTH, _HEIGHT)), strict=True
    ):
        name, size = (
            _text(part.target or PARTS[part.kind]),
            "~" * part.estimated + human(part.zipped),
        )
        place = (
            f"left:{box.left:.3f}%;top:{box.top / _HEIGHT:.3%};"
            f"width:{box.width:.3f}%;height:{box.height / _HEIGHT:.3%}"
        )
        label = (
            f"<span><b>{name}</b><br>{size}</span>"
            if min(box.width / 8, box.height / 4) > 1
            else ""
        )
        tiles.append(
            f'<div class="{part.kind}" style="{place}" title="{name}: {size}">{label}</div>'
        )
    return f'<div class="map" id="treemap">{"".join(tiles)}</div>{_KEY}'


def _cell(value: object) -> str:
    text = _text(value)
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


def render_page(report: ShowReport) -> str:
    name = _text(Path(report.wheel).name)
    limit = against_limit(report.size, report.limit, "PyPI's limit")
    gpus = (
        (g.gpu, g.names, status(g.standing), ", ".join(g.standing.targets), g.standing.driver or "")
        for g in report.gpus
    )
    parts = (
        (p.target or PARTS[p.kind], "~" * p.estimated + human(p.zipped), human(p.installed))
        for p in sorted(report.parts, key=lambda part: -part.zipped)
    )
    path = f" {shlex.quote(report.wheel)}"
    templates = report.kernels.templates[:_ROWS] if report.kernels else ()
    sections = [
        f"<h1>{name}</h1>",
        f"<p>{human(report.size)} zipped, {human(report.installed)} installed; {_text(limit)}.</p>",
        *(f"<p><b>Warning:</b> {_text(warning)}</p>" for warning in report.warnings),
        "<h2>Where the zipped bytes are (~ marks an estimate)</h2>",
        _treemap(report),
        _table(
            "Who can run it",
            ("GPU", "names", "standing", "loads", "driver"),
            gpus,
            [g.standing.status for g in report.gpus],
        ),
        *(f"<p>{_text(gap_text(gap, report))}.</p>" for gap in report.gaps),
        _table(
            "What to do next (estimated; each saving after the first comes on top of it)",
            ("command", "saves", "leaves", "cost"),
            (
                (
                    s.command.removesuffix(path),
                    human(s.saving),
                    human(s.size),
                    ". ".join(s.costs) or "none",
                )
                for s in report.suggestions
            ),
        ),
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
        f"<title>{name}</title><style>{_STYLE}</style></head><body>\n"
        + "\n".join(filter(None, sections))
        + "\n</body></html>\n"
    )
