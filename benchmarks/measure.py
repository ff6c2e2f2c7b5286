"""Run a command, and take its wall time and the peak memory of all its processes together."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

MIB = 2**20


class Measured(NamedTuple):
    seconds: float
    peak: int


def measure(
    module: str, *arguments: object, status: int = 0, cores: int = 0, python: Path | None = None
) -> Measured:
    """Run a module: with `cores`, on only so many, and with `python`, in that interpreter."""
    command = [str(python or sys.executable), "-m", module, *map(str, arguments)]
    # auditwheel needs the patchelf that is installed beside this interpreter.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with tempfile.TemporaryFile() as log:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=log, stderr=log, env={**os.environ, "PATH": path})
        if cores:
            process.cpu_affinity(process.cpu_affinity()[:cores])
        family, ticks = [process], 0
        while process.poll() is None:
            if ticks % 10 == 0:  # listing children costs far more than reading memory
                with contextlib.suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(map(resident_size, family)))
            ticks += 1
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        if process.returncode != status:
            log.seek(0)
            print(log.read().decode(errors="replace"), file=sys.stderr)
            raise subprocess.CalledProcessError(process.returncode, command)
    return Measured(seconds, peak)


def resident_size(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:  # it has ended
        return 0


def print_table(heading: list[str], rows: list[list[object]]) -> None:
    print()
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
