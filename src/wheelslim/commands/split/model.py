"""The wheels that a split into add-ons has built, with the facts that its report needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wheelslim.coverage.coverage import Coverage
from wheelslim.packages.base import PackedFiles
from wheelslim.packages.wheel.addons import AddonProjects
from wheelslim.packing.model import Output
from wheelslim.reports.split import (
    DeviceWheel,
    KeptInHost,
)


class Selection(NamedTuple):
    """The add-on wheels that get installed with one host wheel, for one extra or for none."""

    extra: str | None  # None for an install without extras
    wheels: Sequence[PackedFiles]
    coverage: Coverage  # how each GPU is served by the host and these wheels together


@dataclass(frozen=True, eq=False, kw_only=True)
class HostOutput(Output):
    """A finished host wheel."""

    projects: AddonProjects
    selections: Sequence[Selection]  # one without extras, and one for each extra
    kept: Sequence[KeptInHost]  # the GPU code that did not move to an add-on
    pypi_refusals: Sequence[str]  # each reason why PyPI would refuse this wheel


@dataclass(frozen=True, eq=False, kw_only=True)
class AddonOutput(Output):
    """A finished wheel of an add-on."""

    row: DeviceWheel  # its entry in the report

    @classmethod
    def of(cls, host: Output, wheel: PackedFiles, project: str, extra: str) -> AddonOutput:
        """Return the output for an add-on `wheel`, which holds GPU code moved out of `host`.

        `extra` is an extra of the host wheel that installs this add-on.
        """
        row = DeviceWheel(
            output=str(wheel.path),
            project=project,
            version=wheel.path.name.split("-")[1],
            extra=extra,
            size=wheel.size,
            installed=wheel.installed_size,
            sha256=wheel.sha256(),
        )
        return cls(host.build, wheel, row=row)
