"""Pass or fail all the files of one unit. Nothing is published that has not come through here.

There is a verifier for each job: a repair, a release with add-ons, and a split into whole wheels.
"""

from __future__ import annotations

import csv
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, cast

from zlib_ng import zlib_ng

from wheelslim.errors import MalformedError, VerificationError, in_wheel
from wheelslim.options.model import Options
from wheelslim.reports.repair import Verification
from wheelslim.submission import FileKind, GpuList, StagedFile, Submission, Verified
from wheelslim.support.spans import OpenFile, Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.device_wheels import AddonIndex
from wheelslim.verify.groups import check_groups
from wheelslim.verify.installed import InstalledVerifier
from wheelslim.verify.judges.debugger import check_debug_files
from wheelslim.verify.libraries import Stripped
from wheelslim.verify.same.naming import label_of
from wheelslim.verify.same.variants import check_index
from wheelslim.verify.wheels import WheelVerifier

_INFLATE_ERROR = cast(type[Exception], zlib_ng.error)  # its stubs take it for an instance
_ZIP_FAULTS = (zipfile.BadZipFile, NotImplementedError, EOFError, _INFLATE_ERROR)
_READ_FAULTS = (*_ZIP_FAULTS, csv.Error, ValueError, MalformedError)


class _Proved(NamedTuple):
    proofs: Sequence[Verification]  # one for each submission
    stripped: Sequence[Stripped]  # the libraries that need a file in --debug-dir


class Verifier(ABC):
    """Checks outputs against their inputs and the user's options."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def verify(self, submissions: Sequence[Submission], workspace: Workspace) -> Verified:
        """Raise `VerificationError` unless every file is one that the options allow."""
        files = list(dict.fromkeys(file for submission in submissions for file in submission.files))
        output = self._options.output
        with _failing_clearly():
            for submission in submissions:
                with in_wheel(submission.input.path):
                    self._check_input_survives(submission)
            proofs, stripped = self._prove(submissions, workspace)
            if output.debug_dir and not output.dry_run:
                debug_files = [file for file in files if file.kind is FileKind.DEBUG_FILE]
                check_debug_files(output.debug_dir, stripped, debug_files)
        installed = {
            path: file.temporary.stat()
            for file in files
            if file.kind in (FileKind.LIBRARY, FileKind.RECORD)
            if file.temporary and output.in_place
            for path in (file.path, *file.links)
        }
        return Verified(files, proofs, installed)

    @abstractmethod
    def _prove(self, submissions: Sequence[Submission], workspace: Workspace) -> _Proved:
        """Prove every file but the debug files. Refuse a kind that this job does not write."""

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


class RepairVerifier(Verifier):
    """Verifies a repaired wheel, or the units of a folder or library in turn."""

    _installed: InstalledVerifier | None = None

    def _prove(self, submissions: Sequence[Submission], workspace: Workspace) -> _Proved:
        (submission,) = submissions
        source = submission.input
        if source.wheel is None:
            _check_kinds(submissions, FileKind.LIBRARY, FileKind.RECORD, FileKind.REMOVAL)
            self._installed = self._installed or InstalledVerifier(source, self._options)
            proof, stripped = self._installed.verify(submission, workspace.workers)
            return _Proved([proof], stripped)
        _check_kinds(submissions, FileKind.WHEEL)
        verifier = WheelVerifier(source, self._options, workspace)
        with _opened_wheel(submission) as (file, data):
            # In place, a symbolic link keeps its name, and its target is replaced.
            is_target = source.path.is_symlink() and file.path == source.path.resolve()
            name = source.path.name if is_target else file.path.name
            _check_name_and_size(name, data, submission, self._options)
            return _Proved([verifier.verify(name, data, submission)], verifier.stripped)


class ReleaseVerifier(Verifier):
    """Verifies the host wheels of a release, each with the add-ons that installers give it."""

    def _prove(self, submissions: Sequence[Submission], workspace: Workspace) -> _Proved:
        _check_kinds(submissions, FileKind.WHEEL, FileKind.DEVICE_WHEEL)
        index = AddonIndex(submissions, self._options, workspace)
        proofs = []
        stripped: list[Stripped] = []
        for submission in submissions:
            if not submission.of_kind(FileKind.WHEEL):
                proofs.append(Verification(0, 0, 0, 0, 0, ()))  # an add-on is proved with its hosts
                continue
            options = self._options.for_wheel(submission.input.path)
            with _opened_wheel(submission) as (file, data):
                _check_name_and_size(file.path.name, data, submission, options)
                verifier = WheelVerifier(submission.input, options, workspace)
                proofs.append(verifier.verify_host(file.path.name, data, submission, index))
                stripped += verifier.stripped
        index.check_all_code_is_installed()
        return _Proved(proofs, stripped)


class WholeWheelsVerifier(Verifier):
    """Verifies the wheels that one wheel is split into, one for each group of GPUs."""

    def _prove(self, submissions: Sequence[Submission], workspace: Workspace) -> _Proved:
        split, slimming, source = self._options.split, self._options.slimming, submissions[0].input
        if split.naming == "variant":
            _check_kinds(submissions, FileKind.WHEEL, FileKind.VARIANT_INDEX)
        else:
            _check_kinds(submissions, FileKind.WHEEL)
        verifier = WheelVerifier(source, self._options, workspace)
        asked = dict(split.variants)
        groups: dict[str, GpuList] = {}
        proofs = []
        for submission in submissions:
            with _opened_wheel(submission) as (file, data):
                name, group = file.path.name, None
                # The fallback of --naming variant has no label and no limit: it serves every GPU.
                if label := label_of(
                    source.location.name, verifier.project, name, split.naming, asked
                ):
                    _check_size(data, self._options)
                    group = groups[label] = _group(label, asked.get(label), submission.group or ())
                proofs.append(verifier.verify(name, data, submission, group))
        check_groups(groups, asked, slimming.defaults.arch, verifier.served())
        if split.naming == "variant":
            indexes = [f for each in submissions for f in each.of_kind(FileKind.VARIANT_INDEX)]
            check_index(indexes, [f for each in submissions for f in each.of_kind(FileKind.WHEEL)])
        return _Proved(proofs, verifier.stripped)


def _group(label: str, asked: GpuList | None, submitted: GpuList) -> GpuList:
    """The GPUs of a label: those of its --variant, or without one, those that the writer chose."""
    group = submitted
    if asked:
        # Of the GPUs that "all" stands for, those that the wheel does not serve may be missing.
        present = {spec.gpu for spec in submitted}
        group = tuple(spec for spec in asked if spec.gpu in present or not spec.optional)
    if not group:
        raise VerificationError(f"the group {label} is for no GPU")
    return group


def _check_kinds(submissions: Sequence[Submission], *proved: FileKind) -> None:
    """Refuse a kind of file that no proof would look at."""
    for submission in submissions:
        for file in submission.files:
            if file.kind not in (*proved, FileKind.DEBUG_FILE):
                raise VerificationError(f"nothing proves {file.path}")


def _check_name_and_size(name: str, data: Span, submission: Submission, options: Options) -> None:
    if name != submission.input.location.name:
        raise VerificationError(f"{name} is not the name that it had")
    _check_size(data, options)


def _check_size(wheel: Span, options: Options) -> None:
    if options.slimming.max_size and len(wheel) > options.slimming.max_size:
        raise VerificationError("it is over the size limit")


@contextmanager
def _opened_wheel(submission: Submission) -> Iterator[tuple[StagedFile, Span]]:
    """Open the one wheel that a submission writes. Errors inside name its input."""
    (file,) = (file for file in submission.of_kind(FileKind.WHEEL) if file.temporary)
    assert file.temporary
    with in_wheel(submission.input.path), file.temporary.open("rb") as opened:
        yield file, Span(OpenFile(opened), 0, file.temporary.stat().st_size)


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
