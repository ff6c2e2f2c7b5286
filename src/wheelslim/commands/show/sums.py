"""Add up the sizes of related files, which may be large together though each is small."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath

from wheelslim.inventory.inventory import Inventory
from wheelslim.packages.folder.records import is_metadata
from wheelslim.reports.show import MemberSum, SumKind

_TARGET_IN_PATH = re.compile(r"(?<![a-z])(gfx\d{1,3}[0-9a-fx]|sm_?\d{2,3}[af]?)(?![0-9a-z])")
# A folder is not listed if its listed subfolders hold this share of its bytes.
_NEARLY_ALL = 0.8


def member_sums(inventory: Inventory, least: float) -> list[MemberSum]:
    """Return the total size of members by package, folder, extension, and GPU target in the path.

    Only totals of more than `least` bytes are returned, the largest first.
    """
    files = inventory.source.files
    sums = []
    for (kind, label), names in _grouped_members(inventory).items():
        zipped = sum(files[name].stored_size for name in names)
        if zipped > least and (len(names) > 1 or kind == "target"):
            installed = sum(files[name].size for name in names)
            sums.append(MemberSum(kind, label, len(names), zipped, installed))
    folder_sizes = {each.name: each.zipped for each in sums if each.kind == "folder"}
    redundant = _explained_by_subfolders(folder_sizes)
    return sorted((each for each in sums if each.name not in redundant), key=lambda s: -s.zipped)


def _grouped_members(inventory: Inventory) -> dict[tuple[SumKind, str], list[str]]:
    """Map each group, such as ("extension", "*.h"), to the names of its files.

    Libraries, add-on files and metadata are grouped only by the package that owns them.
    """
    libraries = {name for library in inventory.libraries for name in library.names}
    groups: dict[tuple[SumKind, str], list[str]] = defaultdict(list)
    for name in inventory.source.files:
        if owner := inventory.owners.get(name):
            groups["package", owner.name].append(name)
        if name in libraries or name in inventory.addon_files or is_metadata(name):
            continue
        *folders, base = name.split("/")
        for depth in range(1, len(folders) + 1):
            groups["folder", "/".join(folders[:depth]) + "/"].append(name)
        suffix = PurePosixPath(base).suffix
        if suffix and not suffix[1:].isdigit():
            groups["extension", f"*{suffix.lower()}"].append(name)
        if targets := _TARGET_IN_PATH.findall(name.lower()):
            groups["target", f"*{targets[-1]}*"].append(name)
    return groups


def _explained_by_subfolders(sizes: Mapping[str, int]) -> set[str]:
    """Return the folders that need no row in the report, because their subfolders have rows.

    `sizes` has the folders that are large enough to list. A folder is returned if its subfolders in
    `sizes` hold nearly all of its bytes.
    """
    in_subfolders: dict[str, int] = defaultdict(int)
    for folder, size in sizes.items():
        in_subfolders[f"{PurePosixPath(folder).parent}/"] += size
    return {folder for folder, size in sizes.items() if in_subfolders[folder] >= _NEARLY_ALL * size}
