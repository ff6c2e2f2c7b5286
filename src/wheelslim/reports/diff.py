"""The report of `diff`."""

from __future__ import annotations

from dataclasses import dataclass

from wheelslim.reports.base import GpuChange, Report


@dataclass(frozen=True)
class Change:
    """A member, target or kernel template that differs between two inputs."""

    name: str
    zipped_before: int
    zipped_after: int
    size_before: int
    size_after: int
    count_before: int
    count_after: int


@dataclass(frozen=True)
class CodecChange:
    """Targets whose slices are compressed in another way."""

    before: tuple[str, ...]
    after: tuple[str, ...]
    targets: tuple[str, ...]


@dataclass(frozen=True)
class DiffReport(Report):
    """What differs between two inputs."""

    old: str
    new: str
    size_before: int
    size_after: int
    installed_before: int
    installed_after: int
    members: tuple[Change, ...]
    targets: tuple[Change, ...]
    templates: tuple[Change, ...]
    gpus: tuple[GpuChange, ...]
    codecs: tuple[CodecChange, ...]
