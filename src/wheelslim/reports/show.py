"""The report of `show`."""

from __future__ import annotations

from dataclasses import dataclass

from wheelslim.reports.advice import BuildChange, Harm, SpareMembers, UnreachableCode
from wheelslim.reports.base import Report
from wheelslim.reports.gpus import Gap, GpuStanding
from wheelslim.reports.kernels import KernelTable


@dataclass(frozen=True)
class Part:
    """The bytes of one kind, or of one target."""

    kind: str
    target: str | None
    zipped: int
    installed: int
    estimated: bool  # whether `zipped` is; for device debug info, `installed` too


@dataclass(frozen=True)
class MemberSize:
    """The size of one member."""

    member: str
    zipped: int
    installed: int


@dataclass(frozen=True)
class CodecUse:
    """The slices in one codec."""

    codec: str
    slices: int
    stored: int
    content: int


@dataclass(frozen=True)
class TargetCost:
    """The slices of one target."""

    target: str
    slices: int
    zipped: int
    installed: int
    saving: int | None  # of --drop-arch, beyond what a plain repair saves


@dataclass(frozen=True)
class Suggestion:
    """A command to run, what it would save, and what it would cost."""

    command: str
    saving: int
    size: int
    costs: tuple[str, ...]
    harm: Harm = "none"


@dataclass(frozen=True)
class LibraryFacts:
    """One library of the input."""

    member: str
    duplicates: tuple[str, ...]
    fatbins: int
    driver: int | None
    loaded_span: int
    fatbin_bytes: int
    gpus: tuple[GpuStanding, ...] = ()  # by this library alone
    alternatives: tuple[str, ...] = ()  # libraries that seem to be loaded in its place


@dataclass(frozen=True)
class Tile:
    """A library, a target or a kernel template, with the tiles that it is made of."""

    name: str
    kind: str
    zipped: int
    tiles: tuple[Tile, ...] = ()


@dataclass(frozen=True)
class UnmanagedCount:
    """Code objects outside fatbins, of one target in one member."""

    member: str
    place: str
    target: str
    count: int
    installed: int


@dataclass(frozen=True)
class ShowReport(Report):
    """Where an input's bytes are, who can run it, and what to do next."""

    wheel: str
    size: int
    installed: int
    limit: int
    parts: tuple[Part, ...]
    members: tuple[MemberSize, ...]
    targets: tuple[TargetCost, ...]
    libraries: tuple[LibraryFacts, ...]
    gpus: tuple[GpuStanding, ...]
    gaps: tuple[Gap, ...]
    compression: tuple[CodecUse, ...]
    suggestions: tuple[Suggestion, ...]
    kernels: KernelTable | None
    warnings: tuple[str, ...]
    unmanaged: tuple[UnmanagedCount, ...] = ()
    unreachable: tuple[UnreachableCode, ...] = ()
    spare_members: tuple[SpareMembers, ...] = ()
    build_changes: tuple[BuildChange, ...] = ()
    tiles: tuple[Tile, ...] = ()  # only for --html
    device_files: tuple[str, ...] = ()  # beside a host, from which its device code was read
