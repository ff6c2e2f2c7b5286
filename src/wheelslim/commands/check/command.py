"""A gate for CI. It writes nothing, and gathers every finding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from wheelslim.commands.check import baseline, comparison, release, soundness
from wheelslim.commands.check.required import gpu_findings, required_gpus, unsuited_alternatives
from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.verdicts import judge
from wheelslim.errors import InputError, concerning, in_wheel
from wheelslim.gpus.native import resolve_native_gpus
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.cautions import cautions
from wheelslim.inventory.device_wheels import absent_device_code, inspect_input, read_input
from wheelslim.inventory.inventory import Inventory
from wheelslim.inventory.unmanaged import doubt_about
from wheelslim.options.model import CheckOptions, Options
from wheelslim.packages.folder.source import FileSource, InstalledSource
from wheelslim.packages.kinds import open_source
from wheelslim.packages.wheel.pairing import partner_of, wheels_in
from wheelslim.packages.wheel.releases import listed_wheels, wheels_beside
from wheelslim.packages.wheel.siblings import siblings_of
from wheelslim.packages.wheel.source import WheelSource, is_addon
from wheelslim.reports.check import CheckReport, Finding
from wheelslim.reports.verdicts import PackageVerdicts
from wheelslim.support.sizes import exact, is_for_pypi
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
        reports = [check(wheel, options, invocation, wheels, in_release=True) for wheel in wheels]
        return _as_one(path, reports, options.check)
    with in_wheel(path):
        demands = replace(options.check, require=resolve_native_gpus(options.check.require))
    if demands.max_growth and not demands.baseline:
        raise InputError("--max-growth needs --baseline, the earlier build to compare with")
    partners = _partner(path, demands.against), _partner(path, demands.baseline)
    with concerning(path), open_workspace(invocation) as workspace:
        original, earlier = (_if_comparable(path, other, workspace) for other in partners)
        judged = bool(demands.require or original or earlier)
        decoded = _decode(path, workspace, bool(original), judged)
        if demands.max_size:
            with in_wheel(path):
                _refuse_folder_without_wheels(decoded.inventory)
        gate = _Gate(path, decoded, demands, workspace)
        gate.check_soundness()
        gate.check_release(in_release)
        if earlier:
            gate.check_extras(earlier)
        gate.check_index()
        gate.check_required(peers)
        gate.check_against(original, has_company=in_release or len(invocation.inputs) > 1)
        gate.check_baseline(earlier)
        return gate.report(original, earlier)


class _Gate:
    """Gathers what each demand finds in one input."""

    def __init__(
        self,
        path: Path,
        decoded: soundness.DecodedInput,
        demands: CheckOptions,
        workspace: Workspace,
    ) -> None:
        self._path, self._decoded, self._demands = path, decoded, demands
        self._inventory, self._source = decoded.inventory, decoded.inventory.source
        self._workspace, self._wheel = workspace, next(iter(listed_wheels([path])), None)
        # A device wheel's host is judged for it.
        self._gpus = [] if is_addon(self._source) else required_gpus(decoded.coverage, demands)
        self._packages: tuple[PackageVerdicts, ...] = ()
        self._findings: list[Finding] = []
        self._warnings: list[str] = []
        self._new_projects: list[str] = []
        self._unmet: dict[Gpu, list[Finding]] = {}
        self._elsewhere: dict[Gpu, Path] = {}

    def check_soundness(self) -> None:
        """What holds without any flag, and --max-size."""
        self._findings += _soundness_findings(self._decoded, self._demands)
        self._findings += release.missing_parts(self._inventory)
        self._warnings += (*absent_device_code(self._inventory), *cautions(self._inventory))

    def check_release(self, in_release: bool) -> None:
        """A wheel that was given with its release has to find all that it needs beside it."""
        wheel, given = self._wheel, listed_wheels(self._workspace.invocation.inputs)
        if wheel and (in_release or release.is_whole_release(wheel, given)):
            index = wheels_beside(self._path)
            self._findings += release.release_findings(wheel, index, self._inventory)

    def check_extras(self, earlier: Path) -> None:
        """How the extras and the projects of a release differ from the baseline's."""
        if not self._wheel:
            return
        index, old_index = wheels_beside(self._path), wheels_beside(earlier)
        self._new_projects = release.new_projects(self._wheel, index, old_index)
        before, after = (_gpus_by_extra(side, self._workspace) for side in (earlier, self._path))
        self._findings += release.extra_findings(before, after)
        gone = (extra for extra, gpus in before.items() if not gpus and extra not in after)
        self._warnings += (f"the extra {extra} is gone" for extra in gone)
        if names := ", ".join(self._new_projects):
            self._warnings.append(f"new in this release, so own them before it goes up: {names}")

    def check_index(self) -> None:
        """Under --max-size pypi, add a finding for each reason why PyPI would refuse the wheel."""
        if is_for_pypi(self._demands.max_size) and isinstance(self._source, WheelSource):
            for reason in self._source.index_refusals():
                self._findings.append(Finding("index", None, f"PyPI will refuse it: {reason}"))

    def check_required(self, peers: Sequence[Path]) -> None:
        """--require, which another wheel of the same split may meet."""
        if not self._gpus:
            return
        demands = self._demands
        verdicts = judge(self._inventory, self._decoded.coverage, self._gpus, name_kernels=True)
        self._packages = verdicts.packages
        for gpu in self._gpus:
            if findings := list(gpu_findings(verdicts, gpu, demands)):
                self._unmet[gpu] = findings
            self._warnings += unsuited_alternatives(verdicts, gpu)
        siblings = siblings_of(self._path, peers)
        self._elsewhere = _served_by(siblings, list(self._unmet), demands, self._workspace)
        for gpu, findings in self._unmet.items():
            self._findings += () if gpu in self._elsewhere else findings
        doubts = (doubt_about(self._inventory.unjudged, gpu) for gpu in self._gpus)
        self._warnings += filter(None, doubts)

    def check_against(self, original: Path | None, has_company: bool) -> None:
        """--against. `has_company` says that a device wheel's host may be checked too."""
        decoded, given = self._decoded, self._demands.against
        if original:
            unslimmed = _decode(original, self._workspace, identify=True, judged=True)
            self._findings += comparison.served_worse(unslimmed.coverage, decoded.coverage)
            self._findings += comparison.disabled_kernels(unslimmed.coverage, decoded.coverage)
            self._findings += comparison.lost_code(unslimmed, decoded)
        elif given and not is_addon(self._source):
            self._findings.append(Finding("partner", None, _no_partner(given)))
        elif given and not has_company:
            self._warnings.append("it was not compared: a device wheel counts with its host")

    def check_baseline(self, earlier: Path | None) -> None:
        """--baseline and --max-growth."""
        given = self._demands.baseline
        if earlier:
            before = inspect_input(earlier, self._workspace)
            self._findings += _baseline_findings(before, self._decoded, self._demands)
        elif given and wheels_in(given):
            self._warnings.append(f"it was not compared: {_no_partner(given)}")
        elif given:
            self._warnings.append(f"it was not compared: {given} is no device wheel")

    def report(self, original: Path | None, earlier: Path | None) -> CheckReport:
        source, slices = self._source, self._decoded.fingerprints
        return CheckReport(
            wheel=str(self._path),
            ok=not self._findings,
            size=source.size,
            limit=self._demands.max_size,
            members=0 if isinstance(source, FileSource) else len(source.files),
            libraries=sum(len(library.names) for library in self._inventory.libraries),
            compressed_slices=sum(s.codec != "raw" and not s.opaque for s in slices),
            findings=tuple(self._findings),
            warnings=tuple(self._warnings),
            against=str(original) if original else None,
            baseline=str(earlier) if earlier else None,
            served_elsewhere={gpu.id: str(wheel) for gpu, wheel in self._elsewhere.items()},
            new_projects=tuple(self._new_projects),
            packages=self._packages,
            passed=tuple(gpu.id for gpu in self._gpus if gpu not in self._unmet),
        )


def _refuse_folder_without_wheels(inventory: Inventory) -> None:
    """A limit counts for installed files, but not for a folder that was meant to hold wheels."""
    source = inventory.source
    is_environment = inventory.libraries or any(".dist-info/" in name for name in source.files)
    nested = sorted(name for name in source.files if name.endswith(".whl"))
    if isinstance(source, InstalledSource) and not is_environment and (nested or not source.files):
        raise InputError(
            "--max-size has nothing to measure: there is no wheel at the top of this folder",
            hint=f"Name {(source.path / nested[0]).parent} instead." if nested else None,
        )


def _if_comparable(path: Path, partner: Path | None, workspace: Workspace) -> Path | None:
    """A device wheel compares only with another. Its code is compared as a part of its host."""

    def is_device_wheel(wheel: Path) -> bool:
        with in_wheel(wheel):
            return wheel.is_file() and is_addon(open_source(wheel, workspace))

    return None if partner and is_device_wheel(path) and not is_device_wheel(partner) else partner


def _as_one(folder: Path, reports: Sequence[CheckReport], demands: CheckOptions) -> CheckReport:
    """Return the report on a folder of wheels. Its size is the largest wheel's."""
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
        against=str(demands.against) if any(report.against for report in reports) else None,
        baseline=str(demands.baseline) if any(report.baseline for report in reports) else None,
        served_elsewhere={
            gpu: wheel for report in reports for gpu, wheel in report.served_elsewhere.items()
        },
        packages=tuple(
            replace(package, name=name) for name, report in named for package in report.packages
        ),
        passed=_passed_in_all(reports),
    )


def _passed_in_all(reports: Sequence[CheckReport]) -> tuple[str, ...]:
    """Return the GPUs that run each of these wheels, or another wheel of its split."""
    failed = set[str]()
    for report in reports:
        required = {verdict.gpu for package in report.packages for verdict in package.gpus}
        failed |= required.difference(report.passed, report.served_elsewhere)
    passed = dict.fromkeys(gpu for report in reports for gpu in report.passed)
    return tuple(gpu for gpu in passed if gpu not in failed)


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
    if isinstance(source, WheelSource):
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
            inventory = inspect_input(sibling, workspace)
            verdicts = judge(inventory, Coverage.of(inventory), left)
            found |= {gpu: sibling for gpu in left if not any(gpu_findings(verdicts, gpu, demands))}
    return found


def _partner(path: Path, given: Path | None) -> Path | None:
    """What to compare with: `given`, or if that is a folder of wheels, one of those."""
    wheels = wheels_in(given) if given else []
    return partner_of(path, wheels_in(path.parent), wheels) if wheels else given


def _no_partner(folder: Path) -> str:
    return f"{folder} holds no wheel of the same project and tags"
