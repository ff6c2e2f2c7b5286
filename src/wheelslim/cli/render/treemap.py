"""The treemap of `show --html`. Its tiles are <details> elements, so they open without a script."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from wheelslim.cli.terminal import printable
from wheelslim.reports.show import Tile
from wheelslim.support.sizes import human

_WIDTH = 100.0
_HEIGHT = 50.0
# A tile that is narrower or lower than this has no room for a label.
_LABEL_WIDTH = 7
_LABEL_HEIGHT = 3.5
_DOMINANT_SHARE = 0.9  # a library that takes more of the input than this starts open
_LEGEND = (
    '<p class="key"><span class="library">library</span> '
    '<span class="cubin">GPU machine code</span> '
    '<span class="ptx">PTX</span> <span class="unreachable">debug info and unreachable code</span> '
    "<span>everything else</span></p>"
)
# An open tile becomes a title bar, and the tiles inside it fill the rest of the map.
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
    """A rectangle within the treemap."""

    left: float
    top: float
    width: float
    height: float


def squarify(sizes: Sequence[float], box: Box) -> Iterator[Box]:
    """Divide `box` into nearly square rectangles, whose areas are proportional to `sizes`.

    `sizes` should be in descending order. This is the squarified treemap algorithm, which fills
    one strip at a time along the shorter side of the remaining space.
    """
    scale = box.width * box.height / (sum(sizes) or 1)
    areas = [size * scale for size in sizes]
    while areas:
        side = max(min(box.width, box.height), 1e-9)  # rounding can leave no space at all
        count = _strip_length(areas, side)
        strip = areas[:count]
        areas = areas[count:]
        thickness = sum(strip) / side
        is_vertical = box.width >= box.height
        offset = 0.0
        for area in strip:
            length = area / thickness
            if is_vertical:
                yield Box(box.left, box.top + offset, thickness, length)
            else:
                yield Box(box.left + offset, box.top, length, thickness)
            offset += length
        if is_vertical:
            box = box._replace(left=box.left + thickness, width=box.width - thickness)
        else:
            box = box._replace(top=box.top + thickness, height=box.height - thickness)


def _strip_length(areas: Sequence[float], side: float) -> int:
    """Return how many of the first `areas` to put in one strip, to keep its tiles most square."""
    for count in range(1, len(areas)):
        if _worst_aspect_ratio(areas[: count + 1], side) > _worst_aspect_ratio(areas[:count], side):
            return count
    return len(areas)


def _worst_aspect_ratio(strip: Sequence[float], side: float) -> float:
    thickness = sum(strip) / side
    return max(max(area / thickness**2, thickness**2 / area) for area in strip)


def html_text(value: object) -> str:
    """Return `value` as escaped HTML text, so that none of it is taken for markup."""
    return escape(printable(str(value)))


def treemap(tiles: Sequence[Tile]) -> str:
    """Return the HTML of the treemap and its legend."""
    return f'<div class="map" id="treemap">{_level(tiles)}</div>{_LEGEND}'


def _level(tiles: Sequence[Tile]) -> str:
    """Return the HTML of one level of the treemap, in which `tiles` fill the whole area."""
    sizes = [tile.zipped for tile in tiles]
    total = sum(sizes)
    elements = []
    for tile, box in zip(tiles, squarify(sizes, Box(0, 0, _WIDTH, _HEIGHT)), strict=True):
        starts_open = tile.kind == "library" and tile.zipped > _DOMINANT_SHARE * total
        elements.append(_tile(tile, box, starts_open))
    return f'<div class="level">{"".join(elements)}</div>'


def _tile(tile: Tile, box: Box, starts_open: bool) -> str:
    """Return the HTML of one tile, including the tiles inside it."""
    name = html_text(tile.name)
    size = f"~{human(tile.zipped)}"
    position = (
        f"--left:{box.left / _WIDTH:.3%};--top:{box.top / _HEIGHT:.3%};"
        f"--width:{box.width / _WIDTH:.3%};--height:{box.height / _HEIGHT:.3%}"
    )
    classes = f"tile {tile.kind}"
    if box.width < _LABEL_WIDTH or box.height < _LABEL_HEIGHT:
        classes += " small"
    attributes = f'class="{classes}" style="{position}" title="{name}: {size}"'
    short_name = html_text(tile.name.rpartition("/")[2]) if tile.kind == "library" else name
    label = f"<span><b>{short_name}</b> {size}</span>"
    if not tile.tiles:
        return f"<div {attributes}>{label}</div>"
    opening_tag = "<details open>" if starts_open else "<details>"
    return f"{opening_tag}<summary {attributes}>{label}</summary>{_level(tile.tiles)}</details>"
