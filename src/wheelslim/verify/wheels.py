"""Check an output wheel against its input wheel, member by member."""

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
from wheelslim.verify.groups import SupportedGpus
from wheelslim.verify.host_wheels import device_folder
from wheelslim.verify.installs import HostWheel
from wheelslim.verify.judges.checksums import ChecksumFiles
from wheelslim.verify.judges.metadata import check_metadata
from wheelslim.verify.libraries import STAGE, LibraryProof, LibraryVerifier, Stripped
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import LibraryEdit, library_request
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


class WheelVerifier:
    """Verifies the wheels that were made from one input wheel, and reads that input only once."""

    def __init__(self, source: Input, options: Options, workspace: Workspace) -> None:
        assert source.wheel
        self._source = source
        self._input = Zip(source.wheel)
        self._slimming = options.slimming
        self._split = options.split
        self._workspace = workspace
        self._workers = workspace.workers
        self._scratch = workspace.scratch
        self._libraries = LibraryVerifier(workspace.workers)
        sizes = {name: row.file_size for name, row in self._input.members.items()}
        self._checksum_files = ChecksumFiles(lambda: sizes, self._input.read)
        self._originals: dict[str, Span] = {}
        self._input_digests: dict[str, bytes] = {}
        # The edits of libraries without GPU code that have passed. See `_host_only_key`.
        self._passed_host_only: set[object] = set()
        self._examined: set[str] = set()

    @property
    def stripped(self) -> list[Stripped]:
        """The libraries that were stripped in any of the wheels verified so far."""
        return list(self._libraries.stripped.values())

    @cached_property
    def project(self) -> str:
        """The project name in the input's METADATA, or in its file name if METADATA has none."""
        name = self._source.location.name
        dist_info = expected_naming(self._input, name, name).dist_info
        fields, _ = parse_email(self._input.read(f"{dist_info}/METADATA"))
        return fields.get("name", FileName.parse(name).project).strip()

    def verify(
        self, name: str, data: Span, submission: Submission, group: GpuList | None = None
    ) -> Verification:
        """Verify the output wheel `data`, whose file name is `name`, and count what was checked.

        For a wheel of a split, `group` lists the GPUs that it must support.
        """
        output = self._read_listing(name, Zip(data), submission, group, is_host=False)
        proofs = self._check_contents(output, self._libraries_in(output))
        return _count(output, proofs)

    def verify_host(
        self, name: str, data: Span, submission: Submission, index: AddonIndex
    ) -> Verification:
        """Verify a host wheel and its add-ons from `index`, with no extra and with each extra."""
        output = self._read_listing(name, Zip(data), submission, None, is_host=True)
        host = HostWheel(self._input, output, index, self._split, self._workspace)
        libraries = host.linked(self._libraries_in(output), self._libraries.layout_of)
        proofs = self._check_contents(output, libraries)
        notes = [
            f"the small libraries that load the add-ons were inspected, but not run: {reason}"
            for reason in host.check_installs()
        ]
        return _count(output, proofs, notes)

    def supported_gpus(self) -> SupportedGpus:
        """Return the GPUs that the input has code for, judging by the libraries verified so far."""
        names = sorted(self._examined)
        layouts = {name: self._libraries.layout_of(self._original(name)) for name in names}
        return SupportedGpus(layouts, self._slimming)

    def _read_listing(
        self, name: str, wheel: Zip, submission: Submission, group: GpuList | None, is_host: bool
    ) -> StagedWheel:
        """Check an output's zip structure, member names and RECORD, and find the edited members."""
        members.check_zip(wheel, self._input)
        naming = expected_naming(self._input, self._source.location.name, name)
        joiners = self._joiner_members(wheel, naming) if is_host else []
        added = [f"{naming.dist_info}/{VARIANT_FILE}"] if self._is_variant(group) else joiners
        names = members.check_listing(self._input, wheel, naming, added)
        hashes = members.read_record(wheel, naming.dist_info)
        edited = {}
        for old, new in names.items():
            if self._is_edited(old, wheel.members[new], naming):
                edited[old] = submission.edited.get(old) or self._scratch.write(wheel.chunks(new))
        return StagedWheel(
            name, wheel, naming, names, hashes, submission.examined, edited, group, is_host, joiners
        )

    def _joiner_members(self, wheel: Zip, naming: OutputNames) -> list[str]:
        """Return the members of a host wheel in PROJECT.device, the folder that `split` adds."""
        folder = device_folder(naming.file_name)
        if any(folder in name.split("/") for name in self._input.members):
            raise VerificationError(
                f"the input already has a folder {folder}, which is reserved for the add-ons"
            )
        return [name for name in wheel.members if folder in name.split("/")]

    def _is_variant(self, group: GpuList | None) -> bool:
        return group is not None and self._split.naming == "variant"

    def _is_edited(self, name: str, new: ZipInfo, naming: OutputNames) -> bool:
        """Return whether a member outside .dist-info has another size or CRC than in the input."""
        old = self._input.members.get(name)
        if not old or name.startswith(f"{naming.old_dist_info}/"):
            return False
        return (old.CRC, old.file_size) != (new.CRC, new.file_size)

    def _libraries_in(self, output: StagedWheel) -> list[Library]:
        """Return the members to verify as libraries: those edited, and those in `examined`."""

        def library(name: str) -> Library:
            new = output.edited.get(name)
            record_hash = None if new is None else output.hashes.get(output.names[name])
            request = library_request(self._slimming, name, output.group)
            with in_member(name):
                return Library(name, self._original(name), new, record_hash, request)

        rows = self._input.members
        wanted = {*output.edited, *output.examined}
        names = [name for name in output.names if name in wanted and name in rows]
        self._examined.update(names)
        return self._workers.map(STAGE, library, names, lambda name: rows[name].file_size // 1024)

    def _original(self, name: str) -> Span:
        """Return the unpacked content of an input member, after checking its size and CRC."""
        if name not in self._originals:
            data = self._source.unpacked.get(name) or self._scratch.write(self._input.chunks(name))
            crc = 0
            for chunk in data.chunks():
                crc = zlib_ng.crc32(chunk, crc)
            row = self._input.members[name]
            if crc != row.CRC or len(data) != row.file_size:
                raise VerificationError(
                    "the temporary copy of this member is not what the input wheel holds"
                )
            self._originals[name] = data
        return self._originals[name]

    def _check_contents(self, output: StagedWheel, libraries: list[Library]) -> list[LibraryProof]:
        """Check the libraries and the other members at the same time. Return the library counts."""
        _, proofs = self._workers.together(
            lambda: self._check_members(output),
            lambda: self._check_libraries(libraries, output),
        )
        return proofs

    def _check_libraries(self, libraries: list[Library], output: StagedWheel) -> list[LibraryProof]:
        """Verify each distinct library edit once, and return the counts for each."""
        platform = output.naming.file_name.tags[-1]
        # The hash in RECORD tells which outputs are equal. If it is wrong, `_check_members` fails.
        distinct: dict[object, Library] = {}
        for library in libraries:
            if library.request.excluded or _host_only_key(library) not in self._passed_host_only:
                detached = frozenset(library.detached.values())
                key = (library.old, library.record_hash, library.request, detached)
                distinct.setdefault(key, library)
        proofs = self._libraries.verify([_edit_of(each, platform) for each in distinct.values()])
        for library, proof in zip(distinct.values(), proofs, strict=True):
            if not proof.fatbins:
                self._passed_host_only.add(_host_only_key(library))
        return proofs

    def _check_members(self, output: StagedWheel) -> None:
        """Check every member of the output. `_check_libraries` checks the code in libraries."""
        self._check_removals(output)
        self._read_members(output)
        self._check_streams(output)
        protected = {
            name: self._original(name)
            for name in output.edited
            if not self._slimming.for_member(name).ignore_checksums
        }
        self._checksum_files.check(protected, self._workers)
        naming = output.naming
        if naming.is_renamed or output.is_host:
            check_metadata(self._input, naming.old_dist_info, output.wheel, naming.dist_info)

    def _check_removals(self, output: StagedWheel) -> None:
        """Check that the members named by --remove are gone, and that all others are present.

        Two more kinds may be gone: a signature of RECORD, and a file of code for dropped GPUs.
        """
        signatures = [f"{output.naming.old_dist_info}/{name}" for name in members.SIGNATURES]
        unexplained = []
        for name in self._input.members:
            is_present = name in output.names
            if self._slimming.removes(name) and not self._slimming.excludes(name):
                if is_present and not name.endswith("/"):
                    message = "this member matches --remove, but is still in the output"
                    raise VerificationError(message, member=name)
            elif not is_present and name not in signatures:
                unexplained.append(name)

        def check(name: str) -> None:
            with in_member(name):
                request = library_request(self._slimming, name, output.group)
                check_removal(self._input.read(name), request)

        rows = self._input.members
        self._workers.map(STAGE, check, unexplained, lambda name: 2 * rows[name].file_size)

    def _check_streams(self, output: StagedWheel) -> None:
        """Check that each deflate stream ends properly, unless it was copied from the input."""
        copied = set()
        for name, path in output.names.items():
            if path not in output.wheel.unended or name not in self._input.members:
                continue
            if members.has_same_compressed_bytes(self._input, name, output.wheel, path):
                copied.add(path)
        members.check_streams(output.wheel, exempt=copied)

    def _read_members(self, output: StagedWheel) -> None:
        """Decompress every member of the output in parallel, and check its content."""
        sizes = {name: output.wheel.members[path].file_size for name, path in output.names.items()}

        def read(batch: list[str]) -> None:
            for name in batch:
                with in_member(output.names[name]):
                    self._read_member(name, output)

        self._workers.map(
            STAGE,
            read,
            list(members.in_batches(output.names, sizes)),
            # Streaming needs little memory. The size still counts, so large members start first.
            lambda batch: sum(sizes[name] for name in batch) // 1024,
        )

    def _read_member(self, name: str, output: StagedWheel) -> None:
        """Decompress the output member whose name in the input is `name`, and check its content."""
        wheel = output.wheel
        naming = output.naming
        path = output.names[name]
        edited = output.edited.get(name)
        digest = members.read_member(wheel, path, output.hashes.get(path), expected=edited)
        dist_info = naming.old_dist_info
        is_metadata = name == f"{dist_info}/METADATA"
        if name in output.joiner_members or (is_metadata and output.is_host):
            return  # `HostWheel` checks these, together with the add-ons
        if is_metadata and naming.is_renamed:
            check_renamed_metadata(self._input.read(name), wheel.read(path), naming.file_name)
        elif name == f"{dist_info}/{SBOM_FILE}" and naming.is_renamed:
            old_sbom = self._input.read(name)
            check_renamed_sbom(old_sbom, wheel.read(path), self.project, output.file_name)
        elif name == f"{dist_info}/{VARIANT_FILE}" and self._is_variant(output.group):
            allow_loss = self._slimming.defaults.allow_gpu_loss
            check_variant(wheel.read(path), naming.file_name.label, output.group or (), allow_loss)
        elif name == f"{dist_info}/RECORD":
            return  # `read_record` has checked it
        elif edited is None and not self._is_unchanged(name, digest, output):
            raise VerificationError("this member should be unchanged, but its content changed")

    def _is_unchanged(self, name: str, digest: bytes, output: StagedWheel) -> bool:
        """Return whether an output member, whose SHA-256 is `digest`, equals the input's."""
        if members.has_same_compressed_bytes(self._input, name, output.wheel, output.names[name]):
            return True
        if name not in self._input_digests:
            self._input_digests[name] = members.read_member(self._input, name, None)
        return digest == self._input_digests[name]


def _host_only_key(library: Library) -> object:
    """Return a cache key, so that a library without GPU code is verified once for a whole split."""
    return library.old, library.record_hash, library.request.strip


def _edit_of(library: Library, platform: str) -> LibraryEdit:
    return LibraryEdit(
        name=library.name,
        old=library.old,
        new=library.old if library.new is None else library.new,
        request=library.request,
        platform=platform,
        detached=library.detached,
        joiner=library.joiner,
        joiner_folders=library.joiner_folders,
    )


def _count(
    output: StagedWheel, proofs: Sequence[LibraryProof], notes: Sequence[str] = ()
) -> Verification:
    """Return the counts of members, libraries, fatbins and slices that were checked in a wheel."""
    files = [name for name in output.wheel.members if not name.endswith("/")]
    return Verification(len(files), len(output.edited), *LibraryProof.total(proofs), tuple(notes))
