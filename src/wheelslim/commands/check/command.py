"""A gate for CI. It writes nothing, and gathers every finding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from wheelslim.commands.check import baseline, comparison, soundness
from wheelslim.commands.check.soundness import gpu_findings, unmet_gpus
from wheelslim.coverage.coverage import Coverage
from wheelslim.errors import InputError, concerning, in_wheel
from wheelslim.gpus.native import resolve_native_gpus
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.device_wheels import absent_device_code, inspect_input
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.unmanaged import doubt_about
from wheelslim.options.model import CheckOptions, Options
from wheelslim.packages.wheel.pairing import partner_of, wheels_in
from wheelslim.packages.wheel.siblings import siblings_of
from wheelslim.reports.check import CheckReport, Finding
from wheelslim.support.sizes import exact
from wheelslim.support.workspace import Invocation, Workspace, open_workspace


def check(
    path: Path, options: Options, invocation: Invocation, peers: Sequence[Path] = ()
) -> CheckReport:
    """Test one input. Among `peers` may be the other wheels of its split."""
    with in_wheel(path):
        demands = replace(options.check, require=resolve_native_gpus(options.check.require))
    if demands.max_growth and not demands.baseline:
        raise InputError("--max-growth needs --baseline, the earlier build to compare with")
    original, earlier = _partner(path, demands.against), _partner(path, demands.baseline)
    with concerning(path), open_workspace(invocation, options.jobs) as workspace:
        decoded = _decode(path, workspace, identify=bool(original))
        inventory, source = decoded.inventory, decoded.inventory.source
        findings = list(_own_findings(decoded, demands))
        is_judged = not soundness.is_device_wheel(inventory, options.split.device_name)
        unmet = unmet_gpus(decoded.coverage, demands) if is_judged else {}
        elsewhere = _served_by(siblings_of(path, peers), list(unmet), demands, workspace)
        findings += (finding for gpu in unmet if gpu not in elsewhere for finding in unmet[gpu])
        if original:
            before = _decode(original, workspace, identify=True)
            findings += comparison.served_worse(before.coverage, decoded.coverage)
            findings += comparison.lost_code(before, decoded)
        elif demands.against:
            findings.append(Finding("partner", None, _no_partner(demands.against)))
        if earlier:
            findings += _baseline_findings(inspect_input(earlier, workspace), decoded, demands)
        warnings = list(absent_device_code(inventory))
    required = dict.fromkeys(spec.gpu for spec in demands.require)
    warnings += filter(None, (doubt_about(inventory.unmanaged, gpu) for gpu in required))
    if demands.baseline and not earlier:
        warnings.append(f"it was not compared: {_no_partner(demands.baseline)}")
    return CheckReport(
        wheel=str(path),
        ok=not findings,
        size=source.size,
        limit=demands.max_size,
        members=0 if source.is_one_library else len(source.files),
        libraries=sum(len(library.names) for library in inventory.libraries),
        compressed_slices=sum(s.codec != "raw" and not s.opaque for s in decoded.fingerprints),
        findings=tuple(findings),
        warnings=tuple(warnings),
        against=str(original) if original else None,
        baseline=str(earlier) if earlier else None,
        served_elsewhere={gpu.id: str(wheel) for gpu, wheel in elsewhere.items()},
    )


def _decode(path: Path, workspace: Workspace, identify: bool) -> soundness.DecodedInput:
    with in_wheel(path):
        inventory = inspect_input(path, workspace)
        return soundness.decode_all(inventory, workspace.workers, identify)


def _own_findings(decoded: soundness.DecodedInput, demands: CheckOptions) -> Iterator[Finding]:
    source = decoded.inventory.source
    yield from source.faults(decoded.inventory.digests)
    yield from soundness.layout_findings(decoded.inventory)
    yield from decoded.findings
    if demands.max_size and source.size > demands.max_size:
        message = f"{exact(source.size)} is over the limit of {exact(demands.max_size)}"
        yield Finding("size", None, message)


def _baseline_findings(
    earlier: Inventory, decoded: soundness.DecodedInput, demands: CheckOptions
) -> Iterator[Finding]:
    yield from baseline.standing_findings(Coverage.of(earlier), decoded.coverage)
    if demands.max_growth:
        sizes = earlier.source.size, decoded.inventory.source.size
        yield from baseline.growth_findings(*sizes, demands.max_growth)


def _served_by(
    siblings: Sequence[Path], gpus: Sequence[Gpu], demands: CheckOptions, workspace: Workspace
) -> dict[Gpu, Path]:
    """For each of these GPUs that another wheel of the split serves, that wheel."""
    found: dict[Gpu, Path] = {}
    for sibling in siblings:
        if left := [gpu for gpu in gpus if gpu not in found]:
            coverage = Coverage.of(inspect_input(sibling, workspace))
            found |= {gpu: sibling for gpu in left if not any(gpu_findings(coverage, gpu, demands))}
    return found


def _partner(path: Path, given: Path | None) -> Path | None:
    """What to compare with: `given`, or if that is a folder of wheels, one of those."""
    wheels = wheels_in(given) if given else []
    return partner_of(path, wheels_in(path.parent), wheels) if wheels else given


def _no_partner(folder: Path) -> str:
    return f"{folder} holds no wheel of the same project and tags"
