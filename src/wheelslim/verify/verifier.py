"""Pass or fail all the files of one unit. Nothing is published that has not come through here."""

from __future__ import annotations

import csv
import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from wheelslim.errors import MalformedError, VerificationError, in_wheel
from wheelslim.options.model import Options
from wheelslim.reports.repair import Verification
from wheelslim.support.spans import OpenFile, Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.device_wheels import DeviceIndex
from wheelslim.verify.installed import InstalledVerifier
from wheelslim.verify.judges.debugger import check_debug_file
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import FileKind, StagedFile, Submission
from wheelslim.verify.wheels import WheelVerifier

_READ_FAULTS = (zipfile.BadZipFile, zlib.error, csv.Error, EOFError, ValueError, MalformedError)


class Verified(NamedTuple):
    """Files that may be published, and what was proved of each submission."""

    files: Sequence[StagedFile]
    proofs: Sequence[Verification]


class Verifier:
    """Holds outputs against their inputs and the user's options."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._installed: InstalledVerifier | None = None

    def verify(self, submissions: Sequence[Submission], workspace: Workspace) -> Verified:
        """Raise `VerificationError` unless every file is one that the options allow."""
        with _failing_clearly(), ExitStack() as opened:
            devices = [file for s in submissions for file in s.of_kind(FileKind.DEVICE_WHEEL)]
            index, proofs = DeviceIndex(devices, workspace), []
            by_input: dict[Path, WheelVerifier] = {}
            for submission in submissions:
                source, claims, _ = submission
                proof = Verification(0, 0, 0, 0, 0)
                with in_wheel(source.path):
                    if source.wheel is None:
                        self._installed = self._installed or InstalledVerifier(
                            source, self._options
                        )
                        proof = self._installed.verify(submission, workspace.workers)
                    for file in submission.of_kind(FileKind.WHEEL):
                        if not (file.temporary and source.wheel):
                            self._check_superseded(file, source.path)
                            continue
                        if source.location not in by_input:
                            by_input[source.location] = WheelVerifier(
                                source, source.wheel, self._options, bool(devices), workspace
                            )
                        data = _open(file.temporary, opened)
                        proof = by_input[source.location].verify(
                            file.path.name, data, claims, index
                        )
                    for file in submission.of_kind(FileKind.DEBUG_FILE):
                        check_debug_file(file, dict.fromkeys(source.unpacked.values()))
                    for file in submission.of_kind(FileKind.VARIANT_INDEX):
                        _check_index(
                            file, [f for s in submissions for f in s.of_kind(FileKind.WHEEL)]
                        )
                proofs.append(proof)
        return Verified([*{file: None for s in submissions for file in s.files}], proofs)

    def _check_superseded(self, file: StagedFile, given: Path) -> None:
        if file.path != given or not self._options.output.in_place:
            raise VerificationError(f"{file.path} would be removed")


def _open(path: Path, opened: ExitStack) -> Span:
    return Span(OpenFile(opened.enter_context(path.open("rb"))), 0, path.stat().st_size)


def _check_index(index: StagedFile, wheels: Sequence[StagedFile]) -> None:
    """It has to list the variants that it did, and those that these wheels say they are."""
    expected = json.loads(index.path.read_bytes())["variants"] if index.path.exists() else {}
    for wheel in map(Zip, (file.data for file in wheels)):
        for name in wheel.members:
            if name.endswith(".dist-info/variant.json") and name.count("/") == 1:
                expected = json.loads(wheel.read(name))["variants"] | expected
    if json.loads(index.data.read()).get("variants") != expected:
        raise VerificationError("it disagrees with the wheels", member=index.path.name)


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
