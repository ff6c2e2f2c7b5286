"""Which libraries of an input are installed together, and so are judged together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wheelslim.coverage.alternatives import Family, families_of
from wheelslim.coverage.missing_extras import SplitHost
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.library import Library
from wheelslim.inventory.unmanaged import UnmanagedCode
from wheelslim.packages.base import InstalledPackage


class GpuPackage(NamedTuple):
    """A package with GPU code. A wheel is one package, and an environment has many."""

    identity: InstalledPackage | None  # None outside an environment
    families: Sequence[Family]  # its libraries that matter to a GPU, with alternatives together
    unmanaged: Sequence[UnmanagedCode]
    split_host: SplitHost | None


def find_packages(inventory: Inventory) -> list[GpuPackage]:
    """Return the installed packages with GPU code, or else the whole input as one package."""
    packages = _installed_packages(inventory) if inventory.has_device_code else []
    if packages:
        return packages
    return [GpuPackage(None, families_of(inventory.libraries), inventory.unmanaged, None)]


def _installed_packages(inventory: Inventory) -> list[GpuPackage]:
    owners = _owners(inventory)
    if not owners:
        return []
    libraries: dict[InstalledPackage, list[Library]] = defaultdict(list)
    unmanaged: dict[InstalledPackage, list[UnmanagedCode]] = defaultdict(list)
    for library in inventory.libraries:
        for owner in {_owner_of(name, owners) for name in library.names}:
            libraries[owner].append(library)
    for code in inventory.unmanaged:
        unmanaged[_owner_of(code.member, owners)].append(code)
    packages, installed = [], set(inventory.owners.values())
    for owner in sorted({*libraries, *unmanaged}, key=lambda owner: (owner[:2], str(owner))):
        containers = (located for library in libraries[owner] for located in library.containers)
        if unmanaged[owner] or any(not located.container.inert for located in containers):
            host = SplitHost.of(owner, libraries[owner], installed)
            packages.append(
                GpuPackage(owner, families_of(libraries[owner]), unmanaged[owner], host)
            )
    return packages


def _owners(inventory: Inventory) -> Mapping[str, InstalledPackage]:
    """By member, its package. A device library counts for the package whose host loads it."""
    owners = dict(inventory.owners)
    # The number at the end of a device library's name is that of its part.
    hosts = {
        soname.rpartition(".")[0]: owners[library.name]
        for library in inventory.libraries
        if library.is_detached and library.name in owners
        for soname in library.device_libraries
    }
    for library in inventory.libraries:
        if host := hosts.get(library.name.rpartition("/")[2].rpartition(".")[0]):
            owners |= dict.fromkeys(library.names, host)
    return owners


def _owner_of(member: str, owners: Mapping[str, InstalledPackage]) -> InstalledPackage:
    """A file that no package lists goes by its folder."""
    return owners.get(member) or InstalledPackage(f"{member.rpartition('/')[0] or '.'}/")
