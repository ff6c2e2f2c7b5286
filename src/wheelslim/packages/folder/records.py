"""The records that installers keep of an environment's files: RECORD, and conda's own."""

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
    """A file as a record should list it."""

    digest: bytes  # SHA-256
    size: int
    is_new: bool = False  # so a hash of another kind cannot be right


GONE = FileState(b"", -1)
# Tells what has become of a path that a record lists, or None to leave its entry as it is.
Lookup = Callable[[str], "FileState | None"]


class Updated(NamedTuple):
    """A record's new bytes, and the paths whose entries changed."""

    content: bytes
    paths: list[str]


def is_record(name: str) -> bool:
    """Whether this member lists installed files, by paths that start two folders above it."""
    return bool(_RECORD.search(name))


def is_metadata(name: str) -> bool:
    """Whether this member belongs to what installers know of a package or an environment."""
    return bool(_METADATA.search(name))


def records_above(path: Path) -> Iterator[Path]:
    """The records that may list `path` or what it holds, without lying in it."""
    for parent in path.parents:
        for pattern in ("*.dist-info/RECORD", "conda-meta/*.json"):
            yield from (p for p in sorted(parent.glob(pattern)) if p.is_file() and p.resolve() == p)


def update_record(record: Path, lookup: Lookup) -> Updated:
    """Make a record agree with the files. Raises `ValueError` if it cannot be understood."""
    update = _update_rows if record.name == "RECORD" else _update_conda_meta
    try:
        return update(record.read_bytes(), lookup)
    except (csv.Error, AttributeError, KeyError, TypeError) as error:
        raise ValueError(error) from error


def _update_rows(content: bytes, lookup: Lookup) -> Updated:
    """Rows that are right keep their bytes."""
    text, paths = io.StringIO(), []
    for raw in content.splitlines(keepends=True):
        line = raw.decode(errors="surrogateescape")
        path, hash_, size, *_ = *next(csv.reader([line.lstrip("\ufeff")])), "", "", ""
        state = lookup(path) if path else None
        if state is None or (state is not GONE and _row_agrees(hash_, size, state)):
            text.write(line)
            continue
        paths.append(path)
        if state is not GONE:
            writer = csv.writer(text, lineterminator=line[len(line.rstrip("\r\n")) :])
            writer.writerow((path, hash_field(state.digest), state.size))
    return Updated(text.getvalue().encode(errors="surrogateescape"), paths)


def _row_agrees(hash_: str, size: str, state: FileState) -> bool:
    """Both fields are optional, and of the hashes only SHA-256 is at hand."""
    is_judged = hash_.startswith("sha256=") or (hash_ and state.is_new)
    is_wrong = is_judged and hash_.rstrip("=") != hash_field(state.digest)
    return not is_wrong and size.strip() in ("", str(state.size))


def _update_conda_meta(content: bytes, lookup: Lookup) -> Updated:
    """`sha256` is that of the file in the package, and `sha256_in_prefix` the installed one's."""
    package = json.loads(content)
    entries: list[dict[str, Any]] = package.get("paths_data", {}).get("paths", [])
    files: list[str] = package.get("files", [])
    paths = [path for path in files if lookup(path) is GONE]
    files[:] = [path for path in files if lookup(path) is not GONE]
    entries[:] = [entry for entry in entries if lookup(entry["_path"]) is not GONE]
    for entry in entries:
        state, listed = lookup(entry["_path"]), entry.get("sha256_in_prefix") or entry.get("sha256")
        if state and listed and listed != state.digest.hex():
            entry |= {"sha256_in_prefix": state.digest.hex(), "size_in_bytes": state.size}
            paths.append(entry["_path"])
    return Updated(json.dumps(package, indent=2).encode(), paths)


def listed_paths(record: Path) -> list[str]:
    """The paths that a record lists. Raises `ValueError` if it cannot be understood."""
    paths: list[str] = []
    update_record(record, paths.append)
    return paths
