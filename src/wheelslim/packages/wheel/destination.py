"""Pack a build into a wheel, with the other members of the wheel that it came from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from wheelslim.inventory.library import Cause, LeftAlone
from wheelslim.options.model import LEVELS, Effort
from wheelslim.packages.base import WheelSource
from wheelslim.packages.wheel import record
from wheelslim.packages.wheel.archive import Member
from wheelslim.packages.wheel.deflater import STRONGEST, Deflater
from wheelslim.packages.wheel.identity import Identity
from wheelslim.packages.wheel.metadata import naming_faults
from wheelslim.packages.wheel.zip_writer import (
    padded_against_bomb_rule,
    source_date,
    with_content,
    zipped,
)
from wheelslim.packing.model import Build, Content, Destination, Package, SetbackError
from wheelslim.plan.model import LibraryPlan
from wheelslim.plan.removals import removals
from wheelslim.support.spans import Span, write_file
from wheelslim.support.workspace import Workspace
from wheelslim.verify.judges import pypi

_NAMED_IN_A_WARNING = 20
_NO_GAIN = LeftAlone(Cause.NO_GAIN, "editing it would make the zipped wheel larger")


class WheelDestination(Destination):
    """A wheel like `source`, under its name or a new `identity`. Bytes cost what they zip to."""

    def __init__(
        self,
        source: WheelSource,
        workspace: Workspace,
        deflater: Deflater,
        identity: Identity | None = None,
    ) -> None:
        self._source, self._archive = source, source.archive
        self._workspace, self._deflater = workspace, deflater
        self._identity = identity or Identity(source.path.name)
        self._date_time = source_date()

    def growth(
        self, libraries: Mapping[LibraryPlan, Content], effort: Effort
    ) -> Mapping[LibraryPlan, int]:
        streams = self._deflate_libraries(libraries, effort)
        return {plan: len(streams[new]) - self._old_size(plan) for plan, new in libraries.items()}

    def pack(self, build: Build) -> Package:
        source, identity = self._source, self._identity
        audit = source.record_audit(build.plan.inventory.digests)
        is_stale = bool(audit.problems or audit.untidy)
        needs_mending = is_stale or not self._archive.names_are_flagged
        needs_mending = needs_mending or bool(pypi.zip_violations(self._archive.data))
        removed = removals(build.plan).names
        build = build.discarding(removed)
        members, digests = self._members(build, removed)
        changed = members != self._archive.members or needs_mending
        if build.rewritten or identity.contents or is_stale or removed:
            members = self._with_record(members, digests)
        members = {old: replace(new, name=identity.path(old)) for old, new in members.items()}
        if changed and not pypi.bomb_shortfall(source.size, source.installed_size):
            members = padded_against_bomb_rule(members)
        package = Package(
            build,
            identity.file_name,
            zipped(members, self._date_time) if changed else (self._archive.data,),
            sum(member.size for member in members.values()),
            {name: len(member.data) for name, member in members.items()}
            | {name: source.files[name].stored_size for name in removed},
            identity.contents,
            changed,
            warnings=(),
            removed=removed,
        )
        if package.size > source.size:
            self._refuse_growth(package, may_grow=needs_mending or bool(identity.contents))
        return replace(package, warnings=tuple(self._warnings(package, audit)))

    def _old_size(self, plan: LibraryPlan) -> int:
        return min(self._source.files[name].stored_size for name in plan.names)

    def _deflate_libraries(
        self, libraries: Mapping[LibraryPlan, Content], effort: Effort
    ) -> dict[Content, Span]:
        limits = {content: self._old_size(plan) for plan, content in libraries.items()}
        return self._deflater.deflate_within(limits, LEVELS[effort].deflate)

    def _members(
        self, build: Build, removed: frozenset[str]
    ) -> tuple[dict[str, Member], dict[str, bytes]]:
        """The entries and their digests, by their names in the input."""
        slimming = build.plan.slimming
        members = {name: old for name, old in self._archive.members.items() if name not in removed}
        libraries = {plan: new.content for plan, new in build.rewritten.items()}
        written = {
            n: Content.of(Span.of_bytes(data)) for n, data in self._identity.contents.items()
        }
        contents = {name: new for plan, new in libraries.items() for name in plan.names}
        contents = {name: new for name, new in contents.items() if name not in removed} | written
        unedited = {
            name: self._unpacked(member, build.plan.inventory.digests)
            for name, member in members.items()
            if name not in contents
            and (
                not member.pypi_takes_method
                or (slimming.effort == "max" and member.size and not slimming.excludes(name))
            )
        }
        level = LEVELS[slimming.effort].deflate
        streams = self._deflater.deflate([*written.values(), *unedited.values()], level)
        streams |= self._deflate_libraries(libraries, slimming.effort)
        for name, content in unedited.items():
            old, new = members[name], with_content(members[name], content, streams[content])
            if len(new.data) < len(old.data) or not old.pypi_takes_method:
                members[name] = new
        for name, content in contents.items():
            members[name] = with_content(self._entry(name), content, streams[content])
        digests = {**build.plan.inventory.digests, **{n: c.digest for n, c in contents.items()}}
        return members, digests

    def _entry(self, name: str) -> Member:
        """The input's entry of this name, or an empty one that is dated as its WHEEL file."""
        members = self._archive.members
        date_time = members[f"{self._archive.dist_info}/WHEEL"].date_time
        return members.get(name) or Member(name, 0, 0, 0, Span.of_zeros(0), date_time)

    def _unpacked(self, member: Member, digests: Mapping[str, bytes]) -> Content:
        data = write_file(self._workspace.new_path(), self._archive.chunks(member))
        return Content(data, digests.get(member.name, b""), member.crc)

    def _with_record(
        self, members: Mapping[str, Member], digests: Mapping[str, bytes]
    ) -> dict[str, Member]:
        """The entries with a new RECORD, and without the signatures of the old one."""
        name, path = self._archive.record_name, self._identity.path
        listed = {old: new for old, new in members.items() if old not in self._source.rewritten}
        rows = [
            (path(old), digests[old], m.size) for old, m in listed.items() if not m.is_directory
        ]
        content = Content.of(Span.of_bytes(record.write_record(path(name), rows)))
        stream = self._deflater.deflate([content], STRONGEST)[content]
        return {**listed, name: with_content(self._entry(name), content, stream)}

    def _refuse_growth(self, package: Package, may_grow: bool) -> None:
        """Only mending or renaming may make a wheel larger than its input."""
        files = self._source.files
        growth = {
            plan: sum(package.stored_sizes[name] - files[name].stored_size for name in plan.names)
            for plan in package.build.rewritten
        }
        # Zeros in the place of dropped code can push repeats out of each other's reach in deflate.
        blamed: Iterable[LibraryPlan] = () if may_grow else growth
        if sum(growth.values()) > 0:
            blamed = (plan for plan in growth if growth[plan] > 0)
        if setbacks := {name: _NO_GAIN for plan in blamed for name in plan.names}:
            raise SetbackError(setbacks)

    def _warnings(self, package: Package, audit: record.Audit) -> Iterator[str]:
        if problems := [f"{name} {problem}" for name, problem in audit.problems.items()]:
            named = problems[:_NAMED_IN_A_WARNING]
            named += [f"and {len(problems) - len(named):,} more"] * (len(problems) > len(named))
            yield f"RECORD was wrong, and is rewritten: {'; '.join(named)}"
        for name in record.signatures(self._archive.dist_info):
            if name in self._source.files and name not in package.stored_sizes:
                yield f"{name} was dropped, since it signs the old RECORD"
        # A new name or version replaces whatever was wrong with the old one.
        for member, fault in () if self._identity.folders else naming_faults(self._archive):
            yield f"PyPI will refuse this wheel, as it would the input: {member}: {fault}"
        if pypi.bomb_shortfall(package.size, package.installed_size):
            yield "PyPI will take this wheel for a zip bomb, as it would the input"
        if (growth := package.size - self._source.size) > 0 and not self._identity.contents:
            yield f"mending the wheel made it {growth:,} bytes larger"
