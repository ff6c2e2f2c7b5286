"""What one run holds while it works: scratch space, workers and its open inputs."""

from __future__ import annotations

import errno
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from wheelslim.errors import MachineError
from wheelslim.support.spans import OpenFile
from wheelslim.support.workers import Progress, Workers

_FULL = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


@dataclass
class Workspace:
    """A scratch folder and a pool of workers."""

    folder: Path
    spool: OpenFile  # encoded slices and compressed members, kept out of memory
    workers: Workers
    inputs: ExitStack = field(default_factory=ExitStack)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def new_path(self) -> Path:
        """Scratch files are numbered, so no name from a wheel reaches the file system."""
        return self.folder / str(next(self._numbers))


@contextmanager
def open_workspace(
    jobs: int | None = None, progress: Progress | None = None
) -> Iterator[Workspace]:
    """A workspace that is removed afterwards, whatever happens."""
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="wheelslim-"))
        stack.callback(_remove, folder)
        spool = OpenFile((folder / "spool").open("w+b"))
        stack.callback(_discard, spool)
        workspace = Workspace(folder, spool, Workers(jobs, progress))
        stack.enter_context(workspace.inputs)
        try:
            yield workspace
        except OSError as error:
            # A failed write names no file. Writes to the output add their folder themselves.
            if error.errno in _FULL and (not error.filename or str(folder) in str(error.filename)):
                raise MachineError(
                    f"{error.strerror}: {folder.parent}",
                    hint="Set TMPDIR to a folder with more room.",
                ) from error
            raise


def _discard(spool: OpenFile) -> None:
    # On a full disk closing fails again, which must not hide the first error.
    with suppress(OSError):
        spool.file.close()


def _remove(folder: Path) -> None:
    # After Ctrl-C a worker may still add a file while the folder is emptied.
    for _ in range(3):
        shutil.rmtree(folder, ignore_errors=True)
