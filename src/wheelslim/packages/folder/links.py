"""The symbolic links that lead out of a folder, as uv's do with --link-mode symlink."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from wheelslim.support.wording import counted, listed

# Every virtual environment has these links, and Python is none of its packages.
_INTERPRETER = re.compile(r"(?:^|/)bin/(?:python|pypy)[\d.t]*$")
_NAME_OF_CODE = re.compile(r"\.(?:so(?:\.\d+)*|dll|pyd|a|fatbin|cubin|ptx|hsaco|co)$")


class OutwardLinks(NamedTuple):
    """The links that leave a folder, by what they lead to."""

    files: Mapping[str, os.stat_result]  # with the status of the file behind each
    folders: list[str]
    broken: list[str]  # those named like code that lead to nothing readable

    def warnings(self, were_followed: bool) -> Iterator[str]:
        """What was not read because of them."""
        if not were_followed and (names := list(filter(_NAME_OF_CODE.search, self.files))):
            yield (
                "not read or edited, since symbolic links lead out of the folder: "
                f"{listed(names, 2)}. To slim them, install with uv's --link-mode copy"
            )
        if self.folders:
            links = counted(len(self.folders), "symbolic link")
            yield f"not read: the folders elsewhere behind {links}, {listed(self.folders, 2)}"
        if self.broken:
            yield f"not read, since a symbolic link is broken: {listed(self.broken, 2)}"


def outward_links(root: Path, members: Mapping[str, os.stat_result]) -> OutwardLinks:
    """Sort the links among these members of `root`, which has no link in its path."""
    files, folders, broken = {}, [], []
    for name, status in members.items():
        if not stat.S_ISLNK(status.st_mode) or _INTERPRETER.search(name):
            continue
        target = Path(os.path.realpath(root / name))
        try:
            behind = target.stat()
            if target.is_relative_to(root):
                continue
            if stat.S_ISDIR(behind.st_mode):
                folders.append(name)
            # Of several links in a chain, the one that leaves the folder stands for the file.
            elif stat.S_ISREG(behind.st_mode) and not _leads_to_member(root, name):
                target.open("rb").close()
                files[name] = behind
        except OSError:
            if _NAME_OF_CODE.search(name):
                broken.append(name)
    return OutwardLinks(files, folders, broken)


def _leads_to_member(root: Path, name: str) -> bool:
    step = (root / name).parent / (root / name).readlink()
    return Path(os.path.realpath(step.parent)).is_relative_to(root)
