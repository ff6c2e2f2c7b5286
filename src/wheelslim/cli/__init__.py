"""The command line: arguments, rendering and exit codes."""

from wheelslim.cli.main import main, run

__all__ = ["main", "run"]
