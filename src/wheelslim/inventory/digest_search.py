"""Search bytes for the digests of many files at once: raw, in hexadecimal or in base64."""

from __future__ import annotations

import base64
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

Owner = TypeVar("Owner", bound=Hashable)

USUAL_ALGORITHMS = ("md5", "sha1", "sha256", "sha512")
# Hashing a library in every way would be slow, so these are tried only where a file names them.
_RARE_ALGORITHMS = {
    (b"sha224", b"sha-224"): ("sha224",),
    (b"sha384", b"sha-384"): ("sha384",),
    (b"sha3_", b"sha3-"): ("sha3_256", "sha3_384", "sha3_512"),
    (b"blake2", b"b2sum"): ("blake2b", "blake2s"),
}
# The same names, by their first letters: a pattern with a fixed start is searched quickly.
_RARE_NAMES = (re.compile(rb"sha(?:-?224|-?384|3[_-])"), re.compile(rb"b(?:lake2|2sum)"))
_WORD = 8
_LONGEST_FORM = 128
_SIEVE_BITS = 22
_MIXER = 0x9E3779B97F4A7C15  # odd, so that every bit of a word counts in the product's top bits


def algorithms_named_in(text: bytes) -> list[str]:
    """The rare hash algorithms that this text mentions."""
    text = text.lower()
    found = {name for pattern in _RARE_NAMES for name in pattern.findall(text)}
    mentioned = (group for names, group in _RARE_ALGORITHMS.items() if found.intersection(names))
    return [algorithm for group in mentioned for algorithm in group]


class DigestSearch(Generic[Owner]):
    """Knows the digests of some files, each by its owner."""

    def __init__(self, digests: Iterable[tuple[Owner, bytes]], with_numpy: bool = False) -> None:
        """`with_numpy` searches several times as fast, after an import that takes a while."""
        # Wherever a digest lies, one of its first eight words is aligned. Looking up the aligned
        # words of the data finds every digest in one pass.
        self._by_word: dict[int, list[tuple[bytes, Owner]]] = defaultdict(list)
        for owner, value in digests:
            for form in _forms(value):
                for start in range(_WORD):
                    self._by_word[_words(form[start:])[0]].append((form, owner))
        self._words = frozenset(self._by_word)
        self._suspects: Callable[[bytes], Iterable[int]] = (
            _sieve(self._words) if with_numpy else _words
        )

    def owners_in(self, chunks: Iterable[bytes]) -> set[Owner]:
        """The owners of the digests that this stream holds."""
        owners, window = set(), b""
        for chunk in chunks:
            window = window[-_LONGEST_FORM:] + chunk
            for word in self._words.intersection(self._suspects(window)):
                owners |= {owner for form, owner in self._by_word[word] if form in window}
        return owners


def _forms(digest: bytes) -> set[bytes]:
    texts = (base64.b64encode(digest), base64.urlsafe_b64encode(digest), base64.b16encode(digest))
    return {digest, digest.hex().encode(), *(text.rstrip(b"=") for text in texts)}


def _sieve(wanted: frozenset[int]) -> Callable[[bytes], Iterable[int]]:
    """A function that gives the words of some data which may be `wanted`, and few others."""
    import numpy as np

    mixer, shift = np.uint64(_MIXER), np.uint64(64 - _SIEVE_BITS)
    table = np.zeros(2**_SIEVE_BITS, np.bool_)
    table[np.fromiter(wanted, np.uint64) * mixer >> shift] = True

    def suspects(data: bytes) -> Iterable[int]:
        words = np.frombuffer(data, np.uint64, len(data) // _WORD)
        return set(words[table.take((words * mixer >> shift).view(np.int64))].tolist())

    return suspects


def _words(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) // _WORD * _WORD].cast("Q")
