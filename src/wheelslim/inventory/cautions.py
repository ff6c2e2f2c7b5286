"""Warnings about an input that `show`, `check` and `repair` all give.

The warnings name the files that could not be searched for GPU code, and any bundled NVIDIA driver.
"""

from __future__ import annotations

import re

from wheelslim.inventory.inventory import Inventory
from wheelslim.packages.folder.source import FileSource, FolderSource, InstalledSource
from wheelslim.packages.packed import IMAGE_ADVICE
from wheelslim.support.sizes import MIB, human
from wheelslim.support.wording import counted, listed

# Environments are full of small compressed samples and test data. A compressed file gets a warning
# if it is at least this fraction of the input, or at least 1 MiB.
_NOTABLE_FRACTION = 0.01
_IMAGE_LAYER = re.compile(r"(?:^|/)(?:blobs/sha\d+/[0-9a-f]+|layer\.tar)$")
_NAMED_LIKE_CODE = re.compile(r"\.(?:so|dll|cubin|fatbin|ptx|hsaco|co|whl|conda)\b")
_DRIVER = re.compile(
    r"(?:^|/)(?:lib(?:cuda|nvidia-(?:ml|ptxjitcompiler|nvvm|gpucomp))(?:[-.][0-9a-f]{8})*\.so[.\d]*"
    r"|nv(?:cuda|ml)(?:-[0-9a-f]+)?\.dll)$"
)


def cautions(inventory: Inventory) -> list[str]:
    """Return the warnings about files that were not read, and about bundled drivers."""
    warnings = unread_parts(inventory)
    for name in bundled_drivers(inventory):
        warnings.append(
            f"{name} is a bundled copy of the driver, which works only where the same driver "
            "version is installed; tell auditwheel or delvewheel to exclude this library, so that "
            "each machine uses its own driver"
        )
    return warnings


def unread_parts(inventory: Inventory) -> list[str]:
    """Return warnings about the files and folders that may hold GPU code, but were not read."""
    source = inventory.source
    warnings = list(source.unread()) if isinstance(source, FolderSource) else []
    names = _notable_compressed_files(inventory)
    if names:
        size = human(sum(source.files[name].size for name in names))
        files = counted(len(names), "compressed file or archive", "compressed files or archives")
        warning = (
            f"wheelslim did not unpack {files} ({size}), "
            f"so any GPU code inside was not read: {listed(names, 1)}"
        )
        if any(_IMAGE_LAYER.search(name) for name in names):
            warning += f". {IMAGE_ADVICE}"
        warnings.append(warning)
    return warnings


def _notable_compressed_files(inventory: Inventory) -> list[str]:
    """Return the compressed members that are large or are named like code, the largest first."""
    source = inventory.source
    notable_size = 0.0
    if inventory.has_device_code:
        notable_size = min(MIB, source.installed_size * _NOTABLE_FRACTION)
    names = [
        name
        for name in inventory.compressed_files
        if source.files[name].size >= notable_size
        or _IMAGE_LAYER.search(name)
        or _NAMED_LIKE_CODE.search(name)
    ]
    return sorted(names, key=lambda name: -source.files[name].size)


def bundled_drivers(inventory: Inventory) -> list[str]:
    """Return the members that are a package's own copies of NVIDIA's driver libraries."""
    if isinstance(inventory.source, FileSource):
        return []
    names = (name for library in inventory.libraries for name in library.names)
    return [name for name in names if _is_bundled_driver(name, inventory)]


def _is_bundled_driver(name: str, inventory: Inventory) -> bool:
    if not _DRIVER.search(name):
        return False
    if "/stubs/" in f"/{name}":  # the toolkit's stub for the linker has the driver's name
        return False
    if isinstance(inventory.source, InstalledSource):
        # The folder may be a whole file system, which also holds the system's own driver.
        return ".libs/" in name or name in inventory.owners
    return True
