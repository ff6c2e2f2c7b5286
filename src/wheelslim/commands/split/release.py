"""What the namings addons and extras share: a release of host wheels and device wheels."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from wheelslim.commands.repair_report import repair_report
from wheelslim.commands.split import release_checks
from wheelslim.commands.split.folder import hold_folder
from wheelslim.coverage.coverage import Coverage
from wheelslim.gpus.targets import listed_ids
from wheelslim.options.model import LEVELS, Options
from wheelslim.packages.base import Package
from wheelslim.packages.wheel.deflater import Deflater
from wheelslim.packages.wheel.device_wheel import DeviceWheelWriter
from wheelslim.packages.wheel.names import Tags, escaped
from wheelslim.packages.wheel.release_metadata import install_command
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.packing.model import Output
from wheelslim.pipeline import Published
from wheelslim.plan.regressions import lost_gpus
from wheelslim.reports.split import (
    DeviceWheel,
    Install,
    KeptInHost,
    Release,
    SplitReport,
    Storage,
    Variant,
)
from wheelslim.support.sizes import PYPI_LIMIT, PYPI_PROJECT_LIMIT, human
from wheelslim.support.wording import listed
from wheelslim.support.workspace import Workspace


class Selection(NamedTuple):
    """What one install command gets beside one host wheel."""

    extra: str | None
    wheels: Sequence[Package]
    coverage: Coverage  # of the host and these wheels together


@dataclass(frozen=True, eq=False, kw_only=True)
class HostOutput(Output):
    """A host wheel."""

    selections: Sequence[Selection]
    kept: Sequence[KeptInHost]
    warnings: Sequence[str] = ()  # about the release


@dataclass(frozen=True, eq=False, kw_only=True)
class DeviceOutput(Output):
    """A device wheel."""

    row: DeviceWheel
    is_required_by_host: bool  # a further part is required by the first

    @classmethod
    def of(
        cls, host: Output, package: Package, project: str, extra: str | None, part: int
    ) -> DeviceOutput:
        """The output for one part, with code that left `host`."""
        version, sizes = package.path.name.split("-")[1], (package.size, package.installed_size)
        row = DeviceWheel(str(package.path), project, version, extra, *sizes, package.sha256())
        return cls(host.build, package, row=row, is_required_by_host=part == 1)


def in_order_of_upload(
    devices: Iterable[DeviceOutput], hosts: Sequence[HostOutput]
) -> list[Output]:
    """A wheel goes up after those that it requires, so that no install meets a gap."""
    distinct = {device.package.path: device for device in devices}.values()
    return [*sorted(distinct, key=lambda device: device.is_required_by_host), *hosts]


class ReleaseSplit:
    """The base of both namings' jobs."""

    caution = ""  # ends the report's note

    def __init__(self, sources: Sequence[WheelSource], given: Sequence[Path], options: Options):
        self.sources, self.options, self._given = sources, options, given
        self.name, self.version = release_checks.release_of(sources)
        self.stem = options.split.device_name or f"{self.name}-device"
        self.device_limit = options.split.device_max_size or options.slimming.max_size
        self.deflater, self._folder = Deflater(), options.output.wheel_dir

    def writer(self, host: WheelSource, tags: Tags, workspace: Workspace) -> DeviceWheelWriter:
        """The writer of the device wheels with these tags."""
        level = LEVELS[self.options.slimming.effort].deflate
        return DeviceWheelWriter(host.archive, tags, self._folder, level, self.deflater, workspace)

    def claim_folder(self, outputs: Sequence[Output], workspace: Workspace) -> None:
        """Hold the folder, and refuse outputs, in order of upload, that harm a release in it."""
        if not self.options.output.dry_run:
            hold_folder(self._folder, workspace)
            release_checks.refuse_harm_to_earlier_run(self._folder, [o.package for o in outputs])

    def report(self, published: Sequence[Published]) -> SplitReport:
        """What was written, what each command installs, and what to upload first."""
        hosts = [output for output, _ in published if isinstance(output, HostOutput)]
        devices = [output.row for output, _ in published if isinstance(output, DeviceOutput)]
        stored = Counter({self.name: sum(host.package.size for host in hosts)})
        for wheel in sorted(devices, key=lambda wheel: (len(wheel.project), wheel.project)):
            stored[wheel.project] += wheel.size
        _, *projects = stored
        release = Release(
            projects=tuple(projects),
            device_wheels=tuple(devices),
            installs=tuple(
                self._install(host, chosen) for host in hosts for chosen in host.selections
            ),
            kept_in_host=tuple(kept for host in hosts for kept in host.kept),
            upload_order=tuple(str(output.package.path) for output, _ in published),
            upload_commands=self._upload_commands(devices, hosts),
            storage=tuple(
                Storage(p, size, PYPI_PROJECT_LIMIT // size) for p, size in stored.items()
            ),
            unsplit_size=sum(source.size for source in self.sources),
        )
        return SplitReport(
            wheel=str(hosts[0].source.path),
            naming=self.options.split.naming,
            dry_run=self.options.output.dry_run,
            variants=tuple(
                Variant(
                    None,
                    listed_ids(p.output.plan.remaining.after.served_gpus()),
                    repair_report([p], self.options),
                )
                for p in published
                if p.output in hosts
            ),
            index=None,
            left_out=listed_ids(
                sorted({gpu for host in hosts for gpu in lost_gpus(host.plan.remaining)})
            ),
            note=f"Before a host wheel goes up, own {', '.join(projects)} on the index: "
            f"whoever registers such a name first would be installed by your users.{self.caution}",
            warnings=(
                *dict.fromkeys(warning for host in hosts for warning in host.warnings),
                *_limit_warnings(devices),
                *release_checks.sdist_warnings(self._given, self.name, self.version),
                *release_checks.folder_warnings(self._folder, release, self.stem),
            ),
            release=release,
        )

    def _install(self, host: HostOutput, chosen: Selection) -> Install:
        return Install(
            install_command(self.name, chosen.extra),
            chosen.extra,
            str(host.package.path),
            tuple(str(wheel.path) for wheel in chosen.wheels),
            host.package.size + sum(wheel.size for wheel in chosen.wheels),
            chosen.coverage.changes_from(host.plan.before, chosen.coverage.gpus),
        )

    def _upload_commands(
        self, devices: Sequence[DeviceWheel], hosts: Sequence[Output]
    ) -> tuple[str, str]:
        """Not one pattern for the folder: a shell would put the hosts first."""
        versions = {wheel.version for wheel in devices}
        version = versions.pop() if len(versions) == 1 else f"{self.version.base_version}.post*"
        host = "-".join(hosts[0].package.path.name.split("-")[:2])
        patterns = f"{escaped(self.stem)}*-{version}-*.whl", f"{host}-*.whl"
        first, second = (f"twine upload {shlex.quote(str(self._folder / p))}" for p in patterns)
        return first, second


def _limit_warnings(devices: Sequence[DeviceWheel]) -> Iterator[str]:
    if over := list({wheel.project: None for wheel in devices if wheel.size > PYPI_LIMIT}):
        yield (
            f"wheels of {listed(over)} are over the {human(PYPI_LIMIT)} that PyPI gives a new "
            "project, whatever the host's limit is; --device-max-size pypi cuts them into parts"
        )
