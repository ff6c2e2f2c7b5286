"""`WheelDestination`, which packs edited libraries and the input's other members into a wheel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from wheelslim.options.model import LEVELS, Effort, SlimmingOptions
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

_MOST_PROBLEMS_SHOWN = 20  # in the warning about a wrong RECORD


class WheelDestination(Destination):
    """The output wheel at `path`: a copy of `source` with the edits applied.

    `identity` gives the wheel a new name or version. `supersedes` is a wheel to delete when this
    one is published.
    """

    source: WheelSource

    def __init__(
        self,
        source: WheelSource,
        path: Path,
        slimming: SlimmingOptions,
        deflater: Deflater,
        identity: Identity | None = None,
        supersedes: Path | None = None,
    ) -> None:
        self.source = source
        self._archive = source.archive
        self._path = path
        self._slimming = slimming
        self._deflater = deflater
        self._identity = identity or Identity(source.location.name)
        self._removals = [NewFile(supersedes, FileKind.WHEEL, None)] if supersedes else []
        self._date_time = source_date()
        self._unpacked: dict[str, Span] = {}

    def pack(self, edits: Edits, workspace: Workspace) -> PackedFiles:
        source = self.source
        audit = source.record_audit(edits.digests)
        record_is_faulty = bool(audit.problems or audit.untidy)
        metadata = {name: Content.of(data) for name, data in self._identity.contents.items()}
        if edits.contents or edits.removed or metadata or record_is_faulty:
            members = self._members_with_new_record(edits, metadata, workspace)
            changed = True
        else:
            members = self._members(edits, metadata, workspace)
            changed = members != self._archive.members or self._has_faulty_zip
        members = {
            name: replace(member, name=self._identity.path(name))
            for name, member in members.items()
        }

        if changed:
            # Padding is only to keep slimming from turning an acceptable wheel into a "zip bomb".
            if not pypi_zip.bomb_shortfall(source.size, source.installed_size):
                members = padded_against_bomb_rule(members)
            pieces = zip_pieces(members.values(), self._date_time)
        else:
            pieces = [self._archive.data]
        size = total_size(pieces)
        may_grow = size > source.size and (
            record_is_faulty or bool(metadata) or self._has_faulty_zip
        )
        packed = PackedFiles(
            self._path,
            files=(NewFile(self._path, FileKind.WHEEL, pieces), *self._removals),
            size=size,
            installed_size=sum(member.size for member in members.values()),
            stored_sizes={name: len(member.data) for name, member in members.items()},
            changed=changed,
            may_grow=may_grow,
        )
        return packed._replace(warnings=tuple(self._warnings(packed, audit)))

    @cached_property
    def _has_faulty_zip(self) -> bool:
        """Whether the input's zip must be rewritten for installers or PyPI to accept it."""
        archive = self._archive
        return not archive.names_are_flagged or bool(pypi_zip.zip_violations(archive.data))

    def _members_with_new_record(
        self, edits: Edits, metadata: Mapping[str, Content], workspace: Workspace
    ) -> dict[str, Member]:
        """Return the output's zip entries, with a new RECORD in place of the old one."""
        new_record, members = workspace.workers.together(
            lambda: self._new_record(edits, metadata, workspace),
            lambda: self._members(edits, metadata, workspace),
        )
        # This also drops the signatures of the old RECORD, which would no longer be valid.
        kept = {name: member for name, member in members.items() if name not in self.source.records}
        kept[self._archive.record_name] = new_record
        return kept

    def _members(
        self, edits: Edits, metadata: Mapping[str, Content], workspace: Workspace
    ) -> dict[str, Member]:
        """Return the output's compressed zip entries, keyed by each member's name in the input.

        `metadata` holds the files of .dist-info that are added or changed.
        """
        members = {
            name: member
            for name, member in self._archive.members.items()
            if name not in edits.removed
        }
        changed = {**edits.contents, **metadata}
        recompressed = {}
        for name, member in members.items():
            if name not in changed and self._should_recompress(member, edits.effort):
                data = self._unpack(name, workspace)
                recompressed[name] = Content(data, edits.digests.get(name, b""), member.crc)
        streams = self._deflate([*changed.values(), *recompressed.values()], edits, workspace)

        for name, content in recompressed.items():
            old = members[name]
            new = with_content(old, content, streams[content])
            if len(new.data) < len(old.data) or not old.pypi_takes_method:
                members[name] = new
        for name, content in changed.items():
            members[name] = with_content(self._entry(name), content, streams[content])
        return members

    def _should_recompress(self, member: Member, effort: Effort) -> bool:
        """Return whether to deflate a member again, although its content has not changed."""
        if not member.pypi_takes_method:
            return True
        return effort == "max" and member.size > 0 and not self._slimming.excludes(member.name)

    def _deflate(
        self, contents: Sequence[Content], edits: Edits, workspace: Workspace
    ) -> dict[Content, Span]:
        """Return the deflate stream of each of `contents`, at the level that --effort selects.

        The input wheel may have used a stronger level. So if an edited library's stream is larger
        than its stream in the input, each stronger level is tried in turn.
        """
        level = LEVELS[edits.effort].deflate
        streams = self._deflater.deflate(contents, level, workspace)
        stronger_levels = sorted(each.deflate for each in LEVELS.values() if each.deflate > level)
        for stronger in stronger_levels:
            grown = [
                content
                for name, content in edits.contents.items()
                if len(streams[content]) > len(self._archive.members[name].data)
            ]
            streams |= self._deflater.deflate(grown, stronger, workspace)
        return streams

    def _entry(self, name: str) -> Member:
        """Return the input's zip entry with this name, or a new empty entry if there is none."""
        return self._archive.members.get(name) or self._archive.new_member(name)

    def _unpack(self, name: str, workspace: Workspace) -> Span:
        """Return a member's content, which is unpacked into scratch space on first use."""
        if name not in self._unpacked:
            self._unpacked[name] = workspace.scratch.write(self.source.chunks(name))
        return self._unpacked[name]

    def _new_record(
        self, edits: Edits, metadata: Mapping[str, Content], workspace: Workspace
    ) -> Member:
        """Return the zip entry of a RECORD that lists the members of the output."""
        files = {
            name: (edits.digests[name], member.size)
            for name, member in self._archive.members.items()
            if not member.is_directory and name not in edits.removed
        }
        for name, content in {**edits.contents, **metadata}.items():
            files[name] = content.digest, len(content.data)
        rows = [
            (self._identity.path(name), digest, size)
            for name, (digest, size) in files.items()
            if name not in self.source.records
        ]
        record_name = self._archive.record_name
        content = Content.of(record.write_record(self._identity.path(record_name), rows))
        stream = self._deflater.deflate([content], STRONGEST, workspace)[content]
        return with_content(self._entry(record_name), content, stream)

    def _warnings(self, packed: PackedFiles, audit: record.Audit) -> Iterator[str]:
        """Yield warnings about RECORD, dropped signatures, PyPI's rules and a wheel that grew."""
        if audit.problems:
            problems = [f"{name} {problem}" for name, problem in audit.problems.items()]
            shown = listed(problems, _MOST_PROBLEMS_SHOWN, "; ")
            yield f"RECORD was wrong in the input, and has been rewritten: {shown}"
        for name in record.signatures(self._archive.dist_info):
            if name in self.source.files and name not in packed.stored_sizes:
                yield f"the signature {name} was dropped, because the RECORD that it signs changed"
        yield from self._pypi_warnings(packed)
        growth = packed.size - self.source.size
        if growth > 0 and not self._identity.contents:
            yield (
                f"correcting faults in the wheel's packaging made the output {growth:,} bytes "
                "larger than the input"
            )

    def _pypi_warnings(self, packed: PackedFiles) -> Iterator[str]:
        # Renaming a wheel rewrites its name and version everywhere, which corrects these faults.
        if not self._identity.folders:
            for member, fault in naming_faults(self._archive):
                yield f"PyPI will refuse both this wheel and the input: {member}: {fault}"
        if is_for_pypi(self._slimming.max_size):
            name = self._archive.metadata_name
            metadata = self._identity.contents.get(name) or self._archive.read(name)
            for reason in pypi_refusals(self._archive, self._identity.file_name, metadata):
                yield f"PyPI will refuse this wheel: {reason}"
        if pypi_zip.bomb_shortfall(packed.size, packed.installed_size):
            yield (
                "this wheel compresses so well that PyPI will take it for a zip bomb "
                "and refuse it; the input has the same problem"
            )
