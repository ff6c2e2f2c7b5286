"""The folder that a split writes to."""

from __future__ import annotations

from pathlib import Path

from wheelslim.publish import make_folder
from wheelslim.support.locks import locked
from wheelslim.support.workspace import Workspace


def hold_folder(folder: Path, workspace: Workspace) -> None:
    """Make it, and keep other runs out, so that what is found in it still holds on publishing."""
    make_folder(folder)
    workspace.locks.enter_context(locked(folder, workspace.workers.progress))
