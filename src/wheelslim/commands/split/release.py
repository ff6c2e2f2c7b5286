"""Make the report on a split into host wheels and add-ons."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from wheelslim.commands.repair_report import repair_report
from wheelslim.commands.split.model import AddonOutput, HostOutput
from wheelslim.commands.split.release_checks import leftover_warnings
from wheelslim.commands.split.upload import upload_commands, upload_note
from wheelslim.coverage.weights import weigh
from wheelslim.gpus.targets import listed_ids
from wheelslim.options.model import Options
from wheelslim.packages.wheel.release_metadata import install_command
from wheelslim.pipeline import Published
from wheelslim.plan.regressions import lost_gpus
from wheelslim.reports.split import (
    DeviceWheel,
    Install,
    Release,
    SplitReport,
    Storage,
    Variant,
)
from wheelslim.support.sizes import PYPI_LIMIT, PYPI_PROJECT_LIMIT, human
from wheelslim.support.wording import listed


def release_report(
    published: Sequence[Published], given: Sequence[Path], options: Options
) -> SplitReport:
    """Report the wheels written, what each install command downloads, and how to upload them all.

    `given` are the files that the user named. Their folders are searched for the sdist.
    """
    hosts = [output for output, _ in published if isinstance(output, HostOutput)]
    addons = [output.row for output, _ in published if isinstance(output, AddonOutput)]
    host_storage, *addon_storage = _storage(hosts, addons)
    release = Release(
        projects=tuple(row.project for row in addon_storage),
        device_wheels=tuple(addons),
        installs=tuple(install for host in hosts for install in _installs(host)),
        kept_in_host=tuple(kept for host in hosts for kept in host.kept),
        upload_order=tuple(str(output.packed.path) for output, _ in published),
        upload_commands=upload_commands(hosts, addons, given, options),
        storage=(host_storage, *addon_storage),
        unsplit_size=sum(host.source.size for host in hosts),
    )
    variants = []
    for wheel in published:
        if isinstance(wheel.output, HostOutput):
            gpus = listed_ids(wheel.output.plan.remaining.after.served_gpus())
            variants.append(Variant(None, gpus, repair_report([wheel], options)))
    lost = {gpu for host in hosts for gpu in lost_gpus(host.plan.remaining)}
    return SplitReport(
        wheel=str(hosts[0].source.path),
        naming=options.split.naming,
        dry_run=options.output.dry_run,
        variants=tuple(variants),
        index=None,
        left_out=listed_ids(sorted(lost)),
        note=upload_note(hosts, release.projects),
        warnings=(
            *_size_warnings(addons),
            *leftover_warnings(options.output.wheel_dir, release, hosts[0].projects.stem),
        ),
        release=release,
    )


def _storage(hosts: Sequence[HostOutput], addons: Sequence[DeviceWheel]) -> list[Storage]:
    """Return how much of each project's PyPI storage quota the release uses, host project first."""
    sizes = Counter({hosts[0].projects.host_name: sum(host.packed.size for host in hosts)})
    for wheel in sorted(addons, key=lambda wheel: (len(wheel.project), wheel.project)):
        sizes[wheel.project] += wheel.size
    return [Storage(name, size, PYPI_PROJECT_LIMIT // size) for name, size in sizes.items()]


def _installs(host: HostOutput) -> Iterator[Install]:
    """Yield each install command for a host wheel, with its download size and its GPU support."""
    assert host.verdicts, "every output is finished before it is published"
    before = host.verdicts.before
    for extra, wheels, coverage in host.selections:
        codes = weigh(host.plan.remaining.inventory, coverage.codes, before.standings)
        after = replace(host.verdicts, codes=codes).after()
        yield Install(
            command=install_command(host.projects.host_name, extra),
            extra=extra,
            host=str(host.packed.path),
            device_wheels=tuple(str(wheel.path) for wheel in wheels),
            download=host.packed.size + sum(wheel.size for wheel in wheels),
            gpus=after.changes_from(before),
        )


def _size_warnings(addons: Sequence[DeviceWheel]) -> Iterator[str]:
    """Yield a warning if any add-on wheel is over PyPI's default size limit."""
    if over := list(dict.fromkeys(wheel.project for wheel in addons if wheel.size > PYPI_LIMIT)):
        yield (
            f"wheels of {listed(over)} are over the {human(PYPI_LIMIT)} limit for a new PyPI "
            "project. Add-ons do not inherit a higher limit from your own project; "
            "--device-max-size pypi cuts those add-ons into parts that fit"
        )
