"""Find the symbolic links that point out of a folder. uv's --link-mode symlink makes such links."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from wheelslim.support.wording import counted, listed

# Every virtual environment links to its interpreter, which belongs to none of its packages.
_INTERPRETER = re.compile(r"(?:^|/)bin/(?:python|pypy)[\d.t]*$")
_NAME_OF_CODE = re.compile(r"\.(?:so(?:\.\d+)*|dll|pyd|a|fatbin|cubin|ptx|hsaco|co)$")


class OutwardLinks(NamedTuple):
    """The symbolic links that point out of a folder, grouped by what they point to."""

    files: Mapping[str, os.stat_result]  # links to files, each with the status of its target
    folders: list[str]  # links to folders
    broken: list[str]  # links that are named like libraries or GPU code, and cannot be followed

    def warnings(self, were_followed: bool) -> Iterator[str]:
        """Yield warnings about the links that wheelslim did not read.

        There is one warning each for links to libraries or GPU code, links to folders, and broken
        links. Pass `were_followed=True` if links to files were read, which omits the first warning.
        """
        code_files = [name for name in self.files if _NAME_OF_CODE.search(name)]
        if code_files and not were_followed:
            yield (
                "these files were not read or edited, because they are symbolic links that lead "
                f"out of the folder: {listed(code_files, 2)}. To slim them, install with uv's "
                "--link-mode copy"
            )
        if self.folders:
            links = counted(len(self.folders), "symbolic link")
            yield (
                "wheelslim does not follow links to folders outside the input, so it did not read "
                f"the files behind {links}: {listed(self.folders, 2)}"
            )
        if self.broken:
            yield (
                "these files were not read, because they are broken symbolic links: "
                f"{listed(self.broken, 2)}"
            )


def outward_links(root: Path, members: Mapping[str, os.stat_result]) -> OutwardLinks:
    """Return the symbolic links among `members` that point outside the folder `root`.

    The path of `root` itself must not contain a symbolic link.
    """
    files = {}
    folders = []
    broken = []
    for name, status in members.items():
        if not stat.S_ISLNK(status.st_mode) or _INTERPRETER.search(name):
            continue
        target = Path(os.path.realpath(root / name))
        try:
            target_status = target.stat()
            if target.is_relative_to(root):
                continue
            if stat.S_ISDIR(target_status.st_mode):
                folders.append(name)
            # In a chain of links, only the link that leaves the folder counts as the file.
            elif stat.S_ISREG(target_status.st_mode) and not _leads_to_member(root, name):
                target.open("rb").close()  # raises if the file is unreadable
                files[name] = target_status
        except OSError:
            if _NAME_OF_CODE.search(name):
                broken.append(name)
    return OutwardLinks(files, folders, broken)


def _leads_to_member(root: Path, name: str) -> bool:
    """Return whether the symbolic link `name`, followed for one step only, stays inside `root`."""
    step = (root / name).parent / (root / name).readlink()
    return Path(os.path.realpath(step.parent)).is_relative_to(root)
