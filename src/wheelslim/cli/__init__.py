"""The command line: arguments, rendering and exit codes."""

from wheelslim.cli.main import main
from wheelslim.cli.script import run

__all__ = ["main", "run"]
