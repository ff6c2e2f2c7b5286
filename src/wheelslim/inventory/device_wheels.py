"""Read an input together with the device wheels beside it, for the commands that write nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from wheelslim.errors import in_wheel
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.kernel_index import KernelIndex
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.inventory.locate import LINKED_WRAPPER
from wheelslim.inventory.reader import read_inventory
from wheelslim.packages.base import FileSource, WheelSource, open_source, open_wheel
from wheelslim.packages.wheel.names import Tags
from wheelslim.packages.wheel.release import is_part_of, named_wheels_in, requirements_on
from wheelslim.support.wording import counted
from wheelslim.support.workspace import Workspace

# Containers, by the symbol that a host finds each by.
Exports = Mapping[str, LocatedContainer]


def inspect_input(path: Path, workspace: Workspace, to_edit: bool = False) -> Inventory:
    """The inventory of whatever lies at `path`. `to_edit` is for predicting a repair."""
    with in_wheel(path):
        inventory = read_inventory(open_source(path, workspace), workspace, to_edit)
        return join_device_code(inventory, workspace)


def join_device_code(inventory: Inventory, workspace: Workspace) -> Inventory:
    """The inventory as an install without an extra has it, as far as those files are at hand."""
    source = inventory.source
    sonames = {n for lib in inventory.libraries if lib.is_detached for n in lib.device_libraries}
    if not sonames:
        return inventory
    paths: list[Path] = []
    if isinstance(source, WheelSource):
        paths = _device_wheels(source, sonames, workspace)
    elif isinstance(source, FileSource):
        stems = (name.removesuffix("1") for name in sonames)
        paths = [path for stem in stems for path in sorted(source.path.parent.glob(f"{stem}*"))]
    exports: dict[str, LocatedContainer] = {}
    for path in paths:
        with in_wheel(path):
            device = read_inventory(open_source(path, workspace), workspace, to_edit=False)
        for library in device.libraries:
            exports |= _exports(library)
    libraries = tuple(_joined(library, exports) for library in inventory.libraries)
    return replace(inventory, libraries=libraries, device_files=tuple(paths))


def _device_wheels(host: WheelSource, sonames: set[str], workspace: Workspace) -> list[Path]:
    """The highest version in the host's range that holds its libraries, with its further parts."""
    metadata, beside = _metadata(host), named_wheels_in(host.path.parent)
    for path, (project, version) in sorted(beside.items(), key=lambda w: w[1][1], reverse=True):
        if not any(version in wanted.specifier for wanted in requirements_on(project, metadata)):
            continue
        with in_wheel(path):
            held = {name.rpartition("/")[2] for name in open_wheel(path, workspace).files}
        if sonames <= held:
            return [
                other
                for other, (name, number) in beside.items()
                if is_part_of(project, name)
                if (number, Tags.of(other.name)) == (version, Tags.of(path.name))
            ]
    return []


def absent_device_code(inventory: Inventory) -> Iterator[str]:
    """Warnings about the device code that a host needs, and that does not lie beside it."""
    for code in inventory.unmanaged:
        if code.place == "device_wheel":
            yield (
                f"{code.member} finds {counted(code.count, 'fatbin')} in a device wheel. "
                "Put the device wheels beside it to see who can run it."
            )
    host = inventory.source
    if isinstance(host, WheelSource) and inventory.device_files:
        beside = named_wheels_in(host.path.parent)
        project, machine = beside[inventory.device_files[0]][0], _machine(host.path)
        versions = [v for w, (n, v) in beside.items() if (n, _machine(w)) == (project, machine)]
        for wanted in requirements_on(project, _metadata(host)):
            if not any(version in wanted.specifier for version in versions):
                yield f"it may require {project}{wanted.specifier}, which does not lie beside it"


def _machine(wheel: Path) -> str | None:
    return Tags.of(wheel.name).linux_machine


def _metadata(wheel: WheelSource) -> bytes:
    return wheel.archive.read(f"{wheel.archive.dist_info}/METADATA")


def _exports(library: Library) -> Exports:
    by_offset = {located.offset: located for located in library.containers}
    symbols = library.host.exports if library.host else {}
    return {symbol: by_offset[offset] for symbol, offset in symbols.items() if offset in by_offset}


def _joined(library: Library, exports: Exports) -> Library:
    wrappers = library.host.wrappers if library.host else ()
    versions = {wrapper.symbol: wrapper.version for wrapper in wrappers if wrapper.symbol}
    if not versions or not versions.keys() <= exports.keys():
        return library
    imported = (
        replace(
            exports[symbol],
            role="linked" if version == LINKED_WRAPPER else exports[symbol].role,
            detached=True,
        )
        for symbol, version in versions.items()
    )
    containers = (*library.containers, *imported)
    return replace(
        library,
        containers=containers,
        kernels=KernelIndex(located.container for located in containers),
        unmanaged=tuple(code for code in library.unmanaged if code.place != "device_wheel"),
    )
