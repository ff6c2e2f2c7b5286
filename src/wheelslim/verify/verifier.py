"""The wheel level: prove a finished wheel against its input, and count what was proved."""

from __future__ import annotations

import csv
import hashlib
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from zlib_ng import zlib_ng

from wheelslim.errors import MalformedError, VerificationError, in_member
from wheelslim.reports.repair import Verification
from wheelslim.support.spans import OpenFile, Span, write_file
from wheelslim.support.workers import Workers
from wheelslim.verify.device_wheels import DeviceIndex, installed_path
from wheelslim.verify.host_wheels import added_requirements, imported_containers
from wheelslim.verify.libraries import STAGE, LibraryProof, LibraryVerifier
from wheelslim.verify.read.library import read_image
from wheelslim.verify.read.zips import Zip
from wheelslim.verify.request import (
    HostRequest,
    InputWheel,
    LibraryEdit,
    LibraryRequest,
    WheelRequest,
)
from wheelslim.verify.same import members
from wheelslim.verify.same.naming import FileName, Naming, check_renamed_metadata, expected_naming
from wheelslim.verify.zip_rules import check_zip, is_bomb

_BINARY_STARTS = (b"\x7fELF", b"MZ", b"\x50\xed\x55\xba")
_READ_FAULTS = (zipfile.BadZipFile, zlib.error, csv.Error, EOFError, ValueError, MalformedError)


class _Library(NamedTuple):
    """A member that the request lets change, unpacked from both wheels."""

    name: str
    old: Span
    new: Span | None  # None if it is the same as the old
    digest: bytes  # of the new, if there is one
    request: LibraryRequest
    device_library: str | None = None
    elsewhere: Mapping[int, Span] = MappingProxyType({})  # as in `LibraryEdit`


class _Company(NamedTuple):
    """The wheel that some libraries are in, as far as their proof depends on it."""

    platform: str
    members: frozenset[str]  # those of the input that it keeps


class _Output(NamedTuple):
    wheel: Zip
    request: WheelRequest
    naming: Naming
    names: Mapping[str, str]  # of its members, old to new
    hashes: Mapping[str, members.Listed]


@contextmanager
def failing_clearly() -> Iterator[None]:
    """Say that verification failed, also when the output cannot even be read."""
    try:
        try:
            yield
        except _READ_FAULTS as error:
            raise VerificationError(f"it does not read back: {error}") from error
    except VerificationError as error:
        error.message = f"verification failed: {error.message}"
        error.hint = "Nothing was published. --exclude leaves a member as it is."
        raise


class Verifier:
    """Verifies the wheels made from one input. What it learns of the input serves them all."""

    def __init__(self, source: InputWheel, workers: Workers, new_path: Callable[[], Path]) -> None:
        """`new_path` names a scratch file that does not exist yet."""
        self._source, self._workers, self._new_path = source, workers, new_path
        self._libraries = LibraryVerifier(workers)
        self._unpacked: dict[str, Span] = {}
        self._crcs: dict[Span, int] = {}
        self._digests: dict[str, bytes] = {}
        self._proved_hosts: set[tuple[Span, bytes, str]] = set()
        self._proved_sets: dict[object, list[LibraryProof]] = {}
        self._built_digest = cache(_sha256)
        self._proving_built = threading.Lock()

    @cached_property
    def _input(self) -> Zip:
        return Zip(self._source.data)

    def study(self, names: Sequence[str]) -> None:
        """Read these libraries of the input now, so that `verify` has less to do."""
        originals = [self._source.unpacked[name] for name in names]
        self._workers.map("scan", self._libraries.study, originals, lambda old: len(old) // 64)

    def prove_built(self, request: WheelRequest) -> None:
        """Prove the libraries as they were built, which need not be in a zip yet.

        `verify` can then skip the proof, if it finds the very same libraries in the output.
        """
        if request.as_host or not request.built:
            return
        names = [name for name in self._input.members if name not in request.removed]
        with self._proving_built:
            libraries = []
            for name in names:
                if (own := request.libraries.get(name)) and not own.excluded:
                    new = request.built.get(name)
                    digest = b"" if new is None else self._built_digest(new)
                    libraries.append(_Library(name, self._original(name), new, digest, own))
            self._prove(libraries, self._company(request, names))

    def _company(self, request: WheelRequest, names: Iterable[str]) -> _Company:
        platform = FileName.parse(request.file_name).tags[-1]
        return _Company(platform, frozenset(self._input.members.keys() & names))

    def verify(
        self, path: Path, request: WheelRequest, index: DeviceIndex | None = None
    ) -> Verification:
        """Raise `VerificationError` unless the file at `path` is what `request` allows.

        A host wheel is joined with what it would get from `index`, with each extra and with none.
        """
        with failing_clearly(), path.open("rb") as file, ExitStack() as copies:
            output = self._open(Span(OpenFile(file), 0, path.stat().st_size), request)
            with self._workers.head_start(lambda: self.prove_built(request)):
                libraries = self._read_members(output, copies)
            if request.as_host and index:
                proofs = self._prove_host(libraries, output, request.as_host, index)
            else:
                proofs = self._prove(libraries, self._company(request, output.names))
        return Verification(
            members=sum(not name.endswith("/") for name in output.wheel.members),
            libraries=sum(library.new is not None for library in libraries),
            fatbins=sum(proof.fatbins for proof in proofs),
            slices=sum(proof.slices for proof in proofs),
            compressed_slices=sum(proof.compressed_slices for proof in proofs),
        )

    def _open(self, data: Span, request: WheelRequest) -> _Output:
        """Check all that needs no member but RECORD to be inflated."""
        wheel = Zip(data)
        check_zip(wheel)
        if is_bomb(wheel) and not is_bomb(self._input):
            raise VerificationError("PyPI would take it for a zip bomb")
        naming = expected_naming(self._input, self._source.file_name, request.file_name)
        names = members.check_listing(self._input, wheel, naming, request)
        hashes = members.read_record(wheel, naming.dist_info)
        return _Output(wheel, request, naming, names, hashes)

    def _read_members(self, output: _Output, copies: ExitStack) -> list[_Library]:
        sizes = {name: output.wheel.members[path].file_size for name, path in output.names.items()}
        found = self._workers.map(
            STAGE,
            lambda batch: [self._read_member(name, output, copies) for name in batch],
            list(members.in_batches(output.names, sizes)),
            # Streaming holds little. The size still counts, so that large members start first.
            lambda batch: sum(sizes[name] for name in batch) // 1024,
        )
        by_name = {library.name: library for batch in found for library in batch if library}
        return [by_name[name] for name in output.names if name in by_name]

    def _read_member(self, name: str, output: _Output, copies: ExitStack) -> _Library | None:
        """Prove a member, or unpack it if it is a library that may have been edited."""
        wheel, request, naming, names, hashes = output
        path, own = names[name], request.libraries.get(name)
        own = None if own and own.excluded else own
        old, new = self._input.members.get(name), wheel.members[path]
        edited = own and old and (old.CRC, old.file_size) != (new.CRC, new.file_size)
        built = request.built.get(name) if edited else None
        with in_member(path):
            if own and built:
                digest = members.read_member(wheel, path, hashes.get(path), None)
                if digest == self._built_digest(built):
                    return _Library(name, self._original(name), built, digest, own)
            copy = self._new_path() if edited else None
            digest = members.read_member(wheel, path, hashes.get(path), copy)
            is_metadata = name == f"{naming.old_dist_info}/METADATA"
            if is_metadata and request.as_host:
                added_requirements(self._input.read(name), wheel.read(path), request.as_host)
            elif is_metadata and naming.is_renamed:
                check_renamed_metadata(self._input.read(name), wheel.read(path), naming.file_name)
            elif not copy and not self._is_as_expected(name, digest, output):
                raise VerificationError("its content changed")
            if own and copy:
                copies.callback(copy.unlink)
                return _Library(name, self._original(name), Span.of_file(copy), digest, own)
            return _Library(name, self._original(name), None, b"", own) if own else None

    def _is_as_expected(self, name: str, digest: bytes, output: _Output) -> bool:
        folder, _, base = name.partition("/")
        is_own = folder == output.naming.old_dist_info
        if is_own and base == "RECORD":
            return True
        if name in output.request.written and not (is_own and base in ("METADATA", "WHEEL")):
            return digest == hashlib.sha256(output.request.written[name]).digest()
        if members.is_zipped_alike(self._input, name, output.wheel, output.names[name]):
            return True
        if name not in self._digests:
            self._digests[name] = members.read_member(self._input, name, None, None)
        return digest == self._digests[name]

    def _original(self, name: str) -> Span:
        """A member of the input, unpacked."""
        data = self._source.unpacked.get(name)
        if data is None:
            if name not in self._unpacked:
                self._unpacked[name] = write_file(self._new_path(), self._input.chunks(name))
            return self._unpacked[name]
        if data not in self._crcs:
            crc = 0
            for chunk in data.chunks():
                crc = zlib_ng.crc32(chunk, crc)
            self._crcs[data] = crc
        row = self._input.members[name]
        if (self._crcs[data], len(data)) != (row.CRC, row.file_size):
            raise VerificationError("its unpacked original is not what the input holds")
        return data

    def _binaries(self, names: Iterable[str]) -> list[Span]:
        """Those of these members of the input that are libraries or fatbins, unpacked."""
        return [
            self._original(name)
            for name in names
            if self._input.head(name).startswith(_BINARY_STARTS)
        ]

    def _prove_host(
        self, libraries: list[_Library], output: _Output, host: HostRequest, index: DeviceIndex
    ) -> list[LibraryProof]:
        """Prove each way to install it. The proofs are those of the install without an extra."""
        metadata, wheel_file = (
            f"{output.naming.dist_info}/{name}" for name in ("METADATA", "WHEEL")
        )
        added = added_requirements(self._input.read(metadata), output.wheel.read(metadata), host)
        images = {
            library.name: (read_image(library.old), read_image(library.new))
            for library in libraries
            if library.new is not None and library.name in host.sonames
        }
        proofs = {}
        for extra in (None, *host.extras):
            installed = index.install(added, output.naming.file_name, extra)
            joined = []
            for library in libraries:
                if library.name in images:
                    path = installed_path(library.name, output.wheel.read(wheel_file))
                    with in_member(library.name):
                        elsewhere = imported_containers(*images[library.name], path, installed)
                    library = library._replace(
                        request=host.extras[extra][library.name] if extra else library.request,
                        device_library=host.sonames[library.name],
                        elsewhere=elsewhere,
                    )
                joined.append(library)
            proofs[extra] = self._prove(joined, self._company(output.request, output.names))
        return proofs[None]

    def _prove(self, libraries: list[_Library], company: _Company) -> list[LibraryProof]:
        """Prove the libraries of one output together, unless the very same ones were."""
        contents = (
            (name, digest, request, soname, *elsewhere.items())
            for name, _, _, digest, request, soname, elsewhere in libraries
        )
        key = (company, *contents)
        if key not in self._proved_sets:
            self._proved_sets[key] = self._prove_distinct(libraries, company)
        return self._proved_sets[key]

    def _prove_distinct(self, libraries: list[_Library], company: _Company) -> list[LibraryProof]:
        """Equal copies need one proof, as does a library without device code in all variants."""
        edits: dict[tuple[Span, bytes, LibraryRequest, frozenset[Span]], LibraryEdit] = {}
        platform = company.platform
        for name, old, new, digest, request, soname, elsewhere in libraries:
            if (old, digest, request.strip) not in self._proved_hosts:
                after = old if new is None else new
                edit = LibraryEdit(name, old, after, request, platform, elsewhere, soname)
                edits.setdefault((old, digest, request, frozenset(elsewhere.values())), edit)
        others = sorted(company.members - {library.name for library in libraries})
        proofs = self._libraries.verify(list(edits.values()), lambda: self._binaries(others))
        for (old, digest, request, _), proof in zip(edits, proofs, strict=True):
            if not proof.fatbins:
                self._proved_hosts.add((old, digest, request.strip))
        return proofs


def _sha256(data: Span) -> bytes:
    digest = hashlib.sha256()
    for chunk in data.chunks():
        digest.update(chunk)
    return digest.digest()
