"""Read a split wheel together with the add-ons beside it, for `show`, `diff` and `check`.

A split moves the GPU code out of a *host wheel* into other wheels. This module calls those
*device wheels*, which covers both add-ons and the `extras` wheels of wheelslim 0.1. A *pack* is the
file in an add-on that holds the GPU code of one library.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from wheelslim.errors import in_wheel
from wheelslim.formats.joiner.table import group_of
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.joining import AddonFiles, exports_of, with_exports
from wheelslim.inventory.library import Library, LocatedContainer
from wheelslim.inventory.reader import read_inventory
from wheelslim.options.model import SlimmingOptions
from wheelslim.packages.folder.source import FileSource, FolderSource
from wheelslim.packages.kinds import open_source
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.support.wording import counted
from wheelslim.support.workspace import Workspace


def inspect_input(path: Path, workspace: Workspace, to_edit: bool = False) -> Inventory:
    """Return the inventory of `path`, including the GPU code of any add-ons beside it.

    Set `to_edit` to also search for checksums, which predicting a repair needs.
    """
    return with_device_code(read_input(path, workspace, to_edit), workspace)


def read_input(path: Path, workspace: Workspace, to_edit: bool = False) -> Inventory:
    """Return the inventory of the wheel, folder or library at `path`, without its add-ons."""
    slimming = SlimmingOptions() if to_edit else None
    with in_wheel(path):
        return read_inventory(open_source(path, workspace), workspace, slimming)


def with_device_code(
    inventory: Inventory, workspace: Workspace, extra: str | None = None
) -> Inventory:
    """Return the inventory of a split input, plus the GPU code of the add-ons beside that input.

    With `extra`, only the add-ons that this extra installs are read. If the input was not split,
    `inventory` is returned unchanged.
    """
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
            file_path = path.as_posix() if isinstance(device.source, FileSource) else name
            files[file_path] = data
        for library in device.libraries:
            exports |= exports_of(library)
    addons = AddonFiles(files)
    libraries = (addons.join(with_exports(library, exports)) for library in inventory.libraries)
    return replace(inventory, libraries=tuple(libraries), device_files=tuple(paths))


def absent_device_code(inventory: Inventory) -> Iterator[str]:
    """Yield a warning for each missing or damaged add-on, or add-on file, of a split input."""
    for code in inventory.unmanaged:
        if code.place == "device_wheel":
            yield (
                f"{code.member} loads {counted(code.count, 'fatbin')} from a device wheel that "
                "was not found; put the device wheels in the same folder to see which GPUs work"
            )
    if inventory.device_files and isinstance(inventory.source, WheelSource):
        for requirement in inventory.source.unmet_requirements():
            yield (
                f"some installs of this wheel require the add-on {requirement}, which was not "
                "found; put it in the wheel's folder, so that the report includes its GPU code"
            )
    if isinstance(inventory.source, FolderSource):
        for requirement in _uninstalled_addons(inventory):
            yield (
                f"the required add-on {requirement} is not installed here, so some GPUs lack their "
                f'code; unless you left it out on purpose, run: pip install "{requirement}"'
            )
    for library in inventory.libraries:
        for fault in pack_faults(library):
            yield f"{library.name}: {fault}"


def _uninstalled_addons(inventory: Inventory) -> list[str]:
    """Return the add-ons that a split package requires, and that this environment lacks."""
    requirements = set()
    for library in inventory.libraries:
        for pack in library.packs.values():
            if pack.state == "absent" and pack.is_default and pack.requirement:
                requirements.add(pack.requirement)
    return sorted(requirements)


def pack_faults(library: Library) -> Iterator[str]:
    """Yield a message for each missing or damaged add-on file that `library` needs.

    An add-on that is not installed at all gets no message.
    """
    for label, pack in library.packs.items():
        remedy = f"reinstall the add-on for {group_of(label)}"
        if pack.requirement:
            remedy = f'run: pip install --force-reinstall "{pack.requirement}"'
        if pack.state == "unusable":
            yield f"{pack.name} is cut short, damaged or from another build; {remedy}"
        elif pack.state == "lost":
            yield (
                f"{pack.name} is missing, so its add-on is incomplete or from another build; "
                f"{remedy}"
            )
