"""Prove a finished wheel against its input, and count what was proved."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property, partial

from zlib_ng import zlib_ng

from wheelslim.errors import VerificationError, in_member
from wheelslim.options.model import Options
from wheelslim.reports.repair import Verification
from wheelslim.support.spans import NamedFile, Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.claims import Served
from wheelslim.verify.device_wheels import DeviceIndex, installed_path
from wheelslim.verify.host_wheels import device_folder
from wheelslim.verify.installs import Installs, LibraryProofs, prove_host
from wheelslim.verify.judges import loader
from wheelslim.verify.judges.checksums import Vouchers
from wheelslim.verify.judges.metadata import check_metadata
from wheelslim.verify.labels import Labels
from wheelslim.verify.libraries import STAGE, LibraryProof, LibraryVerifier, Stripped
from wheelslim.verify.read.library import Layout
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import (
    Claims,
    Input,
    LibraryEdit,
    LibraryRequest,
    library_request,
)
from wheelslim.verify.same import members
from wheelslim.verify.same.naming import (
    Naming,
    check_renamed_metadata,
    expected_naming,
)
from wheelslim.verify.same.removals import check_removal
from wheelslim.verify.same.sbom import SBOM_FILE, check_renamed_sbom
from wheelslim.verify.same.variants import VARIANT_FILE, check_variant
from wheelslim.verify.staged_wheel import Library, StagedWheel


class WheelVerifier:
    """Verifies the wheels made from one input. What it learns of the input serves them all."""

    def __init__(
        self, source: Input, data: Span, options: Options, is_split: bool, workspace: Workspace
    ) -> None:
        self._source, self._input, self._options = source, Zip(data), options
        self._slimming, self._split, self._workspace = options.slimming, options.split, workspace
        self._is_split, self._is_release = is_split, is_split and options.split.takes_a_release
        self._workers, self._scratch = workspace.workers, workspace.scratch
        self._libraries = LibraryVerifier(workspace.workers)
        sizes = {name: row.file_size for name, row in self._input.members.items()}
        self._vouchers = Vouchers(lambda: sizes, self._input.read)
        self._originals: dict[str, Span] = {}
        self._digests: dict[str, bytes] = {}
        self._proved_hosts: set[tuple[Span, bytes, str]] = set()
        self._labels = Labels(source.location.name, self._input, options, is_split)
        self._examined: set[str] = set()
        self._loader: loader.LoaderJudge | None = None

    @property
    def stripped(self) -> list[Stripped]:
        """The libraries that any of the wheels holds stripped."""
        return list(self._libraries.stripped.values())

    def verify(self, name: str, data: Span, claims: Claims, index: DeviceIndex) -> Verification:
        """Raise `VerificationError` unless the options allow this wheel, under this file name.

        A host wheel is joined with what it would get from `index`, with each extra and with none.
        """
        members.check_zip(wheel := Zip(data), self._input)
        naming = expected_naming(self._input, self._source.location.name, name)
        claims = self._labels.settle(name, len(data), claims)
        joiners = self._device_members(wheel, naming)
        added = [f"{naming.dist_info}/{VARIANT_FILE}"] * self._is_variant(claims)
        names = members.check_listing(self._input, wheel, naming, [*added, *joiners])
        hashes = members.read_record(wheel, naming.dist_info)
        output = StagedWheel(name, wheel, claims, naming, names, hashes, joiners)
        self._check_removals(output)
        libraries = self._read_members(output)
        self._examined.update(library.name for library in libraries)
        self._check_streams(output)
        edited = {library.name: library.new for library in libraries if library.new}
        bound = (m for m in edited if not self._slimming.for_member(m).ignore_checksums)
        self._vouchers.check({member: self._original(member) for member in bound}, self._workers)
        if self._is_release:
            proofs = LibraryProofs(self._layout, partial(self._prove, output=output))
            installs = prove_host(
                self._input, output, libraries, proofs, index, self._options, self._workspace
            )
        else:
            installs = Installs(self._prove(libraries, output))
        if naming.is_renamed or self._is_release:
            check_metadata(self._input, naming.old_dist_info, wheel, naming.dist_info)
        notes = [f"the joiners were read but not run: {why}" for why in sorted(installs.unjudged)]
        for why in sorted(self._ask_loader(edited, output, installs) if self._is_split else ()):
            notes.append(f"the system's linker did not judge every library: {why}")
        for new in edited.values():
            if isinstance(new.source, NamedFile):
                new.source.path.unlink()
        count = sum(not member.endswith("/") for member in wheel.members)
        return Verification(count, len(edited), *LibraryProof.total(installs.proofs), tuple(notes))

    def check_labels(self) -> None:
        """Raise unless the wheels so far are all that a split into whole wheels has to give."""
        if self._labels.are_given:
            self._labels.check_complete(self._served())

    def _served(self) -> Served:
        layouts = {name: self._layout(self._original(name)) for name in sorted(self._examined)}
        return Served(layouts, self._slimming)

    def _layout(self, original: Span) -> Layout:
        return self._libraries.original(original).layout

    def _is_variant(self, claims: Claims) -> bool:
        return claims.group is not None and self._split.naming == "variant"

    def _check_streams(self, output: StagedWheel) -> None:
        """A stream that was copied from the input is no worse than it was there."""
        copied = (
            path
            for name, path in output.names.items()
            if path in output.wheel.unended and name in self._input.members
            if members.is_zipped_alike(self._input, name, output.wheel, path)
        )
        members.check_streams(output.wheel, set(copied))

    def _ask_loader(
        self, edited: Mapping[str, Span], output: StagedWheel, installs: Installs
    ) -> set[str]:
        """Returns why some edited ELF libraries could not be judged."""
        edited = {name: new for name, new in edited.items() if new.peek(0, 4) == b"\x7fELF"}
        platform = output.naming.file_name.tags[-1]
        if not edited:
            return set()
        if reason := loader.why_no_loader(platform):
            return {reason}
        wheel_file = self._input.read(f"{output.naming.old_dist_info}/WHEEL")
        path_of = partial(installed_path, wheel_file=wheel_file)
        if not self._loader:
            originals = {path_of(name): self._original(name) for name in self._shared_libraries}
            self._loader = loader.LoaderJudge(platform, originals, self._workspace)
        removed = [path_of(name) for name in self._shared_libraries if name not in output.names]
        new = {path_of(name): edited[name] for name in self._shared_libraries if name in edited}
        return self._loader.check(new, removed, installs.device_files, installs.hosts)

    @cached_property
    def _shared_libraries(self) -> list[str]:
        named = (n for n in self._input.members if ".so" in n or n in self._source.unpacked)
        return [name for name in named if loader.is_for_loader(self._input.head(name))]

    def _device_members(self, wheel: Zip, naming: Naming) -> list[str]:
        folder = device_folder(naming.file_name)
        if self._is_release and any(folder in name.split("/") for name in self._input.members):
            raise VerificationError(f"{folder} holds more than device code")
        return [name for name in wheel.members if self._is_release and folder in name.split("/")]

    def _check_removals(self, output: StagedWheel) -> None:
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

    def _read_members(self, output: StagedWheel) -> list[Library]:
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

    def _read_member(self, name: str, output: StagedWheel) -> Library | None:
        """Prove a member, or unpack it if it may be an edited library."""
        file_name, wheel, claims, naming, names, hashes, _ = output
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
            elif name == f"{naming.old_dist_info}/{SBOM_FILE}" and naming.is_renamed:
                check_renamed_sbom(
                    self._input.read(name), wheel.read(path), self._labels.project, file_name
                )
            elif name == f"{naming.old_dist_info}/{VARIANT_FILE}" and self._is_variant(claims):
                slimming, label = self._slimming, naming.file_name.label
                may_lose = slimming.defaults.allow_gpu_loss
                check_variant(wheel.read(path), label, claims.group or (), may_lose)
            elif not copy and not self._is_as_expected(name, digest, output):
                raise VerificationError("its content changed")
            if not copy and name not in claims.examined:
                return None
            new, digest = (Span.of_file(copy), digest) if copy else (None, b"")
            request = library_request(self._slimming, claims, name)
            return Library(name, self._original(name), new, digest, request)

    def _is_as_expected(self, name: str, digest: bytes, output: StagedWheel) -> bool:
        if name == f"{output.naming.old_dist_info}/RECORD":
            return True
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

    def _prove(self, libraries: list[Library], output: StagedWheel) -> list[LibraryProof]:
        """Equal copies need one proof, as does a library without device code in all variants."""
        edits: dict[tuple[Span, bytes, LibraryRequest, frozenset[Span]], LibraryEdit] = {}
        platform = output.naming.file_name.tags[-1]
        for name, old, new, digest, request, soname, folders, elsewhere in libraries:
            if request.excluded or (old, digest, request.strip) not in self._proved_hosts:
                after = old if new is None else new
                edit = LibraryEdit(name, old, after, request, platform, elsewhere, soname, folders)
                edits.setdefault((old, digest, request, frozenset(elsewhere.values())), edit)
        proofs = self._libraries.verify(list(edits.values()))
        for (old, digest, request, _), proof in zip(edits, proofs, strict=True):
            if not proof.fatbins:
                self._proved_hosts.add((old, digest, request.strip))
        return proofs
