"""A wheel as an output: edited libraries, with the other members of the wheel that they were in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from wheelslim.options.model import LEVELS, SlimmingOptions
from wheelslim.packages.base import Content, Destination, Edits, NewFile, PackedFiles
from wheelslim.packages.wheel import record
from wheelslim.packages.wheel.archive import Member
from wheelslim.packages.wheel.deflater import STRONGEST, Deflater
from wheelslim.packages.wheel.identity import Identity
from wheelslim.packages.wheel.metadata import naming_faults
from wheelslim.packages.wheel.pypi_rules import pypi_refusals
from wheelslim.packages.wheel.source import WheelSource
from wheelslim.packages.wheel.zip_writer import (
    padded_against_bomb_rule,
    source_date,
    with_content,
    zip_pieces,
)
from wheelslim.submission import FileKind
from wheelslim.support import pypi_zip
from wheelslim.support.sizes import is_for_pypi
from wheelslim.support.spans import Span, total_size
from wheelslim.support.wording import listed
from wheelslim.support.workspace import Workspace

_NAMED_IN_A_WARNING = 20


class WheelDestination(Destination):
    """The wheel at `path`: one like `source`, under its name or a new `identity`."""

    source: WheelSource

    def __init__(
        self,
        source: WheelSource,
        path: Path,
        slimming: SlimmingOptions,
        deflater: Deflater,
        identity: Identity | None = None,
        supersedes: Path | None = None,  # a wheel that goes when this one appears
    ) -> None:
        self.source, self._archive, self._path = source, source.archive, path
        self._slimming, self._deflater = slimming, deflater
        self._identity = identity or Identity(source.location.name)
        self._removals = [NewFile(supersedes, FileKind.WHEEL, None)] if supersedes else []
        self._date_time = source_date()
        self._unpacked: dict[str, Span] = {}

    def pack(self, edits: Edits, workspace: Workspace) -> PackedFiles:
        source, identity = self.source, self._identity
        audit = source.record_audit(edits.digests)
        is_stale = bool(audit.problems or audit.untidy)
        written = {name: Content.of(data) for name, data in identity.contents.items()}
        if edits.contents or written or is_stale or edits.removed:
            new_record, members = workspace.workers.together(
                lambda: self._new_record(edits, written, workspace),
                lambda: self._members(edits, written, workspace),
            )
            # The signatures of the old RECORD go with it.
            members = {name: new for name, new in members.items() if name not in source.records}
            members[self._archive.record_name] = new_record
            changed = True
        else:
            members = self._members(edits, written, workspace)
            changed = members != self._archive.members or self._has_faulty_zip
        members = {old: replace(new, name=identity.path(old)) for old, new in members.items()}
        if changed and not pypi_zip.bomb_shortfall(source.size, source.installed_size):
            members = padded_against_bomb_rule(members)
        pieces = zip_pieces(members.values(), self._date_time) if changed else [self._archive.data]
        size = total_size(pieces)
        package = PackedFiles(
            self._path,
            (NewFile(self._path, FileKind.WHEEL, pieces), *self._removals),
            size,
            sum(member.size for member in members.values()),
            {name: len(member.data) for name, member in members.items()},
            changed,
            may_grow=size > source.size and (is_stale or bool(written) or self._has_faulty_zip),
        )
        return package._replace(warnings=tuple(self._warnings(package, audit)))

    @cached_property
    def _has_faulty_zip(self) -> bool:
        """Whether the input's zip has to be written anew for installers or PyPI to take it."""
        archive = self._archive
        return not archive.names_are_flagged or bool(pypi_zip.zip_violations(archive.data))

    def _members(
        self, edits: Edits, written: Mapping[str, Content], workspace: Workspace
    ) -> dict[str, Member]:
        """The entries, by their names in the input."""
        members = {n: old for n, old in self._archive.members.items() if n not in edits.removed}
        contents = {**edits.contents, **written}
        repacked = {
            name: Content(self._unpack(name, workspace), edits.digests.get(name, b""), member.crc)
            for name, member in members.items()
            if name not in contents
            if not member.pypi_takes_method
            or (edits.effort == "max" and member.size and not self._slimming.excludes(name))
        }
        level = LEVELS[edits.effort].deflate
        streams = self._deflater.deflate([*contents.values(), *repacked.values()], level, workspace)
        # The input may have been zipped harder than this effort would.
        for stronger in sorted(other.deflate for other in LEVELS.values() if other.deflate > level):
            beaten = (
                c for n, c in edits.contents.items() if len(streams[c]) > len(members[n].data)
            )
            streams |= self._deflater.deflate(beaten, stronger, workspace)
        for name, content in repacked.items():
            old, new = members[name], with_content(members[name], content, streams[content])
            if len(new.data) < len(old.data) or not old.pypi_takes_method:
                members[name] = new
        for name, content in contents.items():
            members[name] = with_content(self._entry(name), content, streams[content])
        return members

    def _entry(self, name: str) -> Member:
        return self._archive.members.get(name) or self._archive.new_member(name)

    def _unpack(self, name: str, workspace: Workspace) -> Span:
        if name not in self._unpacked:
            self._unpacked[name] = workspace.scratch.write(self.source.chunks(name))
        return self._unpacked[name]

    def _new_record(
        self, edits: Edits, written: Mapping[str, Content], workspace: Workspace
    ) -> Member:
        """Return the entry of a RECORD that lists the members as they will be."""
        name, path = self._archive.record_name, self._identity.path
        files = {
            old: (edits.digests[old], member.size)
            for old, member in self._archive.members.items()
            if not member.is_directory and old not in edits.removed
        }
        for old, new in {**edits.contents, **written}.items():
            files[old] = new.digest, len(new.data)
        rows = [(path(old), *file) for old, file in files.items() if old not in self.source.records]
        content = Content.of(record.write_record(path(name), rows))
        stream = self._deflater.deflate([content], STRONGEST, workspace)[content]
        return with_content(self._entry(name), content, stream)

    def _warnings(self, package: PackedFiles, audit: record.Audit) -> Iterator[str]:
        if problems := [f"{name} {problem}" for name, problem in audit.problems.items()]:
            named = listed(problems, _NAMED_IN_A_WARNING, "; ")
            yield f"RECORD was wrong, and is rewritten: {named}"
        for name in record.signatures(self._archive.dist_info):
            if name in self.source.files and name not in package.stored_sizes:
                yield f"{name} was dropped, since it signs the old RECORD"
        # A new name or version replaces whatever was wrong with the old one.
        for member, fault in () if self._identity.folders else naming_faults(self._archive):
            yield f"PyPI will refuse this wheel, as it would the input: {member}: {fault}"
        if is_for_pypi(self._slimming.max_size):
            name = self._archive.metadata_name
            metadata = self._identity.contents.get(name) or self._archive.read(name)
            for reason in pypi_refusals(self._archive, self._identity.file_name, metadata):
                yield f"PyPI will refuse this wheel: {reason}"
        if pypi_zip.bomb_shortfall(package.size, package.installed_size):
            yield "PyPI will take this wheel for a zip bomb, as it would the input"
        if (growth := package.size - self.source.size) > 0 and not self._identity.contents:
            yield f"mending the wheel made it {growth:,} bytes larger"
