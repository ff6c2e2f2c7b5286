"""List the files of a folder, without ever leaving it."""

from __future__ import annotations

import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path

from wheelslim.errors import InputError
from wheelslim.support.limits import MAX_MEMBERS

_TEMPORARY_NAME = re.compile(r"\.wheelslim-[0-9a-f]{16}\.partial")
_NOT_TEXT = re.compile("[\ud800-\udfff]")


@dataclass
class Listing:
    """What a folder holds, by names with slashes. Sockets, pipes and devices are no part of it."""

    files: dict[str, os.stat_result] = field(default_factory=dict)  # and symbolic links
    leftovers: dict[str, os.stat_result] = field(default_factory=dict)  # of a run that was killed
    skipped: dict[str, str] = field(default_factory=dict)  # with the reason


def walk(root: Path) -> Listing:
    """List `root`, which has no symbolic link in its path."""
    listing, device = Listing(), root.stat().st_dev
    try:
        waiting = sorted(root.iterdir(), reverse=True)
    except PermissionError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from error
    start = len(root.as_posix().rstrip("/")) + 1
    while waiting:
        path = waiting.pop()
        name = path.as_posix()[start:]
        try:
            status = path.lstat()
            if reason := _why_skipped(path, status, device):
                listing.skipped[name] = reason
            elif stat.S_ISDIR(status.st_mode):
                waiting += sorted(path.iterdir(), reverse=True)
            elif _TEMPORARY_NAME.fullmatch(path.name):
                listing.leftovers[name] = status
            elif stat.S_ISLNK(status.st_mode):
                listing.files[name] = status
            elif stat.S_ISREG(status.st_mode):
                path.open("rb").close()
                listing.files[name] = status
        except (PermissionError, FileNotFoundError) as error:
            listing.skipped[name] = f"it cannot be read: {error.strerror}"
        if len(listing.files) > MAX_MEMBERS:
            raise InputError(f"it has more than the limit of {MAX_MEMBERS:,} files")
    return listing


def _why_skipped(path: Path, status: os.stat_result, device: int) -> str:
    if _NOT_TEXT.search(path.name):
        return "its name is not UTF-8"
    # A Windows junction is a link that passes for a folder.
    if stat.S_ISDIR(status.st_mode) and (status.st_dev != device or path.resolve() != path):
        return "it is a mount point"
    return ""
