"""Turn a plan into the members of a new wheel."""

from __future__ import annotations

import zipfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from wheelslim.core.builder import Builder
from wheelslim.core.deflater import STRONGEST, Deflater
from wheelslim.core.inventory import Inventory
from wheelslim.core.options import LEVELS, Options
from wheelslim.core.plan import LibraryPlan, Plan
from wheelslim.core.rewrite import Content, Rewritten
from wheelslim.core.workspace import Workspace
from wheelslim.support.spans import Piece, Span, total_size, write_file
from wheelslim.wheel import pypi, record
from wheelslim.wheel.archive import Member
from wheelslim.wheel.compress import padded
from wheelslim.wheel.identity import Identity
from wheelslim.wheel.naming import NamingFault, naming_faults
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

    @property
    def naming_faults(self) -> list[NamingFault]:
        """Those of the input, unless a new name or version has replaced what was wrong."""
        return [] if self.identity.folders else list(naming_faults(self.plan.inventory.wheel))

    def growth(self, library: LibraryPlan) -> int:
        """By how many bytes a library's members zip larger than in the input."""
        before = self.plan.inventory.wheel.members
        return sum(len(self.members[name].data) - len(before[name].data) for name in library.names)


class Packer:
    """Builds wheels from one inventory. Nothing is encoded, rewritten or deflated twice."""

    def __init__(self, inventory: Inventory, workspace: Workspace) -> None:
        self.workspace = workspace
        self._deflater = Deflater(workspace)
        self.builder = Builder(inventory, workspace, self._deflater)
        self._date_time = source_date()

    @property
    def inventory(self) -> Inventory:
        return self.builder.inventory

    def pack(self, options: Options, identity: Identity | None = None) -> Packed:
        """The wheel for these options. Only mending or renaming can make it exceed the input."""
        identity = identity or Identity(self.inventory.wheel.path.name)
        plan, rewritten = self.builder.build(options, LEVELS[options.effort].deflate)
        packed = self._assemble(plan, rewritten, identity)
        # Zeros in the place of dropped code can push repeats out of each other's reach in deflate.
        if packed.size > self.inventory.size and sum(map(packed.growth, rewritten)) > 0:
            packed = self._undo(packed, [lib for lib in rewritten if packed.growth(lib) > 0])
        if packed.size > self.inventory.size and not (identity.contents or self._needs_mending()):
            packed = self._undo(packed, packed.rewritten)
        return packed

    def _undo(self, packed: Packed, undone: Collection[LibraryPlan]) -> Packed:
        reason = "editing it would make the zipped wheel larger"
        libraries = (lib.freeze(reason) if lib in undone else lib for lib in packed.plan.libraries)
        rewritten = {lib: new for lib, new in packed.rewritten.items() if lib not in undone}
        plan = replace(packed.plan, libraries=tuple(libraries))
        return self._assemble(plan, rewritten, packed.identity)

    def _needs_mending(self) -> bool:
        archive, audit = self.inventory.wheel, self.inventory.record_audit
        if audit.problems or audit.untidy or not archive.names_are_flagged:
            return True
        return bool(pypi.zip_violations(archive.data))

    def _assemble(
        self, plan: Plan, rewritten: Mapping[LibraryPlan, Rewritten], identity: Identity
    ) -> Packed:
        archive, options = self.inventory.wheel, plan.options
        level = LEVELS[options.effort].deflate
        contents = {name: new.content for lib, new in rewritten.items() for name in lib.names}
        contents |= {
            name: Content.of(Span.of_bytes(data)) for name, data in identity.contents.items()
        }
        members = self._members(contents, options, level)
        audit = self.inventory.record_audit
        if members == archive.members and not self._needs_mending():
            return Packed(plan, identity, {}, members, (archive.data,), passed_through=True)

        if contents or audit.problems or audit.untidy:
            for signature in record.signatures(archive.dist_info):
                members.pop(signature, None)
            self._add_record(members, contents, identity)
        members = {old: replace(m, name=identity.path(old)) for old, m in members.items()}
        pieces = tuple(zip_pieces(list(members.values()), self._date_time))
        packed = Packed(plan, identity, rewritten, members, pieces, passed_through=False)
        return self._no_bomb(packed)

    def _with_content(self, member: Member, content: Content, level: int) -> Member:
        data = self._deflater.deflated(content, level)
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
        self._deflater.prepare([*contents.values(), *again.values()], level)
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
        members[name] = self._with_content(self._new_member(name), content, STRONGEST)

    def _no_bomb(self, packed: Packed) -> Packed:
        """Zeros that could not be cut out may deflate too well for PyPI, so pad one member."""
        shortfall = pypi.bomb_shortfall(packed.size, packed.installed_size)
        if not shortfall or pypi.bomb_shortfall(self.inventory.size, self.inventory.installed_size):
            return packed
        members = dict(packed.members)
        deflated = (name for name in members if members[name].method == zipfile.ZIP_DEFLATED)
        name = max(deflated, key=lambda name: members[name].size)
        data = padded(members[name].data, shortfall, self.workspace.spool)
        members[name] = replace(members[name], data=data)
        pieces = tuple(zip_pieces(list(members.values()), self._date_time))
        return replace(packed, members=members, pieces=pieces)
