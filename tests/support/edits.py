"""Hand the verifier a library and an edit of it that the test has made itself."""

import struct
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest

from support.fatbins import SIGNATURE, make_fatbin, slices
from wheelslim import VerificationError
from wheelslim.support.spans import write_file
from wheelslim.support.workers import Pool, Workers
from wheelslim.verify.libraries import LibraryVerifier
from wheelslim.verify.request import Architecture, LibraryEdit, LibraryRequest


def verify(old: bytes, new: bytes, platform="linux_x86_64", elsewhere=None, **request):
    """Verify one edit, with its files in the current folder."""
    folder = Path(tempfile.mkdtemp(dir="."))
    spans = write_file(folder / "old", [old]), write_file(folder / "new", [new])
    edit = LibraryEdit("a.so", *spans, LibraryRequest(**request), platform, elsewhere or {})
    (proof,) = LibraryVerifier(Workers(Pool(2))).verify([edit])
    return proof


def refused(message):
    """Expects that failure, or with no message, success."""
    return pytest.raises(VerificationError, match=message) if message else nullcontext()


def sm(*numbers: int, **more) -> tuple[Architecture, ...]:
    return tuple(Architecture("nvidia", number, **more) for number in numbers)


def edited(library: bytes, change) -> bytes:
    """Each fatbin, where it lies, with `change(index, slice)` for each slice; None drops it."""
    result, end = bytearray(library), 0
    for index, fatbin in enumerate(slices(library)):
        start = library.index(SIGNATURE, end)
        end = start + 16 + struct.unpack_from("<Q", library, start + 8)[0]
        new = make_fatbin(filter(None, (change(index, slice_) for slice_ in fatbin)))
        assert len(new) <= end - start
        result[start:end] = new.ljust(end - start, b"\0")
    return bytes(result)


def without(library: bytes, *targets: str, fatbins=None) -> bytes:
    """The library less these targets, in all fatbins or in those with these indices."""

    def change(index, slice_):
        goes = slice_.target in targets and (fatbins is None or index in fatbins)
        return None if goes else slice_.stored

    return edited(library, change)
