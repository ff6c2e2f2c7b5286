"""Hand the verifier wheels that no writer made."""

from pathlib import Path

from wheelslim.options.table import parse_options
from wheelslim.submission import FileKind, Input, StagedFile, Submission
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Invocation, open_workspace
from wheelslim.verify.verifier import RepairVerifier


def verify_wheel(old, new, examined=(), unpacked=None, name=None, **options):
    """The proof of the wheel at `new`, under its own name or `name`."""
    file = StagedFile(Path("wheelhouse", name or new.name), FileKind.WHEEL, new)
    submission = Submission(
        Input(old, old, (), Span.of_file(old), unpacked or {}), [file], frozenset(examined or ())
    )
    with open_workspace(Invocation()) as workspace:
        return RepairVerifier(parse_options(options)).verify([submission], workspace).proofs[0]
