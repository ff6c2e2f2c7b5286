"""Find the GPUs of this machine, for --arch native."""

from __future__ import annotations

import logging
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from wheelslim.errors import InputError
from wheelslim.gpus.archlist import NATIVE, ArchSpec
from wheelslim.gpus.table import AMD, NVIDIA
from wheelslim.gpus.targets import Gpu, processor_number

_log = logging.getLogger(__name__)

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_TIMEOUT = 60  # seconds; the first run of nvidia-smi has to wake every GPU
_MAX_QUOTED = 200  # characters of the output of nvidia-smi that an error repeats
_HINT = (
    "Name the GPUs instead, as in --arch H100. You usually have to when you build a container "
    "image, because the build cannot see a GPU."
)


def resolve_native_gpus(specs: tuple[ArchSpec, ...]) -> tuple[ArchSpec, ...]:
    """Return `specs` with the item "native" replaced by the GPUs of this machine.

    Raise `InputError` if "native" is in the list and no GPU is found.
    """
    if NATIVE not in specs:
        return specs
    others = [spec for spec in specs if spec != NATIVE]
    return (*others, *_native_specs())


def _native_specs() -> list[ArchSpec]:
    """Return one item for each kind of GPU in this machine. Raise `InputError` if it has none."""
    nvidia, failure = _nvidia_gpus()
    gpus = sorted({*nvidia, *_amd_gpus()})
    if not gpus:
        raise InputError(
            f'"native" means the GPUs of this machine, but no GPU was found ({failure})', hint=_HINT
        )
    # With two vendors, the AMD GPU may be just the CPU's built-in graphics. So the wheel is not
    # required to have code for each of the GPUs.
    is_mixed = len({gpu.vendor for gpu in gpus}) > 1
    return [ArchSpec(gpu.id, gpu, exact=gpu.vendor == AMD, optional=is_mixed) for gpu in gpus]


def _nvidia_gpus() -> tuple[list[Gpu], str]:
    """Ask nvidia-smi for the GPUs. Return (GPUs, "") on success, or ([], reason) on failure."""
    program = shutil.which("nvidia-smi")
    if not program:
        return [], "nvidia-smi is not installed, and AMD's kernel driver lists no GPU"
    command = [program, "--query-gpu=compute_cap", "--format=csv,noheader"]
    _log.debug("running %s", shlex.join(command))
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        _log.debug("nvidia-smi failed: %s", error)
        return [], f"nvidia-smi failed: {error}"
    _log.debug("nvidia-smi exited with status %d", result.returncode)
    capabilities = result.stdout.split()
    # Slimming for some of the GPUs would break the others, so every line has to be understood.
    is_understood = all(re.fullmatch(r"\d+\.\d", capability) for capability in capabilities)
    if result.returncode or not capabilities or not is_understood:
        output = " ".join((result.stdout + result.stderr).split())[:_MAX_QUOTED]
        return [], f"nvidia-smi says: {output or 'nothing'}"
    return [Gpu(NVIDIA, int(capability.replace(".", ""))) for capability in capabilities], ""


def _amd_gpus() -> list[Gpu]:
    """Return the GPUs that AMD's kernel driver lists in sysfs."""
    gpus = []
    for node in KFD_NODES.glob("*/properties"):
        try:
            found = re.search(r"^gfx_target_version (\d+)", node.read_text(), re.MULTILINE)
        except OSError:
            continue  # inside a container, the nodes of GPUs that it was not given are unreadable
        version = int(found[1]) if found else 0
        if version:  # a CPU has version 0
            gpus.append(_amd_gpu_of_version(version))
    return gpus


def _amd_gpu_of_version(version: int) -> Gpu:
    """Return the GPU with a gfx_target_version. For example, 90010 means 9.0.10, or gfx90a."""
    major, rest = divmod(version, 10000)
    minor, stepping = divmod(rest, 100)
    return Gpu(AMD, processor_number(f"gfx{major}{minor:x}{stepping:x}"))
