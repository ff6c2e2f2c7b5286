"""Prove a finished wheel against its input, and count what was proved."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from zlib_ng import zlib_ng

from wheelslim.errors import VerificationError, in_member
from wheelslim.options.model import Options
from wheelslim.reports.repair import Verification
from wheelslim.support.spans import NamedFile, Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.addons import AddonInstalls
from wheelslim.verify.device_wheels import DeviceIndex, installed_path
from wheelslim.verify.host_wheels import Host, device_folder, metadata_additions
from wheelslim.verify.libraries import BINARY_STARTS, STAGE, LibraryProof, LibraryVerifier
from wheelslim.verify.read.library import read_image
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import (
    Claims,
    Input,
    LibraryEdit,
    LibraryRequest,
    library_request,
)
from wheelslim.verify.same import members
from wheelslim.verify.same.naming import Naming, check_renamed_metadata, expected_naming
from wheelslim.verify.same.removals import check_removal


class _Library(NamedTuple):
    """A member that may be an edited library, unpacked from both wheels."""

    name: str
    old: Span
    new: Span | None  # None if it is the same as the old
    digest: bytes  # of the new, if there is one
    request: LibraryRequest
    device_library: str | None = None
    device_folders: tuple[str, ...] = ()
    elsewhere: Mapping[int, Span] = MappingProxyType({})  # as in `LibraryEdit`


class _Output(NamedTuple):
    wheel: Zip
    claims: Claims
    naming: Naming
    names: Mapping[str, str]  # of its members, old to new
    hashes: Mapping[str, members.Listed]
    device_members: Collection[str]  # the joiners and stand-ins that a host of add-ons gains


class WheelVerifier:
    """Verifies the wheels made from one input. What it learns of the input serves them all."""

    def __init__(
        self, source: Input, data: Span, options: Options, is_release: bool, workspace: Workspace
    ) -> None:
        """`is_release` says that the outputs are hosts, with device wheels beside them."""
        self._source, self._input, self._slimming = source, Zip(data), options.slimming
        self._split, self._is_release, self._workspace = options.split, is_release, workspace
        self._workers, self._scratch = workspace.workers, workspace.scratch
        self._libraries = LibraryVerifier(workspace.workers)
        self._originals: dict[str, Span] = {}
        self._digests: dict[str, bytes] = {}
        self._proved_hosts: set[tuple[Span, bytes, str]] = set()

    def verify(self, name: str, data: Span, claims: Claims, index: DeviceIndex) -> Verification:
        """Raise `VerificationError` unless the options allow this wheel, under this file name.

        A host wheel is joined with what it would get from `index`, with each extra and with none.
        """
        members.check_zip(wheel := Zip(data), self._input)
        naming = expected_naming(self._input, self._source.location.name, name)
        joiners = self._device_members(wheel, naming)
        names = members.check_listing(self._input, wheel, naming, [*claims.written, *joiners])
        hashes = members.read_record(wheel, naming.dist_info)
        output = _Output(wheel, claims, naming, names, hashes, joiners)
        self._check_removals(output)
        libraries, unjudged = self._read_members(output), set[str]()
        if self._is_release:
            proofs, unjudged = self._prove_host(libraries, output, index)
        else:
            proofs = self._prove(libraries, output)
        for library in libraries:
            if library.new and isinstance(library.new.source, NamedFile):
                library.new.source.path.unlink()
        notes = (f"the joiners were read but not run: {why}" for why in sorted(unjudged))
        count = sum(not member.endswith("/") for member in wheel.members)
        edited = sum(library.new is not None for library in libraries)
        return Verification(count, edited, *LibraryProof.total(proofs), tuple(notes))

    def _device_members(self, wheel: Zip, naming: Naming) -> list[str]:
        folder = device_folder(naming.file_name, self._split)
        if self._is_release and any(folder in name.split("/") for name in self._input.members):
            raise VerificationError(f"{folder} holds more than device code")
        gains_joiners = self._is_release and self._split.naming == "addons"
        return [name for name in wheel.members if gains_joiners and folder in name.split("/")]

    def _check_removals(self, output: _Output) -> None:
        """A member goes if --remove names it, and else only if it is code that was given up."""
        signatures = [f"{output.naming.old_dist_info}/{name}" for name in members.SIGNATURES]
        unnamed = []
        for name in self._input.members:
            is_named = self._slimming.removes(name) and not self._slimming.excludes(name)
            if is_named and name in output.names and not name.endswith("/"):
                raise VerificationError("it was to be removed", member=name)
            if not (is_named or name in output.names or name in signatures):
                unnamed.append(name)

        def check(name: str) -> None:
            with in_member(name):
                request = library_request(self._slimming, output.claims, name)
                check_removal(self._input.read(name), request)

        self._workers.map(STAGE, check, unnamed, lambda n: 2 * self._input.members[n].file_size)

    def _read_members(self, output: _Output) -> list[_Library]:
        sizes = {name: output.wheel.members[path].file_size for name, path in output.names.items()}
        found = self._workers.map(
            STAGE,
            lambda batch: [self._read_member(name, output) for name in batch],
            list(members.in_batches(output.names, sizes)),
            # Streaming holds little. The size still counts, so that large members start first.
            lambda batch: sum(sizes[name] for name in batch) // 1024,
        )
        by_name = {library.name: library for batch in found for library in batch if library}
        return [by_name[name] for name in output.names if name in by_name]

    def _read_member(self, name: str, output: _Output) -> _Library | None:
        """Prove a member, or unpack it if it may be an edited library."""
        wheel, claims, naming, names, hashes, _ = output
        path, old = names[name], self._input.members.get(name)
        is_edited = (
            old
            and (old.CRC, old.file_size) != (wheel.members[path].CRC, wheel.members[path].file_size)
            and not name.startswith(f"{naming.old_dist_info}/")
        )
        with in_member(path):
            copy = self._scratch.new_path() if is_edited else None
            digest = members.read_member(wheel, path, hashes.get(path), copy)
            is_metadata = name == f"{naming.old_dist_info}/METADATA"
            if name in output.device_members or (is_metadata and self._is_release):
                return None  # it is proved with the installs that it makes
            if is_metadata and naming.is_renamed:
                check_renamed_metadata(self._input.read(name), wheel.read(path), naming.file_name)
            elif not copy and not self._is_as_expected(name, digest, output):
                raise VerificationError("its content changed")
            if not copy and name not in claims.examined:
                return None
            new, digest = (Span.of_file(copy), digest) if copy else (None, b"")
            request = library_request(self._slimming, claims, name)
            return _Library(name, self._original(name), new, digest, request)

    def _is_as_expected(self, name: str, digest: bytes, output: _Output) -> bool:
        folder, _, base = name.partition("/")
        is_metadata = folder == output.naming.old_dist_info
        if is_metadata and base == "RECORD":
            return True
        if name in output.claims.written and not (is_metadata and base in ("METADATA", "WHEEL")):
            return digest == hashlib.sha256(output.claims.written[name]).digest()
        if members.is_zipped_alike(self._input, name, output.wheel, output.names[name]):
            return True
        if name not in self._digests:
            self._digests[name] = members.read_member(self._input, name, None, None)
        return digest == self._digests[name]

    def _original(self, name: str) -> Span:
        """A member of the input, unpacked."""
        if name not in self._originals:
            data = self._source.unpacked.get(name) or self._scratch.write(self._input.chunks(name))
            crc, row = 0, self._input.members[name]
            for chunk in data.chunks():
                crc = zlib_ng.crc32(chunk, crc)
            if (crc, len(data)) != (row.CRC, row.file_size):
                raise VerificationError("its unpacked original is not what the input holds")
            self._originals[name] = data
        return self._originals[name]

    def _binaries(self, names: Iterable[str]) -> list[Span]:
        """Those of these members of the input that are libraries or fatbins, unpacked."""
        return [self._original(n) for n in names if self._input.head(n).startswith(BINARY_STARTS)]

    def _prove_host(
        self, libraries: list[_Library], output: _Output, index: DeviceIndex
    ) -> tuple[list[LibraryProof], set[str]]:
        """Prove each way to install it. The proofs are those of the install for every GPU."""
        wheel, name, split = output.wheel, output.naming.file_name, self._split
        metadata, wheel_file = (f"{output.naming.dist_info}/{n}" for n in ("METADATA", "WHEEL"))
        with in_member(metadata):
            added = metadata_additions(
                self._input.read(metadata), wheel.read(metadata), name, split
            )
        place = partial(installed_path, wheel_file=wheel.read(wheel_file))
        hosts, layouts = {}, {}
        for library in libraries:
            if library.new and (new := read_image(library.new)).imports:
                layouts[library.name] = layout = self._libraries.original(library.old).layout
                hosts[library.name] = Host(library.name, place(library.name), layout.image, new)

        def prove(installed: Mapping[str, Span], claims: Claims) -> list[LibraryProof]:
            linked = []
            for library in libraries:
                if host := hosts.get(library.name):
                    copies = (other for other in hosts.values() if other.old is host.old)
                    library = library._replace(
                        request=library_request(self._slimming, claims, library.name),
                        device_library=host.device_library,
                        device_folders=tuple(c.way_to(device_folder(name, split)) for c in copies),
                        elsewhere=host.containers(installed),
                    )
                linked.append(library)
            return self._prove(linked, output)

        if split.naming == "addons":
            joiners = {
                place(n): self._scratch.write(wheel.chunks(n)) for n in output.device_members
            }
            installs = AddonInstalls(name, added, joiners, index, split)
            proofs = prove(installs.whole, output.claims)
            return proofs, installs.check([(hosts[n], layouts[n]) for n in hosts], self._workspace)
        if sorted(added.extras) != sorted(output.claims.extras):
            raise VerificationError("it does not gain exactly the new extras", member=metadata)
        for extra, claims in output.claims.extras.items():
            prove(index.install(added.requirements, name, extra), claims)
        return prove(index.install(added.requirements, name, None), output.claims), set()

    def _prove(self, libraries: list[_Library], output: _Output) -> list[LibraryProof]:
        """Equal copies need one proof, as does a library without device code in all variants."""
        edits: dict[tuple[Span, bytes, LibraryRequest, frozenset[Span]], LibraryEdit] = {}
        platform = output.naming.file_name.tags[-1]
        for name, old, new, digest, request, soname, folders, elsewhere in libraries:
            if request.excluded or (old, digest, request.strip) not in self._proved_hosts:
                after = old if new is None else new
                edit = LibraryEdit(name, old, after, request, platform, elsewhere, soname, folders)
                edits.setdefault((old, digest, request, frozenset(elsewhere.values())), edit)
        others = (self._input.members.keys() & output.names) - {lib.name for lib in libraries}
        proofs = self._libraries.verify(
            list(edits.values()), lambda: self._binaries(sorted(others))
        )
        for (old, digest, request, _), proof in zip(edits, proofs, strict=True):
            if not proof.fatbins:
                self._proved_hosts.add((old, digest, request.strip))
        return proofs
