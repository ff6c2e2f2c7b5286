"""Sums over members that are each too small to be noticed."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

from wheelslim.inventory.inventory import Inventory
from wheelslim.packages.folder.records import is_metadata
from wheelslim.reports.show import MemberSum, SumKind

_TARGET_IN_PATH = re.compile(r"(?<![a-z])(gfx\d{1,3}[0-9a-fx]|sm_?\d{2,3}[af]?)(?![0-9a-z])")
# A subfolder with this share of a folder's bytes is the better name for them.
_NEARLY_ALL = 0.8


def member_sums(inventory: Inventory, least: float) -> list[MemberSum]:
    """The sums of more than `least` bytes, the largest first. Libraries count only by package."""
    source = inventory.source
    libraries = {name for library in inventory.libraries for name in library.names}
    groups: dict[tuple[SumKind, str], list[str]] = defaultdict(list)
    for name in source.files:
        if owner := inventory.owners.get(name):
            groups["package", owner.name].append(name)
        if name in libraries or name in inventory.addon_files or is_metadata(name):
            continue
        *folders, base = name.split("/")
        for depth in range(1, len(folders) + 1):
            groups["folder", "/".join(folders[:depth]) + "/"].append(name)
        if (suffix := PurePosixPath(base).suffix) and not suffix[1:].isdigit():
            groups["extension", f"*{suffix.lower()}"].append(name)
        if targets := _TARGET_IN_PATH.findall(name.lower()):
            groups["target", f"*{targets[-1]}*"].append(name)
    sums = [
        MemberSum(kind, label, len(names), size, sum(source.files[name].size for name in names))
        for (kind, label), names in groups.items()
        if (size := sum(source.files[name].stored_size for name in names)) > least
        if names[1:] or kind == "target"
    ]
    outer = set(_mere_parents({s.name: s.zipped for s in sums if s.kind == "folder"}))
    return sorted((s for s in sums if s.name not in outer), key=lambda s: -s.zipped)


def _mere_parents(sizes: Mapping[str, int]) -> Iterator[str]:
    """The folders whose bytes are nearly all in subfolders that have sums too."""
    inside: dict[str, int] = defaultdict(int)
    for folder, size in sizes.items():
        inside[f"{PurePosixPath(folder).parent}/"] += size
    return (folder for folder, size in sizes.items() if inside[folder] >= _NEARLY_ALL * size)
