"""The zipped bytes as a tree: by library, then by target, then by kernel template."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.formats.kernels import template_of
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library
from wheelslim.reports.show import Tile
from wheelslim.sizing.estimates import Estimates
from wheelslim.support.sizes import apportion

_MOST_TILES = 40


def tiles_of(inventory: Inventory, estimates: Estimates, size: int) -> tuple[Tile, ...]:
    """The tiles of an input of this size, from estimates that were made with kernels."""
    tiles = []
    for library in inventory.libraries:
        parts = _parts(inventory, library, estimates)
        tiles += [Tile(name, "library", estimates.zipped(library), parts) for name in library.names]
    rest = size - sum(tile.zipped for tile in tiles)
    return _largest([*tiles, Tile("other files", "other_files", rest)])


def _parts(inventory: Inventory, library: Library, estimates: Estimates) -> tuple[Tile, ...]:
    unreachable = DeviceCode(library).unreachable(inventory.gpus)
    groups = defaultdict(list)
    for _, slice_ in library.own_slices():
        if slice_ in unreachable:
            groups[f"{slice_.label}, unreachable", "unreachable"].append(slice_)
        else:
            groups[slice_.label, "ptx" if slice_.is_ptx else "cubin"].append(slice_)
    tiles = [_target(name, kind, slices, estimates) for (name, kind), slices in groups.items()]
    host = estimates.hosts[library].zipped
    return _largest([*tiles, *(Tile(k.replace("_", " "), k, size) for k, size in host.items())])


def _target(name: str, kind: str, slices: Iterable[Slice], estimates: Estimates) -> Tile:
    templates, total, debug = Counter[str](), 0, 0
    for cost in map(estimates.slices.__getitem__, slices):
        slice_debug = int(cost.zipped * cost.debug_share)
        total, debug = total + cost.zipped, debug + slice_debug
        shares = apportion(cost.zipped - slice_debug, cost.kernels) if cost.kernels else {}
        for kernel, share in shares.items():
            templates[template_of(kernel)] += share
    children = [Tile(template, kind, share) for template, share in templates.items()]
    children.append(Tile("device debug info", "device_debug", debug))
    children.append(Tile("code without kernels", "rest", total - debug - templates.total()))
    return Tile(name, kind, total, _largest(children) if templates else ())


def _largest(tiles: Iterable[Tile]) -> tuple[Tile, ...]:
    """The largest first, and one tile for all that would be too small to see."""
    ranked = sorted((tile for tile in tiles if tile.zipped > 0), key=lambda tile: -tile.zipped)
    if rest := ranked[_MOST_TILES:]:
        more = Tile(f"{len(rest):,} more", "rest", sum(tile.zipped for tile in rest))
        ranked = sorted([*ranked[:_MOST_TILES], more], key=lambda tile: -tile.zipped)
    return tuple(ranked)
