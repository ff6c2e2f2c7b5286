"""Prove new installed files against the old ones, which are still in their places."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from wheelslim.errors import VerificationError, in_member
from wheelslim.options.model import Options
from wheelslim.reports.repair import Verification
from wheelslim.submission import FileKind, Input, StagedFile, Submission
from wheelslim.support.spans import Span
from wheelslim.support.workers import Workers
from wheelslim.verify.judges.checksums import ChecksumFiles
from wheelslim.verify.libraries import STAGE, LibraryProof, LibraryVerifier, Stripped
from wheelslim.verify.request import LibraryEdit, LibraryRequest, library_request
from wheelslim.verify.same.records import Records
from wheelslim.verify.same.removals import check_removal


class InstalledVerifier:
    """Verifies the units of one folder or library, in turn."""

    def __init__(self, source: Input, options: Options) -> None:
        self._source, self._root, self._slimming = source, source.location, options.slimming
        self._is_dry_run = options.output.dry_run
        is_edited = options.output.in_place and not self._is_dry_run
        self._records = Records(source) if is_edited else None
        self._vouchers = ChecksumFiles(self._sizes, lambda name: self._read(name).read())

    def verify(
        self, submission: Submission, workers: Workers
    ) -> tuple[Verification, list[Stripped]]:
        """Raise `VerificationError` unless each file is one that the options allow."""
        new = {
            name: file
            for file in submission.of_kind(FileKind.LIBRARY)
            for name in self._names(file)
        }
        olds = {name: self._read(name) for name in sorted({*new, *submission.examined})}
        files = list({*olds.values(), *(file.data for file in new.values())})
        fingerprints = _hashed(Span.fingerprint, files, workers)
        edits: dict[tuple[bytes, bytes, LibraryRequest], LibraryEdit] = {}
        edited: dict[str, Span] = {}
        for name, old in olds.items():
            request = library_request(self._slimming, name)
            after = new[name].data if name in new else old
            if fingerprints[after] != fingerprints[old]:
                edited[name] = old
            if name in edited or name in submission.examined:
                key = fingerprints[old], fingerprints[after], request
                edits[key] = LibraryEdit(name, old, after, request)
        libraries = LibraryVerifier(workers)
        _, proofs = workers.together(
            lambda: self._check_surroundings(submission, new, edited, workers),
            lambda: libraries.verify(list(edits.values())),
        )
        proof = Verification(0, len(edited), *LibraryProof.total(proofs), unjudged=())
        return proof, list(libraries.stripped.values())

    def _check_surroundings(
        self,
        submission: Submission,
        new: Mapping[str, StagedFile],
        edited: Mapping[str, Span],
        workers: Workers,
    ) -> None:
        """Check all but the libraries' contents: checksums, removals, attributes and records.

        `edited` holds the old bytes of the libraries that change.
        """
        bound = {
            name: old
            for name, old in edited.items()
            if not self._slimming.for_member(name).ignore_checksums
        }
        self._vouchers.check(bound, workers)
        for file in submission.of_kind(FileKind.REMOVAL):
            self._check_removal(file.path.relative_to(self._root).as_posix())
        if not self._is_dry_run:
            for name, file in new.items():
                _check_attributes(self._root / name, file, is_in_place=bool(self._records))
            for file in submission.of_kind(FileKind.RECORD):
                _check_attributes(file.path, file, is_in_place=True)
        if self._records:
            libraries = [file.data for file in submission.of_kind(FileKind.LIBRARY)]
            self._records.check(submission.files, _hashed(Span.digest, libraries, workers))

    def _sizes(self) -> dict[str, int]:
        """Of the members that are plain files."""
        found = {}
        for name in self._source.members:
            with suppress(FileNotFoundError):
                if stat.S_ISREG((status := (self._root / name).lstat()).st_mode):
                    found[name] = status.st_size
        return found

    def _names(self, file: StagedFile) -> list[str]:
        """The members that a library replaces, or the one that it is a copy of."""
        if len(self._source.members) == 1:
            return list(self._source.members)
        return [path.relative_to(self._root).as_posix() for path in (file.path, *file.links)]

    def _read(self, name: str) -> Span:
        return Span.of_file(self._root / name)

    def _check_removal(self, name: str) -> None:
        if self._slimming.excludes(name) or not self._slimming.removes(name):
            with in_member(name):
                request = library_request(self._slimming, name)
                check_removal(self._read(name).read(), request)


def _hashed(
    hash_: Callable[[Span], bytes], files: Sequence[Span], workers: Workers
) -> dict[Span, bytes]:
    found = workers.map(STAGE, hash_, files, lambda file: len(file) // 1024, picklable=True)
    return dict(zip(files, found, strict=True))


def _check_attributes(old: Path, new: StagedFile, is_in_place: bool) -> None:
    """A copy keeps the mode. A replacement keeps everything, and is given only the old names."""
    assert new.temporary
    before, after = _attributes(old), _attributes(new.temporary)
    for name in before if is_in_place else ["mode"]:
        if before[name] != after[name]:
            raise VerificationError(f"its {name} changed", member=str(new.path))
    if not all(map(old.samefile, new.links)):
        raise VerificationError("it would be linked to another file", member=str(new.path))


def _attributes(path: Path) -> dict[str, object]:
    status, extended = path.stat(), {}
    if sys.platform == "linux":
        with suppress(OSError):  # not every file system has them
            extended = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return {
        "mode": stat.S_IMODE(status.st_mode),
        "owner": (status.st_uid, status.st_gid),
        "time": status.st_mtime_ns,
        "ACL or attributes": extended,
    }
