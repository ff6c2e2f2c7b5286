"""Append reports to the job summary of GitHub Actions."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from wheelslim.cli.render import markdown

_SIZE_LIMIT = 2**20  # GitHub drops a step's whole summary if it is larger


def add_to_job_summary(text: str) -> None:
    """Append as much of this Markdown as fits to the file $GITHUB_STEP_SUMMARY, if that is set."""
    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if not path:
        return
    # Inside cibuildwheel's container, the variable may name a file that cannot be opened.
    with suppress(OSError), Path(path).open("ab") as file:
        room = _SIZE_LIMIT - os.fstat(file.fileno()).st_size
        file.write(markdown.clipped(text, room))
