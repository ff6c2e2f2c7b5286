"""Check that the lists of installed files stay correct when libraries are edited in place.

A "record" is such a list: a package's .dist-info/RECORD, or its JSON file in conda-meta.
"""

from __future__ import annotations

import base64
import csv
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from wheelslim.errors import VerificationError
from wheelslim.submission import FileKind, Input, StagedFile
from wheelslim.support.spans import Span

_PATTERNS = ("*.dist-info/RECORD", "conda-meta/*.json")
_UNREADABLE = (OSError, ValueError, csv.Error, AttributeError, KeyError, TypeError)
_OTHER_FIELDS = ""  # the key in `_Entries` for all that a record holds besides its list of files

# A record's entry for each file, by the file's path as the record writes it.
_Entries = dict[str, Any]
# The content that each staged path will have, or None if the file will be removed.
_Staged = Mapping[Path, Span | None]


class Records:
    """The RECORD and conda-meta files that may list the files of an input folder."""

    def __init__(self, source: Input) -> None:
        self._real_folder = cache(os.path.realpath)
        self._records_of_file = defaultdict[Path, set[Path]](set)
        for record in set(_candidates(source)):
            is_record = any(record.match(pattern) for pattern in _PATTERNS)
            if is_record and record.resolve() == record:
                with suppress(*_UNREADABLE):
                    self._index(record)

    def _index(self, record: Path) -> None:
        """Remember which files are listed in `record`, a RECORD or conda-meta file."""
        for listed in _parse(record, record.read_bytes()):
            if listed:
                self._records_of_file[self._absolute(record, listed)].add(record)

    def check(self, files: Sequence[StagedFile], digests: Mapping[Span, bytes]) -> None:
        """Check that RECORD and conda-meta files will be correct once `files` are published.

        `digests` holds the SHA-256 digests that are already known, to save computing them again.
        """
        staged: dict[Path, Span | None] = {}
        for file in files:
            if file.kind is not FileKind.DEBUG_FILE:
                for path in (file.path, *file.links):
                    staged[path] = file.data if file.temporary else None
        records = {file.path for file in files if file.kind is FileKind.RECORD}
        for path in staged:
            records |= self._records_of_file[path]
        for record in sorted(records):
            self._check_record(record, staged, digests)

    def _check_record(self, record: Path, staged: _Staged, digests: Mapping[Span, bytes]) -> None:
        """Check one RECORD or conda-meta file against the files that it lists.

        An entry is checked only if its file is staged, or if the entry itself changed.
        """
        old = _parse(record, record.read_bytes())
        new_content = staged.get(record)
        new = old if new_content is None else _parse(record, new_content.read())
        if old.get(_OTHER_FIELDS) != new.get(_OTHER_FIELDS) or not new.keys() <= old.keys():
            message = (
                "this list of installed files gained an entry, "
                "or a field that is not about those files changed"
            )
            raise VerificationError(message, member=str(record))
        for listed, old_entry in old.items():
            path = self._absolute(record, listed)
            if not listed or path == record:
                continue
            new_entry = new.get(listed)
            if path not in staged and new_entry == old_entry:
                continue
            if not _is_correct(new_entry, old_entry, _future_content(path, staged), digests):
                message = f"this list of installed files would not match the file {listed}"
                raise VerificationError(message, member=str(record))

    def _absolute(self, record: Path, listed: str) -> Path:
        """Return the absolute path of a file that a record lists, with its folder resolved."""
        folder, _, name = listed.replace("\\", "/").rpartition("/")
        return Path(self._real_folder(record.parents[1] / folder), name)


def _candidates(source: Input) -> Iterator[Path]:
    """Yield each possible RECORD or conda-meta file in the input folder and its parent folders."""
    root = source.location
    for name in source.members:
        if name.endswith(("RECORD", ".json")):
            yield root / name
    for folder in (root, *root.parents):
        for pattern in _PATTERNS:
            yield from folder.glob(pattern)


def _future_content(path: Path, staged: _Staged) -> Span | None:
    """Return the content that `path` will have after publishing, or None if it will not exist."""
    for candidate in (path, path.resolve()):
        if candidate in staged:
            return staged[candidate]
    return Span.of_file(path) if path.exists() else None


def _parse(record: Path, content: bytes) -> _Entries:
    """Return the entries of a RECORD file or of a conda-meta file."""
    entries: _Entries = {}
    if record.name == "RECORD":
        for line in content.splitlines():
            text = line.decode(errors="surrogateescape").lstrip("\ufeff")
            entries |= {row[0]: row[1:] for row in csv.reader([text]) if row and row[0]}
        return entries
    package = json.loads(content)
    for path in package.pop("files", []):
        entries[path] = {}
    for entry in package.get("paths_data", {}).pop("paths", []):
        entries[entry["_path"]] = entry
    entries[_OTHER_FIELDS] = package
    return entries


def _is_correct(
    entry: Any, old_entry: Any, content: Span | None, digests: Mapping[Span, bytes]
) -> bool:
    """Return whether a record's entry matches its file. A file that is gone must have no entry."""
    if entry is None or content is None:
        return entry is None and content is None
    digest = digests.get(content) or content.digest()
    if isinstance(entry, dict):
        return bool(entry == _expected_conda_entry(old_entry, digest, len(content)))
    return _is_correct_row(entry, old_entry, digest, len(content))


def _expected_conda_entry(old_entry: Any, digest: bytes, size: int) -> Any:
    """Return the conda-meta entry that a file with this SHA-256 `digest` and `size` should have.

    That is `old_entry` itself if it lists no hash or already lists `digest`. Otherwise it is
    `old_entry` with the new hash and size.
    """
    old_hash = old_entry.get("sha256_in_prefix") or old_entry.get("sha256")
    if old_hash in (None, "", digest.hex()):
        return old_entry
    return old_entry | {"sha256_in_prefix": digest.hex(), "size_in_bytes": size}


def _is_correct_row(row: list[str], old_row: list[str], digest: bytes, size: int) -> bool:
    """Return whether a RECORD row has this hash and size.

    A row that equals `old_row` may also leave the hash or the size blank.
    """
    encoded = base64.urlsafe_b64encode(digest).decode().rstrip("=")
    expected = [f"sha256={encoded}", str(size)]
    fields = [field.strip().rstrip("=") for field in row]
    if fields == expected:
        return True
    pairs = zip(fields, expected, strict=False)
    return row == old_row and all(field in ("", right) for field, right in pairs)
