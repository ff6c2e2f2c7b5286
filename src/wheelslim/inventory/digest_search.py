"""Search bytes for the digests of many files at once: raw, in hexadecimal or in base64."""

from __future__ import annotations

import base64
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from wheelslim.support.spans import Reader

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


class Searched(NamedTuple):
    """A file to search."""

    read: Reader
    name: str = ""  # if it has one, that and its first chunk may mention rare algorithms


class Found(NamedTuple):
    """What one file holds."""

    digests: set[bytes]
    algorithms: list[str]  # the rare ones that it mentions


def search(digests: frozenset[bytes], with_numpy: bool, file: Searched) -> Found:
    """`with_numpy` searches several times as fast, after an import that takes a while."""
    index, found, window = _index(digests, with_numpy), Found(set(), []), b""
    for chunk in file.read():
        if file.name and not window:
            found.algorithms.extend(_algorithms_named_in(file.name.encode() + chunk))
        window = window[-_LONGEST_FORM:] + chunk
        for word in index.forms.keys() & index.suspects(window):
            found.digests.update(digest for form, digest in index.forms[word] if form in window)
    return found


def _algorithms_named_in(text: bytes) -> list[str]:
    text = text.lower()
    found = {name for pattern in _RARE_NAMES for name in pattern.findall(text)}
    mentioned = (group for names, group in _RARE_ALGORITHMS.items() if found.intersection(names))
    return [algorithm for group in mentioned for algorithm in group]


class _Index(NamedTuple):
    forms: Mapping[int, list[tuple[bytes, bytes]]]  # by word, each form that has it and its digest
    suspects: Callable[[bytes], Iterable[int]]  # the words of some data that are worth looking up


@lru_cache(maxsize=2)
def _index(digests: frozenset[bytes], with_numpy: bool) -> _Index:
    """Wherever a digest lies, one of its first eight words is aligned.

    So looking up the aligned words of the data finds every digest in one pass.
    """
    forms = defaultdict(list)
    for digest in digests:
        for form in _forms(digest):
            for start in range(_WORD):
                forms[_words(form[start:])[0]].append((form, digest))
    return _Index(forms, _sieve(forms) if with_numpy else _words)


def _forms(digest: bytes) -> set[bytes]:
    texts = (base64.b64encode(digest), base64.urlsafe_b64encode(digest), base64.b16encode(digest))
    return {digest, digest.hex().encode(), *(text.rstrip(b"=") for text in texts)}


def _sieve(wanted: Iterable[int]) -> Callable[[bytes], Iterable[int]]:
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
