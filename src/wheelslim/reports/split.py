"""The report of `split`."""

from __future__ import annotations

from dataclasses import dataclass

from wheelslim.reports.base import Report
from wheelslim.reports.repair import RepairReport


@dataclass(frozen=True)
class Variant:
    """One wheel of a split."""

    label: str | None  # None for the fallback of --naming variant
    gpus: tuple[str, ...]
    report: RepairReport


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
