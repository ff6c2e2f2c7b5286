"""Run the command line for `python -m wheelslim`."""

from wheelslim.cli import run

run()
