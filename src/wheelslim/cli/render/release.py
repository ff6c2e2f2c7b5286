"""The report of a split into add-ons, as text.

A host wheel is what remains of an input wheel. It depends on the add-ons, which hold the GPU code.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from wheelslim.cli.render.layout import (
    name_and_id,
    row_limit,
    skipped_check_lines,
    table,
    wrapped,
    wrapped_rows,
)
from wheelslim.cli.render.repair import repair_lines
from wheelslim.reports.base import GpuChange
from wheelslim.reports.repair import RepairReport
from wheelslim.reports.split import Install, Release, SplitReport
from wheelslim.support.sizes import human
from wheelslim.support.wording import counted

_KEPT_ROWS = 5  # of GPU code that stays in a host wheel, without -v
Hosts = Mapping[str, RepairReport]  # by the path of the host wheel


def release_lines(report: SplitReport, release: Release, verbose: bool) -> Iterator[str]:
    """Yield the lines of the report: what users install, the wheels, and how to upload them."""
    hosts = {variant.report.output: variant.report for variant in report.variants}
    yield from _host_lines(release, hosts, verbose)
    yield from _kept_in_host_lines(release, verbose)
    yield from _wheel_lines(release, hosts, report.dry_run)
    yield from _storage_lines(release)
    yield from wrapped(
        "Verified: with each extra, and with no extra, the installed wheels fit together. "
        "In each install, the GPUs that it is meant for load the same code as before.",
        indent="",
    )
    yield from skipped_check_lines(
        reason for host in hosts.values() for reason in host.verified.unjudged
    )
    yield from wrapped(report.note, indent="", hanging="")
    *earlier_commands, last_command = release.upload_commands
    for command in earlier_commands:
        yield f"  {command} &&"
    yield f"  {last_command}"


def _host_lines(release: Release, hosts: Hosts, verbose: bool) -> Iterator[str]:
    """Yield each host wheel with its install commands.

    Host wheels that use the same add-ons share one entry, unless `verbose` is true.
    """
    installs_by_host = defaultdict(list)
    for install in release.installs:
        installs_by_host[install.host].append(install)
    groups: dict[object, list[str]] = defaultdict(list)
    for host, installs in installs_by_host.items():
        all_addons = installs[-1].device_wheels  # the last install is for all GPUs
        groups[all_addons if all_addons and not verbose else host].append(host)
    for host, *others in groups.values():
        if verbose:
            yield from repair_lines(hosts[host], verbose)
        yield f"{Path(host).name} (was {human(hosts[host].size_before)})"
        if others:
            yield f"  and {counted(len(others), 'more wheel')} with the same add-ons"
        yield from _install_lines(installs_by_host[host])


def _install_lines(installs: Sequence[Install]) -> Iterator[str]:
    """Yield each install command with its download size and the GPUs that it supports.

    Commands that install the same add-ons share a row.
    """
    width = max(len(install.command) for install in installs)
    by_addons = defaultdict(list)
    for install in installs:
        by_addons[install.device_wheels].append(install)
    for install, *others in by_addons.values():
        yield f"  {install.command:<{width}}  {human(install.download):>10}"
        yield from wrapped(_supported_gpus(install), indent="    ")
        if others and install.device_wheels:
            extras = ", ".join(f"[{other.extra}]" for other in others)
            yield from wrapped(f"installs the same with {extras}", indent="    ")


def _supported_gpus(install: Install) -> str:
    """Return a phrase naming the GPUs that run as much of this install as of the original."""
    had_code = [change for change in install.gpus if change.before.targets]
    as_before = []
    by_jit = []
    for change in had_code:
        if not change.keeps_all_code:
            continue
        if change.after.jit <= change.before.jit:
            as_before.append(change)
        else:
            by_jit.append(change)
    if as_before == had_code:
        return "supports every GPU that the original wheel did"
    phrases = []
    if as_before:
        phrases.append(_gpu_names(as_before))
    if by_jit:
        phrases.append(f"by JIT, {_gpu_names(by_jit)}")
    return "; ".join(phrases) or "no GPU"


def _gpu_names(changes: Sequence[GpuChange]) -> str:
    return ", ".join(name_and_id(change.names, change.gpu) for change in changes)


def _kept_in_host_lines(release: Release, verbose: bool) -> Iterator[str]:
    """Yield the section on GPU code that could not move to an add-on, largest first."""
    largest_first = sorted(release.kept_in_host, key=lambda kept: -kept.installed)
    # Host wheels for several Pythons often give the same row.
    rows = list(
        dict.fromkeys(
            f"{human(kept.installed)} in {kept.member}: {kept.reason}" for kept in largest_first
        )
    )
    if rows:
        yield "GPU code that stays in a host wheel, so that every user downloads it"
    yield from wrapped_rows(rows, row_limit(verbose, _KEPT_ROWS), verbose)


def _wheel_lines(release: Release, hosts: Hosts, is_dry_run: bool) -> Iterator[str]:
    """Yield the table of all the written wheels, in the order of upload."""
    sizes = {wheel.output: wheel.size for wheel in release.device_wheels}
    sizes |= {path: host.size_after for path, host in hosts.items()}
    folder = Path(release.upload_order[0]).parent
    verb = "Would write" if is_dry_run else "Wrote"
    yield f"{verb} {counted(len(sizes), 'wheel')} to {folder}, in the order of upload:"
    yield from table([(human(sizes[path]), Path(path).name) for path in release.upload_order], "><")


def _storage_lines(release: Release) -> Iterator[str]:
    """Yield how much storage this release uses on the package index, for each project."""
    total = human(sum(project.size for project in release.storage))
    yield f"Storage: {total} for this release, and {human(release.unsplit_size)} before the split"
    rows = [
        (row.project, human(row.size), f"{row.releases_that_fit:,} releases fit in 10 GiB")
        for row in release.storage
    ]
    yield from table(rows, "<><")
