"""The verifier's entry points. Every file is checked here before it is published.

There is one verifier for each kind of job: a repair, a split into host wheels and add-ons, and a
split into one complete wheel for each group of GPUs.
"""

from __future__ import annotations

import csv
import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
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

_INFLATE_ERROR = cast(type[Exception], zlib_ng.error)  # its type stubs declare it as an instance
_ZIP_ERRORS = (zipfile.BadZipFile, NotImplementedError, EOFError, _INFLATE_ERROR)
_READ_ERRORS = (*_ZIP_ERRORS, csv.Error, ValueError, MalformedError)


class _Result(NamedTuple):
    """The result of verifying some submissions successfully."""

    proofs: Sequence[Verification]  # the counts of what was checked, one for each submission
    stripped: Sequence[Stripped]  # the libraries that need a file in --debug-dir


class Verifier(ABC):
    """Base class of the verifiers, which check outputs against their inputs and the options."""

    def __init__(self, options: Options) -> None:
        self._options = options

    def verify(self, submissions: Sequence[Submission], workspace: Workspace) -> Verified:
        """Check all the files that are to be published together, and return them as verified.

        Raise `VerificationError` if any file differs from its input in a way that the options do
        not allow.
        """
        files = list(dict.fromkeys(file for submission in submissions for file in submission.files))
        output = self._options.output
        with _reporting_failure():
            for submission in submissions:
                with in_wheel(submission.input.path):
                    self._check_input_survives(submission)
            proofs, stripped = self._check_outputs(submissions, workspace)
            if output.debug_dir and not output.dry_run:
                debug_files = [file for file in files if file.kind is FileKind.DEBUG_FILE]
                check_debug_files(output.debug_dir, stripped, debug_files)
        installed = _stat_replacements(files) if output.in_place else {}
        return Verified(files, proofs, installed)

    @abstractmethod
    def _check_outputs(self, submissions: Sequence[Submission], workspace: Workspace) -> _Result:
        """Check every file except the debug files. Raise for an unexpected kind of file."""

    def _check_input_survives(self, submission: Submission) -> None:
        """Check that publishing would delete no file and would not overwrite the input.

        --in-place allows both. Even then, the only wheel that may be deleted is the input.
        """
        output = self._options.output
        input_path = submission.input.path
        for file in submission.files:
            is_removal = not file.temporary
            if is_removal and file.kind is FileKind.WHEEL and file.path != input_path:
                raise VerificationError(f"{file.path} would be removed, but it is not the input")
            is_destructive = is_removal or (file.path.exists() and file.path.samefile(input_path))
            if is_destructive and not (output.in_place or output.dry_run):
                raise VerificationError(
                    f"{file.path} would be removed or overwritten, but --in-place was not given"
                )


class RepairVerifier(Verifier):
    """Verifies the output of `repair`: one wheel, or the edited files of a folder or library."""

    # A folder is verified in several calls, which share this verifier.
    _installed: InstalledVerifier | None = None

    def _check_outputs(self, submissions: Sequence[Submission], workspace: Workspace) -> _Result:
        (submission,) = submissions
        if submission.input.wheel is None:
            return self._check_installed_files(submission, workspace)
        return self._check_wheel(submission, workspace)

    def _check_installed_files(self, submission: Submission, workspace: Workspace) -> _Result:
        _check_kinds([submission], FileKind.LIBRARY, FileKind.RECORD, FileKind.REMOVAL)
        if self._installed is None:
            self._installed = InstalledVerifier(submission.input, self._options)
        proof, stripped = self._installed.verify(submission, workspace.workers)
        return _Result([proof], stripped)

    def _check_wheel(self, submission: Submission, workspace: Workspace) -> _Result:
        _check_kinds([submission], FileKind.WHEEL)
        source = submission.input
        verifier = WheelVerifier(source, self._options, workspace)
        with _opened_wheel(submission) as (file, data):
            name = file.path.name
            # If the input is a symbolic link, --in-place replaces its target and keeps its name.
            if source.path.is_symlink() and file.path == source.path.resolve():
                name = source.path.name
            _check_name_and_size(name, data, submission, self._options)
            proof = verifier.verify(name, data, submission)
        return _Result([proof], verifier.stripped)


class ReleaseVerifier(Verifier):
    """Verifies a split into add-ons: each host wheel, with the add-ons that pip would install."""

    def _check_outputs(self, submissions: Sequence[Submission], workspace: Workspace) -> _Result:
        _check_kinds(submissions, FileKind.WHEEL, FileKind.DEVICE_WHEEL)
        index = AddonIndex(submissions, self._options, workspace)
        proofs = []
        stripped: list[Stripped] = []
        for submission in submissions:
            if not submission.of_kind(FileKind.WHEEL):
                # An add-on's code is checked and counted with the host wheels that load it.
                proofs.append(Verification(0, 0, 0, 0, 0, ()))
                continue
            options = self._options.for_wheel(submission.input.path)
            with _opened_wheel(submission) as (file, data):
                _check_name_and_size(file.path.name, data, submission, options)
                verifier = WheelVerifier(submission.input, options, workspace)
                proofs.append(verifier.verify_host(file.path.name, data, submission, index))
                stripped += verifier.stripped
        index.check_all_code_is_installed()
        return _Result(proofs, stripped)


class WholeWheelsVerifier(Verifier):
    """Verifies a split of one wheel into a complete wheel for each group of GPUs."""

    def _check_outputs(self, submissions: Sequence[Submission], workspace: Workspace) -> _Result:
        naming = self._options.split.naming
        if naming == "variant":
            _check_kinds(submissions, FileKind.WHEEL, FileKind.VARIANT_INDEX)
        else:
            _check_kinds(submissions, FileKind.WHEEL)
        source = submissions[0].input
        verifier = WheelVerifier(source, self._options, workspace)
        requested = dict(self._options.split.variants)
        groups: dict[str, GpuList] = {}
        proofs = []
        for submission in submissions:
            with _opened_wheel(submission) as (file, data):
                name = file.path.name
                label = label_of(source.location.name, verifier.project, name, naming, requested)
                # The fallback wheel of --naming variant has no label, no group and no size limit.
                group = None
                if label:
                    _check_size(data, self._options)
                    group = _expected_group(label, requested.get(label), submission.group or ())
                    groups[label] = group
                proofs.append(verifier.verify(name, data, submission, group))
        arch = self._options.slimming.defaults.arch
        check_groups(groups, requested, arch, verifier.supported_gpus())
        if naming == "variant":
            indexes = _files_of_kind(submissions, FileKind.VARIANT_INDEX)
            check_index(indexes, _files_of_kind(submissions, FileKind.WHEEL))
        return _Result(proofs, verifier.stripped)


def _expected_group(label: str, requested: GpuList | None, submitted: GpuList) -> GpuList:
    """Return the GPUs that the wheel `label` of a split must support. Raise if there are none.

    If the wheel has a --variant, those are the GPUs in its list, `requested`. Otherwise they are
    the GPUs that the writer chose, `submitted`.
    """
    group = submitted
    if requested:
        # "all" also covers GPUs that the input has no code for, which the writer may leave out.
        present = {spec.gpu for spec in submitted}
        group = tuple(spec for spec in requested if spec.gpu in present or not spec.optional)
    if not group:
        raise VerificationError(f"the wheel labelled {label} would support no GPU")
    return group


def _files_of_kind(submissions: Sequence[Submission], kind: FileKind) -> list[StagedFile]:
    return [file for submission in submissions for file in submission.of_kind(kind)]


def _stat_replacements(files: Sequence[StagedFile]) -> dict[Path, os.stat_result]:
    """Return the `stat` of each staged library and RECORD, by its final path and its hard links."""
    found: dict[Path, os.stat_result] = {}
    for file in files:
        if file.temporary and file.kind in (FileKind.LIBRARY, FileKind.RECORD):
            found |= dict.fromkeys((file.path, *file.links), file.temporary.stat())
    return found


def _check_kinds(submissions: Sequence[Submission], *expected: FileKind) -> None:
    """Check that every file is a debug file or of an expected kind, so none goes unchecked."""
    for submission in submissions:
        for file in submission.files:
            if file.kind not in (*expected, FileKind.DEBUG_FILE):
                raise VerificationError(
                    f"{file.path} is not a kind of file that this command writes"
                )


def _check_name_and_size(name: str, data: Span, submission: Submission, options: Options) -> None:
    """Check that an output wheel has its input's file name, and meets --max-size."""
    expected = submission.input.location.name
    if name != expected:
        raise VerificationError(f"the output's file name is {name}, but should be {expected}")
    _check_size(data, options)


def _check_size(wheel: Span, options: Options) -> None:
    if options.slimming.max_size and len(wheel) > options.slimming.max_size:
        raise VerificationError("the output wheel is over the size limit")


@contextmanager
def _opened_wheel(submission: Submission) -> Iterator[tuple[StagedFile, Span]]:
    """Open a submission's output wheel. Errors raised inside the block name the input wheel."""
    (file,) = (file for file in submission.of_kind(FileKind.WHEEL) if file.temporary)
    assert file.temporary
    with in_wheel(submission.input.path), file.temporary.open("rb") as opened:
        yield file, Span(OpenFile(opened), 0, file.temporary.stat().st_size)


@contextmanager
def _reporting_failure() -> Iterator[None]:
    """Prefix any `VerificationError` with "verification failed".

    An error in reading the output becomes a `VerificationError` too.
    """
    try:
        try:
            yield
        except _READ_ERRORS as error:
            raise VerificationError(f"the output cannot be read back: {error}") from error
    except VerificationError as error:
        error.message = f"verification failed: {error.message}"
        error.hint = (
            "This output was not written. If the error names a member of the wheel, "
            "pass that member to --exclude to leave it unchanged."
        )
        raise
