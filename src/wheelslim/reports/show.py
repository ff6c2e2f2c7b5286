"""The report of `show`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from wheelslim.reports.base import Gap, GpuStanding, Report
from wheelslim.reports.verdicts import PackageVerdicts

# What a suggestion costs, in order from the least harmful to the most.
Harm = Literal["none", "split", "driver", "debugging", "speed", "gpu"]
Topic = Literal["targets", "device_debug", "compression", "host_debug"]
SumKind = Literal["package", "folder", "extension", "target"]


@dataclass(frozen=True)
class BuildChange:
    """A possible change to the build's flags, and whether it would make the wheel smaller."""

    topic: Topic
    change: str
    helps: bool
    note: str  # what the change costs, or why it would not help
    saving: int  # an estimate, in zipped bytes
    members: tuple[str, ...]
    # How to make the change with each build tool.
    cmake: str | None
    pytorch: str | None
    nvcc: str | None

    @classmethod
    def unhelpful(
        cls, topic: Topic, change: str, why: str, members: tuple[str, ...]
    ) -> BuildChange:
        """Return a change that would not help, and so has no saving and no instructions."""
        return cls(topic, change, False, why, 0, members, cmake=None, pytorch=None, nvcc=None)


@dataclass(frozen=True)
class UnreachableCode:
    """Code that no GPU would load: the slices of one target in one library."""

    member: str
    target: str
    slices: int
    zipped: int
    cause: Literal["shadowed", "linked", "no_gpu"]
    shadowed_by: tuple[str, ...]  # the targets that the GPUs load instead


@dataclass(frozen=True)
class SpareMembers:
    """Content that the wheel may not need: whole files, or fatbins that are repeated in files."""

    kind: Literal[
        "copies", "debug_files", "static_archives", "nvidia_library", "driver", "repeated_fatbins"
    ]
    members: tuple[str, ...]
    saving: int
    change: str  # what to do about them
    cost: str  # what would be lost


@dataclass(frozen=True)
class Kernel:
    """One kernel, with its size summed over all the targets that it is compiled for."""

    name: str
    mangled: str
    template: str
    size: int  # of its code for all targets, before compression
    zipped: int  # its estimated share of the zipped slices that hold it
    targets: tuple[str, ...]


@dataclass(frozen=True)
class Template:
    """A C++ kernel template, with the number and total size of its instantiations."""

    name: str
    instantiations: int
    size: int
    zipped: int


@dataclass(frozen=True)
class Duplicate:
    """A kernel that was compiled into several object files of one library."""

    name: str
    member: str
    copies: int
    wasted: int  # bytes of code, before compression, in all copies but one
    wasted_zipped: int


@dataclass(frozen=True)
class KernelTable:
    """The lists of `show --kernels`: kernels, templates and duplicated kernels, largest first."""

    kernels: tuple[Kernel, ...]
    templates: tuple[Template, ...]
    duplicates: tuple[Duplicate, ...]


@dataclass(frozen=True)
class Part:
    """The total size of one kind of content, such as host code, debug info or sm_90 code."""

    kind: str
    target: str | None
    zipped: int
    installed: int
    estimated: bool  # `zipped` is an estimate, and for device debug info so is `installed`


@dataclass(frozen=True)
class MemberSize:
    """The zipped and the installed size of one file of the input."""

    member: str
    zipped: int
    installed: int


@dataclass(frozen=True)
class MemberSum:
    """The total size of a group of files.

    Files are grouped by package, by folder, by extension, or by the GPU target in their names.
    """

    kind: SumKind
    name: str
    members: int
    zipped: int
    installed: int


@dataclass(frozen=True)
class CodecUse:
    """How much GPU code is stored with one codec, such as LZ4."""

    codec: str
    slices: int
    stored: int  # bytes as compressed
    content: int  # bytes after decompression


@dataclass(frozen=True)
class TargetCost:
    """The size of all the GPU code for one target, and what dropping it would save."""

    target: str
    slices: int
    zipped: int
    installed: int
    saving: int | None  # what --drop-arch saves beyond a default repair; None if not estimated


@dataclass(frozen=True)
class Suggestion:
    """A command to run, how much space it would save, and its drawbacks."""

    command: str
    saving: int
    size: int  # the estimated size after the command
    costs: tuple[str, ...]
    harm: Harm
    # For --drop-arch: the share of the dropped code that is identical to an older target's.
    identical_share: float


@dataclass(frozen=True)
class LibraryFacts:
    """One library of the input, with its fatbins and the GPUs that can run it."""

    member: str
    duplicates: tuple[str, ...]  # other members with identical content
    fatbins: int
    driver: int | None
    loaded_span: int  # the bytes of address space that the loaded library spans
    fatbin_bytes: int
    gpus: tuple[GpuStanding, ...]  # how well each GPU can run this library alone
    alternatives: tuple[str, ...]  # libraries that the package seems to load instead of this one


@dataclass(frozen=True)
class Tile:
    """A rectangle of the treemap, such as a library or a target, with the tiles inside it."""

    name: str
    kind: str
    zipped: int
    tiles: tuple[Tile, ...]


@dataclass(frozen=True)
class UnmanagedCount:
    """GPU code outside fatbins: the number and size of the objects for one target in one file."""

    member: str
    place: str  # where the code is, such as "embedded", "archive" or "file"
    target: str
    count: int
    installed: int


@dataclass(frozen=True)
class ShowReport(Report):
    """The result of `show`: what takes up an input's size, which GPUs run it, and advice."""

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
    tiles: tuple[Tile, ...]  # filled only for --html
    device_files: tuple[str, ...]  # for a host wheel: the add-ons whose GPU code was read
    packages: tuple[PackageVerdicts, ...]
    sums: tuple[MemberSum, ...]
    unread: tuple[str, ...]  # the warnings about what was not read
    on_disk: bool  # the input is a folder, so `size` and every `zipped` are bytes on disk
