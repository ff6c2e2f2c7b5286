"""Read an input together with the device wheels beside it, for the commands that write nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from wheelslim.errors import in_wheel
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.joining import AddonFiles, exports_of, with_exports
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.inventory.reader import read_inventory
from wheelslim.options.model import SlimmingOptions
from wheelslim.packages.folder.source import FileSource
from wheelslim.packages.kinds import open_source
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.support.wording import counted
from wheelslim.support.workspace import Workspace


def inspect_input(path: Path, workspace: Workspace, to_edit: bool = False) -> Inventory:
    """The inventory of whatever lies at `path`, with its device code for every GPU.

    `to_edit` is for predicting a repair.
    """
    return with_device_code(read_input(path, workspace, to_edit), workspace)


def read_input(path: Path, workspace: Workspace, to_edit: bool = False) -> Inventory:
    """The inventory of whatever lies at `path`, by itself."""
    with in_wheel(path):
        return read_inventory(
            open_source(path, workspace), workspace, SlimmingOptions() if to_edit else None
        )


def with_device_code(
    inventory: Inventory, workspace: Workspace, extra: str | None = None
) -> Inventory:
    """The inventory with the device code that lies beside it: for every GPU, or for one extra."""
    hosts = [library for library in inventory.libraries if library.is_detached]
    sonames = {name for library in hosts for name in library.device_libraries}
    paths = inventory.source.device_sources(sonames, extra) if hosts else ()
    if not (paths or extra or AddonFiles(inventory.addon_files).has_grafted_joiner):
        return inventory
    exports: dict[str, LocatedContainer] = {}
    files = dict(inventory.addon_files)
    for path in paths:
        device = read_input(path, workspace)
        for name, data in device.addon_files.items():
            files[path.as_posix() if isinstance(device.source, FileSource) else name] = data
        for library in device.libraries:
            exports |= exports_of(library)
    addons = AddonFiles(files)
    libraries = tuple(addons.join(with_exports(lib, exports)) for lib in inventory.libraries)
    return replace(inventory, libraries=libraries, device_files=tuple(paths))


def absent_device_code(inventory: Inventory) -> Iterator[str]:
    """Warnings about the device code that belongs with an input, and does not lie beside it."""
    for code in inventory.unmanaged:
        if code.place == "device_wheel":
            yield (
                f"{code.member} finds {counted(code.count, 'fatbin')} in a device wheel. "
                "Put the device wheels beside it to see who can run it."
            )
    if inventory.device_files and isinstance(inventory.source, WheelSource):
        for requirement in inventory.source.unmet_requirements():
            yield f"it may require {requirement}, which does not lie beside it"
    for library in inventory.libraries:
        for fault in pack_faults(library):
            yield f"{library.name}: {fault}"


def pack_faults(library: Library) -> Iterator[str]:
    """Yield a sentence for each pack that a library lacks although its add-on is installed."""
    for pack in library.packs.values():
        if pack.state == "unusable":
            yield f"{pack.name} is cut short, damaged or from another build; install it again"
        elif pack.state == "lost":
            yield (
                f"{pack.name} is missing, so its add-on is incomplete or from another build; "
                "install it again"
            )
