"""The report on a release that was split into host wheels and device wheels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from wheelslim.commands.split.device_wheels import DeviceWheelFile
from wheelslim.commands.split.hosts import HostWheel, kept_in_host
from wheelslim.packages.wheel.release import DeviceProject
from wheelslim.reports.split import DeviceWheel, Install, KeptInHost, Release

# For each host and extra, the parts of its device wheel.
DeviceWheels = Mapping[HostWheel, Mapping[str | None, Sequence[DeviceWheelFile]]]


def release_report(
    project: DeviceProject, hosts: Sequence[HostWheel], device_wheels: DeviceWheels, folder: Path
) -> Release:
    """What was written to `folder`, what each command installs, and what to upload first."""
    files = {
        file.file_name: file
        for by_extra in device_wheels.values()
        for parts in by_extra.values()
        for file in parts
    }
    # A wheel goes up after those that it requires, so that no install meets a gap.
    ordered = sorted(files.values(), key=lambda file: file.project == project.name)
    paths = {host: str(folder / host.package.file_name) for host in hosts}
    return Release(
        projects=tuple(sorted({file.project for file in ordered}, key=lambda n: (len(n), n))),
        device_wheels=tuple(
            DeviceWheel(
                str(folder / f.file_name), f.project, f.version, f.extra, f.size, f.installed_size
            )
            for f in ordered
        ),
        installs=tuple(_installs(project, hosts, device_wheels, folder)),
        kept_in_host=tuple(
            KeptInHost(path, *kept)
            for host, path in paths.items()
            for kept in kept_in_host(host.package, host.choice)
        ),
        upload_order=(*(str(folder / file.file_name) for file in ordered), *paths.values()),
    )


def _installs(
    project: DeviceProject, hosts: Sequence[HostWheel], device_wheels: DeviceWheels, folder: Path
) -> Iterator[Install]:
    for host in hosts:
        package = host.package
        for extra in (None, *project.extras):
            files = device_wheels[host][extra] if host.shares else ()
            coverage = host.shares[extra].coverage if host.shares else package.build.coverage
            yield Install(
                project.install_command(extra),
                extra,
                str(folder / package.file_name),
                tuple(str(folder / file.file_name) for file in files),
                package.size + sum(file.size for file in files),
                coverage.changes_from(package.plan.before, coverage.gpus),
            )


def ungrouped_warnings(hosts: Sequence[HostWheel]) -> Iterator[str]:
    """A warning if some GPUs are in no group. The plain install still serves them."""
    left = {
        gpu
        for host in hosts
        for gpu in (host.package.plan.after.served_gpus() if host.groups else ())
        if gpu.is_listed
        and any(spec.gpu.vendor == gpu.vendor for g in host.groups.values() for spec in g.arch)
        and not any(gpu in group.gpus for group in host.groups.values())
    }
    if left:
        gpus = "; ".join(map(str, sorted(left)))
        yield f"these GPUs are in no group, and have to install without an extra: {gpus}"
