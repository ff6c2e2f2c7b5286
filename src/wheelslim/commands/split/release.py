"""The outputs of a split into add-ons, and the report about them."""

from __future__ import annotations

import glob
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from wheelslim.commands.repair_report import repair_report
from wheelslim.commands.split.release_checks import leftover_warnings, sdists_of
from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.weights import weigh
from wheelslim.gpus.targets import listed_ids
from wheelslim.options.model import Options
from wheelslim.packages.base import PackedFiles
from wheelslim.packages.wheel.addons import AddonProjects
from wheelslim.packages.wheel.names import escaped, is_universal
from wheelslim.packages.wheel.release_metadata import install_command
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
from wheelslim.support.sizes import PYPI_LIMIT, PYPI_PROJECT_LIMIT, human, is_for_pypi
from wheelslim.support.wording import counted, listed

_NEW_PROJECTS_A_DAY = 4  # that PyPI lets one account create


class Selection(NamedTuple):
    """The add-ons that one install command gets beside one host wheel."""

    extra: str | None
    wheels: Sequence[PackedFiles]
    coverage: Coverage  # of the host and these wheels together


@dataclass(frozen=True, eq=False, kw_only=True)
class HostOutput(Output):
    """A host wheel."""

    projects: AddonProjects
    selections: Sequence[Selection]
    kept: Sequence[KeptInHost]
    pypi_refusals: Sequence[str]  # each reason why PyPI would refuse this wheel


@dataclass(frozen=True, eq=False, kw_only=True)
class AddonOutput(Output):
    """One wheel of an add-on."""

    row: DeviceWheel

    @classmethod
    def of(cls, host: Output, package: PackedFiles, project: str, extra: str) -> AddonOutput:
        """The output for a wheel of `project`, whose code came from `host`."""
        row = DeviceWheel(
            output=str(package.path),
            project=project,
            version=package.path.name.split("-")[1],
            extra=extra,
            size=package.size,
            installed=package.installed_size,
            sha256=package.sha256(),
        )
        return cls(host.build, package, row=row)


def release_report(
    published: Sequence[Published], given: Sequence[Path], options: Options
) -> SplitReport:
    """Report what was written, what each command installs, and what to upload first."""
    hosts = [output for output, _ in published if isinstance(output, HostOutput)]
    addons = [output.row for output, _ in published if isinstance(output, AddonOutput)]
    projects = hosts[0].projects
    host_storage, *addon_storage = _storage(hosts, addons)
    release = Release(
        projects=tuple(row.project for row in addon_storage),
        device_wheels=tuple(addons),
        installs=tuple(install for host in hosts for install in _installs(host)),
        kept_in_host=tuple(kept for host in hosts for kept in host.kept),
        upload_order=tuple(str(output.packed.path) for output, _ in published),
        upload_commands=(*_preflight(hosts, options), *_upload_commands(hosts, addons, given)),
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
        note=_refusal_note(hosts) + _note(release.projects),
        warnings=(
            *_limit_warnings(addons),
            *leftover_warnings(options.output.wheel_dir, release, projects.stem),
        ),
        release=release,
    )


def _storage(hosts: Sequence[HostOutput], addons: Sequence[DeviceWheel]) -> list[Storage]:
    """What the release takes of each project's room on PyPI, the host's project first."""
    sizes = Counter({hosts[0].projects.host_name: sum(host.packed.size for host in hosts)})
    for wheel in sorted(addons, key=lambda wheel: (len(wheel.project), wheel.project)):
        sizes[wheel.project] += wheel.size
    return [Storage(name, size, PYPI_PROJECT_LIMIT // size) for name, size in sizes.items()]


def _installs(host: HostOutput) -> Iterator[Install]:
    assert host.verdicts, "every output is finished before it is published"
    before, inventory = host.verdicts.before, host.plan.remaining.inventory
    for extra, wheels, coverage in host.selections:
        codes = weigh(inventory, coverage.codes, before.standings)
        after = replace(host.verdicts, codes=codes).after()
        yield Install(
            command=install_command(host.projects.host_name, extra),
            extra=extra,
            host=str(host.packed.path),
            device_wheels=tuple(str(wheel.path) for wheel in wheels),
            download=host.packed.size + sum(wheel.size for wheel in wheels),
            gpus=after.changes_from(before),
        )


def _preflight(hosts: Sequence[HostOutput], options: Options) -> list[str]:
    """Return a command that stops the upload, if it is meant for PyPI and PyPI refuses a host."""
    limits = [options.slimming.max_size, *(host.plan.slimming.max_size for host in hosts)]
    if any(map(is_for_pypi, limits)) and any(host.pypi_refusals for host in hosts):
        folder = hosts[0].packed.path.parent
        return [shlex.join(["wheelslim", "check", "--max-size", "pypi", str(folder)])]
    return []


def _upload_commands(
    hosts: Sequence[HostOutput], addons: Sequence[DeviceWheel], given: Sequence[Path]
) -> tuple[str, ...]:
    """One command for each step: add-ons with code, empty add-ons, hosts, and the sdist."""
    projects, first = hosts[0].projects, hosts[0].packed.path
    addon_paths = [Path(addon.output) for addon in addons]
    any_addon = f"{escaped(projects.stem)}*-{addons[0].version}"
    name, version, *_ = first.name.split("-")
    steps = {
        f"{any_addon}-*linux*.whl": [path for path in addon_paths if not is_universal(path)],
        f"{any_addon}-*-any.whl": [path for path in addon_paths if is_universal(path)],
        f"{name}-{version}-*.whl": [host.packed.path for host in hosts],
    }
    uploads = [_shortened(paths, first.parent / pattern) for pattern, paths in steps.items()]
    uploads.append(sdists_of(given, projects.host_name, projects.version))
    return tuple(shlex.join(["twine", "upload", *map(str, paths)]) for paths in uploads if paths)


def _shortened(paths: list[Path], pattern: Path) -> list[Path]:
    """Return the pattern, which twine expands, if it stands for just these paths."""
    matched = {*pattern.parent.glob(pattern.name), *(p for p in paths if p.match(pattern.name))}
    is_plain = glob.escape(str(pattern.parent)) == str(pattern.parent)
    return [pattern] if is_plain and matched == set(paths) else paths


def _refusal_note(hosts: Sequence[HostOutput]) -> str:
    """Return the sentences that name the hosts which PyPI would refuse, or "" if it takes all."""
    refused = [host for host in hosts if host.pypi_refusals]
    if not refused:
        return ""
    names = listed([host.packed.path.name for host in refused])
    reasons = dict.fromkeys(reason for host in refused for reason in host.pypi_refusals)
    return (
        f"PyPI will refuse {names}: {'; '.join(reasons)}. Upload no add-on to PyPI until you have "
        "mended that and split again, because PyPI never lets you replace a file. "
    )


def _note(projects: Sequence[str]) -> str:
    """What the publisher has to know about the new projects before uploading."""
    note = (
        f"The hosts require {', '.join(projects)}. Whoever owns such a name is installed by your "
        "users, so the add-ons go up first. If you publish on a private index, own the names on "
        "PyPI too."
    )
    if len(projects) >= _NEW_PROJECTS_A_DAY:  # the host's project may be new too
        days = -(-len(projects) // _NEW_PROJECTS_A_DAY)
        note += (
            f" PyPI lets an account create {_NEW_PROJECTS_A_DAY} projects a day, so "
            f"{len(projects)} new add-ons take {counted(days, 'day')}. If it answers 429, run the "
            "same commands again the next day. It accepts the files that it already has, and "
            "users see nothing until the hosts are up."
        )
    return note


def _limit_warnings(addons: Sequence[DeviceWheel]) -> Iterator[str]:
    if over := list(dict.fromkeys(wheel.project for wheel in addons if wheel.size > PYPI_LIMIT)):
        yield (
            f"wheels of {listed(over)} are over the {human(PYPI_LIMIT)} that PyPI gives a new "
            "project, whatever the host's limit is; --device-max-size pypi cuts them into parts"
        )
