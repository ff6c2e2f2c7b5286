"""Prove a finished wheel against its input, and count what was proved."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from zipfile import ZipInfo

from packaging.metadata import parse_email
from zlib_ng import zlib_ng

from wheelslim.errors import VerificationError, in_member
from wheelslim.options.model import Options
from wheelslim.reports.repair import Verification
from wheelslim.submission import GpuList, Input, Submission
from wheelslim.support.spans import Span
from wheelslim.support.workspace import Workspace
from wheelslim.verify.device_wheels import AddonIndex
from wheelslim.verify.groups import Served
from wheelslim.verify.host_wheels import device_folder
from wheelslim.verify.installs import HostWheel
from wheelslim.verify.judges.checksums import ChecksumFiles
from wheelslim.verify.judges.metadata import check_metadata
from wheelslim.verify.libraries import STAGE, LibraryProof, LibraryVerifier, Stripped
from wheelslim.verify.read.library import Layout
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import LibraryEdit, LibraryRequest, library_request
from wheelslim.verify.same import members
from wheelslim.verify.same.naming import (
    FileName,
    OutputNames,
    check_renamed_metadata,
    expected_naming,
)
from wheelslim.verify.same.removals import check_removal
from wheelslim.verify.same.sbom import SBOM_FILE, check_renamed_sbom
from wheelslim.verify.same.variants import VARIANT_FILE, check_variant
from wheelslim.verify.staged_wheel import Library, StagedWheel

_EditKey = tuple[Span, members.Listed | None, LibraryRequest, frozenset[Span]]


class WheelVerifier:
    """Verifies the wheels made from one input. What it learns of the input serves them all."""

    def __init__(self, source: Input, options: Options, workspace: Workspace) -> None:
        assert source.wheel
        self._source, self._input, self._options = source, Zip(source.wheel), options
        self._slimming, self._split, self._workspace = options.slimming, options.split, workspace
        self._workers, self._scratch = workspace.workers, workspace.scratch
        self._libraries = LibraryVerifier(workspace.workers)
        sizes = {name: row.file_size for name, row in self._input.members.items()}
        self._vouchers = ChecksumFiles(lambda: sizes, self._input.read)
        self._originals: dict[str, Span] = {}
        self._digests: dict[str, bytes] = {}
        self._proved_hosts: set[tuple[Span, members.Listed | None, str]] = set()
        self._examined: set[str] = set()

    @property
    def stripped(self) -> list[Stripped]:
        """The libraries that any of the wheels holds stripped."""
        return list(self._libraries.stripped.values())

    @cached_property
    def project(self) -> str:
        """The name in the input's METADATA. A new name mends a file name that disagrees."""
        name = self._source.location.name
        dist_info = expected_naming(self._input, name, name).dist_info
        fields = parse_email(self._input.read(f"{dist_info}/METADATA"))[0]
        return fields.get("name", FileName.parse(name).project).strip()

    def verify(
        self, name: str, data: Span, submission: Submission, group: GpuList | None = None
    ) -> Verification:
        """Raise `VerificationError` unless the options allow this wheel, under this file name."""
        output = self._read_listing(name, Zip(data), submission, group, is_host=False)
        return _counted(output, self._prove_contents(output, self._libraries_in(output)))

    def verify_host(
        self, name: str, data: Span, submission: Submission, index: AddonIndex
    ) -> Verification:
        """Verify a host wheel, joined with what it gets from `index` with each extra and none."""
        output = self._read_listing(name, Zip(data), submission, None, is_host=True)
        host = HostWheel(self._input, output, index, self._split, self._workspace)
        proofs = self._prove_contents(output, host.linked(self._libraries_in(output), self._layout))
        notes = [f"the joiners were read but not run: {why}" for why in host.check_installs()]
        return _counted(output, proofs, notes)

    def _read_listing(
        self, name: str, wheel: Zip, submission: Submission, group: GpuList | None, is_host: bool
    ) -> StagedWheel:
        """Check the zip, the names of its members and RECORD."""
        members.check_zip(wheel, self._input)
        naming = expected_naming(self._input, self._source.location.name, name)
        joiners = self._device_members(wheel, naming) if is_host else []
        added = [f"{naming.dist_info}/{VARIANT_FILE}"] if self._is_variant(group) else joiners
        names = members.check_listing(self._input, wheel, naming, added)
        hashes = members.read_record(wheel, naming.dist_info)
        edited = {
            old: submission.edited.get(old) or self._scratch.write(wheel.chunks(new))
            for old, new in names.items()
            if self._is_edited(old, wheel.members[new], naming)
        }
        return StagedWheel(
            name, wheel, naming, names, hashes, submission.examined, edited, group, is_host, joiners
        )

    def _is_edited(self, name: str, new: ZipInfo, naming: OutputNames) -> bool:
        """Whether the zip's directory shows that a member changed, which only a library may."""
        old = self._input.members.get(name)
        if not old or name.startswith(f"{naming.old_dist_info}/"):
            return False
        return (old.CRC, old.file_size) != (new.CRC, new.file_size)

    def _libraries_in(self, output: StagedWheel) -> list[Library]:
        """Return the members that are edited or to be examined, each with its original."""

        def library(name: str) -> Library:
            new = output.edited.get(name)
            listed = None if new is None else output.hashes.get(output.names[name])
            request = library_request(self._slimming, name, output.group)
            with in_member(name):
                return Library(name, self._original(name), new, listed, request)

        rows = self._input.members
        wanted = {*output.edited, *output.examined}
        names = [name for name in output.names if name in wanted and name in rows]
        self._examined.update(names)
        return self._workers.map(STAGE, library, names, lambda name: rows[name].file_size // 1024)

    def _prove_contents(self, output: StagedWheel, libraries: list[Library]) -> list[LibraryProof]:
        """Prove the libraries, and meanwhile read the zip back."""
        _, proofs = self._workers.together(
            lambda: self._prove_members(output), lambda: self._prove(libraries, output)
        )
        return proofs

    def _prove_members(self, output: StagedWheel) -> None:
        """Prove every member that is no library, and that the zip holds the proved libraries."""
        self._check_removals(output)
        self._read_members(output)
        self._check_streams(output)
        bound = (m for m in output.edited if not self._slimming.for_member(m).ignore_checksums)
        self._vouchers.check({member: self._original(member) for member in bound}, self._workers)
        naming = output.naming
        if naming.is_renamed or output.is_host:
            check_metadata(self._input, naming.old_dist_info, output.wheel, naming.dist_info)

    def served(self) -> Served:
        """Which GPUs the input serves, by the libraries that were examined so far."""
        layouts = {name: self._layout(self._original(name)) for name in sorted(self._examined)}
        return Served(layouts, self._slimming)

    def _layout(self, original: Span) -> Layout:
        return self._libraries.original(original).layout

    def _is_variant(self, group: GpuList | None) -> bool:
        return group is not None and self._split.naming == "variant"

    def _check_streams(self, output: StagedWheel) -> None:
        """A stream that was copied from the input is no worse than it was there."""
        copied = (
            path
            for name, path in output.names.items()
            if path in output.wheel.unended and name in self._input.members
            if members.is_zipped_alike(self._input, name, output.wheel, path)
        )
        members.check_streams(output.wheel, set(copied))

    def _device_members(self, wheel: Zip, naming: OutputNames) -> list[str]:
        folder = device_folder(naming.file_name)
        if any(folder in name.split("/") for name in self._input.members):
            raise VerificationError(f"{folder} holds more than device code")
        return [name for name in wheel.members if folder in name.split("/")]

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
                request = library_request(self._slimming, name, output.group)
                check_removal(self._input.read(name), request)

        self._workers.map(STAGE, check, unnamed, lambda n: 2 * self._input.members[n].file_size)

    def _read_members(self, output: StagedWheel) -> None:
        sizes = {name: output.wheel.members[path].file_size for name, path in output.names.items()}

        def read(batch: list[str]) -> None:
            for name in batch:
                self._read_member(name, output)

        self._workers.map(
            STAGE,
            read,
            list(members.in_batches(output.names, sizes)),
            # Streaming holds little. The size still counts, so that large members start first.
            lambda batch: sum(sizes[name] for name in batch) // 1024,
        )

    def _read_member(self, name: str, output: StagedWheel) -> None:
        """Read one member back, and check that it holds what it has to."""
        file_name, wheel, naming, names, hashes, *_ = output
        path, edited = names[name], output.edited.get(name)
        with in_member(path):
            digest = members.read_member(wheel, path, hashes.get(path), expected=edited)
            is_metadata = name == f"{naming.old_dist_info}/METADATA"
            if name in output.device_members or (is_metadata and output.is_host):
                return  # it is proved with the installs that it makes
            if is_metadata and naming.is_renamed:
                check_renamed_metadata(self._input.read(name), wheel.read(path), naming.file_name)
            elif name == f"{naming.old_dist_info}/{SBOM_FILE}" and naming.is_renamed:
                check_renamed_sbom(
                    self._input.read(name), wheel.read(path), self.project, file_name
                )
            elif name == f"{naming.old_dist_info}/{VARIANT_FILE}" and self._is_variant(
                output.group
            ):
                slimming, label = self._slimming, naming.file_name.label
                may_lose = slimming.defaults.allow_gpu_loss
                check_variant(wheel.read(path), label, output.group or (), may_lose)
            elif edited is None and not self._is_as_expected(name, digest, output):
                raise VerificationError("its content changed")

    def _is_as_expected(self, name: str, digest: bytes, output: StagedWheel) -> bool:
        if name == f"{output.naming.old_dist_info}/RECORD":
            return True
        if members.is_zipped_alike(self._input, name, output.wheel, output.names[name]):
            return True
        if name not in self._digests:
            self._digests[name] = members.read_member(self._input, name, None)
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
        # RECORD tells which are equal. If it is wrong, reading the zip back fails.
        edits: dict[_EditKey, LibraryEdit] = {}
        platform = output.naming.file_name.tags[-1]
        for name, old, new, listed, request, soname, folders, elsewhere in libraries:
            if request.excluded or (old, listed, request.strip) not in self._proved_hosts:
                after = old if new is None else new
                edit = LibraryEdit(name, old, after, request, platform, elsewhere, soname, folders)
                edits.setdefault((old, listed, request, frozenset(elsewhere.values())), edit)
        proofs = self._libraries.verify(list(edits.values()))
        for (old, listed, request, _), proof in zip(edits, proofs, strict=True):
            if not proof.fatbins:
                self._proved_hosts.add((old, listed, request.strip))
        return proofs


def _counted(
    output: StagedWheel, proofs: Sequence[LibraryProof], notes: Sequence[str] = ()
) -> Verification:
    """Count what was proved."""
    count = sum(not member.endswith("/") for member in output.wheel.members)
    return Verification(count, len(output.edited), *LibraryProof.total(proofs), tuple(notes))
