"""Prove that a debugger would find a stripped library's debug info whole."""

from __future__ import annotations

from collections.abc import Iterable

from wheelslim.errors import VerificationError
from wheelslim.support.spans import Span
from wheelslim.verify.read.library import read_image
from wheelslim.verify.request import StagedFile


def check_debug_file(file: StagedFile, originals: Iterable[Span]) -> None:
    """Raise unless the file holds all that one of these libraries has and does not load."""
    saved = _unloaded(file.data)
    for original in originals:
        if original.equals(file.data):
            return
        had = _unloaded(original) if original.peek(0, 4) == b"\x7fELF" else {}
        if (
            had
            and had.keys() == saved.keys()
            and all(had[name].equals(saved[name]) for name in had)
        ):
            return
    raise VerificationError("it lacks the debug info of its library", member=str(file.path))


def _unloaded(data: Span) -> dict[str, Span]:
    return {s.name: s.data for s in read_image(data).sections if not s.loaded and s.data}
