"""These tests need an NVIDIA GPU of capability 9.0, nvcc and PyTorch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def workload():
    def run(script, *arguments):
        path = Path(__file__).parent / "workloads" / f"{script}.py"
        done = subprocess.run([sys.executable, path, *arguments], capture_output=True, text=True)
        if done.returncode:
            return {"failure": done.stderr[-2000:]}
        return json.loads(done.stdout.splitlines()[-1])

    return run
