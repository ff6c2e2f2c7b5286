"""Temporary files, which keep libraries and encoded slices out of memory."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from wheelslim.errors import MachineError
from wheelslim.support.spans import NamedFile, Span, write_file

_DISK_FULL = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


class Scratch(NamedTuple):
    """A temporary folder, which any worker may write to."""

    folder: Path

    def new_path(self) -> Path:
        """Return an unused path. Its name is random, so no name from a wheel reaches the disk."""
        return self.folder / os.urandom(8).hex()

    def write(self, chunks: Iterable[bytes]) -> Span:
        """Write `chunks` to a new scratch file, and return a view of that file."""
        return write_file(self.new_path(), chunks)

    def spool(self, data: bytes) -> Span:
        """Append `data` to the calling thread's scratch file, and return a view of those bytes.

        This is cheaper than `write` for many small results, since they share one file.
        """
        path = self.folder / f"spool-{os.getpid()}-{threading.get_ident()}"
        with path.open("ab") as file:
            offset = file.tell()
            file.write(data)
        return Span(NamedFile(path), offset, len(data))


@contextmanager
def open_scratch() -> Iterator[Scratch]:
    """Create a scratch folder, and remove it when the block ends.

    If the folder's disk fills up, the OSError is turned into a MachineError with a hint.
    """
    folder = Path(tempfile.mkdtemp(prefix="wheelslim-"))
    try:
        yield Scratch(folder)
    except OSError as error:
        # A failed write has no file name, and is taken to be a scratch write. The code that writes
        # to the output folder names that folder in its errors.
        if error.errno in _DISK_FULL and (not error.filename or str(folder) in str(error.filename)):
            hint = "Set TMPDIR to a folder with more room."
            raise MachineError(f"{error.strerror}: {folder.parent}", hint=hint) from error
        raise
    finally:
        # After Ctrl-C a worker may still add a file while the folder is emptied.
        for _ in range(3):
            shutil.rmtree(folder, ignore_errors=True)
