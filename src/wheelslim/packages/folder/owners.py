"""Find the installed package to which each file of an environment belongs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from wheelslim.packages.base import InstalledPackage
from wheelslim.packages.folder.records import listed_paths, records_above


def find_owners(root: Path, records: Iterable[str]) -> dict[str, InstalledPackage]:
    """Map the relative path of each file in `root` to the package that installed the file.

    `records` names the RECORD and conda-meta files inside `root`. This also reads such files in the
    parent folders of `root`. A file is left out unless RECORD or conda-meta lists it.
    """
    real_folder = cache(os.path.realpath)
    root_prefix = f"{root.as_posix().rstrip('/')}/"
    all_records = [*(root / name for name in sorted(records)), *records_above(root)]
    # A file that both kinds list was installed by conda, so conda's records come last and win.
    all_records.sort(key=lambda record: record.name != "RECORD")
    owners = {}
    for record in all_records:
        package = _package_of(record)
        base = record.parents[1]
        with suppress(ValueError, OSError):  # the files of an unreadable record get no owner
            for path in listed_paths(record):
                folder, _, file = path.replace("\\", "/").rpartition("/")
                resolved_folder = real_folder(f"{base}/{folder}")
                absolute = f"{resolved_folder}/{file}".replace(os.sep, "/")
                if absolute.startswith(root_prefix):
                    owners[absolute.removeprefix(root_prefix)] = package
    return owners


def _package_of(record: Path) -> InstalledPackage:
    """Return the package that a RECORD or conda-meta file belongs to. Only the path is examined."""
    if record.name == "RECORD":
        name, _, version = record.parent.stem.partition("-")
        return InstalledPackage(name.replace("_", "-"), version, record.with_name("METADATA"))
    name, *version_and_build = record.stem.rsplit("-", 2)
    version = version_and_build[0] if version_and_build else ""
    return InstalledPackage(name, version)
