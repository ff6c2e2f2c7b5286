"""A gate for CI. It writes nothing, and gathers every finding."""

from __future__ import annotations

from pathlib import Path

from wheelslim.analysis import comparison, soundness
from wheelslim.errors import concerning, in_wheel
from wheelslim.inventory.inspection import inspect_input
from wheelslim.inventory.sources import WheelSource
from wheelslim.inventory.unmanaged import doubt_about
from wheelslim.options.model import Options
from wheelslim.reports.check import CheckReport, Finding
from wheelslim.support.sizes import exact
from wheelslim.support.workers import Progress
from wheelslim.support.workspace import Workspace, open_workspace


def check(path: Path, options: Options, progress: Progress | None = None) -> CheckReport:
    """Test a wheel or library."""
    demands = options.check
    with concerning(path), open_workspace(options.jobs, progress) as workspace:
        decoded = _decode(path, workspace, identify=bool(demands.against))
        inventory, source = decoded.inventory, decoded.inventory.source
        findings: list[Finding] = []
        if isinstance(source, WheelSource):
            findings += soundness.wheel_findings(source, inventory.digests)
        findings += (*soundness.layout_findings(inventory), *decoded.findings)
        if demands.max_size and source.size > demands.max_size:
            message = f"{exact(source.size)} is over the limit of {exact(demands.max_size)}"
            findings.append(Finding("size", None, message))
        findings += soundness.required_gpu_findings(decoded.coverage, demands)
        if demands.against:
            original = _decode(demands.against, workspace, identify=True)
            findings += comparison.served_worse(original.coverage, decoded.coverage)
            findings += comparison.lost_code(original, decoded)
    required = dict.fromkeys(spec.gpu for spec in demands.require)
    return CheckReport(
        wheel=str(path),
        ok=not findings,
        size=source.size,
        limit=demands.max_size,
        members=len(inventory.digests) if source.is_zipped else 0,
        libraries=sum(len(library.names) for library in inventory.libraries),
        compressed_slices=sum(s.codec != "raw" and not s.opaque for s in decoded.fingerprints),
        findings=tuple(findings),
        warnings=tuple(filter(None, (doubt_about(inventory.unmanaged, gpu) for gpu in required))),
    )


def _decode(path: Path, workspace: Workspace, identify: bool) -> soundness.DecodedInput:
    with in_wheel(path):
        inventory = inspect_input(path, workspace)
        return soundness.decode_all(inventory, workspace.workers, identify)
