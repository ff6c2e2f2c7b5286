"""Check edited files against the originals on disk, when the input is a folder or one library."""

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
    """Verifies the edited files of one folder or library, which may arrive in several batches."""

    def __init__(self, source: Input, options: Options) -> None:
        self._source = source
        self._root = source.location
        self._slimming = options.slimming
        self._is_dry_run = options.output.dry_run
        self._replaces_files = options.output.in_place and not self._is_dry_run
        self._records = Records(source) if self._replaces_files else None
        self._checksum_files = ChecksumFiles(self._sizes, lambda name: self._read(name).read())

    def verify(
        self, submission: Submission, workers: Workers
    ) -> tuple[Verification, list[Stripped]]:
        """Verify a submission. Return counts of what was checked, and the stripped libraries."""
        staged = {
            name: file
            for file in submission.of_kind(FileKind.LIBRARY)
            for name in self._original_names(file)
        }
        originals = {name: self._read(name) for name in sorted({*staged, *submission.examined})}
        files = list({*originals.values(), *(file.data for file in staged.values())})
        fingerprints = _hash_files(Span.fingerprint, files, workers)
        # Equal copies of a library are verified only once.
        edits: dict[tuple[bytes, bytes, LibraryRequest], LibraryEdit] = {}
        changed: dict[str, Span] = {}
        for name, old in originals.items():
            request = library_request(self._slimming, name)
            new = staged[name].data if name in staged else old
            if fingerprints[new] != fingerprints[old]:
                changed[name] = old
            if name in changed or name in submission.examined:
                key = (fingerprints[old], fingerprints[new], request)
                edits[key] = LibraryEdit(name, old, new, request)
        libraries = LibraryVerifier(workers)
        _, proofs = workers.together(
            lambda: self._check_files(submission, staged, changed, workers),
            lambda: libraries.verify(list(edits.values())),
        )
        proof = Verification(0, len(changed), *LibraryProof.total(proofs), unjudged=())
        return proof, list(libraries.stripped.values())

    def _check_files(
        self,
        submission: Submission,
        staged: Mapping[str, StagedFile],
        changed: Mapping[str, Span],
        workers: Workers,
    ) -> None:
        """Check the checksum files, the removals, the file attributes and the RECORD files.

        `changed` holds the original bytes of each library that was edited.
        """
        protected = {
            name: old
            for name, old in changed.items()
            if not self._slimming.for_member(name).ignore_checksums
        }
        self._checksum_files.check(protected, workers)
        for file in submission.of_kind(FileKind.REMOVAL):
            self._check_removal(file.path.relative_to(self._root).as_posix())
        if not self._is_dry_run:
            for name, file in staged.items():
                _check_attributes(self._root / name, file, is_in_place=self._replaces_files)
            for file in submission.of_kind(FileKind.RECORD):
                _check_attributes(file.path, file, is_in_place=True)
        if self._records:
            libraries = [file.data for file in submission.of_kind(FileKind.LIBRARY)]
            self._records.check(submission.files, _hash_files(Span.digest, libraries, workers))

    def _sizes(self) -> dict[str, int]:
        """Return the size of each member that is a regular file."""
        sizes = {}
        for name in self._source.members:
            with suppress(FileNotFoundError):
                status = (self._root / name).lstat()
                if stat.S_ISREG(status.st_mode):
                    sizes[name] = status.st_size
        return sizes

    def _original_names(self, file: StagedFile) -> list[str]:
        """Return the names of the input members that a staged library was made from."""
        if len(self._source.members) == 1:
            return list(self._source.members)  # the output may be a copy in another folder
        return [path.relative_to(self._root).as_posix() for path in (file.path, *file.links)]

    def _read(self, name: str) -> Span:
        return Span.of_file(self._root / name)

    def _check_removal(self, name: str) -> None:
        """Check that a file to be deleted matches --remove, or holds only code for dropped GPUs."""
        if self._slimming.removes(name) and not self._slimming.excludes(name):
            return
        with in_member(name):
            check_removal(self._read(name).read(), library_request(self._slimming, name))


def _hash_files(
    hash_: Callable[[Span], bytes], files: Sequence[Span], workers: Workers
) -> dict[Span, bytes]:
    found = workers.map(STAGE, hash_, files, lambda file: len(file) // 1024, picklable=True)
    return dict(zip(files, found, strict=True))


def _check_attributes(old: Path, new: StagedFile, is_in_place: bool) -> None:
    """Check that an edited file has the original's mode, and replaces no unrelated file.

    Each path in `new.links` must be a hard link to the original. With `is_in_place`, the edited
    file must also keep the original's owner, time and xattrs.
    """
    assert new.temporary
    before = _attributes(old)
    after = _attributes(new.temporary)
    checked = list(before) if is_in_place else ["mode"]
    for name in checked:
        if before[name] != after[name]:
            raise VerificationError(f"the file's {name} changed", member=str(new.path))
    for link in new.links:
        if not old.samefile(link):
            message = f"this file would replace {link}, which is not a hard link to the original"
            raise VerificationError(message, member=str(new.path))


def _attributes(path: Path) -> dict[str, object]:
    """Return a file's mode, owner, time and xattrs, keyed by the words that errors use for them."""
    status = path.stat()
    extended = {}
    if sys.platform == "linux":
        with suppress(OSError):  # not every file system has extended attributes
            extended = {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return {
        "mode": stat.S_IMODE(status.st_mode),
        "owner": (status.st_uid, status.st_gid),
        "modification time": status.st_mtime_ns,
        "ACL or extended attributes": extended,
    }
