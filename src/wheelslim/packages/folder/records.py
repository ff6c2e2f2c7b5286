"""Read and update the lists of installed files that package managers keep.

A *record* is such a list: either a wheel's RECORD, or a JSON file in conda's conda-meta folder.
"""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from wheelslim.packages.wheel.record import hash_field

_RECORD = re.compile(r"(?:^|/)(?:[^/]+\.dist-info/RECORD|conda-meta/[^/]+\.json)$")
_METADATA = re.compile(r"(?:^|/)(?:[^/]+\.(?:dist|egg)-info|conda-meta|pyvenv\.cfg)(?:/|$)")


class FileState(NamedTuple):
    """The digest and size that RECORD or conda-meta should list for a file."""

    digest: bytes  # SHA-256
    size: int
    is_new: bool = False  # True if the file was just rewritten, so any hash listed for it is stale


GONE = FileState(b"", -1)  # the state of a file that has been deleted
# A function that returns the state of a path which a record lists, or None to keep its entry.
Lookup = Callable[[str], "FileState | None"]


class Updated(NamedTuple):
    """The new content of a RECORD or conda-meta file, and the paths whose entries changed."""

    content: bytes
    paths: list[str]


def is_record(name: str) -> bool:
    """Return whether the file `name` is a RECORD, or a package's JSON file in conda-meta.

    Such a file lists paths relative to the parent folder of .dist-info or conda-meta.
    """
    return bool(_RECORD.search(name))


def is_metadata(name: str) -> bool:
    """Return whether any part of a path is *.dist-info, *.egg-info, conda-meta or pyvenv.cfg."""
    return bool(_METADATA.search(name))


def records_above(path: Path) -> Iterator[Path]:
    """Yield the RECORD and conda-meta files of each folder above `path`, innermost folder first.

    They lie outside `path`, but may list `path` or files inside it. A RECORD or conda-meta file is
    skipped if its own path contains a symbolic link.
    """
    for parent in path.parents:
        records = sorted(parent.glob("*.dist-info/RECORD")) + sorted(
            parent.glob("conda-meta/*.json")
        )
        for record in records:
            if record.is_file() and record.resolve() == record:
                yield record


def update_record(record: Path, lookup: Lookup) -> Updated:
    """Return new content for a RECORD or conda-meta file, without writing it.

    `lookup` gives the digest and size that each listed path should have. Raise `ValueError` if
    `record` cannot be parsed.
    """
    update = _update_rows if record.name == "RECORD" else _update_conda_meta
    try:
        return update(record.read_bytes(), lookup)
    except (csv.Error, AttributeError, KeyError, TypeError) as error:
        raise ValueError(error) from error


def _update_rows(content: bytes, lookup: Lookup) -> Updated:
    """Update a RECORD file. Rows that are already right are copied byte for byte."""
    text = io.StringIO()
    changed = []
    for raw_line in content.splitlines(keepends=True):
        line = raw_line.decode(errors="surrogateescape")
        path, hash_, size = _fields_of(line)
        state = lookup(path) if path else None
        if state is GONE:
            changed.append(path)
        elif state is None or _row_agrees(hash_, size, state):
            text.write(line)
        else:
            changed.append(path)
            line_ending = line[len(line.rstrip("\r\n")) :]
            writer = csv.writer(text, lineterminator=line_ending)
            writer.writerow((path, hash_field(state.digest), state.size))
    return Updated(text.getvalue().encode(errors="surrogateescape"), changed)


def _fields_of(line: str) -> tuple[str, str, str]:
    """Return the path, hash and size in a line of RECORD, with "" for each that is missing."""
    fields = next(csv.reader([line.lstrip("\ufeff")]))
    path, hash_, size, *_ = [*fields, "", "", ""]
    return path, hash_, size


def _row_agrees(hash_: str, size: str, state: FileState) -> bool:
    """Return whether the hash and size in a row of RECORD match a file. Empty fields match."""
    if size.strip() not in ("", str(state.size)):
        return False
    if not hash_:
        return True
    if hash_.startswith("sha256="):
        return hash_.rstrip("=") == hash_field(state.digest)
    # Only the SHA-256 is known, so another kind of hash is trusted unless the file has changed.
    return not state.is_new


def _update_conda_meta(content: bytes, lookup: Lookup) -> Updated:
    """Update a package's JSON file in conda-meta.

    An entry's `sha256` describes the file in the conda package, and is left as it is. The digest
    of the installed file goes into `sha256_in_prefix`.
    """
    package = json.loads(content)
    entries: list[dict[str, Any]] = package.get("paths_data", {}).get("paths", [])
    files: list[str] = package.get("files", [])
    changed = [path for path in files if lookup(path) is GONE]
    files[:] = [path for path in files if lookup(path) is not GONE]
    entries[:] = [entry for entry in entries if lookup(entry["_path"]) is not GONE]
    for entry in entries:
        state = lookup(entry["_path"])
        listed_digest = entry.get("sha256_in_prefix") or entry.get("sha256")
        if state and listed_digest and listed_digest != state.digest.hex():
            entry |= {"sha256_in_prefix": state.digest.hex(), "size_in_bytes": state.size}
            changed.append(entry["_path"])
    return Updated(json.dumps(package, indent=2).encode(), changed)


def listed_paths(record: Path) -> list[str]:
    """Return the paths that a RECORD or conda-meta file lists. Raise `ValueError` if malformed."""
    paths: list[str] = []
    update_record(record, paths.append)
    return paths
