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

_FULL = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


class Scratch(NamedTuple):
    """A temporary folder, which any worker may write to."""

    folder: Path

    def new_path(self) -> Path:
        """An unused path. It is random, so no name from a wheel reaches the file system."""
        return self.folder / os.urandom(8).hex()

    def write(self, chunks: Iterable[bytes]) -> Span:
        """Put a stream into a new file."""
        return write_file(self.new_path(), chunks)

    def spool(self, data: bytes) -> Span:
        """Append bytes to a file that only the calling worker writes to."""
        path = self.folder / f"spool-{os.getpid()}-{threading.get_ident()}"
        with path.open("ab") as file:
            offset = file.tell()
            file.write(data)
        return Span(NamedFile(path), offset, len(data))


@contextmanager
def open_scratch() -> Iterator[Scratch]:
    """A scratch folder that is removed afterwards, whatever happens."""
    folder = Path(tempfile.mkdtemp(prefix="wheelslim-"))
    try:
        yield Scratch(folder)
    except OSError as error:
        # A failed write names no file. Writes to the output add their folder themselves.
        if error.errno in _FULL and (not error.filename or str(folder) in str(error.filename)):
            hint = "Set TMPDIR to a folder with more room."
            raise MachineError(f"{error.strerror}: {folder.parent}", hint=hint) from error
        raise
    finally:
        # After Ctrl-C a worker may still add a file while the folder is emptied.
        for _ in range(3):
            shutil.rmtree(folder, ignore_errors=True)
