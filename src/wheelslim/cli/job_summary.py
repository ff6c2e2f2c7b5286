"""Append reports to the job summary of GitHub Actions."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from wheelslim.cli.render import markdown

_SIZE_LIMIT = 2**20  # GitHub drops a step's whole summary if it is larger


def add_to_job_summary(text: str) -> None:
    """Append Markdown to the file that $GITHUB_STEP_SUMMARY names, if that variable is set.

    The text is cut short if it would exceed the summary's size limit.
    """
    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if not path:
        return
    # Inside cibuildwheel's container, the variable may name a file that cannot be opened.
    with suppress(OSError), Path(path).open("ab") as file:
        room = _SIZE_LIMIT - os.fstat(file.fileno()).st_size
        file.write(markdown.clipped(text, room))
