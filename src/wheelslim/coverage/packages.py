"""Divide the libraries of an input into Python packages, each of which gets its own verdict."""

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
    """A Python package with GPU code. A wheel is one package, and an environment has many."""

    identity: InstalledPackage | None  # None if the input is not an environment
    families: Sequence[Family]  # the libraries that matter to a GPU, with alternatives together
    unmanaged: Sequence[UnmanagedCode]  # code that the package picks itself, such as loose cubins
    split_host: SplitHost | None  # None unless the package was split into a host and add-ons


def find_packages(inventory: Inventory) -> list[GpuPackage]:
    """Return the packages to judge. For an environment, these are its packages with GPU code.

    Any other input is returned whole, as one package. So is an environment without GPU packages.
    """
    packages = _installed_packages(inventory) if inventory.has_device_code else []
    if packages:
        return packages
    return [GpuPackage(None, families_of(inventory.libraries), inventory.unmanaged, None)]


def _installed_packages(inventory: Inventory) -> list[GpuPackage]:
    """Return the packages of an environment that have GPU code, sorted by name."""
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
    installed = set(inventory.owners.values())
    packages = []
    for owner in sorted({*libraries, *unmanaged}, key=lambda p: (p.name, p.version, str(p))):
        containers = (located for library in libraries[owner] for located in library.containers)
        has_kernels = any(not located.container.inert for located in containers)
        if has_kernels or unmanaged[owner]:
            families = families_of(libraries[owner])
            split_host = SplitHost.of(owner, libraries[owner], installed)
            packages.append(GpuPackage(owner, families, unmanaged[owner], split_host))
    return packages


def _owners(inventory: Inventory) -> Mapping[str, InstalledPackage]:
    """Map each installed file to the package whose verdict includes that file.

    That is usually the package that installed the file. But a library with the GPU code of a split
    package belongs to that split package, even if another wheel installed the library.
    """
    owners = dict(inventory.owners)
    host_packages = {}
    for library in inventory.libraries:
        if library.is_detached and library.name in owners:
            for soname in library.device_libraries:
                host_packages[_without_part_number(soname)] = owners[library.name]
    for library in inventory.libraries:
        _, _, file_name = library.name.rpartition("/")
        if package := host_packages.get(_without_part_number(file_name)):
            owners |= dict.fromkeys(library.names, package)
    return owners


def _without_part_number(file_name: str) -> str:
    """Return a file name such as "libdevice-foo.so.2" without its last dot and number."""
    stem, _, _ = file_name.rpartition(".")
    return stem


def _owner_of(member: str, owners: Mapping[str, InstalledPackage]) -> InstalledPackage:
    """Return a file's package. An unlisted file gets a made-up package, named after its folder."""
    if member in owners:
        return owners[member]
    folder, _, _ = member.rpartition("/")
    return InstalledPackage(f"{folder or '.'}/")
