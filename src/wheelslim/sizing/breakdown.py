"""Attribute the bytes of an input to its members, kinds of content, GPU targets and kernels.

A *slice* is the code for one target, such as sm_90, within a fatbin or a HIP bundle. A *twin* is a
cubin with the same code as another one for the same GPUs. A *tile* is one rectangle of the treemap
in the HTML report.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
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
from wheelslim.sizing.measure import Estimates, SliceCost
from wheelslim.support.sizes import apportion

_MOST_TILES = 40  # within one tile of the treemap; any more would be too small to see


class _Kind(NamedTuple):
    """A kind of content, such as host_code, or the cubins for sm_90."""

    name: str
    target: Target | None = None

    def sort_key(self) -> tuple[bool, Target]:
        """Return a key that puts the kinds without a target first, and the rest by target."""
        return bool(self.target), self.target or Target("", 0)


class _KernelCopy(NamedTuple):
    """The size of one kernel in one slice."""

    size: int  # uncompressed
    zipped: int  # the kernel's estimated share of the slice's zipped size


def zipped_sizes(inventory: Inventory, estimates: Estimates) -> dict[str, int]:
    """Return each member's compressed size in a wheel, or its size on disk in a folder.

    For an input that is a single library, estimate the size that it would have in a wheel.
    """
    if not isinstance(inventory.source, FileSource):
        return {name: file.stored_size for name, file in inventory.source.files.items()}
    sizes: dict[str, int] = {}
    for library in inventory.libraries:
        sizes |= dict.fromkeys(library.names, estimates.zipped(library))
    return sizes


def member_sizes(inventory: Inventory, estimates: Estimates) -> list[MemberSize]:
    """Return the zipped and installed size of each member, largest zipped size first."""
    files = inventory.source.files
    zipped = zipped_sizes(inventory, estimates)
    sizes = (MemberSize(name, size, files[name].size) for name, size in zipped.items())
    return sorted(sizes, key=lambda member: -member.zipped)


def parts_of(inventory: Inventory, estimates: Estimates) -> list[Part]:
    """Return the input's size by kind of content, such as host code or cubins for sm_90."""
    sizes = zipped_sizes(inventory, estimates)
    default_plan = make_plan(inventory, SlimmingOptions())
    twins = {twin for library in default_plan.libraries for twin in library.twins}
    zipped = Counter[_Kind]()
    installed = Counter[_Kind]()
    for library in inventory.libraries:
        weights: dict[_Kind, float] = defaultdict(float)
        for kind, weight, size in _library_parts(inventory, library, estimates, twins):
            weights[kind] += weight
            installed[kind] += size * len(library.names)
        for name in library.names:
            zipped.update(apportion(sizes[name], weights))

    is_estimate = not isinstance(inventory.source, FolderSource)
    parts = []
    for kind in sorted(installed, key=_Kind.sort_key):
        if zipped[kind] or installed[kind]:
            target = str(kind.target) if kind.target else None
            parts.append(Part(kind.name, target, zipped[kind], installed[kind], is_estimate))
    return [*parts, *_parts_outside_libraries(inventory, sizes)]


def _parts_outside_libraries(inventory: Inventory, sizes: Mapping[str, int]) -> Iterator[Part]:
    """Yield the size of the files that are not libraries, and the size of a wheel's zip headers."""
    source = inventory.source
    if isinstance(source, FileSource):
        return
    header_size = source.header_size if isinstance(source, WheelSource) else 0
    libraries = {name for library in inventory.libraries for name in library.names}
    installed = sum(file.size for name, file in source.files.items() if name not in libraries)
    # Subtract instead of adding up the files, because a zip entry for a folder can hold bytes too.
    zipped = source.size - header_size - sum(sizes[name] for name in libraries)
    yield Part("other_files", None, zipped, installed, False)
    if header_size:
        yield Part("zip_headers", None, header_size, 0, False)


def _library_parts(
    inventory: Inventory, library: Library, estimates: Estimates, twins: Collection[Slice]
) -> Iterator[tuple[_Kind, int, int]]:
    """Yield (kind, estimated zipped size, installed size) for each piece of a library."""
    host = estimates.hosts[library]
    for name, size in host.installed.items():
        yield _Kind(name), host.zipped[name], size
    unreachable = DeviceCode(library).unreachable(inventory.gpus)
    for located, slice_ in library.embedded_slices():
        cost = estimates.slices[slice_]
        debug_share = cost.debug_share
        if slice_.opaque:
            kind = _Kind("other_device_code")
        elif slice_ in unreachable and not located.awaits_link:
            kind = _Kind("unreachable")
            debug_share = 0.0  # the whole slice can be dropped, with its debug info
        elif slice_ in twins:
            kind = _Kind("twins")
            debug_share = 0.0
        else:
            kind = _Kind("ptx" if slice_.is_ptx else "cubin", slice_.target)
        debug_zipped = int(cost.zipped * debug_share)
        debug_size = int(slice_.size * debug_share)
        yield kind, cost.zipped - debug_zipped, slice_.size - debug_size
        yield _Kind("device_debug"), debug_zipped, debug_size


def _slices_of_all_copies(inventory: Inventory) -> list[Slice]:
    """Return every slice. If the input has several copies of a library, its slices repeat."""
    return [slice_ for library, _, slice_ in inventory.slices() for _ in library.names]


def codec_use(inventory: Inventory) -> list[CodecUse]:
    """Return the number and size of the slices that use each compression codec.

    raw, lz4 and zstd are always listed, even if no slice uses them.
    """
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
    """Return the number of slices for each GPU target, with their zipped and installed size."""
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
    """Return the size of each kernel and each kernel template, and the duplicated kernels.

    `estimates` must come from `measure` with `kernels=True`.
    """
    kernels = _kernels(inventory, estimates)
    duplicates: list[Duplicate] = []
    for library in inventory.libraries:
        duplicates += _duplicates(library, estimates)
    return KernelTable(
        tuple(kernels),
        tuple(sorted(_templates(kernels), key=lambda template: -template.size)),
        tuple(sorted(duplicates, key=lambda duplicate: -duplicate.wasted)),
    )


def _kernel_copies(cost: SliceCost) -> Iterator[tuple[str, _KernelCopy]]:
    """Yield the mangled name and the size of each kernel in one slice."""
    total_size = sum(cost.kernels.values())
    zipped_code = int(cost.zipped * (1 - cost.debug_share))
    for name, size in cost.kernels.items():
        yield name, _KernelCopy(size, zipped_code * size // total_size)


def _kernels(inventory: Inventory, estimates: Estimates) -> list[Kernel]:
    """Return each kernel with its size summed over all slices, the largest first."""
    sizes = Counter[str]()
    zipped = Counter[str]()
    targets: dict[str, set[Target]] = defaultdict(set)
    for _, _, slice_ in inventory.slices():
        for name, copy in _kernel_copies(estimates.slices[slice_]):
            sizes[name] += copy.size
            zipped[name] += copy.zipped
            if slice_.target:
                targets[name].add(slice_.target)
    kernels = []
    for name, size in sizes.most_common():
        target_names = tuple(str(target) for target in sorted(targets[name]))
        kernels.append(
            Kernel(demangle(name), name, template_of(name), size, zipped[name], target_names)
        )
    return kernels


def _templates(kernels: Iterable[Kernel]) -> Iterator[Template]:
    """Yield each C++ template with the number and total size of the kernels made from it."""
    by_template = defaultdict(list)
    for kernel in kernels:
        by_template[kernel.template].append(kernel)
    for name, instances in by_template.items():
        yield Template(
            name,
            len({kernel.name for kernel in instances}),
            sum(kernel.size for kernel in instances),
            sum(kernel.zipped for kernel in instances),
        )


def _duplicates(library: Library, estimates: Estimates) -> Iterator[Duplicate]:
    """Yield each kernel that a library holds more than once for a target, with the wasted bytes."""
    copies = defaultdict(list)
    for located, slice_ in library.slices():
        # A kernel in a relocatable object and in the code linked from it does not count twice.
        is_object = located.role == "object"
        for name, copy in _kernel_copies(estimates.slices[slice_]):
            # Static kernels are mangled differently in each object, so compare demangled names.
            copies[demangle(name), is_object, slice_.target].append(copy)

    surplus = defaultdict(list)  # by kernel, a list for each target of all copies but the largest
    for (name, _, _), found in copies.items():
        if len(found) > 1:
            surplus[name].append(sorted(found)[:-1])
    for name, groups in surplus.items():
        most_copies = 1 + max(len(group) for group in groups)
        wasted = [copy for group in groups for copy in group]
        yield Duplicate(
            name,
            library.name,
            most_copies,
            sum(copy.size for copy in wasted),
            sum(copy.zipped for copy in wasted),
        )


def tiles_of(inventory: Inventory, estimates: Estimates, size: int) -> tuple[Tile, ...]:
    """Return the tiles of the HTML report's treemap: one for each library, and one for the rest.

    `size` is the size of the input. `estimates` must come from `measure` with `kernels=True`.
    """
    tiles = []
    for library in inventory.libraries:
        parts = _library_tiles(inventory, library, estimates)
        tiles += [Tile(name, "library", estimates.zipped(library), parts) for name in library.names]
    rest = size - sum(tile.zipped for tile in tiles)
    return _largest_tiles([*tiles, Tile("other files", "other_files", rest, ())])


def _library_tiles(
    inventory: Inventory, library: Library, estimates: Estimates
) -> tuple[Tile, ...]:
    """Return the treemap tiles within a library.

    There is one for each GPU target, and one each for host code, host debug info and symbols.
    """
    unreachable = DeviceCode(library).unreachable(inventory.gpus)
    groups = defaultdict(list)
    for _, slice_ in library.embedded_slices():
        if slice_ in unreachable:
            groups[f"{slice_.label}, unreachable", "unreachable"].append(slice_)
        else:
            groups[slice_.label, "ptx" if slice_.is_ptx else "cubin"].append(slice_)
    tiles = [_target_tile(name, kind, slices, estimates) for (name, kind), slices in groups.items()]
    for kind, size in estimates.hosts[library].zipped.items():
        tiles.append(Tile(kind.replace("_", " "), kind, size, ()))
    return _largest_tiles(tiles)


def _target_tile(name: str, kind: str, slices: Iterable[Slice], estimates: Estimates) -> Tile:
    """Return the treemap tile for the slices of one GPU target, divided by kernel template."""
    templates = Counter[str]()
    total = debug = 0
    for slice_ in slices:
        cost = estimates.slices[slice_]
        slice_debug = int(cost.zipped * cost.debug_share)
        total += cost.zipped
        debug += slice_debug
        if cost.kernels:
            for kernel, share in apportion(cost.zipped - slice_debug, cost.kernels).items():
                templates[template_of(kernel)] += share
    if not templates:
        return Tile(name, kind, total, ())
    children = [Tile(template, kind, share, ()) for template, share in templates.items()]
    children.append(Tile("device debug info", "device_debug", debug, ()))
    children.append(Tile("code without kernels", "rest", total - debug - templates.total(), ()))
    return Tile(name, kind, total, _largest_tiles(children))


def _largest_tiles(tiles: Iterable[Tile]) -> tuple[Tile, ...]:
    """Return the non-empty tiles, largest first. Those after the first `_MOST_TILES` are merged."""
    ranked = sorted((tile for tile in tiles if tile.zipped > 0), key=lambda tile: -tile.zipped)
    if rest := ranked[_MOST_TILES:]:
        more = Tile(f"{len(rest):,} more", "rest", sum(tile.zipped for tile in rest), ())
        ranked = sorted([*ranked[:_MOST_TILES], more], key=lambda tile: -tile.zipped)
    return tuple(ranked)
