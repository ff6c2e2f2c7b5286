"""The tests of `check --require`: whether each named GPU can run the input."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.verdicts import Verdicts, judge
from wheelslim.gpus.archlist import without_unserved
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.device_wheels import inspect_input
from wheelslim.options.model import CheckOptions
from wheelslim.reports.check import Finding
from wheelslim.reports.phrases import why_not_run
from wheelslim.support.wording import listed
from wheelslim.support.workspace import Workspace


def required_gpus(coverage: Coverage, options: CheckOptions) -> list[Gpu]:
    """Return the GPUs that --require names. `all` means every GPU that the input has code for."""
    specs = without_unserved(options.require, coverage.served_gpus())
    return list(dict.fromkeys(spec.gpu for spec in specs))


def gpu_findings(verdicts: Verdicts, gpu: Gpu, options: CheckOptions) -> list[Finding]:
    """Return a finding for each reason why `gpu` fails --require, or [] if it passes."""
    reasons = why_not_run(verdicts.packages, gpu, options.allow_partial)
    return [Finding("gpu", member, message) for member, message in reasons]


def wheels_serving(
    gpus: Sequence[Gpu], wheels: Sequence[Path], options: CheckOptions, workspace: Workspace
) -> dict[Gpu, Path]:
    """Map each GPU to the first of `wheels` that passes the --require test for that GPU.

    A GPU is left out if no wheel passes.
    """
    found: dict[Gpu, Path] = {}
    for wheel in wheels:
        remaining = [gpu for gpu in gpus if gpu not in found]
        if not remaining:
            break
        inventory = inspect_input(wheel, workspace)
        verdicts = judge(inventory, Coverage.of(inventory), remaining)
        for gpu in remaining:
            if not gpu_findings(verdicts, gpu, options):
                found[gpu] = wheel
    return found


def alternative_warnings(verdicts: Verdicts, gpu: Gpu) -> Iterator[str]:
    """Yield a warning where `gpu` can run some builds of a library, but not all of them.

    A package may ship several builds of one library, such as one for each CUDA version, and load
    only one of them.
    """
    for family in verdicts.alternatives:
        cannot_run = []
        for library in family:
            standing = verdicts.libraries[library][gpu]
            if standing.missing and standing.status == "cannot-run":
                cannot_run.append(library.name)
        if 0 < len(cannot_run) < len(family):
            yield (
                f"{gpu} cannot run {listed(cannot_run, 3)}, so on this GPU the package has to "
                "load an alternative build that it also ships"
            )
