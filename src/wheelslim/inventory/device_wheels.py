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
from wheelslim.options.model import Slimming
from wheelslim.packages.kinds import open_source
from wheelslim.support.wording import counted
from wheelslim.support.workspace import Workspace

# Containers, by the symbol that a host finds each by.
Exports = Mapping[str, LocatedContainer]


def inspect_input(path: Path, workspace: Workspace, to_edit: bool = False) -> Inventory:
    """The inventory of whatever lies at `path`, as an install without an extra would have it.

    `to_edit` is for predicting a repair.
    """
    with in_wheel(path):
        source = open_source(path, workspace)
        inventory = read_inventory(source, workspace, Slimming() if to_edit else None)
        hosts = [library for library in inventory.libraries if library.is_detached]
        sonames = {name for library in hosts for name in library.device_libraries}
        paths = source.device_sources(sonames) if hosts else ()
    exports: dict[str, LocatedContainer] = {}
    for other in paths:
        with in_wheel(other):
            for library in read_inventory(open_source(other, workspace), workspace).libraries:
                exports |= _exports(library)
    libraries = tuple(_joined(library, exports) for library in inventory.libraries)
    return replace(inventory, libraries=libraries, device_files=tuple(paths))


def absent_device_code(inventory: Inventory) -> Iterator[str]:
    """Warnings about the device code that a host needs, and that does not lie beside it."""
    for code in inventory.unmanaged:
        if code.place == "device_wheel":
            yield (
                f"{code.member} finds {counted(code.count, 'fatbin')} in a device wheel. "
                "Put the device wheels beside it to see who can run it."
            )
    for requirement in inventory.source.unmet_requirements(inventory.device_files):
        yield f"it may require {requirement}, which does not lie beside it"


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
