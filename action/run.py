"""The script of the GitHub Action: install wheelslim from this checkout, then run it."""

import hashlib
import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def install() -> Path:
    """Install wheelslim in an environment of its own, once for a job, and return its program."""
    # One job may use several versions of the action, and each has its own checkout.
    checkout_id = hashlib.sha256(os.fsencode(CHECKOUT)).hexdigest()[:12]
    environment = Path(os.environ["RUNNER_TEMP"], f"wheelslim-{checkout_id}")
    if sys.platform == "win32":
        python = environment / "Scripts" / "python.exe"
    else:
        python = environment / "bin" / "python"
    program = python.with_stem("wheelslim")

    if not program.exists():
        venv.create(environment, with_pip=True, symlinks=sys.platform != "win32")
        subprocess.run([python, "-m", "pip", "install", "--quiet", CHECKOUT], check=True)
    return program


def main() -> int:
    """Run wheelslim with the action's `args`, and return its exit code."""
    try:
        arguments = shlex.split(os.environ["WHEELSLIM_ARGS"])
    except ValueError as error:
        print(f"error: the action's args cannot be split into words: {error}", file=sys.stderr)
        return 2
    try:
        program = install()
    except subprocess.CalledProcessError:
        print("error: pip could not install wheelslim. Its message is above.", file=sys.stderr)
        return 1
    return subprocess.run([program, *arguments]).returncode


if __name__ == "__main__":
    sys.exit(main())
