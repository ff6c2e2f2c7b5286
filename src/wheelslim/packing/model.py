"""What the build stage is given, and what it gives back."""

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
from wheelslim.packages.base import Content, Destination, PackedFiles, Source
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.plan.groups import GpuGroup
from wheelslim.plan.model import LibraryPlan, Plan
from wheelslim.submission import Input, StagedFile, Submission


@dataclass(frozen=True)
class Rewritten:
    """A library that was written anew."""

    content: Content
    outcome: EditOutcome
    codecs: Mapping[Slice, Codec]  # of the slices in the containers that changed


@dataclass(frozen=True, eq=False)
class BuiltLibrary:
    """One library's plan, carried out."""

    plan: LibraryPlan
    encoded: Mapping[tuple[Slice, ...], Encoded]  # by the slices that are compressed together
    rewritten: Rewritten | None = None  # None if nothing changed

    @cached_property
    def code(self) -> DeviceCode:
        """Its device code as it now is."""
        return self.plan.after.recoded(self.rewritten.codecs if self.rewritten else {})


@dataclass(frozen=True, eq=False)
class Build:
    """A plan, carried out for the libraries of one unit."""

    plan: Plan  # as it was ordered, with the libraries that failed marked as left alone
    libraries: tuple[BuiltLibrary, ...]

    @cached_property
    def rewritten(self) -> Mapping[LibraryPlan, Rewritten]:
        """The libraries that changed."""
        return {built.plan: built.rewritten for built in self.libraries if built.rewritten}

    @cached_property
    def coverage(self) -> Coverage:
        """How the result serves each GPU."""
        inventory = self.plan.without(self.plan.removals.names).inventory
        return Coverage.of(inventory, (built.code for built in self.libraries))


class BuildRequest(NamedTuple):
    """One output to make."""

    plan: Plan
    destination: Destination
    members: frozenset[str]  # the part of the source that it covers

    @classmethod
    def for_whole(cls, plan: Plan, destination: Destination) -> BuildRequest:
        """The order for all of a source at once."""
        return cls(plan, destination, frozenset(destination.source.files))


@dataclass(frozen=True, eq=False)
class Output:
    """A build, and the package that holds it."""

    build: Build
    packed: PackedFiles
    savings: Mapping[str, int] = field(default_factory=dict)  # bytes that each step saved
    sha256: str | None = None  # of its file
    verdicts: BeforeAndAfter | None = None  # with those of the units before it
    group: GpuGroup | None = None  # the GPUs that it is for, if it is one wheel of a split

    @property
    def plan(self) -> Plan:
        """The plan that it was built by."""
        return self.build.plan

    @property
    def source(self) -> Source:
        """What it was made from."""
        return self.plan.inventory.source

    def submission(self, files: Sequence[StagedFile]) -> Submission:
        """All that the verifier is told of this output, whose files are staged as `files`."""
        source, libraries = self.source, self.plan.inventory.libraries
        unpacked = {name: library.data for library in libraries for name in library.names}
        wheel = source.archive.data if isinstance(source, WheelSource) else None
        given = Input(source.path, source.location, source.files.keys(), wheel, unpacked)
        plans = (built.plan for built in self.build.libraries)
        examined = (
            name for p in plans if p.may_change and p.library.containers for name in p.names
        )
        group = self.group.arch if self.group else None
        edited = {
            name: new.content.data
            for plan, new in self.build.rewritten.items()
            for name in plan.names
        }
        return Submission(given, files, frozenset(examined), group, edited)
