"""The report of a split into add-ons, as text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from wheelslim.cli.render.layout import more_rows, table, wrapped
from wheelslim.cli.render.repair import repair_lines
from wheelslim.cli.terminal import printable
from wheelslim.reports.base import GpuChange
from wheelslim.reports.split import Install, Release, SplitReport
from wheelslim.support.sizes import human
from wheelslim.support.wording import counted

_SHOWN = 5


def release_lines(report: SplitReport, release: Release, verbose: bool) -> Iterator[str]:
    """The commands that users run, the files in the order of upload, and what stays in hosts."""
    hosts = {variant.report.output: variant.report for variant in report.variants}
    by_host = {host: list(own) for host, own in groupby(release.installs, lambda i: i.host)}
    sharing = defaultdict(list)
    for host, installs in by_host.items():
        sharing[host if verbose else installs[-1].device_wheels or host].append(host)
    for host, *others in sharing.values():
        if verbose:
            yield from repair_lines(hosts[host], verbose)
        yield f"{Path(host).name} (was {human(hosts[host].size_before)})"
        if others:
            yield f"  and {counted(len(others), 'more wheel')} with the same add-ons"
        yield from _install_lines(by_host[host])
    if release.kept_in_host:
        yield "Device code that stays in a host wheel, for all GPUs"
        kept = list(dict.fromkeys((k.member, k.installed, k.reason) for k in release.kept_in_host))
        kept.sort(key=lambda row: -row[1])
        for member, size, reason in kept if verbose else kept[:_SHOWN]:
            yield from wrapped(printable(f"{human(size)} in {member}: {reason}"))
        yield from more_rows(0 if verbose else len(kept) - _SHOWN)
    sizes = {wheel.output: wheel.size for wheel in release.device_wheels}
    sizes |= {output: host.size_after for output, host in hosts.items()}
    folder = Path(release.upload_order[0]).parent
    verb = "Would write" if report.dry_run else "Wrote"
    yield f"{verb} {counted(len(sizes), 'wheel')} to {folder}, in the order of upload:"
    yield from table([(human(sizes[path]), Path(path).name) for path in release.upload_order], "><")
    total = human(sum(project.size for project in release.storage))
    yield f"Storage: {total} for this release, and {human(release.unsplit_size)} unsplit"
    rows = [
        (project.project, human(project.size), f"{project.releases_that_fit:,} releases fit 10 GiB")
        for project in release.storage
    ]
    yield from table(rows, "<><")
    yield from wrapped(
        "Verified: with each extra and with none, the installed files join, and every GPU that "
        "it is for loads the same code as before.",
        "",
    )
    for note in dict.fromkeys(text for host in hosts.values() for text in host.verified.unjudged):
        yield from wrapped(f"Not judged here: {note}", "")
    yield from wrapped(report.note, "", "")
    *earlier, last = release.upload_commands
    yield from (f"  {command} &&" for command in earlier)
    yield f"  {last}"


def _install_lines(installs: Sequence[Install]) -> Iterator[str]:
    width = max(len(install.command) for install in installs)
    alike = defaultdict(list)
    for install in installs:
        alike[install.device_wheels].append(install)
    for install, *others in alike.values():
        yield f"  {install.command:<{width}}  {human(install.download):>10}"
        yield from wrapped(_gpus(install), "    ")
        if others and install.device_wheels:
            extras = ", ".join(f"[{other.extra}]" for other in others)
            yield from wrapped(f"the same with {extras}", "    ")


def _gpus(install: Install) -> str:
    had_code = [change for change in install.gpus if change.before.targets]
    served = list(filter(_is_served_in_full, had_code))
    if served == had_code and all(c.after.jit <= c.before.jit for c in served):
        return "everything that the wheel had"
    native = [change for change in served if change.after.jit <= change.before.jit]
    by_jit = [change for change in served if change not in native]
    parts = [_named(native)] if native else []
    parts += [f"by JIT, {_named(by_jit)}"] if by_jit else []
    return "; ".join(parts) or "no GPU"


def _is_served_in_full(change: GpuChange) -> bool:
    return bool(change.after.targets) and change.after.missing <= change.before.missing


def _named(changes: Sequence[GpuChange]) -> str:
    return ", ".join(
        f"{change.names.split(', ')[0]} ({change.gpu})" if change.names else change.gpu
        for change in changes
    )
