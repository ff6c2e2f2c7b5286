"""What `show`, `check` and `repair` all say of an input: what was not read, and bundled drivers."""

from __future__ import annotations

import re

from wheelslim.inventory.inventory import Inventory
from wheelslim.packages.folder.source import FileSource, FolderSource, InstalledSource
from wheelslim.packages.packed import IMAGE_ADVICE
from wheelslim.support.sizes import MIB, human
from wheelslim.support.wording import counted, listed

# Environments are full of small packed samples and test data.
_LEAST_PACKED_SHARE = 0.01
_IMAGE_LAYER = re.compile(r"(?:^|/)(?:blobs/sha\d+/[0-9a-f]+|layer\.tar)$")
_NAMED_LIKE_CODE = re.compile(r"\.(?:so|dll|cubin|fatbin|ptx|hsaco|co|whl|conda)\b")
_DRIVER = re.compile(
    r"(?:^|/)(?:lib(?:cuda|nvidia-(?:ml|ptxjitcompiler|nvvm|gpucomp))(?:[-.][0-9a-f]{8})*\.so[.\d]*"
    r"|nv(?:cuda|ml)(?:-[0-9a-f]+)?\.dll)$"
)


def unread_parts(inventory: Inventory) -> list[str]:
    """A sentence on each part of the input that may hold GPU code, and was not read."""
    source, names = inventory.source, inventory.packed_files
    least = (
        min(MIB, source.installed_size * _LEAST_PACKED_SHARE) if inventory.has_device_code else 0
    )
    packed = [
        name
        for name in sorted(names, key=lambda name: -source.files[name].size)
        if source.files[name].size >= least
        or _IMAGE_LAYER.search(name)
        or _NAMED_LIKE_CODE.search(name)
    ]
    found = list(source.unread()) if isinstance(source, FolderSource) else []
    if packed:
        size = human(sum(source.files[name].size for name in packed))
        files = counted(len(packed), "compressed file or archive", "compressed files or archives")
        advice = f". {IMAGE_ADVICE}" if any(map(_IMAGE_LAYER.search, packed)) else ""
        found.append(f"not read: {files} ({size}), {listed(packed, 1)}{advice}")
    return found


def bundled_drivers(inventory: Inventory) -> list[str]:
    """The libraries of NVIDIA's driver that a package brings. A linker's stubs are no driver."""
    source = inventory.source
    return [
        name
        for library in inventory.libraries
        for name in library.names
        if _DRIVER.search(name)
        and "/stubs/" not in f"/{name}"
        and not isinstance(source, FileSource)
        # A whole file system has the driver where it belongs.
        if not isinstance(source, InstalledSource) or ".libs/" in name or name in inventory.owners
    ]


def cautions(inventory: Inventory) -> list[str]:
    """The warnings that hold whatever the command is."""
    return unread_parts(inventory) + [
        f"{name} is a bundled copy of the driver, which works only with the kernel module of its "
        "version; exclude it from auditwheel or delvewheel, so that the machine's is used"
        for name in bundled_drivers(inventory)
    ]
