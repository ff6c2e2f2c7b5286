"""The report of `show`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from wheelslim.reports.base import Gap, GpuStanding, Report
from wheelslim.reports.verdicts import PackageVerdicts

# What a suggestion costs, the least first.
Harm = Literal["none", "split", "driver", "debugging", "speed", "gpu"]
Topic = Literal["targets", "device_debug", "compression", "host_debug"]
SumKind = Literal["package", "folder", "extension", "target"]


@dataclass(frozen=True)
class BuildChange:
    """A change that makes the next build smaller, or one that would not."""

    topic: Topic
    change: str
    helps: bool
    note: str  # what it costs; or if it does not help, why
    saving: int  # zipped, and an estimate
    members: tuple[str, ...]
    cmake: str | None
    pytorch: str | None
    nvcc: str | None

    @classmethod
    def in_vain(cls, topic: Topic, change: str, why: str, members: tuple[str, ...]) -> BuildChange:
        """Return a change that would not help, and so has no saving and no instructions."""
        return cls(topic, change, False, why, 0, members, cmake=None, pytorch=None, nvcc=None)


@dataclass(frozen=True)
class UnreachableCode:
    """The slices of one target in one library that no GPU would load."""

    member: str
    target: str
    slices: int
    zipped: int
    cause: Literal["shadowed", "linked", "no_gpu"]
    shadowed_by: tuple[str, ...]  # what its GPUs load instead


@dataclass(frozen=True)
class SpareMembers:
    """Members, or repeats in them, that the wheel may not need."""

    kind: Literal[
        "copies", "debug_files", "static_archives", "nvidia_library", "driver", "repeated_fatbins"
    ]
    members: tuple[str, ...]
    saving: int
    change: str
    cost: str


@dataclass(frozen=True)
class Kernel:
    """One kernel, over all its targets."""

    name: str
    mangled: str
    template: str
    size: int  # of its code for all targets, before compression
    zipped: int  # its share of the slices that hold it
    targets: tuple[str, ...]


@dataclass(frozen=True)
class Template:
    """The kernels that one template gave."""

    name: str
    instantiations: int
    size: int
    zipped: int


@dataclass(frozen=True)
class Duplicate:
    """A kernel that several objects of a library repeat."""

    name: str
    member: str
    copies: int
    wasted: int  # bytes of code, before compression, in all copies but one
    wasted_zipped: int


@dataclass(frozen=True)
class KernelTable:
    """Kernels by size, by template, and by how often they are repeated."""

    kernels: tuple[Kernel, ...]
    templates: tuple[Template, ...]
    duplicates: tuple[Duplicate, ...]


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
class MemberSum:
    """Members of one package, folder or extension, or with one target in their names."""

    kind: SumKind
    name: str
    members: int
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
    harm: Harm
    identical_share: float  # of the dropped code; its GPUs fall back to the same instructions


@dataclass(frozen=True)
class LibraryFacts:
    """One library of the input."""

    member: str
    duplicates: tuple[str, ...]
    fatbins: int
    driver: int | None
    loaded_span: int
    fatbin_bytes: int
    gpus: tuple[GpuStanding, ...]  # by this library alone
    alternatives: tuple[str, ...]  # libraries that seem to be loaded in its place


@dataclass(frozen=True)
class Tile:
    """A library, a target or a kernel template, with the tiles that it is made of."""

    name: str
    kind: str
    zipped: int
    tiles: tuple[Tile, ...]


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
    unmanaged: tuple[UnmanagedCount, ...]
    unreachable: tuple[UnreachableCode, ...]
    spare_members: tuple[SpareMembers, ...]
    build_changes: tuple[BuildChange, ...]
    tiles: tuple[Tile, ...]  # only for --html
    device_files: tuple[str, ...]  # beside a host, from which its device code was read
    packages: tuple[PackageVerdicts, ...]
    sums: tuple[MemberSum, ...]
    unread: tuple[str, ...]  # the warnings about what was not read
    on_disk: bool  # it is a folder, so `size` and every `zipped` are bytes on disk
