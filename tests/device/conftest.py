"""These tests need an NVIDIA GPU of capability 9.0, nvcc and PyTorch."""

import importlib.util
import json
import shutil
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


@pytest.fixture(scope="session")
def launch(workload):
    """Run the kernels of a fixture library, and give the CUDA error and the checksum."""
    roots = [Path(shutil.which("nvcc")).resolve().parents[1]]
    roots += map(Path, importlib.util.find_spec("nvidia").submodule_search_locations)
    runtime = next(path for root in roots for path in root.rglob("libcudart.so.13"))
    return lambda library: workload("fixture", runtime, library)
