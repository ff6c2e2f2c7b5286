"""A gate for CI. It writes nothing, and gathers every finding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from wheelslim.commands.check import baseline, comparison, release, soundness
from wheelslim.commands.check.required import gpu_findings, required_gpus, unsuited_alternatives
from wheelslim.coverage.verdicts import Verdicts
from wheelslim.errors import InputError, concerning, in_wheel
from wheelslim.gpus.native import resolve_native_gpus
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.cautions import cautions
from wheelslim.inventory.device_wheels import absent_device_code, inspect_input, read_input
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.unmanaged import doubt_about
from wheelslim.options.model import CheckOptions, Options
from wheelslim.packages.wheel.pairing import partner_of, wheels_in
from wheelslim.packages.wheel.releases import listed_wheels, wheels_beside
from wheelslim.packages.wheel.siblings import siblings_of
from wheelslim.reports.check import CheckReport, Finding
from wheelslim.support.sizes import PYPI_LIMIT, exact
from wheelslim.support.workspace import Invocation, Workspace, open_workspace


def check(
    path: Path,
    options: Options,
    invocation: Invocation,
    peers: Sequence[Path] = (),
    in_release: bool = False,
) -> CheckReport:
    """Test one input. Among `peers` may be the other wheels of its split.

    `in_release` says that its folder was named, and so should hold all that it needs.
    """
    if wheels := wheels_in(path):
        return _as_one(
            path, [check(w, options, invocation, wheels, in_release=True) for w in wheels]
        )
    with in_wheel(path):
        demands = replace(options.check, require=resolve_native_gpus(options.check.require))
    if demands.max_growth and not demands.baseline:
        raise InputError("--max-growth needs --baseline, the earlier build to compare with")
    original, earlier = _partner(path, demands.against), _partner(path, demands.baseline)
    with concerning(path), open_workspace(invocation) as workspace:
        judged = bool(demands.require or original or earlier)
        decoded = _decode(path, workspace, bool(original), judged)
        inventory, source = decoded.inventory, decoded.inventory.source
        findings = list(_soundness_findings(decoded, demands))
        findings += release.missing_parts(inventory)
        warnings, new_projects = [*absent_device_code(inventory), *cautions(inventory)], []
        for wheel in listed_wheels([path]):
            index = wheels_beside(path)
            if in_release or release.is_whole_release(wheel, listed_wheels(invocation.inputs)):
                findings += release.release_findings(wheel, index, inventory)
            if earlier:
                new_projects = release.new_projects(wheel, index, wheels_beside(earlier))
                before, after = (_gpus_by_extra(side, workspace) for side in (earlier, path))
                findings += release.extra_findings(before, after)
                gone = (extra for extra, gpus in before.items() if not gpus and extra not in after)
                warnings += (f"the extra {extra} is gone" for extra in gone)
        if demands.max_size == PYPI_LIMIT:
            warnings += (f"PyPI will refuse this wheel: {why}" for why in source.index_refusals())
        verdicts = Verdicts(inventory, decoded.coverage, (spec.gpu for spec in demands.require))
        # A device wheel's host is judged for it.
        gpus = [] if source.is_device_wheel else required_gpus(verdicts, demands)
        unmet = {gpu: why for gpu in gpus if (why := list(gpu_findings(verdicts, gpu, demands)))}
        packages = verdicts.by_package(gpus, detailed=True)
        warnings += (text for gpu in gpus for text in unsuited_alternatives(verdicts, gpu))
        elsewhere = _served_by(siblings_of(path, peers), list(unmet), demands, workspace)
        findings += (finding for gpu in unmet if gpu not in elsewhere for finding in unmet[gpu])
        if original:
            unslimmed = _decode(original, workspace, identify=True, judged=True)
            findings += comparison.served_worse(unslimmed.coverage, decoded.coverage)
            findings += comparison.disabled_kernels(
                Verdicts(unslimmed.inventory, unslimmed.coverage), verdicts
            )
            findings += comparison.lost_code(unslimmed, decoded)
        elif demands.against:
            findings.append(Finding("partner", None, _no_partner(demands.against)))
        if earlier:
            findings += _baseline_findings(inspect_input(earlier, workspace), decoded, demands)
    if new_projects:
        warnings.append(
            f"new in this release, so own them before it goes up: {', '.join(new_projects)}"
        )
    required = dict.fromkeys(spec.gpu for spec in demands.require)
    warnings += filter(None, (doubt_about(inventory.unjudged, gpu) for gpu in required))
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
        new_projects=tuple(new_projects),
        packages=packages,
        passed=tuple(gpu.id for gpu in gpus if gpu not in unmet),
    )


def _as_one(folder: Path, reports: Sequence[CheckReport]) -> CheckReport:
    """The report on a folder of wheels. Its size is the largest wheel's."""
    named = [(Path(report.wheel).name, report) for report in reports]
    return CheckReport(
        wheel=str(folder),
        ok=all(report.ok for report in reports),
        size=max(report.size for report in reports),
        limit=reports[0].limit,
        members=sum(report.members for report in reports),
        libraries=sum(report.libraries for report in reports),
        compressed_slices=sum(report.compressed_slices for report in reports),
        findings=tuple(
            replace(f, message=f"{name}: {f.message}") for name, r in named for f in r.findings
        ),
        warnings=tuple(f"{name}: {text}" for name, report in named for text in report.warnings),
        new_projects=tuple(sorted({name for report in reports for name in report.new_projects})),
    )


def _gpus_by_extra(path: Path, workspace: Workspace) -> dict[str, set[Gpu]]:
    for host in listed_wheels([path]):
        if host.device_extras:
            return release.gpus_by_extra(host, read_input(path, workspace), workspace)
    return {}


def _decode(
    path: Path, workspace: Workspace, identify: bool, judged: bool
) -> soundness.DecodedInput:
    with in_wheel(path):
        inventory = inspect_input(path, workspace)
        return soundness.decode_all(inventory, workspace.workers, identify, judged)


def _soundness_findings(
    decoded: soundness.DecodedInput, demands: CheckOptions
) -> Iterator[Finding]:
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
    yield from baseline.standing_findings(earlier, decoded.inventory)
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
            verdicts = Verdicts(inspect_input(sibling, workspace), asked=left)
            found |= {gpu: sibling for gpu in left if not any(gpu_findings(verdicts, gpu, demands))}
    return found


def _partner(path: Path, given: Path | None) -> Path | None:
    """What to compare with: `given`, or if that is a folder of wheels, one of those."""
    wheels = wheels_in(given) if given else []
    return partner_of(path, wheels_in(path.parent), wheels) if wheels else given


def _no_partner(folder: Path) -> str:
    return f"{folder} holds no wheel of the same project and tags"
