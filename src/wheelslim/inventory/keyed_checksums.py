"""Find keyed checksums in configuration files. None can be recomputed, so only its form tells."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from wheelslim.packages.base import Source

_CONFIGURATION = re.compile(r"\.(?:cnf|conf|config|cfg|ini|toml|json|ya?ml|properties|xml)$", re.I)
_LARGEST = 2**20
# The value has at least 16 bytes, in hexadecimal or base64, which a network address has not.
_ENTRY = re.compile(
    rb"(?<![a-z])(?P<key>module-mac|[hc]?mac|sig|signature)(?:[-_]?sha[-_]?\d+)?[\"']?\s*[:=>]\s*"
    rb"[\"']?(?:(?:[0-9a-f]{2}:?){16}|[a-z0-9+/_-]{43}=|[a-z0-9+/_-]{22,}==)"
)
_WORD = re.compile(r"[\w.+-]+")


def keyed_checksums(source: Source, libraries: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each of these members that a configuration file seems to vouch for, with that file."""
    paths = {name: PurePosixPath(name.lower()) for name in libraries}
    for member, file in source.files.items():
        if not _CONFIGURATION.search(member) or file.size > _LARGEST:
            continue
        text = b"".join(source.chunks(member)).lower()
        if not (b"mac" in text or b"sig" in text):
            continue
        if keys := {entry["key"] for entry in _ENTRY.finditer(text)}:
            holder = PurePosixPath(member.lower())
            words = {holder.stem, *_WORD.findall(text.decode("latin-1"))}
            if b"module-mac" in keys:  # OpenSSL's, which keeps the module in another folder
                words.add("fips")
            meant = [name for name, path in paths.items() if words & _spellings(path)]
            if not meant and any(key.endswith(b"mac") for key in keys):
                meant = [name for name, path in paths.items() if path.parent == holder.parent]
            yield from ((name, member) for name in meant)


def _spellings(library: PurePosixPath) -> set[str]:
    stem = library.name.partition(".")[0]
    return {library.name, stem, stem.removeprefix("lib")}
