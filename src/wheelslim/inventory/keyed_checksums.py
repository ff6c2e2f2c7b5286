"""Find keyed checksums of libraries, such as HMACs and signatures, in configuration files.

Such a value cannot be recomputed without its key. So it is recognised by its look: a setting
called `mac`, `sig` or similar, whose value is a long string in hexadecimal or base64.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

from wheelslim.packages.base import Source
from wheelslim.support.sizes import MIB

_CONFIGURATION = re.compile(r"\.(?:cnf|conf|config|cfg|ini|toml|json|ya?ml|properties|xml)$", re.I)
_LARGEST_CONFIGURATION = MIB
# The value must have at least 16 bytes, so that a network card's MAC address does not match.
_ENTRY = re.compile(
    rb"(?<![a-z])(?P<key>module-mac|[hc]?mac|sig|signature)(?:[-_]?sha[-_]?\d+)?[\"']?\s*[:=>]\s*"
    rb"[\"']?(?:(?:[0-9a-f]{2}:?){16}|[a-z0-9+/_-]{43}=|[a-z0-9+/_-]{22,}==)"
)
_WORD = re.compile(r"[\w.+-]+")


def keyed_checksums(source: Source, libraries: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield (library, file) if a configuration file seems to hold a library's HMAC or signature."""
    paths = {name: PurePosixPath(name.lower()) for name in libraries}
    for member, file in source.files.items():
        if not _CONFIGURATION.search(member) or file.size > _LARGEST_CONFIGURATION:
            continue
        text = b"".join(source.chunks(member)).lower()
        for name in _checked_libraries(PurePosixPath(member.lower()), text, paths):
            yield name, member


def _checked_libraries(
    configuration: PurePosixPath, text: bytes, libraries: Mapping[str, PurePosixPath]
) -> list[str]:
    """Guess which libraries a configuration file holds an HMAC or a signature for.

    If the file holds neither, return []. Otherwise return the libraries that the file mentions. If
    it mentions none but holds an HMAC or another MAC, return the libraries in the file's folder.
    """
    if b"mac" not in text and b"sig" not in text:
        return []
    keys = {entry["key"] for entry in _ENTRY.finditer(text)}
    if not keys:
        return []
    words = {configuration.stem, *_WORD.findall(text.decode("latin-1"))}
    if b"module-mac" in keys:  # OpenSSL's setting for its module `fips`, which is in another folder
        words.add("fips")
    mentioned = [name for name, path in libraries.items() if words & _spellings(path)]
    if not mentioned and any(key.endswith(b"mac") for key in keys):
        return [name for name, path in libraries.items() if path.parent == configuration.parent]
    return mentioned


def _spellings(library: PurePosixPath) -> set[str]:
    """Return the ways to mention a library, such as "libfoo.so.1", "libfoo" and "foo"."""
    stem = library.name.partition(".")[0]
    return {library.name, stem, stem.removeprefix("lib")}
