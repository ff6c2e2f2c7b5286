"""Find the libraries whose exact bytes are protected by a checksum or a signature.

After an edit the checksum would no longer match, so the planner leaves such a library alone. The
checksum may be in any other member, in a sidecar file such as `libfoo.so.sha256`, in a checksum
list such as `SHA256SUMS`, in a debug link, or in the library's own FIPS self-test.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from wheelslim.errors import MalformedError
from wheelslim.formats.elf.tables import MAGIC, Tables
from wheelslim.inventory.digest_holders import find_digest_holders
from wheelslim.inventory.keyed_checksums import keyed_checksums
from wheelslim.inventory.library import Library
from wheelslim.packages.base import Source
from wheelslim.packages.folder.source import FileSource
from wheelslim.support.sizes import MIB
from wheelslim.support.spans import Span, total_size
from wheelslim.support.workers import Workers

_SUMS = r"(?:md5|sha\d*(?:[-_]\d+)?|b[23]|blake[23]\w?|crc(?:32)?|ck|check)(?:[-_]?sums?)?"
_SIDECAR = re.compile(
    rf"\.?(?P<subject>.+?)\.(?:{_SUMS}|hmac|chk|hash|digest|sums?|sig|sign|asc|p7s|minisig|sigstore)"
    r"(?:\.txt|\.json)?",
    re.IGNORECASE,
)
_SBOM = re.compile(r"\.dist-info/sboms/|\.(?:cdx|spdx)(?:\.\w+)?$|(?:^|[/_.-])s?bom\.\w+$", re.I)
# Strings that occur together only in a module with a FIPS integrity test, and that module's name.
_SELF_TESTS = {
    (b"OSSL_provider_init", b"module-mac"): "OpenSSL's FIPS provider",
    (b"OSSL_provider_init", b"Module_Integrity"): "OpenSSL's FIPS provider",
    (b"FIPS_incore_fingerprint",): "OpenSSL's FIPS object module",
    (b"BORINGSSL_integrity_test",): "the FIPS module of BoringSSL and AWS-LC",
    (b".note.fdo.integrity",): "libgcrypt in FIPS mode",
}
_LIST_NAME = re.compile(
    r"(?:.*[-_.])?(?:(?:md5|sha\d*|b[23]|ck|check)[-_]?sums?|hashes|digests)(?:\.\w+)?",
    re.IGNORECASE,
)
_WORD = re.compile(rb"[^\s/\\*\"',:=()]+")
_LARGEST_LIST = 64 * MIB
_LONGEST_DEBUG_LINK = 4096


class ChecksumReferences(NamedTuple):
    """The checksums and signatures in an input that an edit or a removal would invalidate."""

    binding: dict[str, str]  # for each library that must keep its bytes, the reason
    lists: dict[str, set[bytes]]  # for each checksum list, its words, which include file names

    def lists_naming(self, removed: Collection[str]) -> dict[str, list[str]]:
        """Map each checksum list, such as SHA256SUMS, to the members of `removed` that it names.

        A list is left out if it names none of them, or is itself removed.
        """
        by_file_name = {PurePosixPath(name).name.encode(): name for name in sorted(removed)}
        mentions = {}
        for checksum_list, words in self.lists.items():
            file_names = by_file_name.keys() & words
            if file_names and checksum_list not in removed:
                mentions[checksum_list] = sorted(by_file_name[name] for name in file_names)
        return mentions


def find_checksum_references(
    source: Source, libraries: Sequence[Library], digests: Mapping[str, bytes], workers: Workers
) -> ChecksumReferences:
    """Search the input for checksums and signatures of the libraries that could be edited.

    `digests` gives each member's SHA-256. If a library has several checksums, only the first that
    is found is reported.
    """
    lists = dict(_checksum_lists(source))
    editable = [library for library in libraries if library.is_editable]
    if not editable:
        return ChecksumReferences({}, lists)
    names = [name for library in editable for name in library.names]
    reasons: dict[str, str] = {}
    for library, holder in find_digest_holders(source, libraries, digests, workers):
        for name in library.names:
            reasons.setdefault(name, f"{holder} holds its digest")
    for name, reason in (
        *_named_by_checksum_files(names, source, lists),
        *_named_by_debug_links(editable, libraries),
        *_self_testing(editable, workers),
    ):
        reasons.setdefault(name, reason)
    for name, holder in keyed_checksums(source, names):
        if not _SBOM.search(holder):
            reasons.setdefault(name, f"{holder} seems to hold its HMAC or signature")
    return ChecksumReferences(reasons, lists)


def _named_by_checksum_files(
    names: Sequence[str], source: Source, lists: Mapping[str, set[bytes]]
) -> Iterator[tuple[str, str]]:
    """Yield (member, reason) for each of `names` that has a checksum or signature in a file.

    That file is either named after the member, as `libfoo.so.sig` is, or is a list such as
    `SHA256SUMS` that mentions the member. Only names are compared, because a signature or a keyed
    hash cannot be recomputed.
    """
    sidecars: dict[str, str] = {}
    for member in (*source.files, *_neighbours(source)):
        path = PurePosixPath(member)
        if match := _SIDECAR.fullmatch(path.name):
            sidecars[match["subject"]] = member
            sidecars[f"{path.parent}/{match['subject']}"] = member
    list_by_word = {word: member for member, words in lists.items() for word in words}
    for name in names:
        path = PurePosixPath(name)
        if holder := sidecars.get(path.name) or sidecars.get(f"{path.parent}/{path.stem}"):
            yield name, f"{holder} is its checksum or signature"
        elif holder := list_by_word.get(path.name.encode()):
            yield name, f"the checksum list {holder} names it"


def _neighbours(source: Source) -> dict[str, Path]:
    """If the input is a single library, return the files in its folder by name. Else return {}."""
    if not isinstance(source, FileSource):
        return {}
    return {path.name: path for path in sorted(source.location.glob("*")) if path.is_file()}


def debug_link_reason(referrer: Library) -> str:
    """Return the message that says why the separate debug file of `referrer` must stay unedited."""
    return f"it is the separate debug file of {referrer.name}, which holds this file's checksum"


def _named_by_debug_links(
    editable: Sequence[Library], libraries: Sequence[Library]
) -> Iterator[tuple[str, str]]:
    """Yield (member, reason) for each file that another ELF library names as its debug file."""
    referrers = {}
    for library in libraries:
        for file_name in _debug_link_names(library.data):
            referrers[file_name] = library
    for library in editable:
        for name in library.names:
            referrer = referrers.get(PurePosixPath(name).name)
            if referrer and referrer is not library and library.strippable("all"):
                yield name, debug_link_reason(referrer)


def _debug_link_names(data: Span) -> list[str]:
    """Return the file names in an ELF file's .gnu_debuglink and .gnu_debugaltlink sections."""
    file_names = []
    try:
        if data.peek(0, len(MAGIC)) != MAGIC:
            return []
        tables = Tables(data)
        for name, section in zip(tables.names, tables.sections, strict=True):
            if name in (b".gnu_debuglink", b".gnu_debugaltlink"):
                link = data.peek(section.offset, min(section.size, _LONGEST_DEBUG_LINK))
                path = link.partition(b"\0")[0].decode(errors="replace")
                file_names.append(PurePosixPath(path).name)
    except MalformedError:
        return []
    return file_names


def _self_testing(editable: Sequence[Library], workers: Workers) -> Iterator[tuple[str, str]]:
    """Yield (member, reason) for each library that checks its own bytes when it is loaded."""
    host_parts = [library.host_parts() for library in editable]
    modules = workers.map(
        "scan", _fips_module_in, host_parts, lambda parts: total_size(parts) // 1024, picklable=True
    )
    for library, module in zip(editable, modules, strict=True):
        if module:
            for name in library.names:
                yield name, f"it tests its own bytes at run time, because it contains {module}"


def _fips_module_in(parts: Sequence[Span]) -> str:
    """Return the name of the self-testing FIPS module in these bytes, or "" if there is none."""

    @cache
    def contains(marker: bytes) -> bool:
        return any(next(part.find_all(marker), None) is not None for part in parts)

    for markers, module in _SELF_TESTS.items():
        if all(contains(marker) for marker in markers):
            return module
    return ""


def _checksum_lists(source: Source) -> Iterator[tuple[str, set[bytes]]]:
    """Yield the name of each checksum list, such as SHA256SUMS, with the words in that file."""
    for member, file in source.files.items():
        if _is_checksum_list(member, file.size):
            yield member, set(_WORD.findall(b"".join(source.chunks(member))))
    for name, path in _neighbours(source).items():
        if os.access(path, os.R_OK) and _is_checksum_list(name, path.stat().st_size):
            yield name, set(_WORD.findall(path.read_bytes()))


def _is_checksum_list(name: str, size: int) -> bool:
    path = PurePosixPath(name)
    return bool(_LIST_NAME.fullmatch(path.name)) and path.suffix != ".py" and size <= _LARGEST_LIST
