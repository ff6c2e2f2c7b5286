"""Pass or fail all the files of one unit. Nothing is published that has not come through here."""

from __future__ import annotations

import csv
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, cast

from zlib_ng import zlib_ng

from wheelslim.errors import MalformedError, VerificationError, in_wheel
from wheelslim.options.model import Options
from wheelslim.reports.repair import Verification
from wheelslim.support.spans import OpenFile, Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.device_wheels import DeviceIndex
from wheelslim.verify.installed import InstalledVerifier
from wheelslim.verify.judges.debugger import check_debug_files
from wheelslim.verify.libraries import Stripped
from wheelslim.verify.request import FileKind, StagedFile, Submission
from wheelslim.verify.same.variants import check_index
from wheelslim.verify.wheels import WheelVerifier

_INFLATE_ERROR = cast(type[Exception], zlib_ng.error)  # its stubs take it for an instance
_ZIP_FAULTS = (zipfile.BadZipFile, NotImplementedError, EOFError, _INFLATE_ERROR)
_READ_FAULTS = (*_ZIP_FAULTS, csv.Error, ValueError, MalformedError)

_FROM_INSTALLED = (FileKind.LIBRARY, FileKind.RECORD, FileKind.REMOVAL, FileKind.DEBUG_FILE)
_FROM_WHEELS = (FileKind.WHEEL, FileKind.DEVICE_WHEEL, FileKind.VARIANT_INDEX, FileKind.DEBUG_FILE)


class Verified(NamedTuple):
    """Files that may be published, and what was proved of each submission."""

    files: Sequence[StagedFile]
    proofs: Sequence[Verification]
    # The inode that each path is to have after --in-place. Other outputs are not locked, and
    # another run may replace them at once, so they need only exist.
    installed: Mapping[Path, os.stat_result]

    def check_published(self) -> None:
        """Raise `VerificationError` unless each path now exists, or is gone, as it was staged."""
        with _failing_clearly():
            for file in self.files:
                for path in (file.path, *file.links):
                    is_right = os.path.lexists(path) == bool(file.temporary)
                    if is_right and path in self.installed:
                        is_right = os.path.samestat(path.lstat(), self.installed[path])
                    if not is_right:
                        raise VerificationError(f"{path} is not what was verified")


class Verifier:
    """Holds outputs against their inputs and the user's options.

    Only a split may rename wheels, and only for a split is the system's linker run.
    """

    def __init__(self, options: Options, is_split: bool = False) -> None:
        self._options, self._is_split = options, is_split
        self._installed: InstalledVerifier | None = None

    def verify(self, submissions: Sequence[Submission], workspace: Workspace) -> Verified:
        """Raise `VerificationError` unless every file is one that the options allow."""
        files = [*{file: None for submission in submissions for file in submission.files}]
        by_kind = {kind: [file for file in files if file.kind is kind] for kind in FileKind}
        options, output = self._options, self._options.output
        with _failing_clearly(), ExitStack() as opened:
            index, proofs = DeviceIndex(submissions, options, workspace), []
            by_input: dict[Path, WheelVerifier] = {}
            stripped: list[Stripped] = []
            for submission in submissions:
                source, claims, _ = submission
                proof = Verification(0, 0, 0, 0, 0)
                with in_wheel(source.path):
                    self._check_input_survives(submission)
                    _check_kinds(submission)
                    if source.wheel is None:
                        self._installed = self._installed or InstalledVerifier(source, options)
                        proof, found = self._installed.verify(submission, workspace.workers)
                        stripped += found
                    for file in submission.of_kind(FileKind.WHEEL):
                        if not (file.temporary and source.wheel):
                            continue
                        if source.location not in by_input:
                            by_input[source.location] = WheelVerifier(
                                source, source.wheel, options, self._is_split, workspace
                            )
                        data = _open(file.temporary, opened)
                        # In place, a symbolic link keeps its name, and its target is replaced.
                        is_target = source.path.is_symlink() and file.path == source.path.resolve()
                        name = (source.path if is_target else file.path).name
                        proof = by_input[source.location].verify(name, data, claims, index)
                proofs.append(proof)
            for verifier in by_input.values():
                verifier.check_labels()
                stripped += verifier.stripped
            if self._is_split and options.split.naming == "variant":
                check_index(by_kind[FileKind.VARIANT_INDEX], by_kind[FileKind.WHEEL])
            if output.debug_dir and not output.dry_run:
                check_debug_files(output.debug_dir, stripped, by_kind[FileKind.DEBUG_FILE])
        installed = {
            path: file.temporary.stat()
            for file in (*by_kind[FileKind.LIBRARY], *by_kind[FileKind.RECORD])
            if file.temporary and output.in_place
            for path in (file.path, *file.links)
        }
        return Verified(files, proofs, installed)

    def _check_input_survives(self, submission: Submission) -> None:
        """Only --in-place may replace or remove a file. The only wheel it removes is the input."""
        output, given = self._options.output, submission.input.path
        for file in submission.files:
            is_removal = not file.temporary
            if is_removal and file.kind is FileKind.WHEEL and file.path != given:
                raise VerificationError(f"{file.path} would be removed")
            is_harmed = is_removal or (file.path.exists() and file.path.samefile(given))
            if is_harmed and not (output.in_place or output.dry_run):
                raise VerificationError(f"{file.path} would be removed or overwritten")


def _check_kinds(submission: Submission) -> None:
    """Refuse a kind of file that no proof for this kind of input would look at."""
    proved = _FROM_INSTALLED if submission.input.wheel is None else _FROM_WHEELS
    for file in submission.files:
        if file.kind not in proved:
            raise VerificationError(f"nothing proves {file.path}")


def _open(path: Path, opened: ExitStack) -> Span:
    return Span(OpenFile(opened.enter_context(path.open("rb"))), 0, path.stat().st_size)


@contextmanager
def _failing_clearly() -> Iterator[None]:
    """Say that verification failed, also when the output cannot even be read."""
    try:
        try:
            yield
        except _READ_FAULTS as error:
            raise VerificationError(f"it does not read back: {error}") from error
    except VerificationError as error:
        error.message = f"verification failed: {error.message}"
        error.hint = "It was not published. --exclude leaves a member as it is."
        raise
