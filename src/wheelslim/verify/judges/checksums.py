"""Check that no file holds a checksum or signature of a library that was edited.

Before any edit, the planner searches every byte of every member for such checksums. The verifier
searches only file names and small text files. Any checksum found here is one that the planner
missed.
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
_CHECKSUM_LIST = re.compile(r"(?:md5|sha\d+|b2|check)sums(?:\.txt)?", re.IGNORECASE)
# wheelslim updates the installers' own records, so the checksums in them do not count.
_INSTALL_RECORD = re.compile(r"RECORD|conda-meta/", re.IGNORECASE)
_SKIPPED_ENDINGS = (".h", ".hpp", ".cuh", ".inl", ".pyc", ".cubin", ".hsaco", ".so")
_LARGEST_TEXT = 2**18
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}  # by the number of hex digits
_BASE64_OF_SHA256 = 43  # characters, without the final "="
_ALPHABET = (string.ascii_letters + string.digits + "+/").encode()
# Tables for `bytes.translate`. Both turn all that is not in the alphabet into spaces, and the
# second turns the rest into "x", so that a long word can be found by a quick search.
_AS_WORDS = bytes(byte if byte in _ALPHABET else ord(" ") for byte in range(256))
_AS_MARKS = bytes(ord("x") if byte in _ALPHABET else ord(" ") for byte in range(256))
# OpenSSL's configuration holds a MAC of its FIPS module in such a line.
_MODULE_MAC = re.compile(rb"(?m)^module-mac *= *(?:[0-9A-F]{2}:){15}")


class ChecksumFiles:
    """Finds the checksums and signatures that an input holds of its own files.

    `sizes` returns the size of each of the input's files by name, and `read` returns a file's
    bytes.
    """

    def __init__(self, sizes: Callable[[], Mapping[str, int]], read: Callable[[str], bytes]):
        self._sizes = sizes
        self._read = read
        self._cleared: set[str] = set()  # the members that have passed `check`

    def check(self, edited: Mapping[str, Span], workers: Workers) -> None:
        """Raise if any file holds the checksum of an edited member.

        `edited` maps the name of each edited member to its original bytes.
        """
        names = [name for name in edited if name not in self._cleared]
        if not names:
            return
        by_name, by_digest = self._references
        jobs = [(name, algorithm) for name in names for algorithm in by_digest]
        hashed = [(edited[name], algorithm) for name, algorithm in jobs]
        digests = workers.map("verify", digest_with, hashed, _hashing_weight, picklable=True)
        holders = [(name, by_name.get(basename(name))) for name in names]
        for (name, algorithm), digest in zip(jobs, digests, strict=True):
            holders.append((name, by_digest[algorithm].get(digest)))
        for name, holder in holders:
            if holder:
                message = f"this file changed, although {holder} holds its checksum or signature"
                raise VerificationError(message, member=name)
        self._cleared.update(names)

    @cached_property
    def _references(self) -> tuple[dict[str, str], dict[str, dict[bytes, str]]]:
        """Two tables for finding the checksum file or signature file of a library.

        The first maps a library's base name to such a file, as in {"a.so": "lib/a.so.sig"}. The
        second maps an algorithm and a digest to the text file with that digest in it, as in
        {"sha256": {digest: "hashes.txt"}}.
        """
        by_name: dict[str, str] = {}
        by_digest: dict[str, dict[bytes, str]] = {}
        for member, size in self._sizes().items():
            stem, ending = splitext(basename(member))
            if ending.lower() in _SIDECAR_ENDINGS:
                by_name[stem.removeprefix(".")] = member
            if size > _LARGEST_TEXT or ending in _SKIPPED_ENDINGS or _INSTALL_RECORD.search(member):
                continue
            text = self._read(member)
            if b"\0" in text:
                continue
            if _CHECKSUM_LIST.fullmatch(basename(member)):
                words = text.decode(errors="replace").split()
                by_name |= {basename(word.lstrip("*")): member for word in words}
            if ending == ".cnf" and _MODULE_MAC.search(text):
                by_name |= dict.fromkeys(("fips.so", "fips.dll"), member)
            for algorithm, digest in digests_in(text):
                by_digest.setdefault(algorithm, {})[digest] = member
        return by_name, by_digest


def _hashing_weight(job: tuple[Span, str]) -> int:
    """Return the file's size in KiB, so that `Workers.map` hashes the largest files first."""
    data, _ = job
    return len(data) // 1024


def digests_in(text: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield (algorithm, digest) for each word in `text` that looks like a hex or base64 digest."""
    if b"x" * min(_ALGORITHMS) not in text.translate(_AS_MARKS):
        return
    for word in text.translate(_AS_WORDS).split():
        if len(word) == _BASE64_OF_SHA256 and word + b"=" in text:
            yield "sha256", base64.b64decode(word + b"=")
        elif len(word) in _ALGORITHMS and re.fullmatch(rb"[0-9a-f]+|[0-9A-F]+", word):
            yield _ALGORITHMS[len(word)], bytes.fromhex(word.decode())
