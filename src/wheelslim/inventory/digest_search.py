"""Search a file for many digests at once, whether written raw, in hexadecimal or in base64.

A *form* is a digest written in one of those ways. A *word* is eight bytes, read as an integer.

The search looks only at the file's aligned words: those at offsets 0, 8, 16 and so on. A form can
lie anywhere, but an aligned word always starts within the form's first eight bytes. So the index
has eight keys for each form: the words at the form's offsets 0 to 7. One pass over the file then
finds every form.
"""

from __future__ import annotations

import base64
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from wheelslim.support.sizes import MIB
from wheelslim.support.spans import Reader

USUAL_ALGORITHMS = ("md5", "sha1", "sha256", "sha512")
# Hashing with every algorithm would be slow, so these are tried only if a file mentions them.
_RARE_ALGORITHMS = {
    (b"sha224", b"sha-224"): ("sha224",),
    (b"sha384", b"sha-384"): ("sha384",),
    (b"sha3_", b"sha3-"): ("sha3_256", "sha3_384", "sha3_512"),
    (b"blake2", b"b2sum"): ("blake2b", "blake2s"),
}
# The spellings above, as two patterns, because a pattern with a fixed start is searched quickly.
_RARE_NAMES = (re.compile(rb"sha(?:-?224|-?384|3[_-])"), re.compile(rb"b(?:lake2|2sum)"))
_GZIP_MAGIC = b"\x1f\x8b\x08"
_MOST_UNPACKED = 16 * MIB  # bytes of one gzip file, which could unpack to any size
_WORD_SIZE = 8
_LONGEST_FORM = 128
_SIEVE_BITS = 22
_MIXER = 0x9E3779B97F4A7C15  # odd, so that every bit of a word counts in the product's top bits


class Searched(NamedTuple):
    """A file to search for digests."""

    read: Reader
    # If given, the name and the file's first chunk are also searched for rare algorithms' names.
    name: str = ""


class Found(NamedTuple):
    """The result of searching one file."""

    digests: set[bytes]
    algorithms: list[str]  # the rare hash algorithms that the file mentions


def search(digests: frozenset[bytes], with_numpy: bool, file: Searched) -> Found:
    """Return which of `digests` a file contains, and which rare hash algorithms it mentions.

    `with_numpy` makes the search several times as fast, but NumPy takes a while to import.
    """
    index = _index(digests, with_numpy)
    found = Found(set(), [])
    window = b""
    for chunk in _contents(file):
        if file.name and not window:
            found.algorithms.extend(_algorithms_named_in(file.name.encode() + chunk))
        window = window[-_LONGEST_FORM:] + chunk  # a digest may lie across two chunks
        for word in index.forms.keys() & index.candidates(window):
            found.digests.update(digest for form, digest in index.forms[word] if form in window)
    return found


def _contents(file: Searched) -> Iterator[bytes]:
    """Yield a file's bytes in chunks. For a gzip file, first yield its first unpacked bytes."""
    for number, chunk in enumerate(file.read()):
        if number == 0 and chunk.startswith(_GZIP_MAGIC):
            # A damaged file is still searched as it is.
            with suppress(zlib.error):
                yield zlib.decompressobj(wbits=31).decompress(chunk, _MOST_UNPACKED)
        yield chunk


def _algorithms_named_in(text: bytes) -> list[str]:
    """Return hashlib's names for the rare hash algorithms that `text` mentions."""
    text = text.lower()
    mentions = {name for pattern in _RARE_NAMES for name in pattern.findall(text)}
    found: list[str] = []
    for spellings, algorithms in _RARE_ALGORITHMS.items():
        if mentions.intersection(spellings):
            found += algorithms
    return found


class _Index(NamedTuple):
    """A lookup table from eight-byte words to the digests that contain them."""

    forms: Mapping[int, list[tuple[bytes, bytes]]]  # for each word, pairs of a form and its digest
    candidates: Callable[[bytes], Iterable[int]]  # gives the words of a chunk to look up in `forms`


@lru_cache(maxsize=2)
def _index(digests: frozenset[bytes], with_numpy: bool) -> _Index:
    """Return a table for finding `digests`, whether written raw, in hexadecimal or in base64.

    Each way of writing a digest gets eight keys: its bytes 0 to 7, its bytes 1 to 8, and so on.
    """
    forms = defaultdict(list)
    for digest in digests:
        for form in _forms(digest):
            for start in range(_WORD_SIZE):
                word = _aligned_words(form[start:])[0]
                forms[word].append((form, digest))
    return _Index(forms, _sieve(forms) if with_numpy else _aligned_words)


def _forms(digest: bytes) -> set[bytes]:
    """Return a digest raw, in hexadecimal of both cases, and in both base64 alphabets."""
    texts = (base64.b64encode(digest), base64.urlsafe_b64encode(digest), base64.b16encode(digest))
    return {digest, digest.hex().encode(), *(text.rstrip(b"=") for text in texts)}


def _sieve(wanted: Iterable[int]) -> Callable[[bytes], Iterable[int]]:
    """Return a fast filter that finds the `wanted` eight-byte integers in a chunk of a file.

    The filter also lets a few other integers through.
    """
    import numpy as np

    mixer = np.uint64(_MIXER)
    shift = np.uint64(64 - _SIEVE_BITS)
    table = np.zeros(2**_SIEVE_BITS, np.bool_)
    table[np.fromiter(wanted, np.uint64) * mixer >> shift] = True

    def candidates(data: bytes) -> Iterable[int]:
        words = np.frombuffer(data, np.uint64, len(data) // _WORD_SIZE)
        hashes = (words * mixer >> shift).view(np.int64)
        return set(words[table.take(hashes)].tolist())

    return candidates


def _aligned_words(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) // _WORD_SIZE * _WORD_SIZE].cast("Q")
