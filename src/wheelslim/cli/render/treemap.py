"""The treemap of `show --html`. Its tiles are <details> elements, so they open without a script."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from wheelslim.cli.terminal import printable
from wheelslim.reports.show import Tile
from wheelslim.support.sizes import human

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
