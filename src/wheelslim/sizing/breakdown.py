"""Attribute the bytes of an input to members, kinds, targets and kernels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.containers import Slice
from wheelslim.formats.kernels import demangle, template_of
from wheelslim.gpus.targets import Target
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library
from wheelslim.options.model import SlimmingOptions
from wheelslim.packages.folder.source import FileSource, FolderSource
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.plan.planner import make_plan
from wheelslim.reports.show import (
    CodecUse,
    Duplicate,
    Kernel,
    KernelTable,
    MemberSize,
    Part,
    TargetCost,
    Template,
    Tile,
)
from wheelslim.sizing.measure import Estimates
from wheelslim.support.sizes import apportion

_MOST_TILES = 40


class _Kind(NamedTuple):
    name: str
    target: Target | None = None


def zipped_sizes(inventory: Inventory, estimates: Estimates) -> dict[str, int]:
    """Each member's size in its wheel, or in a folder, on disk. A bare library's is an estimate."""
    if isinstance(inventory.source, FileSource):
        return {name: estimates.zipped(lib) for lib in inventory.libraries for name in lib.names}
    return {name: file.stored_size for name, file in inventory.source.files.items()}


def member_sizes(inventory: Inventory, estimates: Estimates) -> list[MemberSize]:
    """The members, the largest first."""
    files, zipped = inventory.source.files, zipped_sizes(inventory, estimates)
    sizes = (MemberSize(name, size, files[name].size) for name, size in zipped.items())
    return sorted(sizes, key=lambda member: -member.zipped)


def parts_of(inventory: Inventory, estimates: Estimates) -> list[Part]:
    """The bytes of each kind and target."""
    source, sizes = inventory.source, zipped_sizes(inventory, estimates)
    zipped, installed = Counter[_Kind](), Counter[_Kind]()
    twins = {
        twin for plan in make_plan(inventory, SlimmingOptions()).libraries for twin in plan.twins
    }
    for library in inventory.libraries:
        weights: dict[_Kind, float] = defaultdict(float)
        for kind, weight, size in _library_parts(inventory, library, estimates, twins):
            weights[kind] += weight
            installed[kind] += size * len(library.names)
        for name in library.names:
            zipped.update(apportion(sizes[name], weights))
    is_estimate = not isinstance(source, FolderSource)
    parts = [
        Part(
            kind.name, kind.target and str(kind.target), zipped[kind], installed[kind], is_estimate
        )
        for kind in sorted(installed, key=lambda k: (bool(k.target), k.target or Target("", 0)))
        if zipped[kind] or installed[kind]
    ]
    header_size = source.header_size if isinstance(source, WheelSource) else 0
    if not isinstance(source, FileSource):
        libraries = {name for library in inventory.libraries for name in library.names}
        others = [file for name, file in source.files.items() if name not in libraries]
        # A folder's entry can hold an empty deflate stream, which no file accounts for.
        in_others = source.size - header_size - sum(sizes[name] for name in libraries)
        parts.append(Part("other_files", None, in_others, sum(f.size for f in others), False))
    if header_size:
        parts.append(Part("zip_headers", None, header_size, 0, False))
    return parts


def _library_parts(
    inventory: Inventory, library: Library, estimates: Estimates, twins: Collection[Slice]
) -> Iterator[tuple[_Kind, int, int]]:
    """Pieces of a library: their kind, estimated zipped size and installed size."""
    host = estimates.hosts[library]
    for name, size in host.installed.items():
        yield _Kind(name), host.zipped[name], size
    unreachable = DeviceCode(library).unreachable(inventory.gpus)
    for located, slice_ in library.embedded_slices():
        cost = estimates.slices[slice_]
        kind, share = _Kind("ptx" if slice_.is_ptx else "cubin", slice_.target), cost.debug_share
        if slice_.opaque:
            kind = _Kind("other_device_code")
        elif slice_ in unreachable and not located.awaits_link:
            kind, share = _Kind("unreachable"), 0.0
        elif slice_ in twins:
            kind, share = _Kind("twins"), 0.0
        debug_zipped, debug_size = int(cost.zipped * share), int(slice_.size * share)
        yield kind, cost.zipped - debug_zipped, slice_.size - debug_size
        yield _Kind("device_debug"), debug_zipped, debug_size


def _slices_of_all_copies(inventory: Inventory) -> list[Slice]:
    return [slice_ for library, _, slice_ in inventory.slices() for _ in library.names]


def codec_use(inventory: Inventory) -> list[CodecUse]:
    """The slices in each codec. The usual three are always listed."""
    found: dict[str, list[Slice]] = {"raw": [], "lz4": [], "zstd": []}
    for slice_ in _slices_of_all_copies(inventory):
        if slice_.content_size:
            found.setdefault(slice_.codec, []).append(slice_)
    return [
        CodecUse(
            codec, len(slices), sum(s.size for s in slices), sum(s.content_size for s in slices)
        )
        for codec, slices in found.items()
    ]


def target_costs(inventory: Inventory, estimates: Estimates) -> dict[Target, TargetCost]:
    """The slices of each target."""
    found: dict[Target, list[Slice]] = defaultdict(list)
    for slice_ in _slices_of_all_copies(inventory):
        if slice_.target:
            found[slice_.target].append(slice_)
    return {
        target: TargetCost(
            str(target),
            len(slices),
            sum(estimates.slices[slice_].zipped for slice_ in slices),
            sum(slice_.size for slice_ in slices),
            None,
        )
        for target, slices in sorted(found.items())
    }


def kernel_table(inventory: Inventory, estimates: Estimates) -> KernelTable:
    """Total the kernels of estimates that were made with them."""
    sizes, zipped = Counter[str](), Counter[str]()
    targets = defaultdict(set)
    duplicates = []
    for library in inventory.libraries:
        # Static kernels are mangled differently in each object, so compare demangled names.
        # An object and the link made from it are not copies of each other.
        copies = defaultdict(list)
        for located, slice_ in library.slices():
            cost = estimates.slices[slice_]
            code, is_object = sum(cost.kernels.values()), located.role == "object"
            for name, size in cost.kernels.items():
                share = int(cost.zipped * (1 - cost.debug_share)) * size // code
                sizes[name] += size
                zipped[name] += share
                targets[name].add(slice_.target)
                copies[demangle(name), is_object, slice_.target].append((size, share))
        wasted = defaultdict(list)
        for (name, _, _), found in copies.items():
            if len(found) > 1:
                wasted[name].append(sorted(found)[:-1])
        duplicates += [
            Duplicate(
                name,
                library.name,
                1 + max(map(len, groups)),
                sum(size for group in groups for size, _ in group),
                sum(share for group in groups for _, share in group),
            )
            for name, groups in wasted.items()
        ]
    kernels = [
        Kernel(
            demangle(name),
            name,
            template_of(name),
            size,
            zipped[name],
            tuple(map(str, sorted(filter(None, targets[name])))),
        )
        for name, size in sizes.most_common()
    ]
    families = defaultdict(list)
    for kernel in kernels:
        families[kernel.template].append(kernel)
    templates = [
        Template(
            name,
            len({k.name for k in family}),
            sum(k.size for k in family),
            sum(k.zipped for k in family),
        )
        for name, family in families.items()
    ]
    return KernelTable(
        tuple(kernels),
        tuple(sorted(templates, key=lambda template: -template.size)),
        tuple(sorted(duplicates, key=lambda duplicate: -duplicate.wasted)),
    )


def tiles_of(inventory: Inventory, estimates: Estimates, size: int) -> tuple[Tile, ...]:
    """The tiles of an input of this size, from estimates that were made with kernels."""
    tiles = []
    for library in inventory.libraries:
        parts = _library_tiles(inventory, library, estimates)
        tiles += [Tile(name, "library", estimates.zipped(library), parts) for name in library.names]
    rest = size - sum(tile.zipped for tile in tiles)
    return _largest_tiles([*tiles, Tile("other files", "other_files", rest, ())])


def _library_tiles(
    inventory: Inventory, library: Library, estimates: Estimates
) -> tuple[Tile, ...]:
    unreachable = DeviceCode(library).unreachable(inventory.gpus)
    groups = defaultdict(list)
    for _, slice_ in library.embedded_slices():
        if slice_ in unreachable:
            groups[f"{slice_.label}, unreachable", "unreachable"].append(slice_)
        else:
            groups[slice_.label, "ptx" if slice_.is_ptx else "cubin"].append(slice_)
    tiles = [_target_tile(name, kind, slices, estimates) for (name, kind), slices in groups.items()]
    host = estimates.hosts[library].zipped
    return _largest_tiles(
        [*tiles, *(Tile(k.replace("_", " "), k, size, ()) for k, size in host.items())]
    )


def _target_tile(name: str, kind: str, slices: Iterable[Slice], estimates: Estimates) -> Tile:
    templates, total, debug = Counter[str](), 0, 0
    for cost in map(estimates.slices.__getitem__, slices):
        slice_debug = int(cost.zipped * cost.debug_share)
        total, debug = total + cost.zipped, debug + slice_debug
        shares = apportion(cost.zipped - slice_debug, cost.kernels) if cost.kernels else {}
        for kernel, share in shares.items():
            templates[template_of(kernel)] += share
    children = [Tile(template, kind, share, ()) for template, share in templates.items()]
    children.append(Tile("device debug info", "device_debug", debug, ()))
    children.append(Tile("code without kernels", "rest", total - debug - templates.total(), ()))
    return Tile(name, kind, total, _largest_tiles(children) if templates else ())


def _largest_tiles(tiles: Iterable[Tile]) -> tuple[Tile, ...]:
    """The largest first, and one tile for all that would be too small to see."""
    ranked = sorted((tile for tile in tiles if tile.zipped > 0), key=lambda tile: -tile.zipped)
    if rest := ranked[_MOST_TILES:]:
        more = Tile(f"{len(rest):,} more", "rest", sum(tile.zipped for tile in rest), ())
        ranked = sorted([*ranked[:_MOST_TILES], more], key=lambda tile: -tile.zipped)
    return tuple(ranked)
