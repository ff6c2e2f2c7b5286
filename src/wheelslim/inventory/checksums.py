"""Find checksum references: whatever holds a checksum or signature of a library's exact bytes."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.elf.tables import MAGIC, Tables
from wheelslim.inventory.digest_search import USUAL_ALGORITHMS, Searched, search
from wheelslim.inventory.keyed_checksums import keyed_checksums
from wheelslim.inventory.library import Library
from wheelslim.packages.base import Source
from wheelslim.packages.folder.source import FileSource
from wheelslim.support.spans import Span, digest_with, joined, total_size
from wheelslim.support.workers import Workers

_SUMS = r"(?:md5|sha\d*(?:[-_]\d+)?|b[23]|blake[23]\w?|crc(?:32)?|ck|check)(?:[-_]?sums?)?"
_SIDECAR = re.compile(
    rf"\.?(.+?)\.(?:{_SUMS}|hmac|chk|hash|digest|sums?|sig|sign|asc|p7s|minisig|sigstore)"
    r"(?:\.txt|\.json)?",
    re.IGNORECASE,
)
_SBOM = re.compile(r"\.dist-info/sboms/|\.(?:cdx|spdx)(?:\.\w+)?$|(?:^|[/_.-])s?bom\.\w+$", re.I)
# Strings that only a module with a FIPS integrity test holds.
_SELF_TESTS = {
    (b"OSSL_provider_init", b"module-mac"): "OpenSSL's FIPS provider",
    (b"OSSL_provider_init", b"Module_Integrity"): "OpenSSL's FIPS provider",
    (b"FIPS_incore_fingerprint",): "OpenSSL's FIPS object module",
    (b"BORINGSSL_integrity_test",): "the FIPS module of BoringSSL and AWS-LC",
    (b".note.fdo.integrity",): "libgcrypt in FIPS mode",
}
_LIST = re.compile(
    r"(?:.*[-_.])?(?:(?:md5|sha\d*|b[23]|ck|check)[-_]?sums?|hashes|digests)(?:\.\w+)?",
    re.IGNORECASE,
)
_WORD = re.compile(rb"[^\s/\\*\"',:=()]+")
_WORTH_IMPORTING_NUMPY = 12 * 2**20
_LARGEST_LIST = 64 * 2**20


class ChecksumReferences(NamedTuple):
    """What would no longer match after an edit."""

    binding: dict[str, str]  # by library, why it must keep its bytes
    lists: dict[str, set[bytes]]  # by checksum list, its words: the file names are among them

    def lists_naming(self, removed: Collection[str]) -> dict[str, list[str]]:
        """By each list that stays, the removed members whose file names it holds."""
        by_base = {PurePosixPath(name).name.encode(): name for name in sorted(removed)}
        return {
            member: sorted(by_base[word] for word in named)
            for member, words in self.lists.items()
            if member not in removed and (named := by_base.keys() & words)
        }


def find_checksum_references(
    source: Source, libraries: Sequence[Library], digests: Mapping[str, bytes], workers: Workers
) -> ChecksumReferences:
    """Search the source's members."""
    editable = [library for library in libraries if library.is_editable]
    found = ChecksumReferences({}, dict(_checksum_lists(source)))
    if not editable:
        return found
    for library, holder in _digest_holders(editable, libraries, source, digests, workers):
        for name in library.names:
            found.binding.setdefault(name, f"{holder} holds its digest")
    for name, reason in (
        *_checksum_files(editable, source, found.lists),
        *_debug_links(editable, libraries),
        *_self_tests(editable, workers),
    ):
        found.binding.setdefault(name, reason)
    for name, holder in keyed_checksums(source, [n for lib in editable for n in lib.names]):
        if not _SBOM.search(holder):
            found.binding.setdefault(name, f"{holder} seems to hold a keyed checksum of it")
    return found


def _digest_holders(
    editable: Sequence[Library],
    libraries: Sequence[Library],
    source: Source,
    digests: Mapping[str, bytes],
    workers: Workers,
) -> Iterator[tuple[Library, str]]:
    by_name = {name: library for library in libraries for name in library.names}
    # A library can't hold its own digest, and its copies need no second look.
    names = [
        name
        for name in source.files
        if name not in source.records
        if name not in by_name or (name == by_name[name].name and editable != [by_name[name]])
    ]
    files = [
        Searched(joined(by_name[name].host_parts()).chunks)
        if name in by_name
        else Searched(source.reader(name), name)
        for name in names
    ]
    sizes = {file: source.files[name].size for name, file in zip(names, files, strict=True)}
    with_numpy = sum(sizes.values()) > _WORTH_IMPORTING_NUMPY
    named: set[str] = set()

    def search_for(algorithms: Sequence[str]) -> Iterator[tuple[Library, str]]:
        jobs = [(library, a) for library in editable for a in algorithms if a != "sha256"]
        hashed = [(library.data, algorithm) for library, algorithm in jobs]
        taken = workers.map(
            "scan", digest_with, hashed, lambda j: len(j[0]) // 1024, picklable=True
        )
        owners = {digest: library for digest, (library, _) in zip(taken, jobs, strict=True)}
        if "sha256" in algorithms:
            owners |= {digests[library.name]: library for library in editable}
        task = partial(search, frozenset(owners), with_numpy)
        results = workers.map("scan", task, files, lambda file: sizes[file] // 1024, picklable=True)
        for name, found in zip(names, results, strict=True):
            named.update(found.algorithms)
            yield from ((owners[digest], name) for digest in found.digests)

    if names:
        yield from search_for(USUAL_ALGORITHMS)
    if named:
        yield from search_for(sorted(named))


def _checksum_files(
    editable: Sequence[Library], source: Source, lists: Mapping[str, set[bytes]]
) -> Iterator[tuple[str, str]]:
    """Keyed hashes and signatures can't be recognised by content, only by their file's name."""
    sidecars: dict[str, str] = {}
    listers = {word: member for member, words in lists.items() for word in words}
    for member in (*source.files, *_neighbours(source)):
        path = PurePosixPath(member)
        if match := _SIDECAR.fullmatch(path.name):
            sidecars[match[1]] = sidecars[f"{path.parent}/{match[1]}"] = member
    for name in (name for library in editable for name in library.names):
        path = PurePosixPath(name)
        if holder := sidecars.get(path.name) or sidecars.get(f"{path.parent}/{path.stem}"):
            yield name, f"{holder} is its checksum or signature"
        elif holder := listers.get(path.name.encode()):
            yield name, f"the checksum list {holder} names it"


def _neighbours(source: Source) -> dict[str, Path]:
    """Return the files that lie beside a library which is the whole input, by name."""
    if not isinstance(source, FileSource):
        return {}
    return {path.name: path for path in sorted(source.location.glob("*")) if path.is_file()}


def _debug_links(
    editable: Sequence[Library], libraries: Sequence[Library]
) -> Iterator[tuple[str, str]]:
    """A stripped library names the file that has its debug info, with that file's CRC."""
    linkers = {}
    for library in libraries:
        for link in _link_sections(library.data):
            linkers[PurePosixPath(link.partition(b"\0")[0].decode(errors="replace")).name] = library
    for library in editable:
        for name in library.names:
            linker = linkers.get(PurePosixPath(name).name, library)
            if linker is not library and library.strippable("all"):
                yield name, f"the debug link of {linker.name} names it, with a checksum"


def _link_sections(data: Span) -> list[bytes]:
    try:
        tables = Tables(data) if data.peek(0, 4) == MAGIC else None
        return [
            data.peek(row.offset, min(row.size, 4096))
            for name, row in (zip(tables.names, tables.sections, strict=True) if tables else ())
            if name in (b".gnu_debuglink", b".gnu_debugaltlink")
        ]
    except MalformedError:
        return []


def _self_tests(editable: Sequence[Library], workers: Workers) -> Iterator[tuple[str, str]]:
    parts = [library.host_parts() for library in editable]
    kinds = workers.map(
        "scan", _self_test_in, parts, lambda p: total_size(p) // 1024, picklable=True
    )
    for library, kind in zip(editable, kinds, strict=True):
        if kind:
            yield from ((name, f"it tests its own bytes, as {kind} does") for name in library.names)


def _self_test_in(parts: Sequence[Span]) -> str:
    @cache
    def holds(sign: bytes) -> bool:
        return any(next(part.find_all(sign), None) is not None for part in parts)

    return next((kind for signs, kind in _SELF_TESTS.items() if all(map(holds, signs))), "")


def _checksum_lists(source: Source) -> Iterator[tuple[str, set[bytes]]]:
    """Yield each checksum list with its words: the file names are among them."""
    for member, file in source.files.items():
        if _is_list(member, file.size):
            yield member, set(_WORD.findall(b"".join(source.chunks(member))))
    for name, path in _neighbours(source).items():
        if os.access(path, os.R_OK) and _is_list(name, path.stat().st_size):
            yield name, set(_WORD.findall(path.read_bytes()))


def _is_list(name: str, size: int) -> bool:
    path = PurePosixPath(name)
    return bool(_LIST.fullmatch(path.name)) and path.suffix != ".py" and size <= _LARGEST_LIST
