"""Prove that no checksum file vouches for the old bytes of an edited library.

The planner searches every byte of every member. This second look is only at names and at small
text files, so it finds no reference that the planner should not have found.
"""

from __future__ import annotations

import base64
import re
import string
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from posixpath import basename, splitext

from wheelslim.errors import VerificationError
from wheelslim.support.spans import Span, digest_with
from wheelslim.support.workers import Workers

_SIDECAR_ENDINGS = {".md5", ".sha1", ".sha224", ".sha256", ".sha384", ".sha512", ".hmac", ".chk"}
_SIDECAR_ENDINGS |= {".md5sum", ".sha256sum", ".checksum", ".sig", ".asc", ".p7s", ".minisig"}
_LIST = re.compile(r"(?:md5|sha\d+|b2|check)sums(?:\.txt)?", re.IGNORECASE)
# Records follow each edit.
_NO_VOUCHER = re.compile(r"RECORD|conda-meta/", re.IGNORECASE)
_NO_TEXT = (".h", ".hpp", ".cuh", ".inl", ".pyc", ".cubin", ".hsaco", ".so")
_LARGEST_TEXT = 2**18
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # by hexadecimal digits
_BASE64_OF_SHA256 = 43
_ALPHABET = (string.ascii_letters + string.digits + "+/").encode()
_AS_WORDS = bytes(byte if byte in _ALPHABET else 32 for byte in range(256))
_AS_MARKS = bytes(120 if byte in _ALPHABET else 32 for byte in range(256))
_MODULE_MAC = re.compile(rb"(?m)^module-mac *= *(?:[0-9A-F]{2}:){15}")


class ChecksumFiles:
    """The checksum files of one input. `sizes` lists its files, which `read` gives."""

    def __init__(self, sizes: Callable[[], Mapping[str, int]], read: Callable[[str], bytes]):
        self._sizes, self._read = sizes, read
        self._cleared: set[str] = set()

    def check(self, edited: Mapping[str, Span], workers: Workers) -> None:
        """Raise if some file vouches for one of these members, which had these bytes."""
        if not (names := [name for name in edited if name not in self._cleared]):
            return
        by_name, by_digest = self._references
        jobs = [(name, algorithm) for name in names for algorithm in by_digest]
        hashed = [(edited[name], algorithm) for name, algorithm in jobs]
        digests = workers.map(
            "verify", digest_with, hashed, lambda j: len(j[0]) // 1024, picklable=True
        )
        holders = [(name, by_name.get(basename(name))) for name in names]
        for (name, algorithm), digest in zip(jobs, digests, strict=True):
            holders.append((name, by_digest[algorithm].get(digest)))
        for name, holder in holders:
            if holder:
                raise VerificationError(f"it changed, though {holder} vouches for it", member=name)
        self._cleared.update(names)

    @cached_property
    def _references(self) -> tuple[dict[str, str], dict[str, dict[bytes, str]]]:
        """The files that vouch: by the file name that they mean, and by algorithm and digest."""
        by_name: dict[str, str] = {}
        by_digest: dict[str, dict[bytes, str]] = {}
        for member, size in self._sizes().items():
            stem, ending = splitext(basename(member))
            if ending.lower() in _SIDECAR_ENDINGS:
                by_name[stem.removeprefix(".")] = member
            if size > _LARGEST_TEXT or ending in _NO_TEXT or _NO_VOUCHER.search(member):
                continue
            if b"\0" in (text := self._read(member)):
                continue
            if _LIST.fullmatch(basename(member)):
                words = text.decode(errors="replace").split()
                by_name |= {basename(word.lstrip("*")): member for word in words}
            if ending == ".cnf" and _MODULE_MAC.search(text):
                by_name |= dict.fromkeys(("fips.so", "fips.dll"), member)
            for algorithm, digest in digests_in(text):
                by_digest.setdefault(algorithm, {})[digest] = member
        return by_name, by_digest


def digests_in(text: bytes) -> Iterator[tuple[str, bytes]]:
    """Each word that has the form of a digest, with the algorithm that its length suggests."""
    if b"x" * min(_ALGORITHMS) not in text.translate(_AS_MARKS):
        return
    for word in text.translate(_AS_WORDS).split():
        if len(word) == _BASE64_OF_SHA256 and word + b"=" in text:
            yield "sha256", base64.b64decode(word + b"=")
        elif len(word) in _ALGORITHMS and re.fullmatch(rb"[0-9a-f]+|[0-9A-F]+", word):
            yield _ALGORITHMS[len(word)], bytes.fromhex(word.decode())
