"""The report of `split`."""

from __future__ import annotations

from dataclasses import dataclass

from wheelslim.reports.base import GpuChange, Report
from wheelslim.reports.repair import RepairReport


@dataclass(frozen=True)
class Variant:
    """One wheel of a split."""

    label: str | None  # None for the fallback of --naming variant, and for host wheels
    gpus: tuple[str, ...]
    report: RepairReport


@dataclass(frozen=True)
class DeviceWheel:
    """One wheel of an add-on."""

    output: str
    project: str
    version: str
    extra: str | None  # one that installs it
    size: int
    installed: int
    sha256: str | None


@dataclass(frozen=True)
class Install:
    """What one install command gets, where the installer picks this host wheel."""

    command: str
    extra: str | None
    host: str
    device_wheels: tuple[str, ...]
    download: int
    gpus: tuple[GpuChange, ...]


@dataclass(frozen=True)
class KeptInHost:
    """Device code that could not leave a host wheel, so that everybody downloads it."""

    host: str
    member: str
    installed: int
    reason: str


@dataclass(frozen=True)
class Storage:
    """What a release takes of one project's room on the index."""

    project: str
    size: int
    releases_that_fit: int  # in the 10 GiB that PyPI gives a project


@dataclass(frozen=True)
class Release:
    """The result of a split into add-ons, beside the host wheels."""

    projects: tuple[str, ...]  # the new names, which have to be owned on the index
    device_wheels: tuple[DeviceWheel, ...]
    installs: tuple[Install, ...]
    kept_in_host: tuple[KeptInHost, ...]
    upload_order: tuple[str, ...]
    upload_commands: tuple[str, ...]  # that keep this order, if each waits for the one before
    storage: tuple[Storage, ...]
    unsplit_size: int  # of the wheels that were given


@dataclass(frozen=True)
class SplitReport(Report):
    """The wheels that one was split into."""

    wheel: str
    naming: str
    dry_run: bool
    variants: tuple[Variant, ...]
    index: str | None
    left_out: tuple[str, ...]
    note: str
    warnings: tuple[str, ...]
    release: Release | None
