"""The GPUs of this machine, for --arch native."""

from __future__ import annotations

import re
import shutil
import subprocess
from pathlib import Path

from wheelslim.errors import InputError
from wheelslim.gpus.archlist import NATIVE, ArchSpec
from wheelslim.gpus.table import AMD, NVIDIA
from wheelslim.gpus.targets import Gpu

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_PATIENCE = 60  # seconds; the first call wakes every GPU
_HINT = "Name the GPUs instead, as in --arch H100. An image is usually built without one."


def resolve_native_gpus(specs: tuple[ArchSpec, ...]) -> tuple[ArchSpec, ...]:
    """The list with this machine's GPUs in place of `native`."""
    if NATIVE not in specs:
        return specs
    return *(spec for spec in specs if spec != NATIVE), *_native_specs()


def _native_specs() -> list[ArchSpec]:
    """Each kind of GPU that the drivers report. Raises `InputError` if there is none."""
    nvidia, complaint = _nvidia_gpus()
    gpus = sorted({*nvidia, *_amd_gpus()})
    if not gpus:
        raise InputError(f"native: this machine has no GPU that answers ({complaint})", hint=_HINT)
    # Beside an NVIDIA card, a CPU's built-in AMD graphics need not be served.
    is_mixed = len({gpu.vendor for gpu in gpus}) > 1
    return [ArchSpec(gpu.id, gpu, exact=gpu.vendor == AMD, optional=is_mixed) for gpu in gpus]


def _nvidia_gpus() -> tuple[list[Gpu], str]:
    """The GPUs, and what to say if there are none."""
    if not (program := shutil.which("nvidia-smi")):
        return [], "nvidia-smi is not installed, and AMD's driver lists none"
    try:
        answer = subprocess.run(
            [program, "--query-gpu=compute_cap", "--format=csv,noheader"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return [], f"nvidia-smi failed: {error}"
    lines = answer.stdout.split()
    # Slimming for some of the GPUs would break the others, so every line has to be understood.
    if answer.returncode or not lines or not all(re.fullmatch(r"\d+\.\d", n) for n in lines):
        words = " ".join((answer.stdout + answer.stderr).split())[:200]
        return [], f"nvidia-smi says: {words or 'nothing'}"
    return [Gpu(NVIDIA, int(line.replace(".", ""))) for line in lines], ""


def _amd_gpus() -> list[Gpu]:
    gpus = []
    for node in KFD_NODES.glob("*/properties"):
        try:
            found = re.search(r"^gfx_target_version (\d+)", node.read_text(), re.MULTILINE)
        except OSError:
            continue  # a container may not read the GPUs that it was not given
        # 90010 is 9.0.10, or gfx90a. A CPU has 0.
        if found and (version := int(found[1])):
            processor = f"{version // 10000}{version // 100 % 100:x}{version % 100:x}"
            gpus.append(Gpu(AMD, int(processor, 16)))
    return gpus
