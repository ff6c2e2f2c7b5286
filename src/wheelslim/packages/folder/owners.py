"""Which installed package each file of an environment belongs to."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from wheelslim.packages.base import InstalledPackage
from wheelslim.packages.folder.records import listed_paths, records_above


def find_owners(root: Path, records: Iterable[str]) -> dict[str, InstalledPackage]:
    """By member of `root`, its package. The records above `root` count too."""
    real_folder, top = cache(os.path.realpath), f"{root.as_posix().rstrip('/')}/"
    found = [*(root / name for name in sorted(records)), *records_above(root)]
    owners = {}
    # What both list was installed by conda, so its name comes last and wins.
    for record in sorted(found, key=lambda record: record.name != "RECORD"):
        package, base = _package_of(record), record.parents[1]
        with suppress(ValueError, OSError):  # its files are then judged by their folders
            for path in listed_paths(record):
                folder, _, file = path.replace("\\", "/").rpartition("/")
                whole = f"{real_folder(f'{base}/{folder}')}/{file}".replace(os.sep, "/")
                if whole.startswith(top):
                    owners[whole.removeprefix(top)] = package
    return owners


def _package_of(record: Path) -> InstalledPackage:
    if record.name == "RECORD":
        name, _, version = record.parent.stem.partition("-")
        return InstalledPackage(name.replace("_", "-"), version, record.with_name("METADATA"))
    name, *version_and_build = record.stem.rsplit("-", 2)
    return InstalledPackage(name, "".join(version_and_build[:1]))
