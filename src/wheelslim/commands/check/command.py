"""Run every test that `check` was asked for on one input, and collect the findings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wheelslim.commands.check import baseline, comparison, release, soundness
from wheelslim.commands.check.folder import folder_report
from wheelslim.commands.check.required import (
    alternative_warnings,
    gpu_findings,
    required_gpus,
    wheels_serving,
)
from wheelslim.commands.check.soundness import DecodedInput
from wheelslim.coverage.verdicts import judge
from wheelslim.errors import InputError, errors_about, in_wheel
from wheelslim.gpus.native import resolve_native_gpus
from wheelslim.gpus.targets import Gpu
from wheelslim.inventory.cautions import cautions
from wheelslim.inventory.device_wheels import absent_device_code, inspect_input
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
    """Test a wheel, a library, an environment or a folder of wheels, and return the report.

    `peers` are the other inputs of the command, and may include other wheels of the same split.
    `in_release` means that the user named the wheel's folder, so every add-on should be there.
    """
    if wheels := wheels_in(path):
        reports = [check(wheel, options, invocation, wheels, in_release=True) for wheel in wheels]
        return folder_report(path, reports, options.check)
    with in_wheel(path):
        wanted = replace(options.check, require=resolve_native_gpus(options.check.require))
    if wanted.max_growth and not wanted.baseline:
        raise InputError("--max-growth needs --baseline, the earlier build to compare with")
    original = _counterpart(path, wanted.against)
    earlier = _counterpart(path, wanted.baseline)
    with errors_about(path), open_workspace(invocation) as workspace:
        original = _if_comparable(path, original, workspace)
        earlier = _if_comparable(path, earlier, workspace)
        with_kernels = bool(wanted.require or original or earlier)
        decoded = _decode(path, workspace, bool(original), with_kernels)
        if wanted.max_size:
            with in_wheel(path):
                _refuse_folder_without_wheels(decoded.inventory)
        checker = _Checker(path, decoded, wanted, workspace)
        checker.check_soundness()
        checker.check_release(in_release)
        if earlier:
            checker.check_extras(earlier)
        checker.check_pypi_rules()
        checker.check_required(peers)
        checker.check_against(original, has_other_inputs=in_release or len(invocation.inputs) > 1)
        checker.check_baseline(earlier)
        return checker.report(original, earlier)


class _Checker:
    """Collects the findings and warnings about one input. Each `check_` method runs one test."""

    def __init__(
        self, path: Path, decoded: DecodedInput, options: CheckOptions, workspace: Workspace
    ) -> None:
        self._path = path
        self._decoded = decoded
        self._options = options
        self._workspace = workspace
        self._inventory = decoded.inventory
        self._source = decoded.inventory.source
        self._wheel = next(iter(listed_wheels([path])), None)
        # An add-on cannot run by itself, so --require applies only to its host wheel.
        self._gpus = [] if is_addon(self._source) else required_gpus(decoded.coverage, options)
        self._packages: tuple[PackageVerdicts, ...] = ()
        self._findings: list[Finding] = []
        self._warnings: list[str] = []
        self._new_projects: list[str] = []
        self._failed_gpus: dict[Gpu, list[Finding]] = {}
        self._served_elsewhere: dict[Gpu, Path] = {}

    def check_soundness(self) -> None:
        """Test that the input installs, loads and decodes, and that it is within --max-size."""
        if isinstance(self._source, WheelSource):
            self._findings += self._source.faults(self._inventory.digests)
        self._findings += soundness.layout_findings(self._inventory)
        self._findings += self._decoded.findings
        size, limit = self._source.size, self._options.max_size
        if limit and size > limit:
            message = f"{exact(size)} is over the limit of {exact(limit)}"
            self._findings.append(Finding("size", None, message))
        self._findings += release.missing_file_findings(self._inventory)
        self._warnings += absent_device_code(self._inventory)
        self._warnings += cautions(self._inventory)

    def check_release(self, in_release: bool) -> None:
        """Test that a wheel of a split would install correctly with the other wheels in its folder.

        The test runs only if the command line names that folder (`in_release`), or names one of the
        wheel's add-ons too.
        """
        if not self._wheel:
            return
        given = listed_wheels(self._workspace.invocation.inputs)
        if in_release or release.is_given_with_addons(self._wheel, given):
            beside = wheels_beside(self._path)
            self._findings += release.release_findings(self._wheel, beside, self._inventory)

    def check_extras(self, earlier: Path) -> None:
        """Compare a host wheel's GPU extras and add-on projects with those of `earlier`."""
        if not self._wheel:
            return
        self._new_projects = release.new_projects(
            self._wheel, wheels_beside(self._path), wheels_beside(earlier)
        )
        before = release.gpus_by_extra(earlier, self._workspace)
        after = release.gpus_by_extra(self._path, self._workspace)
        self._findings += release.extra_findings(before, after)
        for extra, gpus in before.items():
            if not gpus and extra not in after:
                self._warnings.append(
                    f"the baseline had the extra {extra}, but this wheel does not, so that extra "
                    "no longer installs any add-on"
                )
        if self._new_projects:
            self._warnings.append(
                "these add-on projects are new in this release, so upload them before the host "
                f"wheel, to make sure that you own their names: {', '.join(self._new_projects)}"
            )

    def check_pypi_rules(self) -> None:
        """Under --max-size pypi, add a finding for each reason why PyPI would refuse the wheel."""
        if is_for_pypi(self._options.max_size) and isinstance(self._source, WheelSource):
            for reason in self._source.index_refusals():
                self._findings.append(Finding("index", None, f"PyPI will refuse it: {reason}"))

    def check_required(self, peers: Sequence[Path]) -> None:
        """Test that each GPU of --require can run this input.

        A GPU also passes if it can run one of the `peers` that came from the same split.
        """
        if not self._gpus:
            return
        verdicts = judge(self._inventory, self._decoded.coverage, self._gpus, name_kernels=True)
        self._packages = verdicts.packages
        for gpu in self._gpus:
            if findings := gpu_findings(verdicts, gpu, self._options):
                self._failed_gpus[gpu] = findings
            self._warnings += alternative_warnings(verdicts, gpu)
        self._served_elsewhere = wheels_serving(
            list(self._failed_gpus), siblings_of(self._path, peers), self._options, self._workspace
        )
        for gpu, findings in self._failed_gpus.items():
            if gpu not in self._served_elsewhere:
                self._findings += findings
        for gpu in self._gpus:
            if doubt := doubt_about(self._inventory.unjudged, gpu):
                self._warnings.append(doubt)

    def check_against(self, original: Path | None, has_other_inputs: bool) -> None:
        """Test that slimming `original` into this input lost no GPU, driver or needed code.

        `original` is None if --against was not given, or matched no file. A failure to match is a
        finding, unless the input is an add-on, because add-ons are compared through their host
        wheel. An add-on that is the command's only input gets a warning.
        """
        if original:
            before = _decode(original, self._workspace, with_fingerprints=True, with_kernels=True)
            after = self._decoded
            self._findings += comparison.served_worse(before.coverage, after.coverage)
            self._findings += comparison.disabled_kernels(before.coverage, after.coverage)
            self._findings += comparison.lost_code(before, after)
            return
        against = self._options.against
        if not against:
            return
        if not is_addon(self._source):
            self._findings.append(Finding("partner", None, _no_counterpart_in(against)))
        elif not has_other_inputs:
            self._warnings.append(
                "it was not compared: it is an add-on, so check its host wheel instead"
            )

    def check_baseline(self, earlier: Path | None) -> None:
        """Compare the input's GPU support and size with `earlier`, the build that --baseline gives.

        If --baseline has no build to match this input, `earlier` is None, and a warning is added.
        """
        given, max_growth = self._options.baseline, self._options.max_growth
        if earlier:
            before = inspect_input(earlier, self._workspace)
            self._findings += baseline.support_findings(before, self._inventory)
            if max_growth:
                old_size, new_size = before.source.size, self._source.size
                self._findings += baseline.growth_findings(old_size, new_size, max_growth)
        elif given and wheels_in(given):
            self._warnings.append(f"it was not compared: {_no_counterpart_in(given)}")
        elif given:
            self._warnings.append(f"it was not compared: it is an add-on, and {given} is not")

    def report(self, original: Path | None, earlier: Path | None) -> CheckReport:
        """Return the report. `original` came from --against, and `earlier` from --baseline."""
        source = self._source
        compressed = [s for s in self._decoded.fingerprints if s.codec != "raw" and not s.opaque]
        return CheckReport(
            wheel=str(self._path),
            ok=not self._findings,
            size=source.size,
            limit=self._options.max_size,
            members=0 if isinstance(source, FileSource) else len(source.files),
            libraries=sum(len(library.names) for library in self._inventory.libraries),
            compressed_slices=len(compressed),
            findings=tuple(self._findings),
            warnings=tuple(self._warnings),
            against=str(original) if original else None,
            baseline=str(earlier) if earlier else None,
            served_elsewhere={gpu.id: str(wheel) for gpu, wheel in self._served_elsewhere.items()},
            new_projects=tuple(self._new_projects),
            packages=self._packages,
            passed=tuple(gpu.id for gpu in self._gpus if gpu not in self._failed_gpus),
        )


def _decode(
    path: Path, workspace: Workspace, with_fingerprints: bool, with_kernels: bool
) -> DecodedInput:
    """Read the input at `path`, together with its add-ons, and decode all its slices."""
    with in_wheel(path):
        inventory = inspect_input(path, workspace)
        return soundness.decode_all(inventory, workspace.workers, with_fingerprints, with_kernels)


def _refuse_folder_without_wheels(inventory: Inventory) -> None:
    """Raise `InputError` if the input is an empty folder, or has wheels only in its subfolders.

    Otherwise --max-size would pass without having measured a wheel. A folder of installed files is
    accepted, and the limit then applies to its total size.
    """
    source = inventory.source
    if not isinstance(source, InstalledSource):
        return
    if inventory.libraries or any(".dist-info/" in name for name in source.files):
        return
    nested = sorted(name for name in source.files if name.endswith(".whl"))
    if nested or not source.files:
        raise InputError(
            "--max-size has nothing to measure: there is no wheel at the top of this folder",
            hint=f"Name {(source.path / nested[0]).parent} instead." if nested else None,
        )


def _counterpart(path: Path, given: Path | None) -> Path | None:
    """Return what to compare `path` with, where `given` is the value of --against or --baseline.

    That is `given` itself, unless it is a folder of wheels. From such a folder, return the wheel
    with the same project and tags as `path`, or None if there is none.
    """
    wheels = wheels_in(given) if given else []
    return partner_of(path, wheels_in(path.parent), wheels) if wheels else given


def _if_comparable(path: Path, other: Path | None, workspace: Workspace) -> Path | None:
    """Return `other`, or None if `path` is an add-on and `other` is not an add-on."""
    if other and _is_addon_wheel(path, workspace) and not _is_addon_wheel(other, workspace):
        return None
    return other


def _is_addon_wheel(path: Path, workspace: Workspace) -> bool:
    with in_wheel(path):
        return path.is_file() and is_addon(open_source(path, workspace))


def _no_counterpart_in(folder: Path) -> str:
    return f"{folder} holds no wheel of the same project and tags"
