"""Turn a plan into the members of a new wheel."""

from __future__ import annotations

import zipfile
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from wheelslim.core import guards
from wheelslim.core.encoder import Encoder
from wheelslim.core.inventory import Inventory
from wheelslim.core.library import Library
from wheelslim.core.options import LEVELS, Options
from wheelslim.core.plan import LibraryPlan, Plan, make_plan
from wheelslim.core.rewrite import Content, Rewritten, rewrite
from wheelslim.core.workspace import Workspace
from wheelslim.errors import MalformedError
from wheelslim.spans import Piece, Span, total_size, write_file
from wheelslim.wheel import pypi, record
from wheelslim.wheel.archive import Member
from wheelslim.wheel.compress import deflate_all
from wheelslim.wheel.identity import Identity
from wheelslim.wheel.zip_writer import source_date, zip_pieces


@dataclass(frozen=True, eq=False)
class Packed:
    """A whole wheel, as pieces that have yet to be written to a file."""

    plan: Plan
    identity: Identity
    rewritten: Mapping[LibraryPlan, Rewritten]
    members: Mapping[str, Member]  # by their names in the input
    pieces: tuple[Piece, ...]
    passed_through: bool

    @property
    def size(self) -> int:
        return total_size(self.pieces)

    @property
    def installed_size(self) -> int:
        return sum(member.size for member in self.members.values())


class Packer:
    """Builds wheels from one inventory. Nothing is encoded, rewritten or deflated twice."""

    def __init__(self, inventory: Inventory, workspace: Workspace) -> None:
        self.inventory = inventory
        self.workspace = workspace
        self.encoder = Encoder(workspace)
        self._rewritten: dict[Hashable, Rewritten | None] = {}
        self._deflated: dict[tuple[bytes, int], Span] = {}
        self._date_time = source_date()

    def plan(self, options: Options) -> Plan:
        """A plan that meets the options, with its slices encoded."""
        while True:
            plan = make_plan(self.inventory, options)
            guards.enforce(plan)
            malformed = self.encoder.prepare(plan.libraries)
            if not malformed:
                return plan
            self._mark(malformed)

    def _mark(self, malformed: Mapping[Library, str]) -> None:
        libraries = (
            replace(each, malformed=malformed[each]) if each in malformed else each
            for each in self.inventory.libraries
        )
        self.inventory = replace(self.inventory, libraries=tuple(libraries))

    def pack(self, options: Options, identity: Identity | None = None) -> Packed:
        archive = self.inventory.wheel
        identity = identity or Identity(archive.path.name)
        level = LEVELS[options.effort].deflate
        plan, rewritten = self._rewrite_libraries(options, level)
        contents = {name: new.content for each, new in rewritten.items() for name in each.names}
        contents |= {
            name: Content.of(Span.of_bytes(data)) for name, data in identity.contents.items()
        }
        members = self._members(contents, options, level)
        audit = self.inventory.record_audit
        unchanged = members == archive.members and not (audit.problems or audit.untidy)
        if unchanged and not pypi.zip_violations(archive.data):
            return Packed(plan, identity, {}, members, (archive.data,), passed_through=True)

        if contents or audit.problems or audit.untidy:
            for signature in record.signatures(archive.dist_info):
                members.pop(signature, None)
            self._add_record(members, contents, identity)
        members = {old: replace(m, name=identity.path(old)) for old, m in members.items()}
        pieces = tuple(zip_pieces(list(members.values()), self._date_time))
        packed = Packed(plan, identity, rewritten, members, pieces, passed_through=False)
        return self._no_bomb(packed, contents, level)

    def _rewrite_libraries(
        self, options: Options, level: int
    ) -> tuple[Plan, dict[LibraryPlan, Rewritten]]:
        while True:
            plan, inventory = self.plan(options), self.inventory
            rewritten = self._rewrite(plan.libraries, level)
            if self.inventory is inventory:  # or else a library turned out to be malformed
                break
        libraries = []
        for each in plan.libraries:
            if each in rewritten and self._grows(each, rewritten[each], level):
                full = rewritten.pop(each)
                # Re-encoded slices can zip worse, which need not cost the other savings.
                lighter = replace(each, options=replace(each.options, effort="fast"))
                self.encoder.prepare([lighter])
                light = self._rewrite([lighter], level).get(lighter)
                if light and not self._grows(lighter, light, level):
                    each = lighter
                    rewritten[each] = light
                elif each.options.selects:
                    rewritten[each] = full
                else:
                    each = each.freeze("it is already compressed better than its edit would be")
            libraries.append(each)
        return replace(plan, libraries=tuple(libraries)), rewritten

    def _rewrite(self, plans: Sequence[LibraryPlan], level: int) -> dict[LibraryPlan, Rewritten]:
        def key(each: LibraryPlan) -> Hashable:
            own = each.options
            return each.library, each.frozen, own.strip, own.encoding, *each.after.kept.values()

        malformed = {}

        def attempt(each: LibraryPlan) -> Rewritten | None:
            try:
                return rewrite(each, self.encoder, self.workspace.new_path())
            except MalformedError as error:
                malformed[each.library] = str(error)
                return None

        todo = {key(each): each for each in plans if key(each) not in self._rewritten}
        results = self.workspace.workers.map(
            "rewrite",
            attempt,
            list(todo.values()),
            lambda each: len(each.library.data) // 64,
        )
        if malformed:
            self._mark(malformed)
        self._rewritten |= zip(todo, results, strict=True)
        rewritten = {each: new for each in plans if (new := self._rewritten[key(each)])}
        self._deflate([new.content for new in rewritten.values()], level)
        return rewritten

    def _grows(self, each: LibraryPlan, new: Rewritten, level: int) -> bool:
        """Whether it zips larger than the original, at the strongest level too."""
        old = min(len(self.inventory.wheel.members[name].data) for name in each.names)
        digest, strongest = new.content.digest, LEVELS["max"].deflate
        if len(self._deflated[digest, level]) > old:
            self._deflate([new.content], strongest)
            self._deflated[digest, level] = self._deflated[digest, strongest]
        return len(self._deflated[digest, level]) > old

    def _deflate(self, contents: list[Content], level: int) -> None:
        todo = {
            (c.digest, level): c.data for c in contents if (c.digest, level) not in self._deflated
        }
        spans = deflate_all(
            list(todo.values()), level, self.workspace.workers, self.workspace.spool
        )
        self._deflated |= zip(todo, spans, strict=True)

    def _with_content(self, member: Member, content: Content, level: int) -> Member:
        data = self._deflated[content.digest, level]
        stored = len(content.data) <= len(data)
        return replace(
            member,
            method=zipfile.ZIP_STORED if stored else zipfile.ZIP_DEFLATED,
            crc=content.crc,
            size=len(content.data),
            data=content.data if stored else data,
        )

    def _new_member(self, name: str) -> Member:
        archive = self.inventory.wheel
        date_time = archive.members[f"{archive.dist_info}/WHEEL"].date_time
        return archive.members.get(name) or Member(name, 0, 0, 0, Span.of_zeros(0), date_time)

    def _members(
        self, contents: dict[str, Content], options: Options, level: int
    ) -> dict[str, Member]:
        archive = self.inventory.wheel
        again = {
            name: self._unpacked(member)
            for name, member in archive.members.items()
            if name not in contents
            and (
                not member.pypi_takes_method
                or (options.effort == "max" and member.size and not options.excludes(name))
            )
        }
        self._deflate([*contents.values(), *again.values()], level)
        members = dict(archive.members)
        for name, content in again.items():
            old = members[name]
            new = self._with_content(old, content, level)
            if len(new.data) < len(old.data) or not old.pypi_takes_method:
                members[name] = new
        for name, content in contents.items():
            members[name] = self._with_content(self._new_member(name), content, level)
        return members

    def _unpacked(self, member: Member) -> Content:
        data = write_file(self.workspace.new_path(), self.inventory.wheel.chunks(member))
        return Content(data, self.inventory.digests.get(member.name, b""), member.crc)

    def _add_record(
        self, members: dict[str, Member], contents: Mapping[str, Content], identity: Identity
    ) -> None:
        name = self.inventory.wheel.record_name
        members.pop(name, None)
        digests = self.inventory.digests | {old: new.digest for old, new in contents.items()}
        rows = [
            (identity.path(old), digests[old], member.size)
            for old, member in members.items()
            if not member.is_directory
        ]
        content = Content.of(Span.of_bytes(record.write_record(identity.path(name), rows)))
        self._deflate([content], LEVELS["max"].deflate)
        members[name] = self._with_content(self._new_member(name), content, LEVELS["max"].deflate)

    def _no_bomb(self, packed: Packed, contents: Mapping[str, Content], level: int) -> Packed:
        """Zeros that could not be cut out deflate too well for PyPI, so leave some undeflated."""
        if pypi.bomb_shortfall(self.inventory.size, self.inventory.installed_size):
            return packed
        stored = 0
        while shortfall := pypi.bomb_shortfall(packed.size, packed.installed_size):
            members = dict(packed.members)
            name = max(members, key=lambda name: members[name].size)
            if stored >= members[name].size:
                break
            stored += shortfall + 4096
            content = contents.get(name) or self._unpacked(self.inventory.wheel.members[name])
            workspace = self.workspace
            (data,) = deflate_all([content.data], level, workspace.workers, workspace.spool, stored)
            members[name] = replace(members[name], method=zipfile.ZIP_DEFLATED, data=data)
            pieces = tuple(zip_pieces(list(members.values()), self._date_time))
            packed = replace(packed, members=members, pieces=pieces)
        return packed
