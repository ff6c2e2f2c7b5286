"""The report of `diff`."""

from __future__ import annotations

from dataclasses import dataclass

from wheelslim.reports.base import GpuChange, Report


@dataclass(frozen=True)
class Change:
    """The old and new sizes of a file, target or kernel template that changed."""

    name: str
    zipped_before: int
    zipped_after: int
    size_before: int
    size_after: int
    count_before: int  # of files, slices or instantiations
    count_after: int


@dataclass(frozen=True)
class CodecChange:
    """A change of compression between two builds, such as LZ4 to zstd, and the targets affected."""

    before: tuple[str, ...]
    after: tuple[str, ...]
    targets: tuple[str, ...]


@dataclass(frozen=True)
class DiffReport(Report):
    """The result of `diff`: how sizes and GPU support differ between two builds."""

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
