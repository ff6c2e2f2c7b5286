"""The report on a release that was split into host wheels and device wheels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from wheelslim.commands.repair_report import repair_report
from wheelslim.commands.split.release_checks import sdist_warnings, stale_warnings
from wheelslim.coverage.coverage import Coverage
from wheelslim.gpus.targets import listed_ids
from wheelslim.options.model import Options
from wheelslim.packages.base import Package
from wheelslim.packing.model import Output
from wheelslim.pipeline import Published
from wheelslim.plan.groups import Group
from wheelslim.plan.regressions import lost_gpus
from wheelslim.reports.split import DeviceWheel, Install, KeptInHost, Release, SplitReport, Variant


class Selection(NamedTuple):
    """What one install command gets beside one host wheel."""

    extra: str | None
    command: str
    wheels: Sequence[Package]
    coverage: Coverage  # of the host and these wheels together


@dataclass(frozen=True, eq=False, kw_only=True)
class HostOutput(Output):
    """A host wheel."""

    selections: Sequence[Selection]
    kept: Sequence[KeptInHost]
    groups: Mapping[str, Group]


@dataclass(frozen=True, eq=False, kw_only=True)
class DeviceOutput(Output):
    """A device wheel."""

    identity: tuple[str, str, str | None]  # its project, version and extra


def release_report(
    published: Sequence[Published],
    given: Sequence[Path],
    name: str,
    version: Version,
    options: Options,
) -> SplitReport:
    """The report on these outputs, which are in the order of upload."""
    hosts = [output for output, _ in published if isinstance(output, HostOutput)]
    devices = [
        DeviceWheel(str(o.package.path), *o.identity, o.package.size, o.package.installed_size)
        for o, _ in published
        if isinstance(o, DeviceOutput)
    ]
    release = Release(
        projects=tuple(sorted({wheel.project for wheel in devices}, key=lambda n: (len(n), n))),
        device_wheels=tuple(devices),
        installs=tuple(_install(host, chosen) for host in hosts for chosen in host.selections),
        kept_in_host=tuple(kept for host in hosts for kept in host.kept),
        upload_order=tuple(str(output.package.path) for output, _ in published),
    )
    return SplitReport(
        wheel=str(hosts[0].source.path),
        naming=options.split.naming,
        dry_run=options.output.dry_run,
        variants=tuple(
            Variant(
                None, listed_ids(p.output.plan.after.served_gpus()), repair_report([p], options)
            )
            for p in published
            if p.output in hosts
        ),
        index=None,
        left_out=listed_ids(sorted({gpu for host in hosts for gpu in lost_gpus(host.plan)})),
        note=f"Before a host wheel goes up, own {' and '.join(release.projects)} on the index: "
        "whoever registers such a name first would be installed by your users.",
        warnings=(
            *_ungrouped_warnings(hosts),
            *sdist_warnings(given, name, version, release.projects[0]),
            *stale_warnings(options.output.wheel_dir, release),
        ),
        release=release,
    )


def _install(host: HostOutput, chosen: Selection) -> Install:
    return Install(
        chosen.command,
        chosen.extra,
        str(host.package.path),
        tuple(str(wheel.path) for wheel in chosen.wheels),
        host.package.size + sum(wheel.size for wheel in chosen.wheels),
        chosen.coverage.changes_from(host.plan.before, chosen.coverage.gpus),
    )


def _ungrouped_warnings(hosts: Sequence[HostOutput]) -> Iterator[str]:
    """A warning if some GPUs are in no group. The plain install still serves them."""
    left = {
        gpu
        for host in hosts
        for gpu in (host.plan.after.served_gpus() if host.groups else ())
        if gpu.is_listed
        and any(spec.gpu.vendor == gpu.vendor for g in host.groups.values() for spec in g.arch)
        and not any(gpu in group.gpus for group in host.groups.values())
    }
    if left:
        gpus = "; ".join(map(str, sorted(left)))
        yield f"these GPUs are in no group, and have to install without an extra: {gpus}"
