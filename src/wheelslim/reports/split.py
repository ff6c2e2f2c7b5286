"""The report of `split`.

By default, a split gives host wheels and add-ons. A host wheel is what remains of an input, and
an add-on is a new project that holds the code for one group of GPUs.
"""

from __future__ import annotations

from dataclasses import dataclass

from wheelslim.reports.base import GpuChange, Report
from wheelslim.reports.repair import RepairReport


@dataclass(frozen=True)
class Variant:
    """A wheel that `split` made from an input, other than an add-on.

    With --naming addons, it is a host wheel. Otherwise it is a complete wheel for one group of
    GPUs.
    """

    label: str | None  # None for the fallback of --naming variant, and for host wheels
    gpus: tuple[str, ...]  # the ids of the GPUs that the wheel is meant for
    report: RepairReport


@dataclass(frozen=True)
class DeviceWheel:
    """One wheel of an add-on."""

    output: str
    project: str
    version: str
    extra: str | None  # an extra that installs this add-on
    size: int
    installed: int
    sha256: str | None


@dataclass(frozen=True)
class Install:
    """One install command for one host wheel: what it downloads, and which GPUs then work."""

    command: str
    extra: str | None
    host: str
    device_wheels: tuple[str, ...]
    download: int
    gpus: tuple[GpuChange, ...]


@dataclass(frozen=True)
class KeptInHost:
    """GPU code that could not move to an add-on, and so stays in a host wheel for all users."""

    host: str
    member: str
    installed: int
    reason: str


@dataclass(frozen=True)
class Storage:
    """How much storage a release uses on the package index, for one of the release's projects."""

    project: str
    size: int
    releases_that_fit: int  # in the 10 GiB that PyPI gives a project


@dataclass(frozen=True)
class Release:
    """The add-ons that a split produced, and how to install and upload the whole release."""

    projects: tuple[str, ...]  # the add-ons' project names, which the publisher must own
    device_wheels: tuple[DeviceWheel, ...]
    installs: tuple[Install, ...]
    kept_in_host: tuple[KeptInHost, ...]
    upload_order: tuple[str, ...]
    upload_commands: tuple[str, ...]  # to be run one after another
    storage: tuple[Storage, ...]
    unsplit_size: int  # the total size of the input wheels


@dataclass(frozen=True)
class SplitReport(Report):
    """The result of `split`: the wheels that it wrote, and how to publish them."""

    wheel: str
    naming: str
    dry_run: bool
    variants: tuple[Variant, ...]
    index: str | None  # for --naming variant: the path of the JSON file that lists the variants
    left_out: tuple[str, ...]  # GPUs that ran the input, but can run none of the new wheels
    note: str  # advice on publishing
    warnings: tuple[str, ...]
    release: Release | None  # None unless the naming is addons
