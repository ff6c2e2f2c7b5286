"""The data of the build stage: a `BuildRequest` goes in, and an `Output` comes out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.coverage.verdicts import BeforeAndAfter
from wheelslim.formats.binary import EditOutcome
from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import Encoded, Slice
from wheelslim.options.model import Effort
from wheelslim.packages.base import Content, Destination, PackedFiles, Source
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.plan.groups import GpuGroup
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.submission import Input, StagedFile, Submission


@dataclass(frozen=True)
class Rewritten:
    """The new bytes of an edited library, and what the edit did."""

    content: Content
    outcome: EditOutcome
    codecs: Mapping[Slice, Codec]  # the new codec of each slice in the containers that changed


@dataclass(frozen=True, eq=False)
class BuiltLibrary:
    """The result of building one library: its encoded slices, and the new file if it changed."""

    plan: LibraryPlan
    effort: Effort  # lower than the plan's if recompressing made the library larger
    encoded: Mapping[tuple[Slice, ...], Encoded]  # by each group of slices compressed together
    rewritten: Rewritten | None = None  # None if nothing changed, or if it was only encoded

    @cached_property
    def code(self) -> DeviceCode:
        """The library's GPU code after the edit: the kept slices, in their new codecs."""
        return self.plan.after.recoded(self.rewritten.codecs if self.rewritten else {})


@dataclass(frozen=True, eq=False)
class Build:
    """The built libraries of one output, and the plan that was used to build them."""

    plan: Plan  # the requested plan, but with the libraries that failed marked as left alone
    libraries: tuple[BuiltLibrary, ...]

    @cached_property
    def rewritten(self) -> Mapping[LibraryPlan, Rewritten]:
        """The new content of each library that changed."""
        return {built.plan: built.rewritten for built in self.libraries if built.rewritten}

    @cached_property
    def coverage(self) -> Coverage:
        """Which code each GPU loads from the built libraries."""
        inventory = self.plan.without(self.plan.removals.names).inventory
        return Coverage.of(inventory, (built.code for built in self.libraries))


class BuildRequest(NamedTuple):
    """A request to build one output: the plan, where the output goes, and which members it gets."""

    plan: Plan
    destination: Destination
    members: frozenset[str]  # all of a wheel's members, but a folder is built a few at a time

    @classmethod
    def for_whole(cls, plan: Plan, destination: Destination) -> BuildRequest:
        """Return a request to build an output from all the members of the input."""
        return cls(plan, destination, frozenset(destination.source.files))


@dataclass(frozen=True, eq=False)
class Output:
    """A finished wheel, or a set of edited files, that is ready to be verified and published."""

    build: Build
    packed: PackedFiles
    removed: frozenset[str] = frozenset()  # the members of the input that it leaves out
    savings: Mapping[str, int] = field(default_factory=dict)  # the bytes that each step saved
    sha256: str | None = None  # the digest of the output, if it is a single file
    # Which GPUs run the input and the result. For a folder, this includes its earlier outputs.
    verdicts: BeforeAndAfter | None = None
    group: GpuGroup | None = None  # the GPUs that it is for, if it is one whole wheel of a split

    @property
    def plan(self) -> Plan:
        """The plan that was used to build this output."""
        return self.build.plan

    @property
    def source(self) -> Source:
        """The input that this output was made from."""
        return self.plan.inventory.source

    def submission(self, files: Sequence[StagedFile]) -> Submission:
        """Return what the verifier needs to check this output, which has been staged as `files`."""
        source = self.source
        libraries = self.plan.inventory.libraries
        unpacked = {name: library.data for library in libraries for name in library.names}
        wheel = source.archive.data if isinstance(source, WheelSource) else None
        original = Input(source.path, source.location, source.files.keys(), wheel, unpacked)
        examined: set[str] = set()
        edited = {}
        for built in self.build.libraries:
            plan = built.plan
            if plan.may_change and plan.library.containers:
                examined.update(plan.names)
            if built.rewritten:
                edited.update(dict.fromkeys(plan.names, built.rewritten.content.data))
        group = self.group.arch if self.group else None
        return Submission(original, files, frozenset(examined), group, edited)
