"""The command line: it parses flags and configuration, runs a command, and prints the report.

Start reading at `main.py`. `arguments.py`, `config.py` and `inputs.py` work out what to do, and
`commands.py` does it. `render/` turns each report into text, which `terminal.py` escapes and
prints. `script.py` is the entry point of the `wheelslim` program, and handles signals.
"""

from wheelslim.cli.main import main
from wheelslim.cli.script import run

__all__ = ["main", "run"]
