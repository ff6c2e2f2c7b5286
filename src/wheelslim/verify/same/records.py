"""Prove that each RECORD, and each of conda's lists, will be true of the files that change."""

from __future__ import annotations

import base64
import csv
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from wheelslim.errors import VerificationError
from wheelslim.submission import FileKind, Input, StagedFile
from wheelslim.support.spans import Span

_PATTERNS = ("*.dist-info/RECORD", "conda-meta/*.json")
_UNREADABLE = (OSError, ValueError, csv.Error, AttributeError, KeyError, TypeError)
# By the path as it is spelt, what a record says of a file. The key "" holds all else that it says.
Entries = dict[str, Any]


class Records:
    """The records in a folder and above it, by the files that they list."""

    def __init__(self, source: Input) -> None:
        root = source.location
        inside = (root / name for name in source.members if name.endswith(("RECORD", ".json")))
        above = (
            path for folder in (root, *root.parents) for p in _PATTERNS for path in folder.glob(p)
        )
        self._real_folder = cache(os.path.realpath)
        self._listing = defaultdict[Path, set[Path]](set)
        for record in {*inside, *above}:
            if any(map(record.match, _PATTERNS)) and record.resolve() == record:
                with suppress(*_UNREADABLE):
                    for spelt in filter(None, _read(record, record.read_bytes())):
                        self._listing[self._place(record, spelt)].add(record)

    def check(self, files: Sequence[StagedFile], digests: Mapping[Span, bytes]) -> None:
        """Raise unless the records, as they will be, are true of these files and lose nothing.

        `digests` are those that the verifier has taken already.
        """
        coming = {
            path: file.data if file.temporary else None
            for file in files
            if file.kind is not FileKind.DEBUG_FILE
            for path in (file.path, *file.links)
        }
        rewritten = {file.path for file in files if file.kind is FileKind.RECORD}
        for record in sorted(rewritten.union(*(self._listing[path] for path in coming))):
            old = _read(record, record.read_bytes())
            new = _read(record, data.read()) if (data := coming.get(record)) is not None else old
            if old.get("") != new.get("") or not new.keys() <= old.keys():
                raise VerificationError("more than its entries changed", member=str(record))
            for spelt, entry in old.items():
                path = self._place(record, spelt)
                matters = spelt and path != record and (path in coming or new.get(spelt) != entry)
                content = self._content(path, coming) if matters else None
                if matters and not _is_true(new.get(spelt), entry, content, digests):
                    raise VerificationError(f"it is wrong about {spelt}", member=str(record))

    def _place(self, record: Path, spelt: str) -> Path:
        folder, _, name = spelt.replace("\\", "/").rpartition("/")
        return Path(self._real_folder(record.parents[1] / folder), name)

    def _content(self, path: Path, coming: Mapping[Path, Span | None]) -> Span | None:
        for place in (path, path.resolve()):
            if place in coming:
                return coming[place]
        return Span.of_file(path) if path.exists() else None


def _read(record: Path, content: bytes) -> Entries:
    if record.name == "RECORD":
        lines = (
            line.decode(errors="surrogateescape").lstrip("\ufeff") for line in content.splitlines()
        )
        return {row[0]: row[1:] for line in lines for row in csv.reader([line]) if row and row[0]}
    package = json.loads(content)
    entries: Entries = {path: {} for path in package.pop("files", [])}
    entries |= {entry["_path"]: entry for entry in package.get("paths_data", {}).pop("paths", [])}
    return {**entries, "": package}


def _is_true(entry: Any, was: Any, content: Span | None, digests: Mapping[Span, bytes]) -> bool:
    """An entry may leave out the hash or the size only if it did before."""
    if entry is None or content is None:
        return entry is None and content is None
    digest, size = digests.get(content) or content.digest(), len(content)
    if isinstance(entry, dict):
        right = {"sha256_in_prefix": digest.hex(), "size_in_bytes": size}
        listed = was.get("sha256_in_prefix") or was.get("sha256")
        return bool(entry == (was if listed in (None, "", digest.hex()) else was | right))
    row = [f"sha256={base64.urlsafe_b64encode(digest).decode().rstrip('=')}", str(size)]
    stated = [field.strip().rstrip("=") for field in entry]
    return stated == row or (
        entry == was and all(s in ("", r) for s, r in zip(stated, row, strict=False))
    )
