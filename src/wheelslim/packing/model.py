"""What the build stage gives back, and the interface to where it goes."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from zlib_ng import zlib_ng

from wheelslim.coverage.coverage import Coverage
from wheelslim.coverage.device_code import DeviceCode
from wheelslim.formats.codecs import Codec
from wheelslim.formats.containers import Encoded, Slice
from wheelslim.formats.host import Outcome
from wheelslim.options.model import Effort
from wheelslim.plan.model import LibraryPlan, Plan, Setbacks
from wheelslim.plan.removals import removals, without
from wheelslim.support.spans import Piece, Span, total_size


class SetbackError(Exception):
    """Some libraries cannot be built as planned. A plan that leaves them alone can."""

    def __init__(self, setbacks: Setbacks) -> None:
        super().__init__(setbacks)
        self.setbacks = setbacks


@dataclass(frozen=True)
class Content:
    """A file's new bytes, with their SHA-256 digest and CRC."""

    data: Span
    digest: bytes
    crc: int

    @classmethod
    def of(cls, data: Span) -> Content:
        """Hash these bytes."""
        digest, crc = hashlib.sha256(), 0
        for chunk in data.chunks():
            digest.update(chunk)
            crc = zlib_ng.crc32(chunk, crc)
        return cls(data, digest.digest(), crc)


@dataclass(frozen=True)
class Rewritten:
    """A library that was written anew."""

    content: Content
    outcome: Outcome
    codecs: Mapping[Slice, Codec]  # of the slices in the containers that changed


@dataclass(frozen=True, eq=False)
class BuiltLibrary:
    """One library's plan, carried out."""

    plan: LibraryPlan
    encoded: Mapping[tuple[Slice, ...], Encoded]  # by batch; empty if it was left alone
    rewritten: Rewritten | None = None  # None if nothing changed

    @cached_property
    def code(self) -> DeviceCode:
        """Its device code as it now is."""
        return self.plan.after.recoded(self.rewritten.codecs if self.rewritten else {})


@dataclass(frozen=True, eq=False)
class Build:
    """A plan, carried out."""

    plan: Plan
    libraries: tuple[BuiltLibrary, ...]

    @cached_property
    def rewritten(self) -> Mapping[LibraryPlan, Rewritten]:
        """The libraries that changed."""
        return {built.plan: built.rewritten for built in self.libraries if built.rewritten}

    @cached_property
    def coverage(self) -> Coverage:
        """How the result serves each GPU."""
        rest = without(self.plan, removals(self.plan).names)
        staying = set(rest.libraries)
        return Coverage.of(rest.inventory, (b.code for b in self.libraries if b.plan in staying))

    def discarding(self, removed: frozenset[str]) -> Build:
        """The same, without the edits of libraries whose every copy is removed."""
        libraries = tuple(
            BuiltLibrary(built.plan, {}) if removed.issuperset(built.plan.names) else built
            for built in self.libraries
        )
        return Build(self.plan, libraries) if removed else self


@dataclass(frozen=True, eq=False)
class Package:
    """A finished output, as pieces that have yet to be written to a file."""

    build: Build
    file_name: str
    pieces: tuple[Piece, ...]
    installed_size: int
    stored_sizes: Mapping[str, int]  # by the names in the input; a removed member's old size
    written: Mapping[str, bytes]  # members other than libraries that were added or replaced
    changed: bool
    warnings: tuple[str, ...]
    removed: frozenset[str] = frozenset()  # members of the input that it lacks

    @property
    def plan(self) -> Plan:
        """The plan that it was built by."""
        return self.build.plan

    @cached_property
    def size(self) -> int:
        """The size of its file."""
        return total_size(self.pieces)


class Destination(ABC):
    """Where edited libraries go. It knows what their bytes cost there."""

    @abstractmethod
    def growth(
        self, libraries: Mapping[LibraryPlan, Content], effort: Effort
    ) -> Mapping[LibraryPlan, int]:
        """By how many bytes each library's new content costs more than its old one."""

    @abstractmethod
    def pack(self, build: Build) -> Package:
        """Put the built libraries together with the rest of the input. May raise `SetbackError`."""
